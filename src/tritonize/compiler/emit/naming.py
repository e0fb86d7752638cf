"""What a kernel calls the values that the user gave no name."""

import re
from collections import Counter
from collections.abc import Mapping

from tritonize.compiler.arrays import Index, Label
from tritonize.compiler.emit.loads import Loads
from tritonize.compiler.emit.stencils import directions
from tritonize.compiler.expr import COMPARISONS, Buffer, Expr, lookups_in
from tritonize.compiler.plan import Kernel

_BY_LAST_STEP = {
    **{"add": "summed", "sub": "difference", "mul": "scaled", "div": "ratio", "exp": "exps"},
    **dict.fromkeys(COMPARISONS, "mask"),
    **{"and": "mask", "where": "chosen", "size": "index", "random": "bits", "scan": "running"},
    **{"maximum": "largest", "minimum": "smallest"},
}
_REDUCTIONS = {"sum": "total", "prod": "product", "max": "peak", "min": "least", "count": "count"}
# The ops whose own name says more about a result than its last step does.
_NAMED_FUNCTION = re.compile(
    r"[a-z_]*(lu|sigmoid|tanh|swish|mish|softplus|softmax|norm|pool)[1-3]?d?"
)


class Naming:
    def __init__(
        self, kernel: Kernel, centres: Mapping[tuple[Buffer, Index], Index], loads: Loads
    ) -> None:
        self._labels, self._loads = kernel.labels, loads
        self._reads = Counter(load.detail[0] for load in kernel.find("load"))
        self._directions = directions(centres)
        self._masks: dict[Expr, str] = {}
        for load in kernel.find("load"):
            direction = self._directions.get(load.detail)
            wish = f"has_{direction}" if direction else f"in_{load.detail[0].name}"
            if self._masks.setdefault(load.args[0], wish) != wish:
                self._masks[load.args[0]] = "in_bounds"
        for mask, wish in list(self._masks.items()):  # A long one is built up in steps.
            while mask.op == "and" and (mask := mask.args[0]).op == "and":
                self._masks.setdefault(mask, wish)

    def wish(self, expr: Expr, otherwise: str) -> str:
        label = self._labels.get(expr) or Label()
        source = expr.args[0] if expr.op == "cast" else expr
        if source.op == "load":
            name, direction = source.detail[0].name, self._directions.get(source.detail)
            if direction and label.name in (None, name):
                return f"{name}_{direction}"
            lookups = list(lookups_in(source.detail[1]))
            is_ambiguous = label.name in (None, name) and self._reads[source.detail[0]] > 1
            if is_ambiguous and len(lookups) == 1:
                return f"{name}_at_{self.wish(lookups[0].value, 'index')}"
            return label.name or name
        if label.name:
            return label.name
        if expr.op == "reduce":
            return _REDUCTIONS[expr.detail[0]]
        if expr.op in (*COMPARISONS, "and") and expr in self._masks:
            return self._masks[expr]
        if label.owner and _NAMED_FUNCTION.fullmatch(label.owner.op):
            return label.owner.op
        if expr in self._loads.padded:
            return self.wish(expr.args[1], otherwise)
        return _BY_LAST_STEP.get(expr.op, otherwise)
