"""The rules for one launch: a function for each, and a table of what each needs and advises.

A function returns a Fault, or None for a healthy kernel, or raises NotMeasuredError.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from tritonize.doctor.kernels import model
from tritonize.doctor.kernels.model import (
    IDLE,
    WARP,
    Fault,
    NotMeasuredError,
    bounded,
    busiest,
    measured,
    throughput,
)
from tritonize.doctor.kernels.names import multiplies_matrices, origin
from tritonize.doctor.kernels.record import Kernel
from tritonize.doctor.readers.ncu_metrics import SECTOR_USE, STALL
from tritonize.records.figures import byte_size, count, percent
from tritonize.targets import SECTOR_BYTES

_LEAST_WASTE = 0.25
_HARMLESS_STACK_BYTES = 64
"""The rare paths of sin and cos, and printf, keep a frame smaller than this."""
_TENSOR_SPEEDUP = 4
_PLAIN_CORES = re.compile(r"(?<![a-z])sgemm|simt|ffma")
_ARRAYS = (
    "An array that is indexed at run time cannot stay in registers. Give its loops constant bounds "
    "and `#pragma unroll`, or move it to shared memory. Inline functions that take its address."
)
_UNEVEN = (
    "Its blocks end too soon or too unevenly to keep the SMs full. Give each block more work, and "
    "the same amount: loop over several tiles, and split long rows."
)


def uncoalesced(k: Kernel) -> Fault | None:
    uses = {
        "Loads": model.strided_use(k.load_sector_use, k.load_sectors, k.load_requests),
        "Stores": model.strided_use(k.store_sector_use, k.store_sectors, k.store_requests),
    }
    poor = {kind: use for kind, use in uses.items() if use and use < 1 - _LEAST_WASTE}
    said = [f"{kind} use {32 * use:.3g} of each sector's 32 bytes." for kind, use in poor.items()]
    needed = None
    if k.sectors is not None and k.ideal_sectors is not None:
        waste = 1 - k.ideal_sectors / k.sectors if k.sectors else 0.0
        needed = k.ideal_sectors * SECTOR_BYTES
        touched = f"touch {count(k.sectors)} sectors where {count(k.ideal_sectors)} would do"
        said.insert(0, f"Its global loads and stores {touched}.")
    elif any(use is not None for use in uses.values()):
        # Where the sectors are not counted, loads and stores are taken to need as many bytes.
        counts = k.load_sectors, k.store_sectors
        pairs = [(n, use or 1.0) for n, use in zip(counts, uses.values(), strict=True)]
        weighed = [(1 / use if n is None else n, use) for n, use in pairs]
        waste = sum(n * (1 - use) for n, use in weighed) / (sum(n for n, _ in weighed) or 1)
        if None not in counts and k.l1_bytes:
            needed = k.l1_bytes * (1 - waste)
    else:
        # The width of an access is unknown, but the widest needs 16 sectors, or 32 on Blackwell.
        both = (k.load_sectors, k.load_requests), (k.store_sectors, k.store_requests)
        kinds = [(sectors, requests) for sectors, requests in both if sectors and requests]
        if not kinds:
            raise NotMeasuredError
        widest, each = 32 if _capability(k) >= 100 else 16, max(n / asked for n, asked in kinds)
        waste = sum(max(0, n - widest * asked) for n, asked in kinds) / sum(n for n, _ in kinds)
        if each > 4.5 and waste < _LEAST_WASTE:
            raise NotMeasuredError
        said = [f"A request touches {each:.3g} sectors, where 4-byte accesses need 4."]
    if waste < _LEAST_WASTE or _caches_absorb(k, needed):
        return None
    dram = model.needed_dram_share(k, needed, waste)
    return Fault(
        " ".join(said), bounded(k, waste * model.memory_pressure(k), k.compute_share, dram)
    )


def _caches_absorb(k: Kernel, needed: float | None) -> bool:
    """DRAM is near its peak and moves little more than is needed, so the excess costs nothing."""
    if needed is None or not k.dram_bytes:
        return False
    is_lean = needed > k.dram_bytes * (1 - _LEAST_WASTE)
    return is_lean and model.while_running(k, k.dram_share) >= model.NEAR_PEAK


def bank_conflicts(k: Kernel) -> Fault | None:
    if k.shared_wavefronts is None and k.static_shared_bytes == k.dynamic_shared_bytes == 0:
        return None
    taken, ideal = measured(k.shared_wavefronts), measured(k.ideal_shared_wavefronts)
    if not ideal or ideal > taken * (1 - _LEAST_WASTE):
        return None
    if k.cycles and k.sms:
        # An SM serves one wavefront a cycle.
        lost = (taken - ideal) / (k.cycles * min(k.sms, k.blocks or k.sms))
    else:
        lost = (1 - ideal / taken) * measured(k.l1_share, k.memory_share, 1.0)
    return Fault(
        f"Shared memory takes {count(taken)} wavefronts where {count(ideal)} would do: "
        f"a {taken / ideal:.3g}-way bank conflict on average.",
        bounded(k, lost, k.compute_share, k.dram_share),
    )


def spills(k: Kernel) -> Fault | None:
    stores, loads, stack = k.spill_store_bytes or 0, k.spill_load_bytes or 0, k.stack_bytes or 0
    at = f", at {k.registers:.0f} registers a thread" if k.registers else ""
    at += f" on {k.arch}" if k.arch and k.time_us is None else ""
    said, spilling = [], bool(stores or loads or k.spill_instructions)
    if stores or loads:
        both = {"stores": stores, "loads": loads}
        parts = " and ".join(f"{n:,.0f} bytes of spill {kind}" for kind, n in both.items() if n)
        said.append(f"The compiler reports {parts}{at}.")
    elif stack >= _HARMLESS_STACK_BYTES:
        said.append(f"Nothing spills, but a stack frame of {stack:,.0f} bytes is local memory{at}.")
    arrays = k.stack_bytes is not None or k.spill_instructions == 0
    advice = _ARRAYS if arrays and not spilling and origin(k) == "cuda" else ""
    ran, gain = max(k.local_instructions or 0, k.spill_instructions or 0), None
    if ran:
        share = min(1.0, ran / k.instructions) if k.instructions else 0.0
        sectors = k.local_sectors or 4 * ran
        waste = share if k.sectors is None else sectors / (sectors + k.sectors)
        needed = None if k.sectors is None else k.sectors * SECTOR_BYTES
        staying = (k.compute_share or 0) * (1 - share), model.needed_dram_share(k, needed, waste)
        lost = max(share, waste * model.memory_pressure(k))
        gain = bounded(k, lost, *staying) if k.instructions or k.sectors else None
        what = "spill registers to local memory or reload them" if spilling else "use local memory"
        of = f", {percent(share)} of all," if share else ""
        said.append(f"{count(ran)} instructions{of} {what}{'' if said else at}.")
    elif k.local_instructions == 0:
        return None
    elif k.uses_local_memory and (queued := k.stalls.get("memory queue")):
        gain = bounded(k, queued, k.compute_share)
        said.append(f"It uses local memory, and warps queue for it {percent(queued)} of the time.")
    elif not said:
        measured(k.spill_store_bytes, None if k.uses_local_memory else k.spill_instructions)
        return None
    return Fault(" ".join(said), gain, stores + loads + stack, advice)


def low_occupancy(k: Kernel) -> Fault | None:
    busy, limit = busiest(k), k.occupancy_limit
    # Matrix products trade warps for large tiles on purpose, and hide latency by pipelining.
    tiled = multiplies_matrices(k) or (k.tensor_share or 0) >= 0.1
    if (busy or 0) >= (IDLE / 2 if tiled else IDLE) or (k.issue_share or 0) >= 0.5:
        return None
    if k.waves is not None and k.waves <= 1:
        return None  # Every block is resident already.
    reached = measured(k.occupancy, limit)
    if reached > 0.5 or (busy is None and k.time_us is None and (tiled or reached >= 0.125)):
        return None
    if k.time_us is not None:
        measured(busy)
    gain = bounded(k, 1 - reached, busy)
    if measured(limit) > 0.5:
        if reached > 0.25 or measured(k.waves) < 2:
            return None
        said = f"Occupancy is {percent(reached)}, though it could be {percent(measured(limit))}."
        return Fault(said + throughput(k), gain, first=_UNEVEN)
    fewest = min(k.block_limits.values(), default=0)
    shared = (k.static_shared_bytes or 0) + (k.dynamic_shared_bytes or 0)
    amounts = {
        "registers": k.registers and f" ({k.registers:.0f} a thread)",
        "shared memory": shared and f" ({byte_size(shared)} a block)",
        "blocks": k.block_threads and f" of only {k.block_threads:.0f} threads",
    }
    causes = [f"{by}{amounts.get(by) or ''}" for by, n in k.block_limits.items() if n == fewest]
    why = f", limited by {' and '.join(causes)} to {fewest:.0f} block{'s' * (fewest != 1)} an SM"
    return Fault(f"Occupancy is {percent(reached)}{why if causes else ''}.{throughput(k)}", gain)


def divergence(k: Kernel) -> Fault | None:
    active = measured(k.active_threads, k.unmasked_threads)
    working = min(active, measured(k.unmasked_threads, active))
    # Healthy reductions predicate many threads off, so that alone must be severe.
    if not working or (active >= 24 and working >= 16):
        return None
    said = f"On average {active:.1f} of a warp's 32 threads are active"
    if active - working >= 1:
        said += f", and predicates leave {working:.1f}"
    if k.block_threads and k.block_threads % WARP and k.block_threads < 2 * WARP:
        said += f"; a block has only {k.block_threads:.0f} threads"
    elif (k.compute_share or 0) >= IDLE:
        said += f", so the SMs' {percent(measured(k.compute_share))} of peak is mostly idle lanes"
    return Fault(f"{said}.", bounded(k, 1 - working / WARP, k.dram_share, k.l2_share))


def small_grid(k: Kernel) -> Fault | None:
    busy = busiest(k)
    if (busy or 0) >= IDLE or (k.time_us is None and (k.footprint_bytes or 1e9) < 1e6):
        return None
    blocks = measured(k.blocks)
    said = f"The grid has {count(blocks)} block{'s' * (blocks != 1)}"
    if k.sms and blocks <= k.sms * (1 - _LEAST_WASTE):
        filled, said = blocks / k.sms, f"{said} for {k.sms:.0f} SMs."
    elif (k.sms and busy is None) or (k.tensor_share or 0) >= 0.1 or measured(k.waves) > 0.5:
        return None
    else:
        filled = measured(k.waves)
        said += f", {percent(filled)} of what the GPU holds at once."
    return Fault(said + throughput(k), bounded(k, 1 - filled, busy))


def cache_misses(k: Kernel) -> Fault | None:
    """A low hit rate is no evidence, since data that is read once must miss."""
    if k.memory_share is not None and k.memory_share < IDLE / 2:
        return None
    moved, cache = measured(k.dram_bytes), k.l2_capacity_bytes or 0
    # L1's counts leave out TMA's loads, on which matrix products live.
    is_plain = k.load_sectors and not multiplies_matrices(k) and not k.tensor_share
    needed = measured(k.footprint_bytes, k.l2_bytes, k.l1_bytes if is_plain else None)
    hits = "" if k.l2_hit_rate is None else f" L2 hits {percent(k.l2_hit_rate)} of the time."
    # Up to a cache's worth can be the write-back of what ran before.
    if needed and moved >= 1.5 * needed and moved - needed > cache:
        lost = (1 - needed / moved) * model.memory_pressure(k)
        said = f"DRAM moves {byte_size(moved)}, where the kernel needs {byte_size(needed)}.{hits}"
        return Fault(said, bounded(k, lost, k.compute_share))
    distinct = k.footprint_bytes or (cache and max(moved, cache))
    if distinct and (k.l2_share or 0) >= IDLE and (k.l2_bytes or 0) >= 4 * distinct:
        reread = measured(k.l2_bytes)
        said = (
            f"The SMs move {byte_size(reread)} through L2 for at most {byte_size(distinct)} of data"
        )
        said += f", which keeps L2 at {percent(measured(k.l2_share))} of its peak."
        return Fault(said, bounded(k, 1 - distinct / reread, k.compute_share, k.dram_share))
    return None


def memory_latency(k: Kernel) -> Fault | None:
    busy = measured(busiest(k))
    if busy >= IDLE or (k.issue_share or 0) >= 0.5 or (k.tensor_share or 0) >= IDLE / 2:
        return None
    waiting = measured(k.stalls.get("global memory"))
    if waiting < 0.4:
        return None
    said = (
        f"Warps wait for global loads {percent(waiting)} of the time, with no unit near its peak."
    )
    return Fault(said + throughput(k), bounded(k, waiting, busy))


def no_tensor_cores(k: Kernel) -> Fault | None:
    if not multiplies_matrices(k) or _capability(k) < 70 or re.search("dgemm|double", k.name):
        return None
    if k.tensor_flops or measured(k.compute_share, 1.0) < IDLE / 2:
        return None
    # Some plain half-precision instructions run in the tensor pipe too.
    if k.tensor_flops == 0 or (k.tensor_share is not None and k.tensor_share < 0.03):
        said = "It multiplies matrices, but tensor cores do none of the work."
    elif k.tensor_share is not None:
        return None
    elif origin(k) == "library":
        if not _PLAIN_CORES.search(k.name):
            return None
        said = "The library chose a float32 matrix product that uses no tensor cores."
    elif (fma := measured(k.fma_share)) >= 0.5:
        said = f"It multiplies matrices, but its busiest pipe is plain FMA, at {percent(fma)}."
    else:
        raise NotMeasuredError
    return Fault(said + throughput(k), bounded(k, 1 - 1 / _TENSOR_SPEEDUP, k.dram_share))


def _capability(k: Kernel) -> int:
    """An unknown GPU is taken for a recent one."""
    match = re.match(r"sm_([0-9]{2,3})", k.arch or "")
    return int(match[1]) if match else 90


@dataclass(frozen=True)
class Rule:
    id: str
    judge: Callable[[Kernel], Fault | None]
    needs: tuple[str, ...]
    """Nsight Compute's sections and metrics."""
    triton: str
    cuda: str
    library: str
    causes: tuple[str, ...] = ()
    """Earlier rules. Where one of them finds a fault, this is only its symptom."""


RULES = (
    Rule(
        "uncoalesced",
        uncoalesced,
        ("SourceCounters", SECTOR_USE.format("ld"), SECTOR_USE.format("st")),
        triton="Let one axis of each block run along stride 1, for at least 32 bytes. To go down "
        "columns or transpose, load a 2D tile and use `tl.trans` or reduce along its other axis.",
        cuda="Let neighbouring threads (threadIdx.x) touch neighbouring addresses. To transpose or "
        "go down columns, stage a tile in shared memory; turn arrays of structs into one array a "
        "field.",
        library="It was given a strided or gathered tensor. Make that contiguous once, where it is "
        "created, or use the layout that the op prefers (channels_last for convolutions).",
    ),
    Rule(
        "bank-conflicts",
        bank_conflicts,
        ("SourceCounters",),
        triton="Triton uses shared memory to change a tile's layout. Drop `tl.trans`, reshapes and "
        "gathers by loading in the order that is used, or try other block shapes and `num_warps`.",
        cuda="Threads of a warp hit different words of one bank. Pad each row by one element "
        "(`tile[32][33]`), or swizzle the column (`col ^ row`).",
        library="The layout is the library's. Try sizes that are multiples of 64, which select "
        "other kernels, or a newer version.",
    ),
    Rule(
        "spills",
        spills,
        (
            "SourceCounters",
            "smsp__sass_inst_executed_op_local_ld.sum",
            "smsp__sass_inst_executed_op_local_st.sum",
        ),
        triton="A thread holds too much of the tile. Shrink the block sizes or raise `num_warps`, "
        "loop over a long row in pieces, and drop any `maxnreg`.",
        cuda="Allow more registers (loosen `__launch_bounds__` or `-maxrregcount`, with smaller "
        "blocks), or keep fewer values live: unroll less, and shrink each thread's tile.",
        library="This variant is too large for its registers. Try a smaller head or row size or "
        "another backend, or give the op to `tritonize optimize`.",
    ),
    Rule(
        "small-grid",
        small_grid,
        (),
        triton="Launch more programs: shrink the block sizes, add a grid axis, or split the "
        "reduction across programs and combine the parts in a second kernel.",
        cuda="Launch at least a few blocks for each SM: size the grid from the data, use smaller "
        "blocks, or split the reduction across blocks. Or run other work on a second stream.",
        library="The call is too small to fill the GPU. Batch several into one (`torch.bmm`, "
        "`torch._foreach_*`, a larger batch), or run independent ones on separate streams.",
    ),
    Rule(
        "low-occupancy",
        low_occupancy,
        ("Occupancy", "smsp__issue_active.avg.pct_of_peak_sustained_active"),
        triton="For shared memory, lower `num_stages` or the block sizes. For registers, shrink "
        "the block or raise `num_warps`. Programs of one or two warps want four.",
        cuda="Ask for less of what limits it: smaller shared tiles or more threads to share them, "
        "fewer registers (`__launch_bounds__`), and blocks of at least 128 threads.",
        library="The library's choice does not suit this shape. Try a larger batch, sizes that are "
        'multiples of 64, or `torch.compile(mode="max-autotune")`.',
        causes=("small-grid",),
    ),
    Rule(
        "divergence",
        divergence,
        (
            "smsp__thread_inst_executed_per_inst_executed.ratio",
            "smsp__thread_inst_executed_pred_on_per_inst_executed.ratio",
        ),
        triton="Most lanes are masked off or have nothing to hold. Fit the block to the data, put "
        "several short rows in one program, or lower `num_warps`.",
        cuda="Let a warp's threads take the same path: branch on the warp or block, sort or bin "
        "the work by case and length, and make blocks a multiple of 32 threads.",
        library="Its threads get uneven work. Sort or bucket the inputs by length, and reduce "
        "along a dimension of at least 32 elements.",
    ),
    Rule(
        "cache-misses",
        cache_misses,
        (
            "dram__bytes.sum",
            "l1tex__m_xbar2l1tex_read_bytes.sum",
            "l1tex__m_l1tex2xbar_write_bytes.sum",
            "lts__t_sector_hit_rate.pct",
        ),
        triton="Use data while it is near: larger tiles, one pass in place of several, programs "
        "that share data next to each other (`tl.swizzle2d`), and sorted indices for gathers.",
        cuda="Use data while it is near: tile it in shared memory, order blocks so that neighbours "
        "share it, and sort the indices of gathers so that whole cache lines are used.",
        library="Sort the indices of gathers, or work in chunks that fit in L2.",
        causes=("uncoalesced", "spills"),
    ),
    Rule(
        "no-tensor-cores",
        no_tensor_cores,
        ("sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",),
        triton="Use `tl.dot` on tiles of at least 16 by 16, in bfloat16 or float16. For float32, "
        'pass `input_precision="tf32"`, or "tf32x3" to keep most of the accuracy.',
        cuda="Call cuBLAS or CUTLASS, or use `mma` or `wmma` instructions, in TF32, bfloat16 or "
        "float16 where that accuracy is enough.",
        library="If 10 bits of mantissa are enough, run under `torch.autocast` or call "
        '`torch.set_float32_matmul_precision("high")`. Keep sizes multiples of 8.',
    ),
    Rule(
        "memory-latency",
        memory_latency,
        (
            "smsp__average_warp_latency_per_inst_issued.ratio",
            STALL.format("long_scoreboard"),
            STALL.format("lg_throttle"),
        ),
        triton="Keep more loads in flight: larger blocks, all loads before their first use, and "
        "`tl.range(..., num_stages=3)` to prefetch in loops.",
        cuda="Keep more loads in flight: load `float4`s, handle several elements a thread, and "
        "prefetch the next tile (`cp.async`, `cuda::pipeline`) while this one is used.",
        library="It moves too little at a time. Give it contiguous, aligned tensors of one dtype, "
        "or fuse it with its neighbours (`tritonize optimize`, `torch.compile`).",
        causes=("uncoalesced", "spills", "small-grid", "low-occupancy", "cache-misses"),
    ),
)
