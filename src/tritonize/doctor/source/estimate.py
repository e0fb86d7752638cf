"""How long a launch takes, by whichever unit is busiest, and how long it would with a fault mended.

These are estimates, made to rank faults and to tell those that cost time from those that do not.
"""

import math
from dataclasses import dataclass

from tritonize.doctor.source.chips import Chip
from tritonize.doctor.source.study import Flow, Study, Work

_START_US = 2.0
_DRAM_WAIT_US, _CACHE_WAIT_US = 0.6, 0.2
_SM_BYTES = 64
"""What an SM takes from L2 in a cycle."""
_MISS_CYCLES = 7
"""An SM has only so many requests in flight, so a narrow one holds a wide one's place."""
_STORE_BYTES = 96
"""What a store costs L2 for each line, however little of it is written. At this figure a naive
transpose takes what it was measured to take on an H100."""
_LANES = 128


@dataclass(frozen=True)
class Case:
    """A launch on a chip, as it is or as it might be."""

    study: Study
    work: Work
    chip: Chip
    spread: bool = False
    """As if the same work filled the GPU."""
    resident: int | None = None
    """Other blocks an SM than the compiler's."""


@dataclass(frozen=True)
class Estimate:
    units: dict[str, float]
    """The microseconds that each would need by itself."""
    spill_us: float

    @property
    def time_us(self) -> float:
        return _START_US + max(self.units.values()) + self.spill_us


def estimate(case: Case) -> Estimate:
    study, work, chip, spread = case.study, case.work, case.chip, case.spread
    programs, flows = study.programs, work.flows
    blocks = max(case.resident or study.compiled.blocks_per_sm, 1)
    # The busiest SM's part of the work, over the cycles of a microsecond.
    part = 1 / chip.sms if spread else math.ceil(programs / chip.sms) / programs
    per_cycle = part / chip.cycles
    waves = programs / (chip.sms * blocks)

    dram, l2 = sum(flow.dram for flow in flows), sum(map(l2_cost, flows))
    misses = sum(flow.requests * min(flow.l2 / flow.request_bytes, 1) for flow in flows)
    loads = [flow for flow in flows if flow.kind == "load"]
    far = sum(flow.dram for flow in loads) / max(sum(flow.tile_bytes for flow in loads), 1)
    wait_us = _CACHE_WAIT_US + min(far, 1) * (_DRAM_WAIT_US - _CACHE_WAIT_US)
    on_cores = sum(2 * p.products * p.cost for p in work.products if p.form == "tensor")
    # Without tensor cores, operands also have to be brought from shared memory or other lanes.
    off_cores = sum(1.5 * p.products for p in work.products if p.form != "tensor")
    units = {
        "dram": dram / chip.dram_bytes,
        # SMs that ask for one line at about the same time are answered together.
        "l2": (l2 - sum(flow.l2 - flow.dram for flow in loads) / 2) / chip.l2_bytes,
        "port": per_cycle * max(l2 / _SM_BYTES, misses * _MISS_CYCLES),
        "l1": per_cycle * sum(flow.lines for flow in flows),
        "tensor": part * chip.sms * on_cores / chip.tensor_flops,
        "fma": per_cycle * (work.float_ops / 2 + off_cores) / _LANES,
        "latency": (waves if spread else math.ceil(waves)) * work.waits * wait_us,
    }
    spilled = _spill_traffic(study, work)
    held = min(blocks, math.ceil(programs / chip.sms))
    l1 = chip.l1_capacity(held * study.compiled.shared_bytes)
    if study.spill_bytes * study.compiled.threads * held <= l1 / 2:
        return Estimate(units, per_cycle * spilled / _LANES)
    return Estimate(units, max(spilled / chip.dram_bytes, per_cycle * spilled / _SM_BYTES))


def peak_flops(case: Case) -> float:
    """A second, of the unit that does the arithmetic."""
    costs = [product.cost for product in case.work.products if product.form == "tensor"]
    plain = 2 * _LANES * case.chip.sms * case.chip.cycles
    return 1e6 * (case.chip.tensor_flops / min(costs) if costs else plain)


def _spill_traffic(study: Study, work: Work) -> float:
    """Each spilled byte is stored and loaded once, in each step if there is a loop."""
    steps = max(work.waits, 1) if work.loops else 1
    return 2 * study.spill_bytes * study.compiled.threads * study.programs * steps


def l2_cost(flow: Flow) -> float:
    """L1 keeps no store, so each goes to L2: but a thread's neighbouring pieces cost as one."""
    if flow.kind == "load":
        return flow.l2
    return max(flow.request_bytes, flow.lines / flow.pieces * _STORE_BYTES)
