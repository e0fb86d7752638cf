"""Read and change a generated file's table, and leave every other byte as it is."""

import ast
import contextlib
import io
import itertools
import json
import re
import tokenize
from collections.abc import Iterable, Mapping
from pathlib import Path

from tritonize.compiler.emit.text import WIDTH, docstring
from tritonize.errors import InputError
from tritonize.problem.errors import shown, user_error
from tritonize.records.retuning import Config
from tritonize.records.stamp import is_unedited, restamped

Key = tuple[str, str, tuple[int, ...]]
"""A kernel, a GPU and a size class."""

_Edit = tuple[int, int, str]
_RUNTIME_NAMES = ("TUNED", "LAUNCHES", "size_class")
# What `optimize` says without a GPU, and what is still true of it after tuning on one.
_OUTDATED = {
    r"(?<=Not timed), and not tuned(?=\.)": " beside PyTorch",
    r"(?<=never\s)run(?=\s+on\s+a\s+GPU\.)": "checked",
}


class TabledFile:
    """The bytes of a generated file, perhaps edited since, at one moment."""

    def __init__(self, data: bytes, path: Path) -> None:
        self.data = data
        try:
            self._encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
            self._text = data.decode(self._encoding)
        except (SyntaxError, UnicodeError):
            raise InputError(f"{shown(path)} cannot be decoded. Save it as UTF-8.") from None
        try:
            self._tree = ast.parse(self._text, str(path))
        except (SyntaxError, ValueError) as error:
            raise user_error(error, f"reading {path.name}", "Fix the syntax.") from error
        self._utf8 = self._text.encode()  # The syntax tree counts columns in these bytes.
        self._starts = [0, *itertools.accumulate(map(len, self._utf8.splitlines(keepends=True)))]
        self.names = _runtime_names(self._tree, path) | _attention_names(self._tree)
        self._table = _table_in(self._tree, self.names["TUNED"], path)
        self.edited = not is_unedited(self._text)

        self._nodes: dict[Key, ast.Dict] = {}
        self.entries: dict[Key, Config] = {}
        """Those that are written out as plain values. The file may compute others."""
        for key, value in zip(self._table.keys, self._table.values, strict=True):
            with contextlib.suppress(ValueError, TypeError):
                if key and isinstance(value, ast.Dict):
                    plain = ast.literal_eval(key)
                    self.entries[plain], self._nodes[plain] = ast.literal_eval(value), value

    def code(self) -> list[str]:
        """What measurements depend on: all but the table, the docstring and comments."""
        body = self._tree.body[ast.get_docstring(self._tree) is not None :]
        return [ast.dump(node) for node in body if getattr(node, "value", None) is not self._table]

    def merged(self, entries: Mapping[Key, Config], remark: str) -> bytes:
        """With these entries, and `remark` in the docstring. No setting is ever removed."""
        new = [_entry(key, config) for key, config in entries.items() if key not in self._nodes]
        edits = self._appending(self._table, new) + self._remarking(remark)
        for key in entries.keys() & self._nodes.keys():
            edits += self._updating(self._nodes[key], self.entries[key], entries[key])
        data = self._utf8
        for start, end, text in sorted(edits, key=lambda edit: edit[0])[::-1]:
            data = data[:start] + text.encode() + data[end:]
        text = data.decode() if self.edited else restamped(data.decode())
        return text.encode(self._encoding)

    def _span(self, node: ast.expr) -> tuple[int, int]:
        assert node.end_lineno and node.end_col_offset
        first, last = self._starts[node.lineno - 1], self._starts[node.end_lineno - 1]
        return first + node.col_offset, last + node.end_col_offset

    def _lines(self, lines: Iterable[str], like: ast.expr) -> str:
        """With the line ending that the file has there."""
        ending = re.compile(rb"\r\n?|\n").search(self._utf8, self._span(like)[0])
        return "".join(line + (ending[0].decode() if ending else "\n") for line in lines)

    def _updating(self, node: ast.Dict, old: Config, new: Config) -> list[_Edit]:
        values = {ast.literal_eval(k): v for k, v in zip(node.keys, node.values, strict=True) if k}
        changed = [name for name in old if new.get(name, old[name]) != old[name]]
        more = [_item(name, value) for name, value in new.items() if name not in old]
        edits = [(*self._span(values[name]), _literal(new[name])) for name in changed]
        return edits + self._appending(node, more)

    def _appending(self, node: ast.Dict, items: list[str]) -> list[_Edit]:
        if not items:
            return []
        start, end = self._span(node)
        close, edits = end - 1, []
        if node.values:
            after = self._span(node.values[-1])[1]
            rest = re.sub(rb"#[^\r\n]*", lambda c: b" " * len(c[0]), self._utf8[after:close])
            if b"," not in rest:
                after += rest.rfind(b")") + 1
                edits.append((after, after, ","))
        line = max(offset for offset in self._starts if offset <= close)
        before = self._utf8[line:close].decode()
        if node is not self._table and line <= start:
            return [*edits, (close, close, " " * bool(node.values) + ", ".join(items))]
        margin = before[: len(before) - len(before.lstrip())]
        lines = [f"{margin}    {part}" for item in items for part in f"{item},".split("\n")]
        if before.strip():
            return [*edits, (close, close, self._lines(["", *lines], node) + margin)]
        return [*edits, (line, line, self._lines(lines, node))]

    def _remarking(self, remark: str) -> list[_Edit]:
        said, first = ast.get_docstring(self._tree), self._tree.body[0]
        if said is None or not isinstance(first, ast.Expr):
            return []
        start, end = self._span(first.value)
        text = self._utf8[start:end].decode()
        for outdated, true in _OUTDATED.items():
            text = re.sub(outdated, true, text)
        if text.endswith(('"""', "'''")) and remark not in " ".join(said.split()):
            lines = ["", *docstring([remark])[3:-3].splitlines()]
            lines = [""] * (text[-4] not in "\r\n") + lines
            text = text[:-3] + self._lines(lines, first.value) + text[-3:]
        return [(start, end, text)]


def _names_in(tree: ast.Module, function: str, wanted: Iterable[str]) -> dict[str, str]:
    """The file's names for one of our functions and what it uses. A taken name is numbered."""
    for node in reversed(tree.body):
        if isinstance(node, ast.FunctionDef) and re.fullmatch(rf"{function}\d*", node.name):
            used = [part.id for part in ast.walk(node) if isinstance(part, ast.Name)]
            names = {re.sub(r"\d+$", "", name): name for name in used}
            if names.keys() >= {*wanted}:
                return {function: node.name} | {name: names[name] for name in wanted}
    return {}


def _attention_names(tree: ast.Module) -> dict[str, str]:
    """Empty unless the file holds attention that reads its table."""
    reads_table = _names_in(tree, "attention_entry", ["TUNED"])
    return reads_table and _names_in(tree, "attention_launch", ["attention_forward"])


def _runtime_names(tree: ast.Module, path: Path) -> dict[str, str]:
    if names := _names_in(tree, "first_launch", _RUNTIME_NAMES):
        return names
    raise InputError(
        f"{shown(path)} has no table of tuned configurations: tritonize did not write it, or it "
        "holds no kernel. Name a file that `tritonize optimize` wrote."
    )


def _table_in(tree: ast.Module, name: str, path: Path) -> ast.Dict:
    value = None
    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            value = node.value if name in map(ast.unparse, targets) else value
    if not isinstance(value, ast.Dict):
        raise InputError(
            f"{shown(path)}: {name} is no longer written as {name} = {{...}}, so nothing can be "
            f"entered. Write it so; entries from elsewhere can follow, as {name}.update(...)."
        )
    return value


def _entry(key: Key, config: Config) -> str:
    """As ruff formats it."""
    items = [_item(name, value) for name, value in config.items()]
    line = f"{_literal(key)}: {{{', '.join(items)}}}"
    if len(f"    {line},") <= WIDTH:
        return line
    return "\n".join([f"{_literal(key)}: {{", *(f"    {item}," for item in items), "}"])


def _item(name: str, value: object) -> str:
    return f"{_literal(name)}: {_literal(value)}"


def _literal(value: object) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_literal, value))}{',' * (len(value) == 1)})"
    return json.dumps(value) if isinstance(value, str) else repr(value)
