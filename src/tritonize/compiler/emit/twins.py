"""Print a kernel once where each group of a grouped product needs the same one."""

import ast
from collections.abc import Iterable

from tritonize.compiler.emit.skeleton import Printed


def merge_twins(variants: Iterable[Printed]) -> None:
    """Where two differ only in their names, the later loses its source and launches the earlier."""
    firsts: dict[tuple, str] = {}
    for variant in variants:
        (function,) = ast.parse(variant.source).body
        assert isinstance(function, ast.FunctionDef)
        comments = [line for line in variant.source.split("\n") if line.lstrip().startswith("#")]
        first = firsts.setdefault((_without_names(function), *comments), function.name)
        if first != function.name:
            variant.source = ""
            variant.launch = variant.launch.replace(f"({function.name}, ", f"({first}, ", 1)


def _without_names(function: ast.FunctionDef) -> str:
    """Constants keep theirs, since a plan passes them by name."""
    formals = [arg for arg in function.args.args if not arg.arg.isupper()]
    names = [node for node in ast.walk(function) if isinstance(node, ast.Name)]
    own = [arg.arg for arg in formals] + [x.id for x in names if isinstance(x.ctx, ast.Store)]
    numbers = {name: f"#{k}" for k, name in enumerate(dict.fromkeys(own))}
    for arg in formals:
        arg.arg = numbers[arg.arg]
    for node in names:
        node.id = numbers.get(node.id, node.id)
    return "".join(map(ast.dump, [function.args, *function.body[1:]]))
