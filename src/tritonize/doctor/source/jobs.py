"""The worker's side: record a file's launches, then compile and trace each in a fork."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from tritonize.compat.triton_binaries import unwrapped
from tritonize.compat.triton_compiled import stages_of
from tritonize.compat.triton_tracing import definition
from tritonize.cores import core_count
from tritonize.doctor.source import sampling
from tritonize.doctor.source.chips import Chip
from tritonize.doctor.source.choosing import Group, fastest, groups_of
from tritonize.doctor.source.lowered import Operation, local_array_bytes, operations_in
from tritonize.doctor.source.memory import Memory
from tritonize.doctor.source.reuse import Caches
from tritonize.doctor.source.study import Studies, Study
from tritonize.doctor.source.tracing import Tracer
from tritonize.doctor.source.work import site_at, work_of
from tritonize.errors import InputError
from tritonize.launches.capture import Captured
from tritonize.launches.pretend import pretending
from tritonize.port.assess import described
from tritonize.port.building import Builder, Built
from tritonize.port.forking import Crash, Pool
from tritonize.port.jobs import RECORD_SECONDS, warm_up
from tritonize.port.occupancy import block_limits
from tritonize.port.recording import TooLargeError, record
from tritonize.problem.errors import shown
from tritonize.problem.spec import ProblemSpec

_TRACE_SECONDS = 30
_VALUES_SECONDS = 120
_VALUES_BYTES = 1 << 30
_WORK = 12_000
"""For the samples of all launches together: about a second."""
_LEAST_WORK = 1_500

Storages = frozenset[torch.UntypedStorage]


@dataclass(frozen=True)
class _Bench:
    chip: Chip
    pool: Pool


def study_file(spec: ProblemSpec, chip: Chip) -> Studies:
    """The file runs only in forks, so a worker can take one file after another."""
    warm_up()
    with contextlib.closing(Pool(core_count(), fork=True)) as pool:
        bench = _Bench(chip, pool)
        ((studies, printed),) = pool.map([functools.partial(_first_look, spec, bench)])
        if isinstance(studies, Crash):
            last = (
                f" Its last words: {printed.strip().splitlines()[-1][-300:]}"
                if printed.strip()
                else ""
            )
            raise InputError(f"{shown(spec.path or '')}: its process {studies.cause}.{last}")
        if any(study.wants_values for study in studies.launches):
            ((again, _),) = pool.map([functools.partial(_second_look, spec, bench, studies)])
            studies = studies if isinstance(again, Crash) else again
    return studies


def _first_look(spec: ProblemSpec, bench: _Bench) -> Studies:
    """On tensors with no storage, where the launcher allows."""
    target, file = bench.chip.target, shown(spec.path or "")
    with pretending(target):
        with bench.pool.limited(RECORD_SECONDS):
            recording = record(spec, target, lambda: None, lambda captured: None)
        groups = groups_of(recording.launches)
        if not groups:
            raise InputError(
                f"{file}: {recording.subject} launches no Triton kernel with these inputs. "
                f"Name the function that does, as {file}:NAME, or give other inputs."
            )
        launches, misfits = _best_of_each(groups, bench)
        if not launches:
            raise InputError(f"{file}: {misfits[0]} `tritonize port` says more.")
        storages = (x for group in groups for x in _storages(group.tried[0], None))
        if all(storage.device.type == "cpu" for storage in storages):
            launches = _with_values(launches, groups, bench)
    return Studies(launches, [*recording.notes, *misfits])


def _best_of_each(groups: list[Group], bench: _Bench) -> tuple[list[Study], list[str]]:
    """Also why the launches that have no study cannot run."""
    target = bench.chip.target
    built = iter(Builder(target, bench.pool).build([c for group in groups for c in group.tried]))
    choices = [[next(built) for _ in group.tried] for group in groups]
    fitting = [each for some in choices for each in some if not each.misfits]
    studied = dict(zip(fitting, _study_all(dict.fromkeys(fitting), bench), strict=True))
    launches, misfits = [], []
    for group, some in zip(groups, choices, strict=True):
        found = [group.labelled(studied[each], each.captured) for each in some if each in studied]
        if found:
            launches.append(fastest(found, bench.chip))
        else:
            name, why = group.tried[0].launch.name, some[0].misfits[0].detail
            misfits.append(f"{name} cannot run on {target.name}: {why.rstrip('.')}.")
    return launches, misfits


def _second_look(spec: ProblemSpec, bench: _Bench, studies: Studies) -> Studies:
    target = bench.chip.target
    with pretending(target):
        try:
            with bench.pool.limited(_VALUES_SECONDS):
                recording = record(spec, target, lambda: None, lambda _: None, _VALUES_BYTES)
        except (InputError, TooLargeError):
            return studies
        launches = _with_values(studies.launches, groups_of(recording.launches), bench)
    return replace(studies, launches=launches)


def _with_values(studies: list[Study], groups: list[Group], bench: _Bench) -> list[Study]:
    """Study again the launches whose addresses depend on data. The groups' tensors hold it."""
    builder = Builder(bench.chip.target, bench.pool)
    written = {study.compiled.name: study.written for study in studies}
    wanting = {index: study for index, study in enumerate(studies) if study.wants_values}
    places: list[tuple[int, Group]] = []
    again: dict[Built, Storages | None] = {}
    unknown: Storages = frozenset()
    for group in groups:
        for index, study in wanting.items():
            if captured := group.made_as(study):
                places.append((index, group))
                again[builder.build([captured])[0]] = unknown
                del wanting[index]
                break
        first = group.tried[0]
        unknown |= frozenset(_storages(first, written.get(first.launch.name)))
    found = list(studies)
    for (index, group), built, study in zip(places, again, _study_all(again, bench), strict=True):
        found[index] = replace(group.labelled(study, built.captured), wants_values=False)
    return found


def _storages(captured: Captured, names: frozenset[str] | None) -> Iterator[torch.UntypedStorage]:
    for name, value in captured.launch.arguments.items():
        for item in value if isinstance(value, tuple) else (value,):
            tensor = unwrapped(item.base if hasattr(item, "block_shape") else item)
            if isinstance(tensor, torch.Tensor) and (names is None or name in names):
                yield tensor.untyped_storage()


def _study_all(built: Mapping[Built, Storages | None], bench: _Bench) -> list[Study]:
    """Each comes with the memory whose values are not known; None for all of it."""
    work = max(_WORK // max(len(built), 1), _LEAST_WORK)
    works = [functools.partial(_study, each, bench, built[each], work) for each in built]
    outcomes = bench.pool.map(works)
    return [
        _untraced(_compiled(each, bench.chip), f"it {outcome.cause}")
        if isinstance(outcome, Crash)
        else outcome
        for each, (outcome, _) in zip(built, outcomes, strict=True)
    ]


def _compiled(built: Built, chip: Chip) -> Study:
    assert built.binary is not None
    file, line = definition(built.captured.launch.kernel)
    limits = block_limits(built.binary, chip.target)
    compiled = described(built, chip.target)
    given = sum(storage.nbytes() for storage in set(_storages(built.captured, None)))
    return Study(compiled, f"{shown(file)}:{line}", limits, compiled.spill_bytes, given)


def _study(built: Built, bench: _Bench, unknown: Storages | None, work: int) -> Study:
    stages = stages_of(built.captured.specialized(bench.chip.target).compile())
    assembly = stages.assembly
    study = _compiled(built, bench.chip)
    study = replace(study, spill_bytes=max(study.spill_bytes - local_array_bytes(assembly), 0))
    operations = operations_in(stages.gpu_ir, assembly)
    with bench.pool.limited(_TRACE_SECONDS):
        try:
            return _traced(study, built, operations, bench.chip, unknown, work)
        except NotImplementedError as error:
            return _untraced(study, str(error))
        except Exception as error:
            # The zeros that stand in for values may be what it cannot take.
            cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
            return replace(_untraced(study, cause), wants_values=True)


def _traced(
    study: Study,
    built: Built,
    operations: list[Operation],
    chip: Chip,
    unknown: Storages | None,
    work: int,
) -> Study:
    tracer = Tracer(built.captured.launch, Memory(unknown))
    gathered = sampling.dependence(tracer, real=False)
    blind = sampling.dependence(tracer, real=True) if gathered and unknown is not None else gathered
    held = min(study.compiled.blocks_per_sm, math.ceil(study.programs / chip.sms))
    caches = Caches(
        chip.l1_capacity(held * study.compiled.shared_bytes), chip.cache_bytes, chip.sms, held
    )
    sample = sampling.sample(tracer, held * chip.sms, chip.cache_bytes, bool(gathered), work)
    buffers = tracer.memory.buffers
    sites = {site for trace in sample.spread for site in trace.tiles} | gathered.sites
    written = [buffers.get(site.buffer) for site in sites if site.kind != "load"]
    study = replace(
        study,
        wants_values=bool(blind),
        written=frozenset(buffer.name for buffer in written if buffer),
    )
    why = "values that an earlier kernel computes"
    why = why if unknown is not None else "inputs that could not be built on the CPU in 1 GiB"
    if blind.loops:
        return _untraced(study, f"its loops depend on {why}")
    notes: tuple[str, ...] = ()
    if blind:
        lines = ", ".join(sorted({site_at(site.place).location for site in blind.sites}))
        notes = (
            f"{study.compiled.name}: addresses at {lines} were not judged: they depend on {why}.",
        )
    return replace(
        study,
        work=work_of(study, sample, operations, buffers, caches, gathered.sites, blind.sites),
        sampled=sample.programs,
        steps=sample.steps if sample.is_cut else None,
        notes=notes,
    )


def _untraced(study: Study, cause: str) -> Study:
    note = (
        f"{study.compiled.name} has only the compiler's findings, since the interpreter could not "
        f"follow it: {cause.rstrip('.')}."
    )
    return replace(study, notes=(note,))
