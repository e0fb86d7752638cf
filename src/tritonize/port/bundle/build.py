"""Build a bundle in workers. Nothing here imports torch."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path

from tritonize.cores import core_count
from tritonize.errors import InputError, TritonizeError
from tritonize.port.bundle.assembly import assemble
from tritonize.port.bundle.contents import Built
from tritonize.port.bundle.folder import require_buildable, write_bundle
from tritonize.problem.spec import ProblemSpec
from tritonize.records.bundle import BundleSummary
from tritonize.targets import TARGETS, Target, target_named
from tritonize.worker import Worker

__all__ = ["build_bundle", "require_buildable"]

_JOB = "tritonize.port.bundle.jobs:build_target"
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
_FIRST_SPECIFIC = 90
"""From here on Triton writes `a` code, which no other architecture runs."""
_LEAST_SHARED = min(target.shared_per_block for target in TARGETS if target.backend == "cuda")


def build_bundle(
    specs: Sequence[ProblemSpec],
    targets: Sequence[Target],
    folder: Path,
    *,
    force: bool = False,
    progress: Callable[[str], None] = lambda step: None,
) -> BundleSummary:
    """One spec for each shape. A target that fails is left out; if all do, raises InputError."""
    require_buildable(folder, force)
    nvidia = [target for target in dict.fromkeys(targets) if target.backend == "cuda"]
    if not nvidia:
        raise InputError("Bundles are for NVIDIA GPUs only. Add a target such as --target h100.")
    progress(f"Bundling for {', '.join(target.name for target in nvidia)}")
    builds, failures = _build_all(list(specs), nvidia)
    if not builds:
        name, cause = next(reversed(failures.items()))
        where = f" for {name}" if len(set(failures.values())) > 1 else ""
        raise InputError(f"Cannot build a bundle{where}: {cause}")
    manifest, files = assemble(builds)
    write_bundle(folder, files, force)

    def held(kind: str) -> list[str]:
        return [each["target"] for each in manifest["variants"] if each["kind"] == kind]

    notes = []
    if autotuned := sorted({name for built in builds for name in built.autotuned}):
        notes.append(
            f"Autotuned, and given the first configuration that fits: {', '.join(autotuned)}."
        )
    if manifest["state"]:
        notes.append("It holds no weights: give load_bundle the module or its state dict.")
    return BundleSummary(
        folder=folder,
        name=manifest["name"],
        shapes=len(manifest["calls"]),
        kernels=sorted({kernel["name"] for built in builds for kernel in built.kernels}),
        cubins=held("cubin"),
        ptx=held("ptx"),
        size_bytes=sum(map(len, files.values())),
        passed_over=[target.name for target in targets if target.backend != "cuda"],
        missing={name: cause.splitlines()[0].rstrip(".") for name, cause in failures.items()},
        notes=notes,
    )


def _build_all(specs: list[ProblemSpec], targets: list[Target]) -> tuple[list[Built], dict]:
    builds: list[Built] = []
    failures: dict[str, str] = {}
    count = min(len(targets), max(1, core_count() // 2))
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(Worker(_ENVIRONMENT)) for _ in range(count)]
        pending: dict[Target, Future[Built]] = {
            target: worker.submit(_JOB, specs, target, int(target.arch) < _FIRST_SPECIFIC)
            for target, worker in zip(targets, itertools.cycle(workers))
        }
        for target, future in pending.items():
            try:
                builds.append(future.result())
            except TritonizeError as error:
                failures[target.name] = str(error)
        if builds:
            builds += _more_ptx(specs, targets, builds, workers[0])
    return builds, failures


def _more_ptx(
    specs: list[ProblemSpec], targets: list[Target], builds: list[Built], worker: Worker
) -> list[Built]:
    """Where the targets gave no PTX that suits any later GPU, borrow it from other ones."""
    extra: list[Built] = []
    for target in map(target_named, ("sm_80", "sm_89", "sm_90")):
        if any(map(_suits_later_gpus, [*builds, *extra])):
            break
        if target in targets and int(target.arch) < _FIRST_SPECIFIC:
            continue
        with contextlib.suppress(TritonizeError):  # nobody asked for this target
            built: Built = worker.call(_JOB, specs, target, True)
            built.variants[:] = [variant for variant in built.variants if variant.kind == "ptx"]
            takes = [[call["takes"] for call in each.calls] for each in (built, builds[0])]
            if built.variants and takes[0] == takes[1]:
                extra.append(built)
    return extra


def _suits_later_gpus(built: Built) -> bool:
    is_small = all(kernel["shared_bytes"] <= _LEAST_SHARED for kernel in built.kernels)
    return is_small and any(variant.kind == "ptx" for variant in built.variants)
