"""Numbers in any locale, and units at any scale.

Most numbers show their own decimal mark. Only the likes of `1,234` and `1.234` need the file's,
which `decimal_mark` learns from the other numbers.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable

# Marks that only ever group digits. U+FFFD is a no-break space that was saved in a code page.
_GROUPING = re.compile("(?<=[0-9])[ '\u2019\u00a0\u202f\u2009\ufffd](?=[0-9]{3}(?![0-9]))")
_NUMBER = re.compile(r"([+-]?)([0-9.,]{1,60})([eE][+-]?[0-9]{1,3})?")
_EITHER = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
# Indian locales group by two, after the first three.
_WHOLE = re.compile(r"[0-9]*|[1-9][0-9]{0,2}(?:[.,][0-9]{2,3})*[.,][0-9]{3}")
_OTHER = {".": ",", ",": "."}

_PREFIXES = {
    **{"n": 1e-9, "u": 1e-6, "\u00b5": 1e-6, "\u03bc": 1e-6, "m": 1e-3, "": 1.0},
    **{"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15},
    **{"Ki": 2.0**10, "Mi": 2.0**20, "Gi": 2.0**30, "Ti": 2.0**40},
}
_BASES = {
    **dict.fromkeys(("s", "sec", "second", "seconds"), "s"),
    **dict.fromkeys(("B", "byte", "bytes"), "byte"),
    **dict.fromkeys(("hz", "Hz"), "hz"),
    **{name: name for name in ("cycle", "inst", "sector", "request")},
}
_UNITS = {
    prefix + spelling: (factor, base)
    for prefix, factor in _PREFIXES.items()
    for spelling, base in _BASES.items()
}


class AmbiguousNumberError(ValueError):
    """Its message suits `opened.refusal`."""

    def __init__(self, text: str) -> None:
        whole, part = re.split("[.,]", text)
        super().__init__(
            f"{text!r} may be {whole}{part} or {whole} and {part} thousandths, and no other "
            "number shows the decimal mark. Export it again with LC_ALL=C."
        )


def decimal_mark(texts: Iterable[str]) -> str | None:
    """The mark that most of these numbers show, or None if none does. Other text is passed over."""
    votes = Counter(
        _shown_mark(match[2]) for text in texts if (match := _NUMBER.fullmatch(_joined(text)))
    )
    if votes["."] == votes[","]:
        return None
    return "." if votes["."] > votes[","] else ","


def parse_number(text: str, decimal: str | None = None, whole: bool = False) -> float | None:
    """None for what is no finite number, such as `n/a`.

    `decimal` is the file's mark, and `whole` says that this is a count. Raises
    AmbiguousNumberError where the value depends on a mark that is not known.
    """
    match = _NUMBER.fullmatch(_joined(text))
    if not match:
        return None
    sign, digits, exponent = match.groups("")
    if _EITHER.fullmatch(digits):
        if exponent or _GROUPING.search(text):
            decimal = digits[-4]
        elif decimal is None and whole:
            decimal = _OTHER[digits[-4]]
        elif decimal is None:
            raise AmbiguousNumberError(text.strip())
    else:
        decimal = _shown_mark(digits)
    before, _, after = digits.partition(decimal or ".")
    if not (before or after) or not _WHOLE.fullmatch(before) or not (after or "0").isdigit():
        return None
    value = float(f"{sign}{re.sub('[.,]', '', before) or 0}.{after}{exponent}")
    return value if math.isfinite(value) else None


def base_unit(unit: str) -> tuple[float, str]:
    """The factor to a plain unit, and that unit: `Gbyte/s` gives (1e9, "byte/s").

    Times become "s" and sizes "byte". Prefixes are decimal but for `Ki`, `Mi` and the like.
    An unknown unit comes back as it is.
    """
    above, _, below = (part.strip() for part in unit.partition("/"))
    factor, base = _UNITS.get(above, (1.0, above))
    if not below:
        return factor, base
    divisor, per = _UNITS.get(below, (1.0, below))
    return factor / divisor, f"{base}/{per}"


def _joined(text: str) -> str:
    return _GROUPING.sub("", text.strip())


def _shown_mark(digits: str) -> str | None:
    last = max(digits.rfind("."), digits.rfind(","))
    if last < 0 or _EITHER.fullmatch(digits):
        return None
    mark = digits[last]
    return _OTHER[mark] if digits.count(mark) > 1 else mark
