"""Diagnose a Triton file in workers. Nothing here imports torch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

from tritonize.doctor.kernels.record import Kernel
from tritonize.doctor.source.chips import Chip, chip_of
from tritonize.doctor.source.judging import judge
from tritonize.doctor.source.study import Studies, Study
from tritonize.errors import InputError, TritonizeError
from tritonize.problem.errors import shown
from tritonize.problem.spec import ProblemSpec
from tritonize.records.diagnosis import Diagnosis, Source
from tritonize.targets import TARGETS, Target, target_named
from tritonize.worker import Worker, WorkerError
from tritonize.worker.gpu import NO_GPU, gpu_is_likely

Progress = Callable[[str], None]

_COMPILING = {"TRITON_INTERPRET": "0"}
_COUNTERS = "tritonize.doctor.source.counters"
_COUNTER_SECONDS = 300


def _silent(step: str) -> None:
    pass


class Doctor:
    """Starts its workers at once, and diagnoses any number of files later, one at a time."""

    def __init__(self, env: Mapping[str, str] | None = None) -> None:
        """`env` is added to its workers' environment."""
        env = {**(env or {}), **_COMPILING}
        self._worker = Worker(env | NO_GPU)
        self._worker.submit("tritonize.doctor.source.jobs:warm_up")
        self._on_gpu = Worker(env) if gpu_is_likely() else None
        self._gpu = self._on_gpu and self._on_gpu.submit(f"{_COUNTERS}:gpu_at_hand", timeout=120)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._worker.close()
        if self._on_gpu:
            self._on_gpu.close()

    def diagnose(
        self,
        spec: ProblemSpec,
        target: Target | None = None,
        counters: bool = True,
        progress: Progress = _silent,
    ) -> Diagnosis:
        """Bad input raises InputError."""
        if spec.path is None:
            raise InputError(
                "Only a file can be diagnosed. Save the kernel and its launcher in one."
            )
        file, here = shown(spec.path), self._chip_at_hand()
        is_here = here is not None and target in (None, here.target)
        chip = here if here and is_here else chip_of(target or target_named("sm_90"))
        progress(f"Compiling for {chip.target.name}, and tracing addresses")
        try:
            studies: Studies = self._worker.call(
                "tritonize.doctor.source.jobs:study_file", spec, chip
            )
        except WorkerError as error:
            if error.kind == "exception":
                raise
            raise InputError(f"{file}: {error.cause}.") from error

        measured: list[Kernel | None] = [None] * len(studies.launches)
        notes = list(studies.notes)
        if counters and is_here and self._on_gpu:
            progress("Reading counters with Nsight Compute")
            try:
                measured = self._on_gpu.call(
                    f"{_COUNTERS}:measure", spec, studies.launches, timeout=_COUNTER_SECONDS
                )
            except TritonizeError as error:
                notes.append(f"No counters were read: {error}")
        found = judge(studies.launches, measured, chip, file)
        notes = [*_notes(studies.launches, measured, chip), *notes]
        source = Source(file=file, format=f"Triton, compiled for {chip.target.name}")
        return found.model_copy(update={"sources": [source], "notes": list(dict.fromkeys(notes))})

    def _chip_at_hand(self) -> Chip | None:
        if not self._gpu or self._gpu.exception() or not self._gpu.result():
            return None
        name, sms, cache_bytes = self._gpu.result()
        known = [target for target in TARGETS if target.name == name]
        return chip_of(known[0], sms, cache_bytes) if known else None


def diagnose_source(
    spec: ProblemSpec,
    target: Target | None = None,
    counters: bool = True,
    progress: Progress = _silent,
) -> Diagnosis:
    """For `target`, else for the GPU at hand, else for sm_90. Counters need the GPU at hand."""
    with Doctor() as doctor:
        return doctor.diagnose(spec, target, counters, progress)


def _notes(studies: Sequence[Study], measured: list[Kernel | None], chip: Chip) -> Iterator[str]:
    guessed = [s.compiled.name for s, kernel in zip(studies, measured, strict=True) if not kernel]
    if len(guessed) == len(studies):
        yield (
            "Nothing was timed. Times, shares and savings are estimates for "
            f"{chip.target.name} with {chip.sms} SMs, from cold caches."
        )
    else:
        yield "Times and shares were measured by Nsight Compute, from cold caches."
        if guessed:
            yield f"No counters for {', '.join(dict.fromkeys(guessed))}: those are estimates."
    sampled = [study for study in studies if study.work]
    ran, programs = sum(s.sampled for s in sampled), sum(s.programs for s in sampled)
    steps = min((study.steps for study in sampled if study.steps), default=None)
    if ran < programs or steps:
        cut = f", with the first {steps:,} steps of longer loops" if steps else ""
        yield f"Addresses are scaled from a sample: {ran:,} of {programs:,} programs{cut}."
    for study in studies:
        studied, count = study.choices
        if count > 1:
            among = f"{studied} of its {count}" if studied < count else f"its {count}"
            yield (
                f"{study.compiled.name} is autotuned. Of {among} configurations, the one that "
                f"looks fastest was judged: {study.settings}."
            )
        yield from study.notes
