"""Two reductions, the second waiting for the first, that one pass over a row can still compute."""

from typing import Literal

import torch

from tritonize.compiler.arrays import Label
from tritonize.compiler.expr import Expr, const, identity, reduce
from tritonize.compiler.lower import formulas as f
from tritonize.compiler.plan import Kernel
from tritonize.graph.sizes import same

NOWHERE = identity("min", torch.int64)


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
            if mean.op in ("div", "div_rn") and mean.args[0] in sums and mean.args[0].args[0] is x:
                total, count = mean.args
                is_whole = count.op in ("const", "size") and same(kernel.cols, count.detail)
                if is_whole or count is f.maximum(tally(total), 1):
                    pairs[total] = squares
    return pairs


def first_places(kernel: Kernel) -> dict[Expr, Expr]:
    """Each `max(x)` or `min(x)` that has the least position at which x equals it or is NaN."""
    pairs = {}
    for place in kernel.find("reduce"):
        (term,) = place.args
        if place.detail[0] != "min" or term.op != "where" or term.args[1].op != "size":
            continue
        wins, _, otherwise = term.args
        equal = wins.args[0] if wins.op == "or" else wins
        if equal.op == "eq" and otherwise is NOWHERE:
            x, best = equal.args
            is_extreme = best.op == "reduce" and best.detail[0] in ("max", "min")
            if is_extreme and best.args[0] is x and wins is f.attains(x, best):
                pairs[best] = place
    return pairs


def all_pairs(kernel: Kernel) -> dict[Expr, Expr]:
    return exponential_sums(kernel) | squared_deviations(kernel) | first_places(kernel)


def kind_of(first: Expr, second: Expr) -> Literal["exponentials", "moments", "place"]:
    if second.detail[0] == "min":
        return "place"
    return "moments" if first.detail[0] == "sum" else "exponentials"


def tally(total: Expr) -> Expr:
    """How many terms a sum has. A program that takes a share of a row counts them as it goes."""
    return reduce("sum", const(1, total.dtype), total.detail[1])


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
