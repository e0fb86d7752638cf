"""Print a kernel once where repeated layers, or the groups of a product, need the same one."""

import ast
import re
from collections.abc import Mapping

from tritonize.compiler.emit.skeleton import Printed
from tritonize.compiler.plan import Kernel


def merge_twins(printed: Mapping[Kernel, list[Printed]], across_lines: bool) -> None:
    """Where two differ only in their names, the later loses its source and launches the earlier.

    With `across_lines`, they may also quote different lines of the user's.
    """
    firsts: dict[tuple, str] = {}
    for kernel, variants in printed.items():
        dtypes = {buffer.name: buffer.dtype for buffer, _ in kernel.accesses()}
        for variant in variants:
            call = ast.parse(variant.launch, mode="eval").body
            assert isinstance(call, ast.Call)
            name, plan, tensors = map(ast.unparse, call.args[:3])
            # The launcher takes a kernel to have one plan and one set of types.
            types = tuple(map(dtypes.get, re.findall(r"\w+", tensors)))
            comments = () if across_lines else re.findall(r"^ *#.*", variant.source, re.MULTILINE)
            first = firsts.setdefault((without_names(variant.source), plan, types, *comments), name)
            if first != name:
                variant.source = ""
                variant.launch = re.sub(rf"\b{name}\b", first, variant.launch, count=1)


def without_names(source: str) -> str:
    """What a kernel does. Constants keep their names, since a plan passes them by name."""
    (function,) = ast.parse(source).body
    assert isinstance(function, ast.FunctionDef)
    decorated = set(re.findall(r"\w+", " ".join(map(ast.unparse, function.decorator_list))))
    unspecialized = [k for k, arg in enumerate(function.args.args) if arg.arg in decorated]
    formals = [arg for arg in function.args.args if not arg.arg.isupper()]
    names = [node for node in ast.walk(function) if isinstance(node, ast.Name)]
    own = [arg.arg for arg in formals] + [x.id for x in names if isinstance(x.ctx, ast.Store)]
    numbers = {name: f"#{k}" for k, name in enumerate(dict.fromkeys(own))}
    for arg in formals:
        arg.arg = numbers[arg.arg]
    for node in names:
        node.id = numbers.get(node.id, node.id)
    return "".join(map(ast.dump, [function.args, *function.body[1:]])) + str(unspecialized)
