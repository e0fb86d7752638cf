"""A diagnosis as one HTML file that needs no network."""

from collections import defaultdict
from collections.abc import Sequence

from tritonize.records.diagnosis import Change, Diagnosis, KernelSummary
from tritonize.report import diagnosis_pictures as pictures
from tritonize.report import diagnosis_wording as say
from tritonize.report.templating import rendered

MAX_KERNELS = 200
MAX_PICTURES = 24
"""Of each kind. The page says how many it leaves out."""
MAX_ROOFLINES = 4

_FILTERS = (
    say.advice_of,
    say.brief_name,
    say.duration,
    say.figure,
    say.file_name,
    say.kernel_time,
    say.listed,
    say.movement,
    say.saving,
    say.verdict,
    pictures.cache_lines,
    pictures.extent,
    pictures.lane_colour,
    pictures.largest,
    pictures.outline,
)


def render_diagnosis(found: Diagnosis) -> str:
    kernels = list(enumerate(say.slowest_first(found)[:MAX_KERNELS], 1))
    rules: dict[str, dict[str, None]] = defaultdict(dict)
    for finding in found.findings:
        rules[finding.subject][finding.rule] = None
    rooflines, unplaced = _rooflines(kernels, set(rules))
    parts = (part for timeline in found.timelines for part in timeline.breakdown_us)
    return rendered(
        "diagnosis.html",
        _FILTERS,
        found=found,
        headline=say.headline(found),
        several=len(found.sources) > 1,
        gaps=say.gaps_of(found),
        kernels=kernels,
        rules=dict(rules),
        rooflines=rooflines,
        unplaced=unplaced,
        moving=[(number, kernel) for number, kernel in kernels if kernel.traffic_bytes],
        accesses=sorted(found.accesses, key=lambda a: (round(a.sector_use, 2), -a.moved_bytes)),
        colours=pictures.colours_of(parts),
        scales=_scales(found.changes or []),
        most=MAX_PICTURES,
        most_lines=pictures.MAX_LINES,
    )


def _scales(changes: Sequence[Change]) -> dict[str, float]:
    """The bars of one kind of change share a scale."""
    scales: dict[str, float] = defaultdict(float)
    for change in changes:
        scales[change.kind] = max(scales[change.kind], change.before_us or 0, change.after_us or 0)
    return scales


def _rooflines(
    kernels: Sequence[tuple[int, KernelSummary]], faulted: set[str]
) -> tuple[list[tuple[str, str, list[pictures.Point]]], dict[str, list[str]]]:
    """A chart for each profile, since GPUs differ; and the kernels in none, by the reason."""
    points: dict[str, list[pictures.Point]] = defaultdict(list)
    unplaced: dict[str, list[str]] = defaultdict(list)
    for number, kernel in kernels:
        point = pictures.point_of(kernel, number, kernel.name in faulted)
        if isinstance(point, str):
            unplaced[point].append(kernel.name)
        elif kernel.file in points or len(points) < MAX_ROOFLINES:
            points[kernel.file].append(point)
        else:
            unplaced[f"only {MAX_ROOFLINES} profiles are drawn"].append(kernel.name)
    if not points:
        return [], dict(unplaced)
    from tritonize.report.diagnosis_roofline import roofline_svg  # late: matplotlib is slow

    charts = [
        (file, roofline_svg(own, f"roofline-{index}"), own)
        for index, (file, own) in enumerate(points.items())
    ]
    return charts, dict(unplaced)
