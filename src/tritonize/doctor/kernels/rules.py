"""The rules for one launch: who judges each, which metrics it needs, and what it advises."""

from collections.abc import Callable
from dataclasses import dataclass

from tritonize.doctor.kernels import faults
from tritonize.doctor.kernels.model import Fault
from tritonize.doctor.kernels.record import Kernel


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


_STALL = "smsp__average_warps_issue_stalled_{}_per_issue_active.ratio"
_SECTOR_USE = "smsp__sass_average_data_bytes_per_sector_mem_global_op_{}.ratio"

RULES = (
    Rule(
        "uncoalesced",
        faults.uncoalesced,
        ("SourceCounters", _SECTOR_USE.format("ld"), _SECTOR_USE.format("st")),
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
        faults.bank_conflicts,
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
        faults.spills,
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
        faults.small_grid,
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
        faults.low_occupancy,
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
        faults.divergence,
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
        faults.cache_misses,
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
        faults.no_tensor_cores,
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
        faults.memory_latency,
        (
            "smsp__average_warp_latency_per_inst_issued.ratio",
            _STALL.format("long_scoreboard"),
            _STALL.format("lg_throttle"),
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
