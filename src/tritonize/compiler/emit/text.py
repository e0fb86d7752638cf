"""Small pieces of Python source."""

import ast
import re
import subprocess
import textwrap
from collections.abc import Container, Iterable, Iterator, Sequence

from ruff.__main__ import find_ruff_bin

WIDTH = 100


def tidy(source: str) -> str:
    """An expression or statement without the parentheses that it does not need."""
    return ast.unparse(ast.parse(source))


def indented(lines: Iterable[str], levels: int = 1) -> list[str]:
    return [textwrap.indent(line, "    " * levels) for line in lines]


def comment(text: str) -> list[str]:
    """Any text as comment lines, with room to be indented three times."""
    printable = ["".join(c if c.isprintable() else " " for c in line) for line in text.split("\n")]
    wrapped = (textwrap.wrap(line, WIDTH - 14, subsequent_indent="    ") for line in printable)
    return [f"# {line}" for lines in wrapped for line in lines]


def docstring(paragraphs: Iterable[str], indent: int = 0) -> str:
    """Any text as a docstring. Each line of a paragraph is wrapped on its own."""

    def wrap(line: str) -> str:
        line = line.replace("\\", "\\\\").replace('"""', '\\"\\"\\"')
        line = "".join(c if c.isprintable() else " " for c in line)
        hanging = "  " * line.startswith("- ")
        return textwrap.fill(line, WIDTH - indent - 6, subsequent_indent=hanging)

    text = "\n\n".join("\n".join(map(wrap, part.split("\n"))) for part in paragraphs if part)
    return f'"""{text}\n"""' if "\n" in text or text.endswith('"') else f'"""{text}"""'


def string(text: str) -> str:
    """A literal, in pieces that the formatter can put on lines of their own."""
    pieces = textwrap.wrap(text, WIDTH - 22, drop_whitespace=False, break_long_words=False)
    return " ".join(map(repr, pieces))


def tuple_of(items: Iterable[str]) -> str:
    parts = list(items)
    return f"({', '.join(parts)}{',' * (len(parts) == 1)})"


def unbracketed(items: Iterable[str]) -> str:
    """A tuple as it stands after `return` or before `=`."""
    parts = list(items)
    return ", ".join(parts) if len(parts) > 1 else tuple_of(parts)


def returning(value: str) -> str:
    node = ast.parse(value, mode="eval").body
    parts = list(map(ast.unparse, node.elts)) if isinstance(node, ast.Tuple) else None
    return f"return {ast.unparse(node) if parts is None else unbracketed(parts)}"


def packed(opening: str, groups: Iterable[Sequence[str]], closing: str, indent: int = 0) -> str:
    """A call or a signature. A long one has a line for each group, and not one for each item.

    `indent` is how far the statement will be indented. A group's brackets are in its items.
    """
    groups, room = [group for group in groups if group], WIDTH - indent - 4
    if len(whole := ", ".join(item for group in groups for item in group)) <= room:
        return f"{opening}{whole}{closing}"
    lines: list[str] = []
    for group in groups:
        for k, item in enumerate(group):
            if k and len(lines[-1]) + len(item) + 2 <= room:
                lines[-1] += f" {item},"
                continue
            hanging = " " * (k > 0 and group[0].startswith("("))
            lines += textwrap.wrap(
                f"{hanging}{item},", room, subsequent_indent=" ", break_long_words=False
            )
    return "\n".join([opening, *indented(lines), f"{closing}  # fmt: skip"])


def listed(words: Iterable[str]) -> str:
    *most, last = words
    return f"{', '.join(most)} and {last}" if most else last


def names_in(lines: Sequence[str]) -> set[str]:
    tree = ast.parse("\n".join(lines))
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def without_unused(lines: Iterable[str], names: Container[str]) -> list[str]:
    """Drop the assignments to any of `names` that nothing after them reads."""
    kept: list[str] = []
    words: set[str] = set()
    for line in reversed(list(lines)):
        target = re.match(r"\s*(\w+)(?:: tl\.constexpr)? = ", line)
        if not target or target[1] not in names or target[1] in words:
            kept.append(line)
            code = "" if line.lstrip().startswith("#") else line[target.end() if target else 0 :]
            words.update(re.findall(r"(?<![\w.])\w+\b(?!=[^=])", code))
    return kept[::-1]


def with_casts_apart(lines: Iterable[str]) -> Iterator[str]:
    """A load and its widening as two statements, where the formatter would break the cast."""
    for line in lines:
        found = re.fullmatch(r"( *(\w+) = )(tl\.load\(.*\))(\.to\(tl\.float32\))", line)
        if found and 0 < len(line) - WIDTH <= len(found[4]):
            yield from (found[1] + found[3], found[1] + found[2] + found[4])
        else:
            yield line


def formatted(source: str) -> str:
    """In the usual style, with its imports sorted and the unused ones gone."""
    options = [
        "--isolated",
        "--no-cache",
        "--quiet",
        f"--line-length={WIDTH}",
        "--stdin-filename=k.py",
    ]
    for command in (["check", "--select=I001,F401", "--fix-only"], ["format"]):
        done = subprocess.run(
            [find_ruff_bin(), *command, *options],
            input=source,
            capture_output=True,
            encoding="utf-8",
        )
        if done.returncode:
            raise RuntimeError(f"The generated source is not valid: {done.stderr}\n{source}")
        source = done.stdout
    return source
