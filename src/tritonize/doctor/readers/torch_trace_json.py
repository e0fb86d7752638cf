"""The items of a JSON file of any size, one at a time, mended where PyTorch writes them wrongly.

The standard library's scanner does the parsing. Unlike an event parser it can go back and try
a value again, which the mending needs.
"""

import json
import re
from collections.abc import Iterator
from itertools import accumulate
from typing import IO, Any

MAX_NESTING = 500
MAX_VALUE_CHARACTERS = 32 << 20
_CHUNK, _LOOKAHEAD = 1 << 20, 1 << 16

_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"[\s,]*")
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?', re.DOTALL)
_MENDS = (
    # A locale with a decimal comma. A key follows a real comma, and no key starts with a digit.
    (re.compile(r'(": ?-?\d++),(?=\d)'), r"\1."),
    # The bandwidth of a copy that took no time.
    (re.compile(r'": ?-?(?:inf|nan)\b'), '": null'),
    # Windows paths, whose backslashes are not escaped.
    (
        re.compile(r'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|\\(?=[\s\S]{5})'),
        lambda found: found[1] or "/",
    ),
)


class MalformedError(Exception):
    pass


class Scanner:
    def __init__(self, file: IO[str], start: int = 0) -> None:
        file.read(start)
        self._file, self._text, self._place, self._ended = file, "", 0, False
        self._decode = json.JSONDecoder(strict=False).raw_decode

    def peek(self, skipping: re.Pattern[str] = _SPACE) -> str:
        """The next character that counts. The file must have one."""
        while True:
            self._place = skipping.match(self._text, self._place).end()  # type: ignore[union-attr]
            if len(self._text) - self._place > _LOOKAHEAD or not self._read(_CHUNK):
                break
        if self._place == len(self._text):
            raise MalformedError("the trace is cut short")
        return self._text[self._place]

    def items(self) -> Iterator[Any]:
        self._take("[")
        while self.peek(_SEPARATOR) != "]":
            yield self.value()
        self._place += 1

    def keys(self) -> Iterator[str]:
        """After each, the caller takes its value."""
        self._take("{")
        while self.peek(_SEPARATOR) != "}":
            key = self.value()
            self._take(":")
            self.peek()
            yield key

    def value(self) -> Any:
        mended = False
        while True:
            try:
                value, end = self._decode(self._text, self._place)
            except RecursionError:
                raise _too_deep() from None
            except ValueError as error:
                if mended:
                    self._read_on(error)
                else:
                    self._text, self._place = self._text[self._place :], 0
                    for pattern, replacement in _MENDS:
                        self._text = pattern.sub(replacement, self._text)
                mended = not mended
                continue
            if end - self._place > 2 * MAX_NESTING:
                _check_nesting(self._text[self._place : end])
            self._place = end
            return value

    def _read_on(self, error: ValueError) -> None:
        """Returns only if the value may just be longer than what has been read."""
        place = getattr(error, "pos", 0)
        at_end = len(self._text) - place < 16 or "Unterminated" in str(error)
        if not at_end:
            raise MalformedError("the trace is not valid JSON")
        if len(self._text) > MAX_VALUE_CHARACTERS:
            raise MalformedError(f"one value takes over {MAX_VALUE_CHARACTERS >> 20} MiB")
        if not self._read(max(_CHUNK, len(self._text))):
            raise MalformedError("the trace is cut short")

    def _read(self, count: int) -> bool:
        more = "" if self._ended else self._file.read(count)
        self._ended = not more
        if more:
            self._text, self._place = self._text[self._place :] + more, 0
        return bool(more)

    def _take(self, mark: str) -> None:
        if self.peek() != mark:
            raise MalformedError(f"the trace is not valid JSON: `{mark}` is missing")
        self._place += 1


def _check_nesting(text: str) -> None:
    if text.count("[") + text.count("{") > MAX_NESTING:
        marks = re.findall(r"[][{}]", _STRING.sub("", text))
        if max(accumulate(1 if mark in "[{" else -1 for mark in marks), default=0) > MAX_NESTING:
            raise _too_deep()


def _too_deep() -> MalformedError:
    return MalformedError(f"values are nested over {MAX_NESTING} deep")
