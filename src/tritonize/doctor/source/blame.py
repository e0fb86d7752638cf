"""The source line behind each rule, with what its addresses show that counters cannot."""

from collections.abc import Callable
from dataclasses import dataclass

from tritonize.doctor.kernels.record import Site
from tritonize.doctor.source.cures import is_narrow, is_scattered
from tritonize.doctor.source.estimate import Case, l2_cost
from tritonize.doctor.source.study import Flow
from tritonize.records.figures import byte_size, percent

_GATHER = (
    "The indices decide these addresses. Sort or group them so that neighbours are near in memory, "
    "or gather whole rows of at least 32 bytes."
)
_ALIGN = (
    "Triton widens an access only where it can prove that it is aligned, and that its mask does "
    "not change within it. Pad sizes and strides to multiples of 16, state what holds with "
    "`tl.multiple_of` and `tl.max_contiguous`, or run whole blocks unmasked and the rest apart."
)
_DESCRIPTOR = "This GPU has no TMA, so the descriptor became narrow accesses. Use pointers on it."
_ONE_PASS = (
    "Make fewer passes: keep the data in registers, or merge passes as an online softmax does. "
    "Or help the cache: larger blocks and more warps so that fewer programs run at once, "
    "`evict_last` on the first pass, and the last pass in reverse with `evict_first`."
)
_REORDER = (
    "Let programs that share data run next to each other: put the axis along which they share it "
    "first in the grid, group tiles with `tl.swizzle2d`, or do their work in one program."
)
_LARGER = (
    "Do more with each byte that a program loads: larger tiles along the axes on which this "
    "address does not depend."
)
_FORMS = {
    "ieee": "has IEEE float32 precision, which tensor cores lack",
    "dot": "has a type or tile size that this GPU's tensor cores do not take",
    "broadcast": "is a broadcast and a sum, which the compiler did not make a `tl.dot`",
}


@dataclass(frozen=True)
class Blame:
    site: Site
    evidence: str
    advice: str = ""
    """Replaces the rule's own."""


def _cost(flow: Flow) -> float:
    return flow.dram + l2_cost(flow) + 32 * flow.lines


def _also(worst: Flow, flows: list[Flow]) -> str:
    others = {f.site.location for f in flows if _cost(f) > _cost(worst) / 4} - {worst.site.location}
    lines = sorted(int(location.rpartition(":")[2]) for location in others)
    return f" Also at line{'s' * (len(lines) > 1)} {', '.join(map(str, lines))}." * bool(lines)


def _uncoalesced(case: Case) -> Blame | None:
    if not (flows := list(filter(is_scattered, case.work.flows))):
        return None
    flow = max(flows, key=_cost)
    said = (
        f"The {flow.kind} of {flow.buffer} uses {percent(flow.sector_use)} of the sectors that its "
        f"warps touch: {byte_size(flow.request_bytes)} for {byte_size(flow.used)}"
    )
    if flow.stride and flow.stride > flow.itemsize and not flow.gathered:
        said += f", since its elements are {flow.stride:,} bytes apart"
    is_gather = flow.gathered and flow.stride is not None
    return Blame(flow.site, f"{said}.{_also(flow, flows)}", _GATHER * is_gather)


def _narrow(case: Case) -> Blame | None:
    if not (flows := list(filter(is_narrow, case.work.flows))):
        return None
    # Of two that cost the same, the store is worse: it writes parts of sectors.
    flow = max(flows, key=lambda flow: (round(_cost(flow), -3), flow.kind == "store"))
    said = (
        f"The {flow.kind} of {flow.buffer} moves {flow.bits} bits a thread, though its addresses "
        f"are contiguous enough for {flow.possible_bits}.{_also(flow, flows)}"
    )
    if flow.descriptor:
        return Blame(flow.site, said, _DESCRIPTOR)
    arguments = case.study.compiled.arguments.items()
    if odd := [f"{name}={value}" for name, value in arguments if value % 16 and value > 16]:
        said += f" Not a multiple of 16: {', '.join(odd[:4])}."
    return Blame(flow.site, said, _ALIGN)


def _misses(case: Case) -> Blame | None:
    flows = case.work.flows
    flow = max(flows, key=lambda flow: round(flow.dram - flow.first, -3), default=None)
    if flow is None or flow.dram <= flow.first:
        return None
    peers = [f for f in flows if (f.buffer, f.kind) == (flow.buffer, flow.kind)]
    moved, first = sum(f.dram for f in peers), sum(f.first for f in peers)
    said = f"DRAM moves {byte_size(moved)} for {byte_size(first)} of {flow.buffer}: "
    cache = f"L2 holds {byte_size(case.chip.cache_bytes)}"
    also = _also(flow, [f for f in peers if f.dram > 1.25 * f.first])
    if 2 * flow.evicted > flow.dram - flow.first:
        said += f"a program comes back to it after the GPU has moved {byte_size(flow.distance)}"
        return Blame(flow.site, f"{said}, and {cache}.{also}", _ONE_PASS)
    said += f"the programs that share it run far apart, and {cache}.{also}"
    return Blame(flow.site, said, _GATHER if flow.gathered else _REORDER)


def _rereads(case: Case) -> Blame | None:
    flows = [flow for flow in case.work.flows if flow.reread and not is_scattered(flow)]
    if not flows:
        return None
    flow = max(flows, key=_cost)
    first = sum(f.first for f in case.work.flows if (f.buffer, f.kind) == (flow.buffer, "load"))
    said = (
        f"The load of {flow.buffer} reads {byte_size(flow.used)} from {byte_size(first)} of "
        f"data. The caches serve that, but their bandwidth is the limit.{_also(flow, flows)}"
    )
    return Blame(flow.site, said, _LARGER)


def _products(case: Case) -> Blame | None:
    missed = [product for product in case.work.products if product.form != "tensor"]
    if not missed:
        return None
    worst = max(missed, key=lambda product: product.products)
    said = f"A matrix product of {2 * worst.products / 1e9:,.1f} GFLOP {_FORMS[worst.form]}."
    return Blame(worst.site, said)


def _spills(case: Case) -> Blame | None:
    study = case.study
    flow = max(case.work.flows, key=lambda flow: flow.tile_size, default=None)
    if flow is None or not study.spill_bytes:
        return None
    said = (
        f"Each thread spills {study.spill_bytes:,} bytes, at {study.compiled.registers} registers. "
        f"The largest tile in memory has {flow.tile_size:,} elements for "
        f"{study.compiled.threads:,} threads."
    )
    return Blame(flow.site, said)


def _waiting(case: Case) -> Blame | None:
    loads = [flow for flow in case.work.flows if flow.kind == "load"]
    if not loads:
        return None
    each = sum(flow.used for flow in loads) / case.study.programs / max(case.work.waits, 1)
    said = (
        f"A program has {byte_size(each)} of loads in flight, and an SM holds "
        f"{case.study.compiled.blocks_per_sm} programs: too little to hide the wait for memory."
    )
    return Blame(max(loads, key=_cost).site, said)


_BLAMES: dict[str, Callable[[Case], Blame | None]] = {
    "uncoalesced": _uncoalesced,
    "narrow-loads": _narrow,
    "cache-misses": _misses,
    "re-reads": _rereads,
    "no-tensor-cores": _products,
    "spills": _spills,
    "memory-latency": _waiting,
}


def blames_of(case: Case) -> dict[str, Blame]:
    return {rule: blame for rule, find in _BLAMES.items() if (blame := find(case))}
