"""Identifiers for generated code."""

import builtins
import keyword
import re
import unicodedata
from collections.abc import Iterable

# Beside the modules: names that linters reject, since they look like digits.
_RESERVED = {"torch", "triton", "tl", "math", "libdevice", "self", "l", "O", "I"}


class Names:
    """Hands out identifiers that differ from each other and from those already taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = {*taken, *_RESERVED, *keyword.kwlist, *vars(builtins)} - {"input"}
        self._counts: dict[str, int] = {}

    def fresh(self, wish: str) -> str:
        # Triton puts a kernel's names into PTX, which is ASCII.
        plain = unicodedata.normalize("NFKD", wish).encode("ascii", "ignore").decode()
        stem = re.sub(r"\W+", "_", plain).strip("_") or "value"
        name = stem = f"item_{stem}" if stem[0].isdigit() else stem
        count = self._counts.get(stem, 1)
        while name in self.taken:
            count += 1
            name = f"{stem}{'_' * stem[-1].isdigit()}{count}"
        self._counts[stem] = count
        self.taken.add(name)
        return name
