"""Make a model's or a user's code into a file that stands alone, without running any of it."""

import ast
import re
import textwrap
import warnings
from collections.abc import Callable

from tritonize.compiler.emit.text import comment
from tritonize.errors import TritonizeError
from tritonize.problem.definitions import Statement, closure, joined, statements
from tritonize.records.generated import Brief
from tritonize.records.stamp import unstamped

_INPUT_FUNCTIONS = ("get_init_inputs", "get_inputs", "make_inputs")
_ENCODING = re.compile(r"#.*coding[:=]")


class UnfitError(TritonizeError):
    """The code cannot become a file. The message is fit to feed back."""


def parsed(code: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(code, "kernel.py", "exec", dont_inherit=True)
            return ast.parse(code)
    except SyntaxError as error:
        line = f"\n    {error.text.strip()}" if error.text else ""
        raise UnfitError(f"Line {error.lineno} is not valid Python: {error.msg}.{line}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise UnfitError(f"It cannot be read as Python: {error}.") from None


def adopted(code: str, brief: Brief, entry: str | None = None) -> str:
    """The code with the problem's own input functions, ready for a docstring above it.

    `entry` is what the code calls its function or class, if not `brief.name`.
    """
    code = trimmed(code)
    parsed(code)
    with warnings.catch_warnings(action="ignore"):
        theirs, carried = statements(code), statements(brief.carried)
    defined = {name for statement in theirs for name in statement.defines}
    if (entry or brief.name) not in defined:
        raise UnfitError(f"It does not define {entry or brief.name} at its top level.")
    if entry and entry != brief.name:
        code += f"\n\n\n{brief.name} = {entry}"

    def lacking(parts: list[Statement]) -> list[Statement]:
        have = {ast.dump(statement.node) for statement in theirs}
        return [part for part in parts if ast.dump(part.node) not in have]

    # ModelNew may derive from the reference's class, for its constructor.
    if brief.base in {name for statement in theirs for name in statement.uses} - defined:
        above = lacking(_needed(carried, {brief.base}))
        code = _below_imports(code, theirs, joined(part.text for part in above))
        theirs = [*above, *theirs]
        defined |= {name for part in above for name in part.defines}

    functions = [name for name in _INPUT_FUNCTIONS if any(name in s.defines for s in carried)]
    below = lacking(_needed(carried, set(functions)))
    if any(part.defines & defined for part in below):  # The two mean different things by a name.
        texts = [_enclosed(name, _needed(carried, {name})) for name in functions]
    else:
        texts = [part.text for part in below]
    source = "\n\n\n".join(filter(None, [code.strip("\n"), joined(texts).strip("\n")])) + "\n"
    parsed(source)
    return source


def trimmed(code: str) -> str:
    """Without its own inputs and self-test, and with nothing that must be first in a file."""
    code = unstamped(re.sub(r"\r\n?", "\n", code.removeprefix("\ufeff")))
    tree, lines = parsed(code), code.split("\n")
    for index, node in reversed(list(enumerate(tree.body))):
        first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
        is_main = isinstance(node, ast.If) and "__name__ == '__main__'" in ast.unparse(node.test)
        if is_main or (isinstance(node, ast.FunctionDef) and node.name in _INPUT_FUNCTIONS):
            lines[first - 1 : node.end_lineno] = []
        elif index == 0 and (said := ast.get_docstring(tree)) is not None:
            last = lines[(node.end_lineno or 1) - 1].encode()[node.end_col_offset :].decode()
            rest = [last.lstrip("; \t")] * bool(last.strip("; \t"))
            lines[first - 1 : node.end_lineno] = [*comment(said), *rest]
    # A declared encoding would make the checked file another than the one that is written.
    while any(declares := [bool(_ENCODING.match(line.lstrip())) for line in lines[:2]]):
        del lines[declares.index(True)]
    text = "\n".join(lines).strip("\n")
    return text if text == code else trimmed(text)


def without_idle_imports(code: str, barred: Callable[[ast.Module], object]) -> str:
    """Without the barred imports that nothing mentions: a habit's, or a lost self-test's."""
    with warnings.catch_warnings(action="ignore"):
        parts, lines = statements(code), code.split("\n")
    for part in reversed(parts):
        if not (part.is_import and part.defines and barred(ast.Module([part.node], []))):
            continue
        first, last = part.node.lineno, part.node.end_lineno or 0
        if not any(
            part.defines & (other.uses | other.defines)
            or (other.node.lineno <= last and first <= (other.node.end_lineno or 0))
            for other in parts
            if other is not part
        ):
            del lines[first - 1 : last]
    return "\n".join(lines)


def _needed(carried: list[Statement], roots: set[str]) -> list[Statement]:
    parts = closure(carried, roots, set())
    used = roots.union(*(part.uses for part in parts))
    imports = [s for s in carried if s.is_import and (s.defines & used or s.text.endswith("*"))]
    return [statement for statement in carried if statement in parts or statement in imports]


def _below_imports(code: str, theirs: list[Statement], text: str) -> str:
    end = 0
    for statement in theirs:
        if not statement.is_import:
            break
        end = statement.node.end_lineno or end
    lines = code.split("\n")
    parts = ["\n".join(lines[:end]), text, "\n".join(lines[end:])]
    return "\n\n\n".join(filter(None, (part.strip("\n") for part in parts)))


def _enclosed(name: str, parts: list[Statement]) -> str:
    body = textwrap.indent("\n".join(ast.unparse(part.node) for part in parts), "    ")
    arguments = "seed" * (name == "make_inputs")
    return f"def {name}({arguments}):\n{body}\n    return {name}({arguments})"
