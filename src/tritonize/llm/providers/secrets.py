"""Keeping keys and passwords out of all that is shown or stored, whoever repeats them."""

import base64
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self
from urllib.parse import quote, unquote

from tritonize.llm.model import Message, Prompt

HIDDEN = "REDACTED"

_NAME = r"(?:key|token|secret|password|passwd|pass|pwd|auth|authorization|credentials?|sig)"
_VALUE = r"""(?:'([^']+)'|"([^"]+)"|([^\s'"&;|]+))"""
# Narrower than what workers are denied: OPENAI_MODEL or a key file's path must stay readable.
_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|_PASS|_PAT)(_?\d+)?$", re.I)
_USER_INFO = re.compile(r"://([^/\s'\"]+)@")
_KEY_SHAPE = re.compile(r"\b(?:sk-|gh[pousr]_|hf_(?=[A-Za-z0-9]{30}))[\w-]{16,}")
_LABELLED = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?:^|\s)-[\w-]*{_NAME}\s+{_VALUE}",
        rf"""{_NAME}["']?(?:=|:\s*(?!\s|bearer\b|basic\b)){_VALUE}""",
        rf"\b(?:bearer|basic)\s+{_VALUE}",
        rf"""(?:^|\s)(?:-u|--user)[\s=]*["']?[^\s:]+:{_VALUE}""",
        rf"\bsshpass\s+-p\s*{_VALUE}",
    )
]


@dataclass(frozen=True, repr=False)
class Secrets:
    values: tuple[str, ...]
    """Longest first, so that one which holds another goes whole."""

    @classmethod
    def around(cls, keys: Iterable[str] = (), texts: Iterable[str] = ()) -> Self:
        """`keys`, those written in `texts` (URLs, command lines), and the environment's."""
        found = {*keys, *(value for text in texts for value in _written_in(text))}
        found |= set(filter(_is_distinctive, _in_environment()))
        forms = {form for value in found if value for form in _forms(value)}
        return cls(tuple(sorted(forms, key=lambda form: (-len(form), form))))

    def hide(self, text: str) -> str:
        """For prompts and replies. A local server's key may be "x", which code must keep."""
        for value in filter(_is_distinctive, self.values):
            text = text.replace(value, HIDDEN)
        # JSON can carry half a surrogate pair, which no file or terminal takes.
        return text.encode(errors="replace").decode()

    def hide_in(self, prompt: Prompt) -> Prompt:
        messages = [Message(turn.role, self.hide(turn.text)) for turn in prompt.messages]
        return replace(prompt, system=self.hide(prompt.system), messages=messages)

    def quote(self, text: str) -> str:
        """For messages: one printable line, without even a short secret. Shorten it afterwards."""
        text = _KEY_SHAPE.sub(HIDDEN, _USER_INFO.sub(f"://{HIDDEN}@", self.hide(text)))
        for value in self.values:
            text = re.sub(rf"(?<![^\W_]){re.escape(value)}(?![^\W_])", HIDDEN, text)
        text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)
        return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def _is_distinctive(value: str) -> bool:
    return len(value) >= 8 or (len(value) >= 6 and not value.isalpha() and not value.isdigit())


def _in_environment() -> Iterator[str]:
    for name, value in os.environ.items():
        if _VARIABLE.search(name):
            yield value.strip()
        if name.endswith(("_HEADERS", "_BASE_URL")):
            yield from _written_in(value)
        yield from _passwords(value)
        yield from _KEY_SHAPE.findall(value)


def _passwords(text: str) -> Iterator[str]:
    for info in _USER_INFO.findall(text):
        user, _, password = info.partition(":")
        yield from (password or user, unquote(password or user))
        # An HTTP client sends the pair in this form, and a server may repeat its headers.
        yield base64.b64encode(os.fsencode(f"{unquote(user)}:{unquote(password)}")).decode()


def _written_in(text: str) -> Iterator[str]:
    yield from _passwords(text)
    yield from _KEY_SHAPE.findall(text)
    for pattern in _LABELLED:
        for found in pattern.finditer(text):
            value = found[found.lastindex or 0]
            if not value.startswith("$"):
                yield from (value, unquote(value))


def _forms(value: str) -> set[str]:
    return {value, quote(os.fsencode(value), safe=""), json.dumps(value)[1:-1], repr(value)[1:-1]}
