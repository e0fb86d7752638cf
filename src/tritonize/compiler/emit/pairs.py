"""Two reductions, the second waiting for the first, that one pass over a row can still compute."""

from tritonize.compiler.arrays import Label
from tritonize.compiler.expr import Expr
from tritonize.compiler.plan import Kernel
from tritonize.graph.sizes import same


def exponential_sums(kernel: Kernel) -> dict[Expr, Expr]:
    """Each `max(x)` that has a `sum(exp(x - max(x)))`."""
    pairs = {}
    for total in _sums(kernel):
        (term,) = total.args
        if term.op == "exp" and term.args[0].op == "sub":
            x, peak = term.args[0].args
            if peak.op == "reduce" and peak.detail[0] == "max" and peak.args[0] is x:
                pairs[peak] = total
    return pairs


def squared_deviations(kernel: Kernel) -> dict[Expr, Expr]:
    """Each `sum(x)` that has a `sum((x - sum(x) / n) ** 2)`."""
    pairs, sums = {}, _sums(kernel)
    for squares in sums:
        (term,) = squares.args
        if term.op == "mul" and term.args[0] is term.args[1] and term.args[0].op == "sub":
            x, mean = term.args[0].args
            if mean.op == "div" and mean.args[0] in sums and mean.args[0].args[0] is x:
                total, count = mean.args
                if count.op in ("const", "size") and same(kernel.cols, count.detail):
                    pairs[total] = squares
    return pairs


def with_reciprocals(kernel: Kernel) -> Kernel:
    """Divide once a row by a sum of exponentials. It is at least 1, so its inverse is safe."""
    for total in exponential_sums(kernel).values():
        inverse = 1 / total
        for ratio in kernel.find("div"):
            if ratio.args[1] is total and ratio.axes & set(kernel.inner):
                label = kernel.labels.get(ratio, Label())
                kernel = kernel.rewritten({}, {ratio: ratio.args[0] * inverse})
                kernel.labels[inverse] = Label("scale", label.origin)
    return kernel


def _sums(kernel: Kernel) -> list[Expr]:
    return [reduction for reduction in kernel.find("reduce") if reduction.detail[0] == "sum"]
