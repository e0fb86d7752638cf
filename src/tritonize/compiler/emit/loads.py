"""What one `tl.load` covers: the load, its widening, and the filling of what its mask leaves."""

import math
from collections import Counter

import torch

from tritonize.compiler.emit.primitives import is_negative_zero
from tritonize.compiler.expr import Expr, walk
from tritonize.compiler.plan import Kernel
from tritonize.problem.tensors import HALVES


class Loads:
    def __init__(self, kernel: Kernel) -> None:
        values = [store.value for store in kernel.stores]
        uses = Counter([*values, *(arg for expr in walk(values) for arg in expr.args)])
        self.padded: dict[Expr, Expr] = {}
        """For each `where` that only fills in what a load's mask left out, that load."""
        for expr in kernel.find("where"):
            mask, value, filler = expr.args
            load = _unwidened(value)
            is_its_own = uses[value] == uses[load] == 1
            if load.op == "load" and load.args[0] is mask and is_its_own and _fits_any(filler):
                self.padded[expr] = load
        self.covered = {x for expr, load in self.padded.items() for x in (expr.args[1], load)}
        """The parts of those, which need no statement."""

    def within(self, expr: Expr) -> Expr | None:
        """The load, if `expr` is printed as one."""
        load = self.padded.get(expr) or _unwidened(expr)
        return load if load.op == "load" else None


def _unwidened(expr: Expr) -> Expr:
    return expr.args[0] if expr.op == "cast" and expr.args[0].dtype in HALVES else expr


def _fits_any(filler: Expr) -> bool:
    """Whether it is a constant that is the same before widening and after."""
    if filler.op != "const" or filler.dtype == torch.bool or is_negative_zero(filler):
        return False
    return filler.detail == 0 or not math.isfinite(filler.detail)
