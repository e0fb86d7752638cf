"""fast_p and geometric means, of one candidate against one baseline."""

from statistics import geometric_mean

from tritonize.records.timing import Record
from tritonize.report.contests import Entry, Ratio


class Against(Record):
    """One candidate against one baseline. Figures are of device time unless they say wall."""

    baseline: str
    fast_1: float
    """The share of all problems that are correct, and faster by more than the noise."""
    fast_1_2: float
    geomean: float | None
    compared: int
    """How many problems `geomean` covers: `wins`, `ties` and `losses` together."""
    wins: int
    ties: int
    losses: int
    wall_geomean: float | None
    wall_compared: int


def against(baseline: str, correct: list[Entry], problems: int) -> Against:
    ratios = [ratio for entry in correct if (ratio := entry.speedup(baseline))]
    walls = [ratio for entry in correct if (ratio := entry.speedup(baseline, "wall"))]
    wins = [ratio for ratio in ratios if ratio.outcome == "faster"]
    return Against(
        baseline=baseline,
        fast_1=len(wins) / problems,
        fast_1_2=sum(ratio.value > 1.2 for ratio in wins) / problems,
        geomean=_mean(ratios),
        compared=len(ratios),
        wins=len(wins),
        ties=sum(ratio.outcome == "tie" for ratio in ratios),
        losses=sum(ratio.outcome == "slower" for ratio in ratios),
        wall_geomean=_mean(walls),
        wall_compared=len(walls),
    )


def _mean(ratios: list[Ratio]) -> float | None:
    return geometric_mean(ratio.value for ratio in ratios) if ratios else None
