"""Figures in evidence, as a person would write them."""


def count(value: float) -> str:
    for scale, suffix in ((1e9, "G"), (1e6, "M")):
        if value >= scale:
            return f"{value / scale:.1f}{suffix}"
    return f"{value:,.0f}"


def size(nbytes: float) -> str:
    for scale, unit in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if nbytes >= scale:
            return f"{nbytes / scale:,.1f} {unit}"
    return f"{nbytes:.0f} bytes"


def percent(share: float) -> str:
    return f"{share:.1%}" if 0 < share < 0.01 else f"{share:.0%}"


def duration(us: float | None) -> str:
    if us is None:
        return "-"
    for unit, scale in (("us", 1), ("ms", 1e3), ("s", 1e6)):
        if abs(us) < 999.5 * scale:
            return f"{us / scale:.3g} {unit}"
    return f"{us / 1e6:,.0f} s"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
