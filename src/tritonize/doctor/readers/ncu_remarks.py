"""The figures in Nsight Compute's own advice, for pages that leave out the metrics behind it.

Its rules print numbers the same way in every locale.
"""

import re

from tritonize.doctor.readers.ncu_metrics import SECTOR_USE, SECTORS, SHARED, STALL
from tritonize.targets import SECTOR_BYTES

_N = r"([0-9]{1,20}(?:\.[0-9]{1,9})?)"
_OPS = {"loads": "ld", "stores": "st"}
_PIPE = "sm__pipe_{}_cycles_active.avg.pct_of_peak_sustained_elapsed"

_PLAIN = {
    STALL.format("long_scoreboard"): (
        rf"spends {_N} cycles being stalled waiting for a scoreboard dependency on an? L1TEX"
    ),
    STALL.format("lg_throttle"): (
        rf"spends {_N} cycles being stalled waiting for the (?:L1 instruction queue for )?local"
    ),
    "launch__sm_count": rf"less than the GPU's {_N} multiprocessors",
    _PIPE.format("fma"): rf"\bFMA is the highest-utilized pipeline \({_N}%",
    _PIPE.format(
        "tensor"
    ): rf"\b(?:Tensor|TC)[ (\w)]{{0,16}} is the highest-utilized pipeline \({_N}%",
    **{
        SECTOR_USE.format(op): rf"pattern for global {kind} [^.]{{0,40}}\. On average, only {_N} of"
        for kind, op in _OPS.items()
    },
}
_EXCESS = {
    SECTORS: rf"{_N} excessive sectors \([0-9]+% of the total {_N} sectors",
    SHARED: rf"{_N} excessive wavefronts \([0-9]+% of the total {_N} wavefronts",
}
# Until 2021, one remark for each instruction.
_EXPECTED = {
    SECTORS: rf"Uncoalesced global access, expected {_N} \w+, got {_N}",
    SHARED: rf"Uncoalesced shared access, expected {_N} \w+, got {_N}",
}
_CONFLICTS = rf"{_N} bank conflicts, which represent [0-9.]+% of the overall {_N} wavefronts"
_LOCAL = re.compile(r"access pattern for local (loads|stores)")

# A section whose rule would have spoken.
_JUDGED = {
    "Source Counters": ("uncoalesced", "bank-conflicts"),
    "Warp State Statistics": ("memory-latency",),
}


def remarked(text: str, sections: set[str], dram_bytes: float) -> dict[str, float]:
    """Metrics by name, from one launch's remarks with their white space collapsed."""
    values = {
        name: float(match[1]) for name, form in _PLAIN.items() if (match := re.search(form, text))
    }
    for name in (SECTORS, SHARED):
        if match := re.search(_EXCESS[name], text):
            excess, total = map(float, match.groups())
        elif pairs := re.findall(_EXPECTED[name], text):
            total = sum(float(got) for _, got in pairs)
            excess = total - sum(float(expected) for expected, _ in pairs)
            # The instructions that are fine go unlisted, but what DRAM moved was asked for.
            total = max(total, dram_bytes / SECTOR_BYTES) if name == SECTORS else total
        elif "Source Counters" in sections:
            continue
        elif name == SHARED and (pairs := re.findall(_CONFLICTS, text)):
            excess, total = (sum(map(float, column)) for column in zip(*pairs, strict=True))
        else:
            continue
        values |= {name: total, f"{name}_ideal": max(total - excess, 0.0)}
    if "Source Counters" in sections and SECTORS not in values:
        # No sector is in excess, so few bytes a sector are a broadcast and no fault.
        for op in _OPS.values():
            values.pop(SECTOR_USE.format(op), None)
    return values


def mentions_local_memory(text: str) -> bool:
    return bool(_LOCAL.search(text))


def judged(sections: set[str]) -> frozenset[str]:
    return frozenset(rule for title in sections for rule in _JUDGED.get(title, ()))
