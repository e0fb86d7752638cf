"""Let a value take the name of the one that it replaces, as in `x = x + bias`."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence

Block = tuple[int, ...]
"""The way from a kernel's body to that of a loop or a branch in it."""
Life = dict[Block, tuple[int, int]]
"""In each block that has a name, the statement that sets it and the last that reads it."""


def with_names_reused(lines: Sequence[str], wishes: Mapping[str, str]) -> list[str]:
    """`wishes` gives each variable, oldest first, the name that it would have if that were free."""
    if len(set(wishes.values())) == len(wishes):
        return list(lines)
    lives = _lives(ast.parse("\n".join(lines)).body)
    keepers: dict[str, list[str]] = {}
    renamed = {}
    for name, wish in wishes.items():
        if (life := lives.get(name)) is None:
            continue
        earlier = keepers.setdefault(wish, [])
        if keeper := next((x for x in reversed(earlier) if _follows(life, lives[x])), None):
            renamed[name] = keeper
            lives[keeper] |= {at: (lives[keeper][at][0], last) for at, (_, last) in life.items()}
        else:
            earlier.append(name)

    def changed(line: str) -> str:
        if line.lstrip().startswith("#"):
            return line
        return re.sub(r"(?<![\w.])\w+\b(?!=[^=])", lambda x: renamed.get(x[0], x[0]), line)

    return [changed(line) for line in "\n".join(lines).split("\n")]


def _follows(later: Life, earlier: Life) -> bool:
    """Whether the statement that sets the one is the last to read the other, in every block."""
    return all(at in earlier and earlier[at][1] == first for at, (first, _) in later.items())


def _lives(body: list[ast.stmt]) -> dict[str, Life]:
    """Only of names that never cross into a loop or out of one, where Triton holds their type."""
    lives: dict[str, Life] = {}
    crossing = set()
    for block, position, statement in _statements(body, ()):
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        is_assignment = isinstance(statement, ast.Assign)
        for node in sorted(names, key=lambda node: isinstance(node.ctx, ast.Store)):
            life = lives.setdefault(node.id, {})
            if block not in life:
                is_set = is_assignment and isinstance(node.ctx, ast.Store)
                nests = any(at[: len(block)] == block[: len(at)] for at in life)
                crossing |= {node.id} if nests or not is_set else set()
            life[block] = life.get(block, (position,))[0], position
    return {name: life for name, life in lives.items() if name not in crossing}


def _statements(body: list[ast.stmt], block: Block) -> Iterator[tuple[Block, int, ast.AST]]:
    for position, statement in enumerate(body):
        if not isinstance(statement, ast.For | ast.While | ast.If):
            yield block, position, statement
            continue
        yield block, position, statement.iter if isinstance(statement, ast.For) else statement.test
        for branch, inner in enumerate([statement.body, statement.orelse]):
            yield from _statements(inner, (*block, position, branch))
