"""Nsight Compute's metrics, by name and in base units, as a Kernel. No other metric is read."""

import re
from collections import defaultdict
from collections.abc import Mapping

from tritonize.doctor.kernels.record import Kernel

ELAPSED = ".avg.pct_of_peak_sustained_elapsed"
ACTIVE = ".avg.pct_of_peak_sustained_active"
_GLOBAL = "l1tex__t_{}_pipe_lsu_mem_global_op_{}.sum"
_THREAD_OP = "smsp__sass_thread_inst_executed_op_{}_pred_on.sum"
_PEAK_OP = "sm__sass_thread_inst_executed_op_{}fma_pred_on.sum.peak_sustained"
_CONFLICTS = "l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_{}.sum"
_WAVEFRONTS = "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_{}.sum"
_PER_REQUEST = "l1tex__average_t_sectors_per_request_pipe_lsu_mem_global_op_{}.ratio"
SECTOR_USE = "smsp__sass_average_data_bytes_per_sector_mem_global_op_{}.ratio"
STALL = "smsp__average_warps_issue_stalled_{}_per_issue_active.ratio"
SECTORS = "memory_l2_theoretical_sectors_global"
SHARED = "memory_l1_wavefronts_shared"
_LATENCY = "smsp__average_warp_latency_per_inst_issued.ratio"
_ISSUED = "smsp__issue_active.avg.per_cycle_active"
_EXCESS = "derived__{}_excessive"
_DRAM_RATE = "dram__bytes.sum.per_second"
_CLOCKS = tuple(f"{unit}__cycles_elapsed.avg.per_second" for unit in ("sm", "smsp", "gpc"))

# A field, then metrics of which the first that is there fills it. `a+b` is the sum of those there.
_COUNTS = {
    "cycles": ("gpc__cycles_elapsed.max", "sm__cycles_elapsed.max", "sm__cycles_elapsed.avg"),
    "blocks": ("launch__grid_size",),
    "block_threads": ("launch__block_size",),
    "sms": ("launch__sm_count", "device__attribute_multiprocessor_count"),
    "waves": ("launch__waves_per_multiprocessor",),
    "registers": ("launch__registers_per_thread",),
    "static_shared_bytes": ("launch__shared_mem_per_block_static",),
    "dynamic_shared_bytes": ("launch__shared_mem_per_block_dynamic",),
    "sectors": (SECTORS,),
    "ideal_sectors": (f"{SECTORS}_ideal",),
    "load_sectors": (_GLOBAL.format("sectors", "ld"),),
    "store_sectors": (_GLOBAL.format("sectors", "st"),),
    "load_requests": (_GLOBAL.format("requests", "ld"),),
    "store_requests": (_GLOBAL.format("requests", "st"),),
    "shared_wavefronts": (SHARED,),
    "ideal_shared_wavefronts": (f"{SHARED}_ideal",),
    "spill_instructions": (
        "sass__inst_executed_register_spilling",
        "derived__local_spilling_requests",
    ),
    "local_instructions": (
        "smsp__sass_inst_executed_op_local_ld.sum+smsp__sass_inst_executed_op_local_st.sum",
        "sass__inst_executed_local_loads+sass__inst_executed_local_stores",
        "smsp__inst_executed_op_local_ld.sum+smsp__inst_executed_op_local_st.sum",
        "l1tex__t_requests_pipe_lsu_mem_local_op_ld.sum+l1tex__t_requests_pipe_lsu_mem_local_op_st.sum",
    ),
    "local_sectors": (
        "l1tex__t_sectors_pipe_lsu_mem_local_op_ld.sum+l1tex__t_sectors_pipe_lsu_mem_local_op_st.sum",
        "memory_l2_theoretical_sectors_local",
    ),
    "instructions": ("smsp__inst_executed.sum", "sm__inst_executed.sum", "inst_executed"),
    "active_threads": ("smsp__thread_inst_executed_per_inst_executed.ratio",),
    "unmasked_threads": ("smsp__thread_inst_executed_pred_on_per_inst_executed.ratio",),
    "l2_capacity_bytes": ("device__attribute_l2_cache_size",),
    "l1_bytes": ("l1tex__t_bytes.sum",),
    "l2_bytes": (
        "l1tex__m_xbar2l1tex_read_bytes.sum+l1tex__m_l1tex2xbar_write_bytes.sum",
        "lts__t_bytes.sum",
    ),
    "dram_bytes": (
        "dram__bytes.sum",
        "dram__bytes_read.sum+dram__bytes_write.sum",
        "dram__bytes_op_read.sum+dram__bytes_op_write.sum",
    ),
}
_PERCENTAGES = {
    "occupancy_limit": ("sm__maximum_warps_per_active_cycle_pct",),
    "occupancy": (f"sm__warps_active{ACTIVE}",),
    "compute_share": (f"sm__throughput{ELAPSED}",),
    "memory_share": (f"gpu__compute_memory_throughput{ELAPSED}",),
    "dram_share": (f"gpu__dram_throughput{ELAPSED}", f"dram__throughput{ELAPSED}"),
    "l1_share": (f"l1tex__throughput{ACTIVE}", f"l1tex__throughput{ELAPSED}"),
    "l2_share": (f"lts__throughput{ELAPSED}",),
    "tensor_share": tuple(
        f"sm__pipe_tensor{kind}_cycles_active{over}"
        for kind in ("", "_op_hmma")
        for over in (ELAPSED, ACTIVE)
    ),
    "fma_share": (f"sm__pipe_fma_cycles_active{ELAPSED}", f"sm__pipe_fma_cycles_active{ACTIVE}"),
    "issue_share": (f"smsp__issue_active{ACTIVE}", f"sm__inst_issued{ACTIVE}"),
    "l2_hit_rate": ("lts__t_sector_hit_rate.pct",),
}
_LIMITS = {
    f"launch__occupancy_limit_{name}": name.replace("shared_mem", "shared memory")
    for name in ("registers", "shared_mem", "warps", "blocks", "barriers")
}
_STALLS = {
    STALL.format("long_scoreboard"): "global memory",
    STALL.format("lg_throttle"): "memory queue",
}
# By precision, what one thread's instruction does. Half precision works on pairs.
_FLOPS = {
    "f": {"fadd": 1, "fmul": 1, "ffma": 2, "fadd2": 2, "fmul2": 2, "ffma2": 4},
    "d": {"dadd": 1, "dmul": 1, "dfma": 2},
    "h": {"hadd": 2, "hmul": 2, "hfma": 4},
}
_TIMES = ("gpu__time_duration.sum", "gpu__time_duration.avg")
_TENSOR_OPS = re.compile(r"sm__ops_path_tensor_src_([a-z0-9]+)(\w*)\.sum")

METRICS = frozenset(
    [
        *(
            name
            for choices in (_COUNTS | _PERCENTAGES).values()
            for choice in choices
            for name in choice.split("+")
        ),
        *(*_LIMITS, *_STALLS, *_TIMES, *_CLOCKS, _LATENCY, _ISSUED, _DRAM_RATE),
        *map(_EXCESS.format, (SECTORS, SHARED)),
        *(form.format(op) for form in (SECTOR_USE, _CONFLICTS, _WAVEFRONTS) for op in ("ld", "st")),
        *(SECTOR_USE.format(op).replace(".ratio", ".pct") for op in ("ld", "st")),
        *(_PER_REQUEST.format(op) for op in ("ld", "st")),
        *(_PEAK_OP.format(kind) for kind in _FLOPS),
        *(
            _THREAD_OP.format(op) + suffix
            for ops in _FLOPS.values()
            for op in ops
            for suffix in ("", ".per_cycle_elapsed")
        ),
    ]
)


def is_known(metric: str) -> bool:
    return metric in METRICS or bool(_TENSOR_OPS.fullmatch(metric))


def fill(kernel: Kernel, values: Mapping[str, float]) -> None:
    for name, choices in _COUNTS.items():
        if (value := _first(values, *choices)) is not None:
            setattr(kernel, name, value)
    for name, choices in _PERCENTAGES.items():
        if (value := _first(values, *choices)) is not None:
            setattr(kernel, name, min(value / 100, 1.0))
    if kernel.issue_share is None:
        kernel.issue_share = values.get(_ISSUED)
    for name, total in (("ideal_sectors", SECTORS), ("ideal_shared_wavefronts", SHARED)):
        if getattr(kernel, name) is None and {total, _EXCESS.format(total)} <= values.keys():
            setattr(kernel, name, max(values[total] - values[_EXCESS.format(total)], 0.0))
    kernel.block_limits = {by: values[name] for name, by in _LIMITS.items() if name in values}
    if latency := values.get(_LATENCY):
        kernel.stalls = {
            why: min(values[name] / latency, 1.0) for name, why in _STALLS.items() if name in values
        }
    seconds = _first(values, *_TIMES)
    kernel.time_us = None if seconds is None else seconds * 1e6
    _fill_memory(kernel, values, seconds)
    _fill_work(kernel, values, seconds)


def _first(values: Mapping[str, float], *choices: str) -> float | None:
    for choice in choices:
        if parts := [values[name] for name in choice.split("+") if name in values]:
            return sum(parts)
    return None


def _fill_memory(kernel: Kernel, values: Mapping[str, float], seconds: float | None) -> None:
    for name, op in (("load_sector_use", "ld"), ("store_sector_use", "st")):
        ratio = SECTOR_USE.format(op)
        for metric, full in ((ratio.replace(".ratio", ".pct"), 100), (ratio, 32)):
            if metric in values:
                setattr(kernel, name, min(values[metric] / full, 1.0))
    # The hardware's counters also count waits for the L1's other clients, so they come second.
    ops = [
        op for op in ("ld", "st") if {_CONFLICTS.format(op), _WAVEFRONTS.format(op)} <= {*values}
    ]
    if ops and None in (kernel.shared_wavefronts, kernel.ideal_shared_wavefronts):
        kernel.shared_wavefronts = taken = sum(values[_WAVEFRONTS.format(op)] for op in ops)
        conflicts = sum(values[_CONFLICTS.format(op)] for op in ops)
        kernel.ideal_shared_wavefronts = max(taken - conflicts, 0.0)
    if kernel.ideal_shared_wavefronts is not None:
        kernel.shared_traffic_bytes = 128 * kernel.ideal_shared_wavefronts
    if kernel.l1_bytes is None and None not in (kernel.load_sectors, kernel.store_sectors):
        sectors = kernel.load_sectors, kernel.store_sectors, kernel.local_sectors
        kernel.l1_bytes = 32 * sum(n or 0 for n in sectors)
    if kernel.load_sectors is None and kernel.store_sectors is None:
        # With only the ratio, one request of each kind stands for them all.
        for kind, op in (("load", "ld"), ("store", "st")):
            if each := values.get(_PER_REQUEST.format(op)):
                setattr(kernel, f"{kind}_sectors", each)
                setattr(kernel, f"{kind}_requests", 1.0)
    if seconds and kernel.dram_bytes is None and _DRAM_RATE in values:
        kernel.dram_bytes = values[_DRAM_RATE] * seconds
    # Below 1%, the two decimals that are printed say too little about the peak.
    if seconds and kernel.dram_bytes and kernel.dram_share and kernel.dram_share >= 0.01:
        kernel.peak_dram_bytes_per_second = kernel.dram_bytes / seconds / kernel.dram_share


def _fill_work(kernel: Kernel, values: Mapping[str, float], seconds: float | None) -> None:
    clock = _first(values, *_CLOCKS)
    cycles = clock * seconds if clock and seconds else kernel.cycles
    plain: dict[str, float] = defaultdict(float)
    for kind, ops in _FLOPS.items():
        for op, each in ops.items():
            name = _THREAD_OP.format(op)
            if name in values:
                plain[kind] += each * values[name]
            elif cycles and (rate := values.get(f"{name}.per_cycle_elapsed")) is not None:
                plain[kind] += each * rate * cycles
    # A type's total and its parts (by result type, by sparsity) may both be there.
    by_type: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for name, value in values.items():
        if match := _TENSOR_OPS.fullmatch(name):
            by_type[match[1]][match[2].count("_")] += value
    tensor = sum(max(levels.values()) for levels in by_type.values())
    # A zero for a few types does not show that the others are unused.
    if tensor or {"fp16", "bf16", "tf32"} <= by_type.keys():
        kernel.tensor_flops = tensor
    # Without the tensor cores' work, the count would put a matrix product far below its roof.
    if tensor or (plain and (kernel.tensor_flops == 0 or (kernel.tensor_share or 0) < 0.03)):
        kernel.flops = sum(plain.values()) + tensor
    if tensor > sum(plain.values()):
        if seconds and kernel.tensor_share:
            kernel.peak_flops_per_second = tensor / seconds / kernel.tensor_share
    elif plain and clock:
        kind = max(plain, key=lambda kind: plain[kind])
        if peak := values.get(_PEAK_OP.format(kind)):
            kernel.peak_flops_per_second = peak * _FLOPS[kind][f"{kind}fma"] * clock
