"""Copy into a generated file the definitions from `runtime` that it uses."""

import ast
import builtins
import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import resources

from tritonize.graph.names import Names

# In the order in which they stand in a file.
_MODULES = ("device_functions", "plans", "launcher", "checks", "tracing")


@dataclass(frozen=True)
class _Definition:
    module: str
    source: str
    uses: frozenset[str]


class Linker:
    def __init__(self, taken: Iterable[str]) -> None:
        """`taken` are the user's own names, to which ours give way."""
        theirs = set(taken)
        names = Names(theirs)
        self.names = {name: names.fresh(name) for name in _definitions()}
        self._renamed = {old: new for old, new in self.names.items() if old != new}
        self._shadowed = theirs & set(vars(builtins))
        self._wanted: set[str] = set()

    def link(self, name: str) -> str:
        if name not in self._wanted:
            self._wanted.add(name)
            for used in _definitions()[name].uses & self.names.keys():
                self.link(used)
        return self.names[name]

    def sources(self, *modules: str) -> list[str]:
        changes = self._renamed | {name: f"builtins.{name}" for name in self._shadowed}
        return [
            _with_names(definition.source, changes) if changes else definition.source
            for name, definition in _definitions().items()
            if name in self._wanted and definition.module in modules
        ]


def _with_names(source: str, changes: dict[str, str]) -> str:
    return re.sub(r"(?<![\w.])\w+", lambda word: changes.get(word[0], word[0]), source)


@functools.cache
def _definitions() -> dict[str, _Definition]:
    found = {}
    for module in _MODULES:
        text = resources.files("tritonize.runtime").joinpath(f"{module}.py").read_text()
        lines = (text if module == "device_functions" else _unannotated(text)).split("\n")
        for node in ast.parse("\n".join(lines)).body:
            if isinstance(node, ast.Assign | ast.FunctionDef | ast.ClassDef):
                name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else node.name
                first = node.lineno - 1
                while lines[first - 1].startswith(("#", "@")):
                    first -= 1
                uses = frozenset(part.id for part in ast.walk(node) if isinstance(part, ast.Name))
                found[name] = _Definition(module, "\n".join(lines[first : node.end_lineno]), uses)
    return found


def _unannotated(text: str) -> str:
    """Annotations would cost a generated file imports and length, and tell its reader little."""
    starts = [0, *(match.end() for match in re.finditer("\n", text))]
    cuts = []
    for node in ast.walk(ast.parse(text)):
        annotation = getattr(node, "annotation", None) or getattr(node, "returns", None)
        if annotation is not None:
            begin = starts[annotation.lineno - 1] + annotation.col_offset
            marker = " ->" if isinstance(node, ast.FunctionDef) else ":"
            cuts.append(
                (
                    text.rindex(marker, 0, begin),
                    starts[annotation.end_lineno - 1] + annotation.end_col_offset,
                )
            )
    for begin, end in sorted(cuts, reverse=True):
        text = text[:begin] + text[end:]
    return re.sub(r",\n\):", "):", text)
