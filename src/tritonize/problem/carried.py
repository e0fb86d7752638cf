"""Take from the user's file the text that a generated file needs in order to stand alone."""

import ast
import builtins
import linecache

import torch

from tritonize.problem.choose import INPUT_FUNCTIONS
from tritonize.problem.definitions import Statement, closure, joined, statements
from tritonize.problem.grammar import parse_input
from tritonize.problem.load import Problem
from tritonize.problem.spec import Carried
from tritonize.problem.synthetic import stated_source

__all__ = ["Carried", "carried_source"]


def carried_source(problem: Problem) -> Carried:
    if problem.carried is not None:
        return problem.carried
    assert problem.spec.path is not None
    # The text that was imported, even if the file has changed since.
    source = statements("".join(linecache.getlines(str(problem.spec.path.absolute()))))
    defined = {name for statement in source for name in statement.defines}

    written = ""
    if problem.spec.inputs:
        written = stated_source([parse_input(text) for text in problem.spec.inputs])
    elif "get_inputs" not in defined and "make_inputs" in defined:
        written = "def get_inputs():\n    return make_inputs(0)\n"
    # The generated file has its own definitions of these.
    replaced = {"get_inputs"} if written else set()
    if not problem.is_module:
        replaced |= {problem.name, "get_init_inputs"}

    base = ""
    if problem.is_module:
        is_instance = isinstance(problem.target, torch.nn.Module)
        base = type(problem.target).__name__ if is_instance else problem.name
        if is_instance and base not in defined:
            base = "torch.nn.Module"
    model_roots = {base.partition(".")[0]} - {""}
    input_roots = set(INPUT_FUNCTIONS) & defined | {"get_inputs"}
    model = closure(source, model_roots, replaced)
    inputs = [s for s in closure(source, input_roots, replaced) if s not in model]

    used = (model_roots | input_roots) - replaced
    used |= {name for statement in model + inputs for name in statement.uses} - replaced
    imports = _imports(source, used, unknown=used - defined - set(vars(builtins)))
    if ("torch." in written or base.startswith("torch.")) and "import torch" not in imports:
        imports.append("import torch")
    text = joined([*(statement.text for statement in inputs), written])
    names = {name for part in statements("\n".join([*imports, text])) for name in part.defines}
    names |= {name for statement in model for name in statement.defines}
    return Carried(imports, joined(statement.text for statement in model), text, names, base)


def _imports(source: list[Statement], used: set[str], unknown: set[str]) -> list[str]:
    """The file's top-level imports, cut down to the names in use."""
    result = []
    for node in (statement.node for statement in source):
        if isinstance(node, ast.Import):
            for alias in node.names:
                if (alias.asname or alias.name.partition(".")[0]) in used:
                    result.append(ast.unparse(ast.Import([alias])))
        elif isinstance(node, ast.ImportFrom):
            aliases = [
                alias
                for alias in node.names
                if (alias.asname or alias.name) in used
                or node.module == "__future__"
                or (alias.name == "*" and unknown)
            ]
            if aliases:
                result.append(ast.unparse(ast.ImportFrom(node.module, aliases, node.level)))
    return list(dict.fromkeys(result))
