"""Operators from outside PyTorch, which exist only once something has registered them."""

import sys
from collections.abc import Iterable

from tritonize.compat.torch_custom_ops import defining_module
from tritonize.compiler.plan import Plan
from tritonize.problem.pickling import importable


def needs(plans: Iterable[Plan]) -> tuple[list[str], list[str]]:
    """The imports that register those in use; and for each of the rest, a line for the domain."""
    names = dict.fromkeys(op for plan in plans for op in plan.torch_ops)
    homes = {name: _home(name) for name in names if not name.startswith(("aten::", "prims::"))}
    return (
        [f"import {home}  # noqa: F401 (for its operators)" for home in homes.values() if home],
        [f"{name} must have been registered." for name, home in homes.items() if not home],
    )


def _home(name: str) -> str | None:
    """An extension's namespace is, by custom, its package."""
    module = defining_module(name) or name.partition("::")[0]
    if module.startswith("tritonize.ops."):
        return "tritonize.ops"
    return module if module in sys.modules and importable(module) else None
