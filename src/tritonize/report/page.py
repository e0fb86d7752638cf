"""Records as one HTML file that needs no network."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from tritonize.records.measurement import BASELINES, Case, Measurement
from tritonize.records.store import moment
from tritonize.records.timing import COMPILED, EAGER
from tritonize.report import wording
from tritonize.report.contests import Contest, contenders_of, contests_by_device
from tritonize.report.drawing import Look, looks_of
from tritonize.report.figures import MAX_CONTENDERS, Gallery, galleries_of
from tritonize.report.model_tables import out_of, replies_of, tokens
from tritonize.report.models import LEGEND as MODELS_LEGEND
from tritonize.report.models import ModelComparison, models_on
from tritonize.report.ranking import Place, ranking_of
from tritonize.report.summary import LEGEND, Standing, failures_of, standings_of
from tritonize.report.templating import rendered

MAX_DRAWN_DEVICES = 4
_COLOURED_CHARACTERS = 600_000
"""Colouring takes seconds a megabyte, and makes an element of every word."""


@dataclass(frozen=True)
class _Device:
    name: str
    timed: bool
    standings: list[Standing]
    models: ModelComparison | None
    looks: dict[str, Look]
    galleries: list[Gallery]
    omitted: str
    """What the charts leave out."""
    rankings: list[tuple[Case, list[Place]]]


@dataclass(frozen=True)
class _Source:
    number: int
    users: list[Measurement]
    lines: int
    code: str


def render_page(measurements: Sequence[Measurement]) -> str:
    """Pass every record: the page shows the newest of each case, device and contender."""
    by_device = contests_by_device(measurements)
    shown = [e.record for own in by_device.values() for c in own for e in c.entries.values()]
    dates = sorted({moment(record).date().isoformat() for record in shown} - {"0001-01-01"})
    return rendered(
        "page.html",
        [failures_of, out_of, replies_of, tokens],
        devices=[_device(index, *item) for index, item in enumerate(by_device.items())],
        problems=list(dict.fromkeys(record.case.problem for record in shown)),
        records=len(shown),
        superseded=len(measurements) - len(shown),
        dates=list(dict.fromkeys(dates[:1] + dates[-1:])),
        troubled=[record for record in shown if _is_troubled(record)],
        notes=_notes(shown),
        setups=_setups(shown),
        sources=_sources(shown),
        legend=LEGEND,
        models_legend=MODELS_LEGEND,
    )


def _device(index: int, name: str, contests: list[Contest]) -> _Device:
    order = {
        problem: n for n, problem in enumerate(dict.fromkeys(c.case.problem for c in contests))
    }
    contests = sorted(contests, key=lambda c: (order[c.case.problem], c.case.elements))
    kind = next(iter(contests[0].entries.values())).record.machine.kind
    present = contenders_of(contests)
    names = list(dict.fromkeys([EAGER, COMPILED, *present])) if kind != "none" else present
    looks = looks_of(names)
    # Where every problem has a candidate of its own name, the others are not missing from it.
    expected = names if len(names) <= MAX_CONTENDERS else [n for n in names if n in BASELINES]
    galleries, omitted = [], ""
    if kind != "none" and index >= MAX_DRAWN_DEVICES:
        omitted = f"Only the first {MAX_DRAWN_DEVICES} devices of a page have charts."
    elif kind != "none":
        galleries = galleries_of(contests, looks, kind == "cpu", f"device-{index}")
        if len(names) > MAX_CONTENDERS:
            omitted = f"The charts show the first {MAX_CONTENDERS} of {len(names):,} contenders."
    return _Device(
        name=name,
        timed=kind != "none",
        standings=standings_of(name, contests),
        models=models_on(name, contests),
        looks=looks,
        galleries=galleries,
        omitted=omitted,
        rankings=[(contest.case, ranking_of(contest, expected)) for contest in contests],
    )


def _is_troubled(record: Measurement) -> bool:
    if record.checked in ("wrong", "unverifiable") or record.flags or record.unanswered:
        return True
    if record.machine.kind == "none" and record.checked in ("correct", "baseline"):
        return False
    return wording.absence(record) is not None


def _notes(records: Sequence[Measurement]) -> dict[str, list[str]]:
    """Each note once, with the problems that it concerns."""
    problems: dict[str, dict[str, None]] = defaultdict(dict)
    for record in records:
        uncounted = record.roofline.costs.uncounted if record.roofline else []
        omission = [f"The roofline leaves out the FLOPs of {', '.join(uncounted)}."]
        for note in record.notes + omission * bool(uncounted):
            problems[note][record.case.problem] = None
    return {note: list(own) for note, own in problems.items()}


def _setups(records: Sequence[Measurement]) -> list[list[Measurement]]:
    """The records, in groups of one machine and one set of precision flags."""
    groups: dict[str, list[Measurement]] = defaultdict(list)
    for record in records:
        setup = [record.machine.model_dump(), record.precision]
        groups[json.dumps(setup, sort_keys=True)].append(record)
    return list(groups.values())


def _sources(records: Sequence[Measurement]) -> dict[str, _Source]:
    users: dict[str, list[Measurement]] = defaultdict(list)
    for record in records:
        if record.source:
            users[record.source].append(record)
    lexer, formatter = PythonLexer(stripnl=False), HtmlFormatter(nowrap=True)
    sources, characters = {}, 0
    for number, (text, own) in enumerate(users.items(), 1):
        characters += len(text)
        code = wording.printable(text)
        if characters <= _COLOURED_CHARACTERS:
            code = Markup(highlight(code, lexer, formatter))
        sources[text] = _Source(number, own, len(text.splitlines()), code)
    return sources
