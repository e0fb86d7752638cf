"""What a kernel calls the values that the user gave no name."""

import re
from collections.abc import Mapping, Sequence

from tritonize.compiler.arrays import Index, Label
from tritonize.compiler.emit.stencils import directions
from tritonize.compiler.expr import COMPARISONS, Buffer, Expr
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
        self,
        kernel: Kernel,
        centres: Mapping[tuple[Buffer, Index], Index],
        users: Mapping[Expr, Sequence[str]],
    ) -> None:
        self._labels, self._users = kernel.labels, users
        self._directions = directions(centres)
        self._masks: dict[Expr, str] = {}
        for load in kernel.find("load"):
            direction = self._directions.get(load.detail)
            wish = f"has_{direction}" if direction else f"in_{load.detail[0].name}"
            if self._masks.setdefault(load.args[0], wish) != wish:
                self._masks[load.args[0]] = "in_bounds"

    def wish(self, expr: Expr, otherwise: str) -> str:
        label = self._labels.get(expr) or Label()
        source = expr.args[0] if expr.op == "cast" else expr
        if source.op == "load":
            name, direction = source.detail[0].name, self._directions.get(source.detail)
            if direction and label.name in (None, name):
                return f"{name}_{direction}"
            return label.name or name
        if label.name:
            return label.name
        if expr.op == "reduce":
            return _REDUCTIONS[expr.detail[0]]
        if expr.op in (*COMPARISONS, "and") and expr in self._masks:
            return self._masks[expr]
        if label.owner and _NAMED_FUNCTION.fullmatch(label.owner.op):
            return label.owner.op
        if self._is_padded_load(expr):
            return self.wish(expr.args[1], otherwise)
        return _BY_LAST_STEP.get(expr.op, otherwise)

    def _is_padded_load(self, expr: Expr) -> bool:
        """Whether it only fills in what a load's mask left out, and so takes the load's place."""
        if expr.op != "where" or len(self._users.get(expr.args[1], ())) != 1:
            return False
        mask, value, filler = expr.args
        load = value.args[0] if value.op == "cast" else value
        return load.op == "load" and load.args[0] is mask and filler.op == "const"
