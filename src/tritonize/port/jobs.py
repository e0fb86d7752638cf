"""The worker's side of `port`: one copy of the worker for each target."""

import contextlib
import functools
import gc
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import triton

from tritonize.compat import triton_jit
from tritonize.compat.triton_binaries import DoesNotFit
from tritonize.compat.triton_capture import jit_function
from tritonize.cores import core_count
from tritonize.errors import InputError
from tritonize.launches.capture import Captured
from tritonize.launches.pretend import pretending
from tritonize.port.assess import assess
from tritonize.port.building import Builder
from tritonize.port.forking import Crash, Pool
from tritonize.port.recording import Admit, Recording, record
from tritonize.port.sources import reachable
from tritonize.problem.errors import shown
from tritonize.problem.reading import read_source
from tritonize.problem.spec import ProblemSpec
from tritonize.records.porting import PortedTarget, Porting
from tritonize.targets import Target, targets_named

RECORD_SECONDS = 600
_WITNESSES = ("sm_90", "sm_100", "gfx942")
"""A file that fails on these, and on the targets asked for, is taken to fail anywhere."""


@dataclass(frozen=True)
class _Outcome:
    result: PortedTarget
    subject: str = ""
    defined: list[str] = field(default_factory=list)
    reached: set[str] = field(default_factory=set)


@functools.cache
def warm_up() -> None:
    """Do once what each copy of this process would otherwise do for itself."""
    triton_jit.warm_up_compiler()
    torch.randn(2, device="meta").exp()
    gc.freeze()  # A collection in a copy would write to, and so copy, every page of objects.


def port_file(
    specs: Sequence[ProblemSpec], targets: Sequence[Target], search: bool, fork: bool
) -> Porting:
    if triton_jit.interpreting():
        raise InputError(
            "A process that runs Triton's interpreter cannot compile. Unset TRITON_INTERPRET, "
            "or leave isolate=True."
        )
    cores = core_count()
    pool = Pool(min(cores, len(targets)), fork)
    # Targets differ in cost, so the slow ones may take up the cores that the quick ones leave.
    compilers = Pool(min(cores, 2 * cores // pool.width) if fork else 1, fork)
    with contextlib.closing(pool), contextlib.closing(compilers):
        outcomes = _outcomes(specs, targets, search, pool, compilers)
    results = [outcome.result for outcome in outcomes]
    reached = set().union(*(outcome.reached for outcome in outcomes))
    defined = dict.fromkeys(name for outcome in outcomes for name in outcome.defined)
    return Porting(
        file=shown(specs[0].path or ""),
        subject=max(outcome.subject for outcome in outcomes),
        fits=all(result.fits for result in results),
        triton_version=triton.__version__,
        targets=results,
        never_launched=[name for name in defined if name not in reached],
    )


def _outcomes(
    specs: Sequence[ProblemSpec],
    targets: Sequence[Target],
    search: bool,
    pool: Pool,
    compilers: Pool,
) -> list[_Outcome]:
    works = [functools.partial(_port_to, target, specs, compilers, search) for target in targets]
    outcomes = [
        _crashed(target, outcome, printed) if isinstance(outcome, Crash) else outcome
        for target, (outcome, printed) in zip(targets, pool.map(works), strict=True)
    ]
    results = [outcome.result for outcome in outcomes]
    if all(result.error for result in results):
        others = [target for target in targets_named(_WITNESSES) if target not in targets]
        trials = [functools.partial(_records, target, specs, pool) for target in others]
        if not any(recorded is True for recorded, _ in pool.map(trials)):
            raise InputError(results[0].error)
    return outcomes


def _port_to(target: Target, specs: Sequence[ProblemSpec], pool: Pool, search: bool) -> _Outcome:
    with pretending(target):
        try:
            recordings = _recordings(target, specs, pool)
        except InputError as error:
            return _Outcome(PortedTarget(target=target.name, fits=False, error=str(error)))
        builder = Builder(target, pool)
        recordings = _after_fallbacks(recordings, specs, builder)
        launches = [
            (_case(spec) if len(specs) > 1 else "", phase, captured)
            for spec, recording in zip(specs, recordings, strict=True)
            for phase, captured in recording.launches
        ]
        kernels = assess(launches, builder, search)
    notes = list(dict.fromkeys(note for recording in recordings for note in recording.notes))
    if not kernels:
        notes.append("No Triton kernel is launched.")
    fits = all(kernel.fits or kernel.skipped for kernel in kernels)
    # A function may also reach a kernel as an argument.
    named = (
        jit_function(value)
        for *_, captured in launches
        for value in (captured.launch.kernel, *captured.launch.arguments.values())
    )
    roots = {id(function): function for function in named if function is not None}
    return _Outcome(
        PortedTarget(target=target.name, fits=fits, kernels=kernels, notes=notes),
        recordings[0].subject,
        recordings[0].defined,
        {function.__name__ for root in roots.values() for function in reachable(root)},
    )


def _recordings(
    target: Target, specs: Sequence[ProblemSpec], pool: Pool, admit: Admit = lambda captured: None
) -> list[Recording]:
    with pool.limited(RECORD_SECONDS):
        return [record(spec, target, pool.take_turn, admit) for spec in specs]


def _after_fallbacks(
    recordings: list[Recording], specs: Sequence[ProblemSpec], builder: Builder
) -> list[Recording]:
    """Where the file catches OutOfResources and goes on, the launches that it then makes."""
    if not specs[0].path or "OutOfResources" not in read_source(specs[0].path):
        return recordings
    caught: list[str] = []

    def admit(captured: Captured) -> None:
        if captured.origin.tuning is not None or captured.call.warmup:
            return
        (built,) = builder.build([captured])
        if built.binary and built.passed_over:
            caught.append(
                f"One launch of {captured.launch.name} {built.misfits[0].detail}. "
                "The file catches that, and goes on."
            )
            raise DoesNotFit(built.misfits[0].detail)

    try:
        again = _recordings(builder.target, specs, builder.pool, admit)
    except (DoesNotFit, InputError):
        return recordings
    # A new note tells of an error that ended the backward pass.
    if [each.notes for each in again] != [each.notes for each in recordings]:
        return recordings
    again[0].notes += caught
    return again


def _records(target: Target, specs: Sequence[ProblemSpec], pool: Pool) -> bool:
    try:
        with pretending(target):
            _recordings(target, specs, pool)
    except InputError:
        return False
    return True


def _crashed(target: Target, crash: Crash, printed: str) -> _Outcome:
    error = f"The process that ran the file {crash.cause}."
    if printed.strip():
        error += f" Its last words: {printed.strip().splitlines()[-1][-300:]}"
    return _Outcome(PortedTarget(target=target.name, fits=False, error=error))


def _case(spec: ProblemSpec) -> str:
    return " ".join([*(f"{name}={value}" for name, value in spec.constants), *spec.inputs])
