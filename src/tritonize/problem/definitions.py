"""Split source text into top-level statements, each with the names that it defines and uses."""

import ast
import re
import symtable
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_HEADER_COMMENT = re.compile(r"#!|#.*coding[:=]")


@dataclass(frozen=True)
class Statement:
    node: ast.stmt
    text: str
    """As the user wrote it, with the comments above and beside it."""
    defines: frozenset[str]
    changes: frozenset[str]
    """Names whose object it alters, as `SIZES.append(3)` and `TABLE["a"] = 1` do."""
    uses: frozenset[str]

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, ast.Import | ast.ImportFrom)


def statements(source: str) -> list[Statement]:
    """The top-level statements that run when the text is imported."""
    body, lines = ast.parse(source).body, source.split("\n")
    result = []
    for index, node in enumerate(body):
        if isinstance(node, ast.If) and "__name__ == '__main__'" in ast.unparse(node.test):
            continue
        above = (body[index - 1].end_lineno or 0) if index else 0
        below = body[index + 1].lineno if index + 1 < len(body) else len(lines) + 1
        if above == node.lineno or below == node.end_lineno:
            text = ast.get_source_segment(source, node) or ""  # semicolons share the line
        else:
            text = "\n".join(lines[_first_line(node, lines, above) - 1 : node.end_lineno])
        defines, uses = names_in(node)
        result.append(Statement(node, text.rstrip(), defines, frozenset(_changed(node)), uses))
    return result


def _first_line(node: ast.stmt, lines: list[str], above: int) -> int:
    first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
    while first - 1 > above and lines[first - 2].startswith("#"):
        if first - 1 <= 2 and _HEADER_COMMENT.match(lines[first - 2]):
            break
        first -= 1
    return first


def names_in(node: ast.stmt) -> tuple[frozenset[str], frozenset[str]]:
    """The global names that a statement binds, and those that it reads."""
    top = symtable.symtable(ast.unparse(node), "<statement>", "exec")
    defines = {s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()}
    uses, tables = set(), [top]
    while tables:
        table = tables.pop()
        tables += table.get_children()
        for symbol in table.get_symbols():
            # In a class body `size = size` reads the global of that name.
            reaches_out = symbol.is_global() or table is top or isinstance(table, symtable.Class)
            if symbol.is_referenced() and reaches_out:
                uses.add(symbol.get_name())
    return frozenset(defines), frozenset(uses)


def _changed(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda):
        return
    target: ast.AST | None = None
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        target = node.value.func if isinstance(node.value.func, ast.Attribute) else None
    elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        target = node
    while isinstance(target, ast.Attribute | ast.Subscript):
        target = target.value
    if isinstance(target, ast.Name):
        yield target.id
    for child in ast.iter_child_nodes(node):
        yield from _changed(child)


def closure(source: list[Statement], roots: Iterable[str], replaced: set[str]) -> list[Statement]:
    """The statements, imports aside, that give the roots their values, in the file's order."""
    # A call such as `torch.manual_seed(0)` alters the process, not a definition of the file.
    imported = {
        alias.asname or alias.name.partition(".")[0]
        for statement in source
        for node in ast.walk(statement.node)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    needed = set(roots) - replaced
    while True:
        chosen = [
            statement
            for statement in source
            if not statement.is_import
            and needed & (statement.defines | (statement.changes - imported))
        ]
        wider = needed.union(*(statement.uses for statement in chosen)) - replaced
        if wider == needed:
            return chosen
        needed = wider


def joined(texts: Iterable[str]) -> str:
    """Statements as one text: two blank lines around a function or class, else none."""
    result, after_block = "", False
    for text in (text.rstrip() for text in texts if text):
        is_block = isinstance(ast.parse(text).body[-1], ast.FunctionDef | ast.ClassDef)
        result += "\n\n" * bool(result and (is_block or after_block)) + text + "\n"
        after_block = is_block
    return result
