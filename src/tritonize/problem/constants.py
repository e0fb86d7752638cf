"""Give a file's top-level integers other values, so that one file serves several sizes."""

import ast
from collections.abc import Mapping


def constants_in(source: str) -> dict[str, ast.expr]:
    """The expression that each top-level `name = ...` or `a, b = ..., ...` assigns."""
    found: dict[str, ast.expr] = {}

    def note(target: ast.expr, value: ast.expr | None) -> None:
        if isinstance(target, ast.Name) and value is not None:
            found[target.id] = value
        elif isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for name, part in zip(target.elts, value.elts, strict=False):
                note(name, part)

    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Assign):
            for target in statement.targets:
                note(target, statement.value)
        elif isinstance(statement, ast.AnnAssign):
            note(statement.target, statement.value)
    return found


def with_constants(source: str, values: Mapping[str, int]) -> str:
    """The source with those names assigned these values. Every line keeps its number."""
    found = constants_in(source)
    lines = source.encode().split(b"\n")  # The syntax tree counts columns in bytes.
    edits = {found[name]: value for name, value in values.items()}
    for node in sorted(edits, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        text = (
            str(edits[node]) if first == last else f"({edits[node]}" + "\n" * (last - first) + ")"
        )
        edited = (
            lines[first][: node.col_offset] + text.encode() + lines[last][node.end_col_offset :]
        )
        lines[first : last + 1] = edited.split(b"\n")
    return b"\n".join(lines).decode()
