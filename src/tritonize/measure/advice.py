"""Decide whether the Triton file is worth using, and say why."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tritonize.measure.estimate import Outcome, compare
from tritonize.records.benchmark import Benchmark, Match
from tritonize.records.measurement import Measurement
from tritonize.records.timing import (
    COMPILED,
    EAGER,
    HOST_BOUND,
    TRITON,
    Contender,
    Estimate,
    Recommendation,
    Timing,
)

_AT_MEMORY_LIMIT = 0.9


@dataclass(frozen=True)
class _Match:
    """The Triton file against one rival, on one clock."""

    ours: Estimate
    theirs: Estimate

    @property
    def outcome(self) -> Outcome:
        return compare(self.ours, self.theirs)

    @property
    def factor(self) -> str:
        least, most = sorted([self.ours.median, self.theirs.median])
        return f"{most / least:.{2 if most < 10 * least else 0}f}x"


def timing_of(run: Sequence[Measurement]) -> Timing:
    """A run of eager, torch.compile and the Triton file, in short and with what follows from it."""
    machine, line = run[0].machine, next(row.roofline for row in run if row.roofline)
    moved, copy_gb_per_s = line.costs.compulsory_bytes, line.ceilings.copy_gb_per_s

    def contender(row: Measurement) -> Contender:
        if row.device_us is None or row.flags:
            gap = row.gap or row.flags[0].detail.removesuffix(".")
            return Contender(name=row.contender, gap=gap)
        return Contender(
            name=row.contender,
            device_us=row.device_us,
            wall_us=row.wall_us,
            peak_bytes=row.peak_bytes,
            share_of_copy=moved / row.device_us.median / 1e3 / copy_gb_per_s if moved else None,
            share_of_bound=row.share_of_bound,
            first_call_seconds=row.compile_seconds,
        )

    contenders = {row.contender: contender(row) for row in run}
    compiled = contenders.get(COMPILED) or Contender(name=COMPILED, gap="left out")
    recommendation, reason = recommend(contenders[EAGER], compiled, contenders[TRITON])
    timed = [row for row in run if row.device_us]
    return Timing(
        gpu=machine.device,
        torch_version=machine.versions["torch"],
        triton_version=machine.versions["triton"],
        driver_version=machine.driver,
        copy_gb_per_s=copy_gb_per_s,
        compulsory_bytes=moved,
        contenders=list(contenders.values()),
        recommendation=recommendation,
        reason=reason,
        notes=[x for x in timed[0].notes if all(x in row.notes for row in timed)] if timed else [],
    )


def benchmark_of(records: Sequence[Measurement]) -> Benchmark:
    """The records, with each candidate set against every other contender of its run."""
    matches = []
    for ours, rival in itertools.permutations([row for row in records if row.trusted], 2):
        if ours.run == rival.run and ours.checked != "baseline":
            device, wall = _matches(ours, rival)
            wall = wall if ours.machine.kind == "cuda" else None
            match = wall or device
            matches.append(
                Match(
                    run=ours.run,
                    contender=ours.contender,
                    rival=rival.contender,
                    clock="wall" if wall else "device",
                    speedup=match.theirs.median / match.ours.median,
                    outcome=match.outcome,
                )
            )
    timed = any(row.machine.kind != "none" for row in records)
    return Benchmark(timed=timed, matches=matches, records=list(records))


def recommend(
    eager: Contender, compiled: Contender, triton: Contender
) -> tuple[Recommendation, str]:
    """The file is worth using only if it beats eager. torch.compile changes the reason alone."""
    if triton.gap:
        return "keep-pytorch", f"Keep PyTorch: the file was not timed ({triton.gap})."
    other = "torch.compile was not timed" if compiled.gap else _against(compiled, triton, COMPILED)
    if eager.gap:
        return "use", f"The file runs where eager does not ({eager.gap}). {other}."

    device, wall = _matches(triton, eager)
    first = _against(eager, triton, EAGER)
    why = " At this size, launching takes longer than the GPU's work." * bool(wall)
    if (wall or device).outcome == "faster":
        return "use", f"{first}. {other}.{why}"
    if not wall and (eager.share_of_copy or 0) >= _AT_MEMORY_LIMIT:
        first += ", and already runs at the memory limit"
    return "keep-pytorch", f"Keep PyTorch: {first}. {other}.{why}"


def _against(rival: Contender, triton: Contender, name: str) -> str:
    device, wall = _matches(triton, rival)
    match = wall or device
    clause = {
        "faster": f"The file is {match.factor} as fast as {name}",
        "tie": f"{name} is as fast as the file",
        "slower": f"{name} is {match.factor} as fast as the file",
    }[match.outcome] + " in wall time" * bool(wall)
    if device.outcome == match.outcome:
        return clause
    # In a CUDA graph or a larger compiled model, the overhead is not paid for each call.
    alone = {
        "faster": f"the file is {device.factor} as fast",
        "tie": "they tie",
        "slower": f"{name} is {device.factor} as fast",
    }[device.outcome]
    return f"{clause} (on the device, {alone})"


def _matches(
    triton: Contender | Measurement, rival: Contender | Measurement
) -> tuple[_Match, _Match | None]:
    """The match in device time, and that in wall time if the host holds either of the two back."""
    assert triton.device_us and triton.wall_us and rival.device_us and rival.wall_us
    host_bound = (
        triton.wall_us.median > HOST_BOUND * triton.device_us.median
        or rival.wall_us.median > HOST_BOUND * rival.device_us.median
    )
    wall = _Match(triton.wall_us, rival.wall_us) if host_bound else None
    return _Match(triton.device_us, rival.device_us), wall
