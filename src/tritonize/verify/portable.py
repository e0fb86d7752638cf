"""A stand-in for a problem that cannot be pickled, with all that the candidate's side needs."""

import dataclasses
import inspect
from typing import Any

import torch

from tritonize.compat.torch_modules import CHILDREN
from tritonize.problem.choose import name_of
from tritonize.problem.live import open_live
from tritonize.problem.pickling import dumps
from tritonize.problem.spec import Live, ProblemSpec


def portable(spec: ProblemSpec) -> ProblemSpec:
    """The inputs, the signature and a module's state. The reference itself never runs there."""
    if not isinstance(spec.live, Live):
        return spec
    live = open_live(spec)
    target = (
        _module(live.target) if isinstance(live.target, torch.nn.Module) else _function(live.target)
    )
    return dataclasses.replace(spec, live=Live(target, live.inputs, live.carried))


def _function(function: Any) -> Any:
    def absent(*args: Any) -> None:
        raise RuntimeError("The reference stayed in the caller's process.")

    absent.__name__ = name_of(function)
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return absent
    bare = [
        p.replace(default=p.empty if p.default is p.empty else None, annotation=p.empty)
        for p in parameters
    ]
    vars(absent)["__signature__"] = inspect.Signature(bare)
    return absent


def _module(module: torch.nn.Module) -> torch.nn.Module:
    kind: Any = type(module)
    if not _picklable(kind):
        forward = staticmethod(_function(module.forward))
        kind = type(kind.__name__, (torch.nn.Module,), {"forward": forward})
    twin = object.__new__(kind)
    torch.nn.Module.__init__(twin)
    children = {
        name: child if child is None else _module(child)
        for name, child in vars(module)[CHILDREN].items()
    }
    kept = {k: v for k, v in vars(module).items() if k != CHILDREN and _picklable(v)}
    vars(twin).update({**kept, CHILDREN: children})
    return twin


def _picklable(value: object) -> bool:
    try:
        dumps(value, [])
    except Exception:
        return False
    return True
