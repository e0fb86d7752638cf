"""What the source of a kernel says: which functions it calls, and which sizes are tile sizes."""

import ast
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from tritonize.compat.triton_capture import jit_function


def reachable(kernel: Any) -> list[Any]:
    """The kernel, and the `@triton.jit` functions that it names, directly or through others."""
    found = [kernel]
    for function in found:
        for node in ast.walk(function.parse()):
            callee = jit_function(_value(node, function.__globals__))
            is_new = callee is not None and not any(callee is known for known in found)
            if is_new and not callee.__module__.startswith("triton."):
                found.append(callee)
    return found


def _value(node: ast.AST, names: dict[str, Any]) -> object:
    if isinstance(node, ast.Attribute):
        owner = _value(node.value, names)
        return vars(owner).get(node.attr) if isinstance(owner, ModuleType) else None
    return names.get(node.id) if isinstance(node, ast.Name) else None


def kernels_in(module: ModuleType) -> list[str]:
    """Its Triton functions that no other calls."""
    functions = (jit_function(value) for value in vars(module).values())
    own = [f for f in functions if f is not None and f.__module__ == module.__name__]
    helpers = {id(callee) for f in own for callee in reachable(f) if callee is not f}
    return list(dict.fromkeys(f.__name__ for f in own if id(f) not in helpers))


def loop_steps(kernel: Any) -> set[str]:
    """The names by which a loop advances, as in `range(0, k, BLOCK_K)` or `cdiv(k, BLOCK_K)`."""
    steps: list[ast.AST] = []
    for node in _nodes(kernel):
        if _calls(node, "range", "static_range") and isinstance(node, ast.Call):
            steps += node.args[2:3]
        elif _calls(node, "cdiv") and isinstance(node, ast.Call):
            steps += node.args[1:2]
    return {step.id for step in steps if isinstance(step, ast.Name)}


def program_tiles(kernel: Any) -> set[str]:
    """The names that multiply something derived from a program's id: the grid depends on them."""
    ids: set[str] = set()

    def from_id(node: ast.AST) -> bool:
        parts = list(ast.walk(node))
        return not any(_calls(part, "arange") for part in parts) and any(
            _calls(part, "program_id") or getattr(part, "id", None) in ids for part in parts
        )

    nodes = list(_nodes(kernel))
    assignments = [node for node in nodes if isinstance(node, ast.Assign)]
    for node in sorted(assignments, key=lambda node: node.lineno):
        if from_id(node.value):
            names = (part for target in node.targets for part in ast.walk(target))
            ids |= {name.id for name in names if isinstance(name, ast.Name)}
    return {
        size.id
        for product in nodes
        if isinstance(product, ast.BinOp) and isinstance(product.op, ast.Mult)
        for size, other in ((product.left, product.right), (product.right, product.left))
        if isinstance(size, ast.Name) and from_id(other)
    }


def extents(kernel: Any) -> set[str]:
    """The names that give a block its shape."""
    shapes = ("arange", "zeros", "full", "make_block_ptr", "make_tensor_descriptor")
    return {
        part.id
        for node in _nodes(kernel)
        if _calls(node, *shapes)
        for part in ast.walk(node)
        if isinstance(part, ast.Name)
    }


def _nodes(kernel: Any) -> Iterator[ast.AST]:
    for function in reachable(kernel):
        yield from ast.walk(function.parse())


def _calls(node: ast.AST, *names: str) -> bool:
    called = node.func if isinstance(node, ast.Call) else None
    return getattr(called, "attr", getattr(called, "id", None)) in names
