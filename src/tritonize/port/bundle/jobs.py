"""In a worker: record a file for one target, and compile what it launches."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton

from tritonize.compat import triton_binaries, triton_jit
from tritonize.compat.triton_capture import without_benchmarks
from tritonize.compat.triton_compiled import stages_of
from tritonize.cores import core_count
from tritonize.errors import InputError
from tritonize.launches.capture import captured_launches
from tritonize.launches.compile import compile_launches
from tritonize.launches.pretend import pretending
from tritonize.launches.record import Launch
from tritonize.port.bundle import ptx
from tritonize.port.bundle.contents import Built, Variant
from tritonize.port.bundle.programs import buffers_in, program
from tritonize.port.bundle.recording import Recorder, Recording, fingerprint, require_repeatable
from tritonize.port.subject import import_subject, subject_of
from tritonize.problem.spec import ProblemSpec
from tritonize.targets import Target
from tritonize.version import __version__


def build_target(specs: Sequence[ProblemSpec], target: Target, with_ptx: bool) -> Built:
    """Raises InputError if the file cannot be bundled for this target."""
    recordings, programs = [], []
    compiled: dict[bytes, Any] = {}
    for spec in specs:
        with pretending(target), without_benchmarks(), captured_launches(target) as at_import:
            # A script goes on to test its kernels' results, which nothing has computed.
            subject = subject_of(spec, import_subject(spec, lambda error: bool(at_import)))
            recorder = Recorder(subject, target)
        recording = _record_what_fits(recorder, target)
        kernels = []
        for kernel in _binaries(recording.launches, target):
            # Launch options such as `launch_pdl` leave the machine code as it is.
            key = stages_of(kernel).cubin + repr(triton_binaries.launch_needs(kernel)).encode()
            compiled.setdefault(key, kernel)
            kernels.append((list(compiled).index(key), kernel))
        recordings.append(recording)
        programs.append(program(recording, kernels))
    if not compiled:
        raise InputError(f"{subject.name} launches no Triton kernel, so there is none to bundle.")
    return Built(
        subject.name,
        recorder.parameters,
        [recording.call for recording in recordings],
        buffers_in(programs).union(*(each["written"] for each in programs)),
        programs,
        [triton_binaries.launch_needs(kernel) for kernel in compiled.values()],
        _variants(list(compiled.values()), target, with_ptx),
        sorted({name for recording in recordings for name in recording.autotuned}),
        {"tritonize": __version__, "triton": triton.__version__, "torch": str(torch.__version__)},
    )


def _record_what_fits(recorder: Recorder, target: Target) -> Recording:
    """Record again after each misfit, until every autotuner has come to one that fits."""
    misfits: dict[str, str] = {}
    while True:
        try:
            with pretending(target):
                first, second = recorder.record(misfits), recorder.record(misfits)
        except triton_binaries.DoesNotFit as error:
            raise InputError(error.reason) from None
        require_repeatable(first, second)
        steps = [step for step in second.steps if step["op"] == "launch"]
        found = {
            fingerprint(step): f"{result.name} {_reason(result.error, result.misfits)}"
            for step, result in zip(steps, compile_launches(second.launches, target), strict=True)
            if not result.fits
        }
        if not found:
            with pretending(target):
                recorder.require_movable(second, misfits)
            return second
        misfits |= found


def _reason(error: str | None, misfits: Sequence[str]) -> str:
    if error:
        return f"does not compile: {error.strip().splitlines()[-1].strip()}"
    return "; ".join(misfits)


def _binaries(launches: Sequence[Launch], target: Target) -> list[Any]:
    """From Triton's cache, where checking the fit has left them."""
    with triton_jit.targeting(target.backend, target.arch, target.warp_size):
        kernels = []
        for launch in launches:
            wanted = launch.specialization()
            assert wanted is not None, "nothing is ever launched in this process"
            kernels.append(wanted.compile())
    return kernels


def _variants(kernels: list[Any], target: Target, with_ptx: bool) -> list[Variant]:
    sources = [stages_of(kernel).assembly for kernel in kernels]
    # Any driver of a major version loads the cubins of all its toolkits.
    driver = 1000 * triton_binaries.ptxas(int(target.arch))[1]
    cubins = [stages_of(kernel).cubin for kernel in kernels]
    variants = [Variant("cubin", ptx.target_of(sources[0]), driver, cubins)]
    if with_ptx:
        with ThreadPoolExecutor(core_count()) as pool:
            texts = [text for text in pool.map(ptx.portable, sources) if text]
        if len(texts) == len(sources):
            driver = max(map(ptx.driver_for, texts))
            variants.append(Variant("ptx", target.name, driver, [text.encode() for text in texts]))
    return variants
