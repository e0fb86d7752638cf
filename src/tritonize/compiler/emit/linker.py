"""Copy into a generated file the definitions from `runtime` and `ops` that it uses."""

import ast
import builtins
import functools
import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import resources

from tritonize.compiler.emit.text import WIDTH
from tritonize.graph.names import Names

# In the order in which they stand in a file.
_RUNTIME = ("device_functions", "plans", "products", "launcher", "checks", "tracing")
_AROUND_LIBRARY = ("tracing_lists", "library")
LIBRARY = (
    *("fft", "fft_device", "spmv", "grouped_mm", "tables"),
    *("attention", "attention_device", "attention_whole"),
)
# It stands apart in a file, with its imports, so that a Triton without them loses only this.
_GLUON = "attention_hopper"
_GUARDED = """\
# Gluon is experimental. Where it does not import or compile, the portable kernel serves.
try:
{body}
except (ImportError, AttributeError, TypeError, AssertionError) as error:

    def {entry}(*args, cause=error):
        raise cause
"""

# What Triton reads: its functions, whose annotations it needs, and the constants that they name.
_ON_DEVICE = re.compile(r"^@triton\.|\A(#.*\n)*\w+ = tl\.constexpr\(", re.MULTILINE)
# What a function imports from tritonize is copied too.
_LATE_IMPORT = re.compile(r"^ +from tritonize\.\S+ import .*\n+", re.MULTILINE)


@dataclass(frozen=True)
class _Definition:
    module: str
    source: str
    uses: frozenset[str]
    on_device: bool


class Linker:
    def __init__(self, taken: Iterable[str]) -> None:
        """`taken` are the user's own names, to which ours give way."""
        theirs = set(taken)
        names = Names(theirs)
        self._definitions = _definitions("runtime", _RUNTIME)
        self.names = {name: names.fresh(name) for name in self._definitions}
        self._shadowed = theirs & set(vars(builtins))
        self._wanted: set[str] = set()
        self._aliases: dict[str, str] = {}

    def add_library(self, names: Names, whole: bool, top_level: set[str]) -> None:
        """Its names come last, so that they cost a file that does not use them nothing."""
        added = _definitions("runtime", _AROUND_LIBRARY if whole else _AROUND_LIBRARY[:1])
        added = added | (_definitions("ops.kernels", (*LIBRARY, _GLUON)) if whole else {})
        self._definitions = self._definitions | added
        if whole:  # A parameter hides no built-in from its kernels, which read best as they are.
            self._shadowed &= top_level
            self._aliases = {name: names.fresh(name) for name in _gluon_imports()}
        self.names |= {name: names.fresh(name) for name in added}

    def link(self, name: str) -> str:
        if name not in self._wanted:
            self._wanted.add(name)
            for used in self._definitions[name].uses & self.names.keys():
                self.link(used)
        return self.names[name]

    def imports(self) -> list[str]:
        """Those that only the library needs. The formatter drops the unused."""
        modules = {self._definitions[name].module for name in self._wanted} & set(LIBRARY)
        return [line for module in sorted(modules) for line in _imports(module)]

    def gluon_source(self) -> str:
        """Empty unless the file uses the Gluon kernel."""
        if not (sources := self.sources(_GLUON)):
            return ""
        imports = [
            f"from {module} import {name}" + f" as {alias}" * (alias != name)
            for known, (module, name) in _gluon_imports().items()
            for alias in [self._aliases[known]]
        ]
        about = ast.get_docstring(ast.parse(_text("ops.kernels", _GLUON))) or ""
        about = textwrap.indent(textwrap.fill(" ".join(about.split()), WIDTH - 6), "# ")
        parts = ["\n".join(imports), about, *sources]
        body = textwrap.indent("\n\n".join(parts), "    ")
        guarded = _with_names(_GUARDED, {name: f"builtins.{name}" for name in self._shadowed})
        return guarded.format(body=body, entry=self.names["hopper_launch"])

    def sources(self, *modules: str, on_device: bool | None = None) -> list[str]:
        changes = {old: new for old, new in (self.names | self._aliases).items() if old != new}
        changes |= {name: f"builtins.{name}" for name in self._shadowed}
        return [
            _with_names(definition.source, changes) if changes else definition.source
            for name, definition in self._definitions.items()
            if name in self._wanted
            and definition.module in modules
            and on_device in (None, definition.on_device)
        ]


def _with_names(source: str, changes: dict[str, str]) -> str:
    def changed(word: re.Match[str]) -> str:
        new = changes.get(word[0], word[0])
        is_keyword = source.startswith("=", word.end())
        return word[0] if is_keyword and new.startswith("builtins.") else new

    return re.sub(r"(?<![\w.])\w+", changed, source)


def _text(package: str, module: str) -> str:
    return resources.files("tritonize").joinpath(*package.split("."), f"{module}.py").read_text()


def _imports(module: str) -> list[str]:
    """Except from Triton, `from` brings only annotations and what the linker copies."""
    lines = map(ast.unparse, ast.parse(_text("ops.kernels", module)).body)
    return [line for line in lines if line.startswith(("import ", "from triton."))]


@functools.cache
def _gluon_imports() -> dict[str, tuple[str, str]]:
    """By the name that the kernel uses: a module, and the name there."""
    return {
        alias.asname or alias.name: (node.module, alias.name)
        for node in ast.parse(_text("ops.kernels", _GLUON)).body
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("triton.")
        for alias in node.names
    }


@functools.cache
def _definitions(package: str, modules: tuple[str, ...]) -> dict[str, _Definition]:
    found: dict[str, _Definition] = {}
    for module in modules:
        lines = _LATE_IMPORT.sub("", _unannotated(_text(package, module))).split("\n")
        decorators = " ".join(line for line in lines if line.startswith("@triton."))
        for node in ast.parse("\n".join(lines)).body:
            if isinstance(node, ast.Assign | ast.FunctionDef | ast.ClassDef):
                name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else node.name
                first = (
                    min(part.lineno for part in [node, *getattr(node, "decorator_list", ())]) - 1
                )
                while lines[first - 1].startswith("#"):
                    first -= 1
                uses = frozenset(part.id for part in ast.walk(node) if isinstance(part, ast.Name))
                source = "\n".join(lines[first : node.end_lineno])
                on_device = bool(_ON_DEVICE.search(source) or re.search(rf"={name}\b", decorators))
                name, is_entry, _ = name.partition("[")
                if is_entry:  # It goes with the table that it is added to.
                    source, uses = f"{found[name].source}\n{source}", found[name].uses | uses
                found[name] = _Definition(module, source, uses, on_device)
    return found


def _unannotated(text: str) -> str:
    """Annotations would cost a generated file imports and length, and tell its reader little.

    Triton's own stay, since it reads them.
    """
    starts = [0, *(match.end() for match in re.finditer("\n", text))]
    cuts = []
    for node in ast.walk(ast.parse(text)):
        annotation = getattr(node, "annotation", None) or getattr(node, "returns", None)
        if annotation is not None and not ast.unparse(annotation).startswith(("tl.", "gl.")):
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
