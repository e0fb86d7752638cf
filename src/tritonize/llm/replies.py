"""Finding the file in a model's reply. Nothing here runs it."""

import ast
import builtins
import re
import textwrap
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from tritonize.errors import TritonizeError
from tritonize.llm.model import Reply

_TAG = "think|thinking|thought|reasoning"
_THOUGHT = re.compile(rf"^[ \t]*<({_TAG})>(.*?)(?:</\1>|\Z)", re.DOTALL | re.MULTILINE)
_END_OF_THOUGHT = re.compile(rf"^</(?:{_TAG})>|</(?:{_TAG})>[ \t]*$", re.MULTILINE)
_OPENING = re.compile(r"(?:[ \t]*|[^`]*[ :](?=```py))(`{3,}+|~{3,}+)[ \t{.]*+([\w+-]*+)[^`]*")
_DEFINITION = re.compile(r"^(?:(?:def|class)[ \t]+(\w+)|(\w+)[ \t]*(?::[^=\n]+)?=(?!=))", re.M)
_STARTS_CODE = re.compile(r"import \w|from [\w.]+ import |@\w|def \w+\(|class \w+[(:]")
_KERNEL = re.compile(r"^[ \t]*@(?:\w+\.)*jit\b", re.MULTILINE)
_PYTHON = re.compile(r"|py.*|ipython3?|triton|code")
_WRAPPERS = ("markdown", "md", "text", "txt", "plaintext")
_TRIES = 8
_MOST_BLOCKS = 64
"""A small model may repeat itself until its tokens run out."""


class NoCodeError(TritonizeError):
    """The reply holds no file to try. The message is fit to send back to the model."""


@dataclass(frozen=True)
class _Block:
    text: str
    closed: bool

    @cached_property
    def tree(self) -> ast.Module | None:
        return _parsed(self.text)

    @cached_property
    def defined(self) -> list[str]:
        """By pattern, so that a file with a syntax error is still found, and its error told."""
        return [function or value for function, value in _DEFINITION.findall(self.text)]

    @cached_property
    def names(self) -> tuple[set[str], set[str]]:
        """Those that it offers to other blocks, and those that it needs from them."""
        offered, local, read = set(self.defined), set(dir(builtins)), set[str]()
        for node in ast.walk(self.tree) if self.tree else ():
            if isinstance(node, ast.alias):
                offered.add((node.asname or node.name).partition(".")[0])
            elif isinstance(node, ast.Name):
                (read if isinstance(node.ctx, ast.Load) else local).add(node.id)
            elif isinstance(node, ast.arg):
                local.add(node.arg)
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                local.add(node.name)
        return offered, read - local - offered


def split_thinking(text: str) -> tuple[str, str]:
    """The answer, and the thinking that a server left in it between tags."""
    thoughts = [found[2] for found in _THOUGHT.finditer(text)]
    text = _THOUGHT.sub("", text)
    # Some chat templates put the opening tag in the prompt.
    if (end := _END_OF_THOUGHT.search(text)) and f"<{end[0][2:].strip()}" not in text[: end.end()]:
        thoughts, text = [text[: end.start()], *thoughts], text[end.end() :]
    return text.lstrip("\n") if thoughts else text, "\n".join(thoughts).strip()


def code_in(reply: Reply, name: str) -> str:
    """The last code that defines `name`, by choice with a kernel, after the blocks it needs."""
    wanted = f"one ```python block that holds the whole file and defines `{name}`"
    if reply.ending == "refused":
        raise NoCodeError(f"The model refused to answer. The task is a GPU kernel, in {wanted}.")
    text = re.sub(r"\r\n?", "\n", split_thinking(reply.text.lstrip("\ufeff"))[0])
    lines = text.replace("\0", "").encode(errors="replace").decode().split("\n")
    blocks = list(_fenced(lines))
    if not any(name in block.defined for block in blocks):
        blocks = [*blocks, *_bare(lines)]
    cut = reply.ending == "cut"
    # A file that was cut may well parse, and would then fail in some misleading way.
    blocks = [block for block in blocks if block.closed or not cut]
    files = [_completed(blocks, at) for at, block in enumerate(blocks) if name in block.defined]
    if with_kernel := [file for file in files if _KERNEL.search(file)]:
        return with_kernel[-1]
    if cut:
        raise NoCodeError(
            f"The reply was cut at the token limit before its code ended. Be brief: send {wanted}."
        )
    if files:
        return files[-1]
    if others := list(dict.fromkeys(other for block in blocks for other in block.defined)):
        listed = ", ".join(f"`{other[:40]}`" for other in others[:5])
        raise NoCodeError(f"The reply's code defines {listed}, but not `{name}`. Send {wanted}.")
    fault = "holds no code for the task" if text.strip() else "is empty"
    raise NoCodeError(f"The reply {fault}. Send {wanted}.")


def _parsed(text: str) -> ast.Module | None:
    with warnings.catch_warnings(action="ignore"):
        try:
            return ast.parse(text)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None


def _text(lines: list[str]) -> str:
    return textwrap.dedent("\n".join(lines)).strip("\n") + "\n"


def _fenced(lines: list[str]) -> Iterator[_Block]:
    """The blocks that may be Python."""
    at = 0
    for _ in range(_MOST_BLOCKS):
        openings = ((n, _OPENING.fullmatch(lines[n])) for n in range(at, len(lines)))
        at, opening = next(((n + 1, found) for n, found in openings if found), (0, None))
        if not opening:
            return
        fence, language = opening[1], opening[2].lower()
        inner = next(filter(None, map(_OPENING.fullmatch, lines[at:])), None)
        if language in ("", *_WRAPPERS) and inner and inner[2] and not _holds_code(lines, at):
            continue  # a fence round the whole answer, or the end of one
        python = bool(_PYTHON.fullmatch(language)) or language in _WRAPPERS
        block, at = _block(lines, at, fence, _TRIES if python else 1)
        if python:
            yield block


def _holds_code(lines: list[str], start: int) -> bool:
    return bool(_STARTS_CODE.match(next(filter(str.strip, lines[start:]), "")))


def _block(lines: list[str], start: int, fence: str, tries: int) -> tuple[_Block, int]:
    """A docstring may hold a fence of its own, so the end is the first at which the code parses."""
    ends: list[tuple[_Block, int]] = []
    for at in range(start, len(lines)):
        line = lines[at].rstrip()
        if line.endswith(fence):
            ends.append((_Block(_text([*lines[start:at], line.rstrip(fence[0])]), True), at + 1))
        elif line.startswith(f"{fence}py"):  # the next block opens, and this one was left open
            ends.append((_Block(_text(lines[start:at]), True), at))
        else:
            continue
        if ends[-1][0].tree:
            return ends[-1]
        if len(ends) == tries:
            return ends[0]
    rest = _unclosed(lines[start:])
    return ends[0] if ends else (rest, len(lines))


def _unclosed(lines: list[str]) -> _Block:
    """Without the prose after it, if that is all that keeps it from parsing."""
    whole = _Block(_text(lines), False)
    prose = (
        at
        for at in range(1, len(lines))
        if not lines[at - 1].strip() and re.match(r"[A-Z*][\w'*]*,? [A-Za-z`]|</\w+>", lines[at])
    )
    if whole.tree or (end := next(prose, None)) is None:
        return whole
    shorter = _Block(_text(lines[:end]), False)
    return shorter if shorter.tree else whole


def _bare(lines: list[str]) -> Iterator[_Block]:
    """A file without a fence, perhaps between sentences."""
    whole = _Block(_text(lines), False)
    if whole.tree:
        yield whole
        return
    lines = list(takewhile(lambda line: not _OPENING.fullmatch(line), lines))
    start = next((at for at, line in enumerate(lines) if _STARTS_CODE.match(line)), None)
    if start is not None:
        yield _unclosed(lines[start:])


def _completed(blocks: list[_Block], chosen: int) -> str:
    """Models like to show the imports, the kernel and its launcher one at a time."""
    offered, needed = (set(names) for names in blocks[chosen].names)
    taken = [chosen]
    for at in [*reversed(range(chosen)), *range(chosen + 1, len(blocks))]:
        offers, needs = blocks[at].names
        # A later block must not replace what was chosen, and its imports are a usage example's.
        useful = offers if at < chosen else set(blocks[at].defined)
        if useful & needed and (at < chosen or not useful & set(blocks[chosen].defined)):
            taken.append(at)
            offered |= offers
            needed = (needed | needs) - offered
    return "\n\n".join(blocks[at].text for at in sorted(taken))
