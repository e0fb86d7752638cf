"""What each fault costs: the launch's estimated time with the fault, less that without it."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace

from tritonize.doctor.source.estimate import Case, estimate
from tritonize.doctor.source.study import Flow

_LINE, _WIDEST_REQUEST = 128, 512
_POOR_USE = 0.75
_LARGER_TILES = 4
"""By how much larger tiles are taken to cut what is read again."""


def is_scattered(flow: Flow) -> bool:
    """Whatever layout the compiler chose, the tile itself leaves much of its sectors unused."""
    return flow.used < _POOR_USE * flow.tile_bytes


def is_narrow(flow: Flow) -> bool:
    is_less = flow.bits is not None and flow.bits < flow.possible_bits
    return is_less and flow.kind != "atomic" and not is_scattered(flow)


def _each(case: Case, change: Callable[[Flow], Flow]) -> Case:
    return replace(case, work=replace(case.work, flows=tuple(map(change, case.work.flows))))


def _dense(flow: Flow, moved: float) -> Flow:
    requests = min(flow.requests, moved / _WIDEST_REQUEST)
    return replace(flow, requests=requests, request_bytes=moved, lines=moved / _LINE, pieces=1.0)


def _coalesced(case: Case) -> Case:
    def change(flow: Flow) -> Flow:
        if not is_scattered(flow):
            return flow
        # Loads that split each sector between them waste nothing of what DRAM moves.
        stream = flow.buffer, flow.kind
        peers = [f for f in case.work.flows if (f.buffer, f.kind) == stream]
        kept = min(sum(f.used for f in peers) / max(sum(f.dram for f in peers), 1), 1)
        l2 = max(flow.l2 * flow.used / flow.tile_bytes, kept * flow.dram)
        return replace(_dense(flow, flow.used), l2=l2, dram=kept * flow.dram)

    return _each(case, change)


def _widened(case: Case) -> Case:
    return _each(case, lambda flow: _dense(flow, flow.tile_bytes) if is_narrow(flow) else flow)


def _fetched_once(case: Case) -> Case:
    def change(flow: Flow) -> Flow:
        if is_scattered(flow) and not flow.evicted:
            return flow
        first = min(flow.first, flow.dram)
        return replace(flow, dram=first, l2=max(flow.l2 - (flow.dram - first), first))

    return _each(case, change)


def _tiled(case: Case) -> Case:
    def change(flow: Flow) -> Flow:
        if flow.kind != "load" or is_scattered(flow):
            return flow
        kept = max(flow.first / flow.tile_bytes, 1 / _LARGER_TILES)
        fewer = {name: kept * vars(flow)[name] for name in ("requests", "request_bytes", "lines")}
        return replace(flow, l2=max(kept * flow.l2, flow.dram), **fewer)

    return _each(case, change)


def _on_tensor_cores(case: Case) -> Case:
    """They also need few registers for a large tile."""
    if all(product.form == "tensor" for product in case.work.products):
        return case
    products = tuple(replace(product, form="tensor") for product in case.work.products)
    case = replace(case, work=replace(case.work, products=products))
    if any(product.by_hand for product in products):
        # It may take a column at a time, where a dot loads whole tiles, and ahead of their use.
        case = _coalesced(replace(case, work=replace(case.work, waits=0)))
    return _tiled(case)


CURES: dict[str, Callable[[Case], Case]] = {
    "uncoalesced": _coalesced,
    "narrow-loads": _widened,
    "cache-misses": _fetched_once,
    "re-reads": _tiled,
    "spills": lambda case: replace(case, study=replace(case.study, spill_bytes=0)),
    "small-grid": lambda case: replace(case, spread=True),
    "low-occupancy": lambda case: replace(case, resident=case.study.block_limits["warps"]),
    "no-tensor-cores": _on_tensor_cores,
    "memory-latency": lambda case: replace(case, work=replace(case.work, waits=0)),
}


def savings_us(case: Case) -> dict[str, float]:
    """One fault may hide another, so each also counts as if it were the last to be mended."""

    def time_us(rules: Iterable[str]) -> float:
        return estimate(functools.reduce(lambda now, rule: CURES[rule](now), rules, case)).time_us

    now, best = time_us(()), time_us(CURES)
    return {
        rule: max(now - time_us([rule]), time_us(r for r in CURES if r != rule) - best)
        for rule in CURES
    }
