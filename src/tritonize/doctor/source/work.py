"""Turn a sample of traces into the work of the whole grid, by source line."""

import linecache
import re
from collections import Counter
from collections.abc import Collection, Sequence

from tritonize.compat.triton_tracing import Place
from tritonize.doctor.kernels import record
from tritonize.doctor.source import requests
from tritonize.doctor.source.lowered import Operation
from tritonize.doctor.source.memory import Buffer
from tritonize.doctor.source.reuse import Caches, levels_of, stream_of
from tritonize.doctor.source.sampling import Sample
from tritonize.doctor.source.study import Flow, Form, Product, Study, Work
from tritonize.doctor.source.tracing import Site, Trace
from tritonize.problem.errors import shown

_PASSES = {"tf32": 2.0, "tf32x3": 6.0, "bf16x3": 3.0, "bf16x6": 6.0}
"""What a float32 product costs on tensor cores, against one of 16 bits."""
_FEWEST_TERMS = 16
"""Tensor cores add up this many products at once."""


def work_of(
    study: Study,
    sample: Sample,
    operations: Sequence[Operation],
    buffers: dict[int, Buffer],
    caches: Caches,
    gathered: Collection[Site],
    unknown: Collection[Site],
) -> Work:
    """The sites in `unknown` were traced on values of no meaning, and are left out."""
    tiles: dict[Site, list[requests.Tile]] = {}
    for trace in sample.spread:
        for site, some in trace.tiles.items():
            tiles.setdefault(site, []).extend(some)
    lowered = requests.operations_of(list(tiles), operations)
    pipelined = {site for site, operation in lowered.items() if operation.pipelined}
    levels = levels_of(sample, study.programs, buffers, caches, pipelined, gathered)

    flows = []
    for site, level in levels.items():
        if site in unknown:
            continue
        peers = [each for other, each in levels.items() if stream_of(other) == stream_of(site)]
        # A sector that two loads split between them is touched twice, and no byte is read twice.
        again = max(sum(peer.used - peer.first for peer in peers), 0) * (site.kind == "load")
        repeated = sum(peer.touched - peer.first for peer in peers)
        operation, tile = lowered.get(site), max(tiles[site], key=lambda tile: tile[1].sum())
        each = requests.requests_of(tiles[site], site.itemsize, operation)
        bits = operation.bits if operation else None
        possible_bits = requests.possible_bits(tile, site.itemsize, study.compiled.threads)
        # By how much the tile uses its sectors better than one request does.
        better = (level.used / level.touched) / (each.used / each.sector_bytes)
        pieces = max(min(better, possible_bits / (bits or possible_bits)), 1.0)
        flows.append(
            Flow(
                site=site_at(site.place),
                kind=site.kind,
                buffer=buffers[site.buffer].name if site.buffer in buffers else "a pointer",
                itemsize=site.itemsize,
                tile_size=tile[0].size,
                bits=bits,
                possible_bits=possible_bits,
                pipelined=site in pipelined,
                descriptor=bool(re.search(r"\.(load|store)\(\s*\[", _text(site.place))),
                gathered=site in gathered,
                stride=requests.stride_of(tile),
                offsets=requests.picture(tile),
                used=level.used,
                tile_bytes=level.touched,
                requests=each.count * level.used,
                request_bytes=each.sector_bytes * level.used / pieces,
                request_used=each.used * level.used,
                lines=each.lines * level.used,
                l2=level.l2,
                dram=level.dram,
                first=level.first,
                reread=again * (level.touched - level.first) / repeated if repeated > 0 else 0.0,
                evicted=level.evicted,
                distance=level.distance,
                pieces=pieces,
            )
        )
    scale = study.programs / len(sample.spread)
    products = _products(sample.spread, scale, study)
    by_hand = sum(2 * each.products for each in products if each.by_hand)
    stages = int(study.compiled.config.get("num_stages") or 1)
    return Work(
        tuple(flows),
        tuple(products),
        float_ops=max(scale * sum(trace.float_ops for trace in sample.spread) - by_hand, 0),
        waits=sum(_waits(trace, pipelined, stages) for trace in sample.spread) / len(sample.spread),
        loops=any(n > 1 for trace in sample.spread for loops in trace.work for n in loops),
    )


def _products(traces: list[Trace], scale: float, study: Study) -> list[Product]:
    found, has_cores = [], bool(study.compiled.matrix_instructions)
    form: Form
    for (place, bits, precision), count in sum((t.dots for t in traces), Counter()).items():
        is_ieee = bits == 32 and precision == "ieee"
        # AMD's matrix cores take IEEE float32.
        missed = not has_cores or (is_ieee and "mfma" not in study.compiled.matrix_instructions)
        cost = _PASSES.get(precision, 6.0) if bits == 32 else {8: 0.5, 64: 12.0}.get(bits, 1.0)
        form = "tensor" if not missed else "ieee" if is_ieee else "dot"
        found.append(Product(site_at(place), scale * count, form, cost))
    # The compiler makes a TF32 dot of one way to write a broadcast and a sum.
    form, passes = ("tensor", "tf32") if has_cores and not found else ("broadcast", "tf32x3")
    for (place, size), count in sum((t.summed_products for t in traces), Counter()).items():
        if count >= _FEWEST_TERMS * size * len(traces):
            found.append(Product(site_at(place), scale * count, form, _PASSES[passes], True))
    return found


def _waits(trace: Trace, pipelined: Collection[Site], stages: int) -> float:
    """The loads of one step are in flight together, and a pipeline overlaps several steps."""
    steps: dict[int, float] = {}
    for event in trace.events:
        if event.site.kind == "load":
            wait = event.weight / (stages if event.site in pipelined else 1)
            steps[event.step] = max(steps.get(event.step, 0), wait)
    return sum(steps.values())


def site_at(place: Place) -> record.Site:
    return record.Site(f"{shown(place.file)}:{place.start[0]}", _text(place))


def _text(place: Place) -> str:
    lines = range(place.start[0], place.end[0] + 1)
    return " ".join(linecache.getline(place.file, line).strip() for line in lines)[:200]
