"""The result of `port`: one table that fits the terminal, and under each kernel what to do."""

import collections
import textwrap
from collections.abc import Iterable, Iterator, Mapping

from rich.console import RenderableType
from rich.text import Text

from tritonize.records.figures import counted, percent
from tritonize.records.porting import PortedKernel, Porting, Setting
from tritonize.report.wording import printable

_WIDTH = 80
_TABLE_WIDTH = 72
"""Below this, rows become sentences."""
_ROW = "  {:<7} {:<5} {:>4} {:>5} {:>7} {:>5} {:<9} {:>4}  {}"
_HEADER = ("target", "fits", "regs", "spill", "shared", "occ.", "limiter", "load", "matrix, copy")
_FACTS = (
    *("{} regs", "{} bytes spilled", "{} bytes shared", "occupancy {}", "limited by {}"),
    *("{}-bit loads", "uses {}"),
)
_MOST_SKIPPED = 6
_DEFAULT_STAGES = {True: 3, False: 2}
"""On NVIDIA, and on AMD. That difference is not worth a line."""

Section = dict[str, list[PortedKernel]]
"""One launch: for each target, its configurations."""


def porting_report(
    record: Porting, every_config: bool = False, width: int = _WIDTH
) -> Iterator[RenderableType]:
    width = min(width, _WIDTH)
    yield from _lines(_verdict(record), width, style="bold green" if record.fits else "bold red")
    sections = _sections(record, every_config)
    if sections:
        yield ""
    if sections and width >= _TABLE_WIDTH:
        yield Text(_ROW.format(*_HEADER), "bold")
    firsts = [next(iter(section.values()))[0] for section in sections]
    for section, first in zip(sections, firsts, strict=True):
        yield from _section(section, _distinction(first, firsts), width)
        yield ""
    results = record.targets
    remarks = [(result.target, result.error) for result in results if result.error]
    remarks += [(result.target, note) for result in results for note in result.notes]
    for remark in _by_target(remarks, len(results)):
        yield from _lines(remark, width)
    if record.never_launched:
        names = ", ".join(record.never_launched)
        yield from _lines(f"Not launched by these inputs, so not compiled: {names}.", width)
    yield from _lines(
        f"Compiled only, with Triton {record.triton_version}: nothing was run, checked or timed.",
        width,
        style="bold",
    )
    if record.bundle:
        yield ""
        yield from (Text(line) for line in textwrap.wrap(printable(str(record.bundle)), width))


def _verdict(record: Porting) -> str:
    failing = [result.target for result in record.targets if not result.fits]
    fitting = [result.target for result in record.targets if result.fits]
    if not failing:
        return f"{record.file} fits {', '.join(fitting)}."
    rest = f" It fits {', '.join(fitting)}." if fitting else ""
    return f"{record.file} does not fit {', '.join(failing)}.{rest}"


def _sections(record: Porting, every_config: bool) -> list[Section]:
    """The n-th launch of a kernel on one target stands beside its n-th on the others."""
    sections: dict[object, Section] = {}
    for result in record.targets:
        launches: dict[object, list[PortedKernel]] = {}
        for position, kernel in enumerate(result.kernels):
            alone = every_config or kernel.tuning is None
            launches.setdefault(position if alone else (kernel.tuning,), []).append(kernel)
        seen: collections.Counter[object] = collections.Counter()
        for choices in launches.values():
            name = (choices[0].name, choices[0].case, choices[0].phase)
            seen[name] += 1
            sections.setdefault((name, seen[name]), {})[result.target] = choices
    return list(sections.values())


def _distinction(kernel: PortedKernel, kernels: list[PortedKernel]) -> str:
    """What tells it from the other launches that would have the same heading."""
    twins = [
        other
        for other in kernels
        if (other.name, other.case, other.config) == (kernel.name, kernel.case, kernel.config)
    ]
    if any(twin.dtypes != kernel.dtypes for twin in twins):
        return " ".join(kernel.dtypes)
    shared = _common(twin.arguments for twin in twins)
    return _settings({name: n for name, n in kernel.arguments.items() if name not in shared})


def _section(section: Section, distinction: str, width: int) -> Iterator[RenderableType]:
    kernels = [kernel for choices in section.values() for kernel in choices]
    first, is_tuned = kernels[0], any(len(choices) > 1 for choices in section.values())
    told = _common(kernel.config for kernel in kernels)
    common = dict(told)
    if all(
        kernel.config.get("num_stages") == _DEFAULT_STAGES[target.startswith("sm_")]
        for target, choices in section.items()
        for kernel in choices
    ):
        told["num_stages"] = None

    def own(kernel: PortedKernel) -> str:
        return _settings({name: v for name, v in kernel.config.items() if name not in told})

    labels = [
        first.case,
        distinction,
        {"import": "at import", "backward": "backward"}.get(first.phase),
    ]
    label = ", ".join(filter(None, [*labels, "autotuned" * is_tuned]))
    heading = f"{first.name}{f' ({label})' * bool(label)} {_settings(common)}"
    for line in _lines(heading, width):
        line.highlight_words([first.name], "bold")
        yield line
    shown = {target: _representative(choices) for target, choices in section.items()}
    for target, choices in section.items():
        yield from _row(target, shown[target], choices, width)

    lead = "shown is" if is_tuned else "with"
    settings = [(target, f"{lead} {own(k)}") for target, k in shown.items() if own(k)]
    remarks = [("", remark) for remark in _by_target(settings, len(section))]
    failures = [
        (target, text)
        for target, kernel in shown.items()
        if not (kernel.fits or kernel.skipped)
        for text in _failure(kernel, target)
    ]
    remarks += [("red", remark) for remark in _by_target(failures)]
    flags = [(target, flag.detail) for target, kernel in shown.items() for flag in kernel.flags]
    remarks += [("yellow", remark) for remark in _by_target(flags, len(section))]
    skipped = _by_target(
        (target, f"the autotuner skips {own(kernel) or 'it'} ({kernel.misfits[0].kind})")
        for target, choices in section.items()
        for kernel in choices
        if kernel.skipped
    )
    remarks += [("", remark) for remark in skipped[:_MOST_SKIPPED]]
    if len(skipped) > _MOST_SKIPPED:
        remarks.append(("", f"and {len(skipped) - _MOST_SKIPPED} more: see them with --configs"))
    for style, remark in remarks:
        yield from _lines(remark, width, "  - ", style)


def _common(configs: Iterable[Mapping[str, Setting]]) -> dict[str, Setting]:
    first, *others = configs
    return {k: v for k, v in first.items() if all((k, v) in other.items() for other in others)}


def _representative(choices: list[PortedKernel]) -> PortedKernel:
    """One that stops the launch; else the largest that fits, since only timing can choose."""
    if failing := [kernel for kernel in choices if not (kernel.fits or kernel.skipped)]:
        return max(failing, key=lambda kernel: kernel.searched)
    return max(choices, key=lambda kernel: (kernel.fits, kernel.shared_bytes, kernel.registers))


def _row(
    target: str, kernel: PortedKernel, choices: list[PortedKernel], width: int
) -> Iterator[Text]:
    verdict = "yes" if kernel.fits else "skip" if kernel.skipped else "NO"
    if kernel.fits and len(choices) > 1:
        verdict = f"{sum(choice.fits for choice in choices)}/{len(choices)}"
    style = "red" if verdict == "NO" else ""
    if not kernel.threads:
        yield Text(f"  {target:<7} {verdict:<5} {kernel.misfits[0].kind}", style)
        return
    shared = kernel.shared_bytes
    cells = (
        kernel.registers,
        kernel.spill_bytes,
        f"{round(shared / 1024, 1):g}K" if shared >= 1024 else shared,
        percent(kernel.occupancy),
        kernel.limiters[0],
        kernel.load_bits or "-",
        ", ".join(kernel.matrix_instructions + kernel.copy_instructions) or "-",
    )
    if width >= _TABLE_WIDTH:
        yield Text(_ROW.format(target, verdict, *cells), style)
        return
    facts = (words.format(cell) for words, cell in zip(_FACTS, cells, strict=True) if cell != "-")
    yield from _lines(f"{target} {verdict}: {', '.join(facts)}", width, "  ", style)


def _failure(kernel: PortedKernel, target: str) -> Iterator[str]:
    """It does not name the target, so that targets that fail alike share a line."""
    for misfit in kernel.misfits:
        if misfit.needed is None:
            yield f"{misfit.kind}: {misfit.detail}"
        else:
            yield misfit.detail.replace(f"{target} allows", "the limit is")
    if near := kernel.nearest:
        spills = f", spills {near.spill_bytes:,} bytes" * bool(near.spill_bytes)
        grid = (
            ", grid {} x {} x {}".format(*near.grid) * (near.grid != kernel.grid)
            if near.grid
            else ""
        )
        stale = "; work out the grid from the new size" * (near.grid is None)
        yield (
            f"nearest that fits: {_settings(near.changes)} "
            f"({near.shared_bytes:,} bytes shared{spills}{grid}){stale}"
        )
    elif kernel.searched:
        yield f"none of {counted(kernel.searched, 'nearby configuration')} fits"


def _by_target(remarks: Iterable[tuple[str, str]], everywhere: int = 0) -> list[str]:
    """Each remark once, after its targets, unless they are `everywhere` in number."""
    targets: dict[str, dict[str, None]] = {}
    for target, remark in remarks:
        targets.setdefault(remark, {})[target] = None
    return [
        remark if len(names) == everywhere else f"{', '.join(names)}: {remark}"
        for remark, names in targets.items()
    ]


def _settings(config: Mapping[str, Setting]) -> str:
    return " ".join(f"{name}={value}" for name, value in config.items())


def _lines(text: str, width: int, bullet: str = "", style: str = "") -> Iterator[Text]:
    for paragraph in printable(text).splitlines():
        lines = textwrap.wrap(
            paragraph,
            width,
            initial_indent=bullet,
            subsequent_indent="    ",
            break_long_words=False,
            break_on_hyphens=False,
        )
        yield from (Text(line, style) for line in lines)
