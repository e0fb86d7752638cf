"""Figures in a report or in evidence, as a person would write them."""

import math


def count(value: float) -> str:
    for scale, suffix in ((1e9, "G"), (1e6, "M")):
        if value >= scale:
            return f"{value / scale:.1f}{suffix}"
    return f"{value:,.0f}"


def percent(share: float | None) -> str:
    """It never rounds to all or to none."""
    if share is None or not math.isfinite(share):
        return "-"
    if 0 < share <= 0.005:
        return "<1%"
    return "99%" if 0.995 <= share < 1 else f"{share:.0%}"


def byte_size(count: float) -> str:
    for unit in ("B", "KB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} GB"


def duration(us: float | None) -> str:
    if us is None:
        return "-"
    for unit, scale in (("us", 1), ("ms", 1e3), ("s", 1e6)):
        if abs(us) < 999.5 * scale:
            return f"{us / scale:.3g} {unit}"
    return f"{us / 1e6:,.0f} s"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
