"""What Nsight Compute's printed pages share, as CSV or as text: labels, units and locales."""

import functools
import math
import re
from dataclasses import dataclass, field

from tritonize.doctor.kernels.names import demangled
from tritonize.doctor.kernels.record import Kernel
from tritonize.doctor.readers import ncu_remarks
from tritonize.doctor.readers.ncu_metrics import ACTIVE, ELAPSED, STALL, fill, is_known
from tritonize.doctor.readers.numbers import (
    AmbiguousNumberError,
    base_unit,
    decimal_mark,
    parse_number,
)
from tritonize.doctor.readers.opening import Opened

# A metric, and its labels from 2019 on. Sections change their titles, so the unit tells apart.
_LABELLED = {
    "gpu__time_duration.sum": ("Duration",),
    "gpc__cycles_elapsed.max": ("Elapsed Cycles",),
    f"gpu__compute_memory_throughput{ELAPSED}": ("Memory Throughput", "Memory [%]", "SOL Memory"),
    f"gpu__dram_throughput{ELAPSED}": ("DRAM Throughput", "SOL DRAM", "SOL FB"),
    f"l1tex__throughput{ACTIVE}": ("L1/TEX Cache Throughput", "SOL L1/TEX Cache", "SOL TEX"),
    f"lts__throughput{ELAPSED}": ("L2 Cache Throughput", "SOL L2 Cache", "SOL L2"),
    f"sm__throughput{ELAPSED}": (
        "Compute (SM) Throughput",
        "Compute (SM) [%]",
        "SOL SM",
        "SM [%]",
    ),
    f"sm__pipe_tensor_cycles_active{ELAPSED}": ("Tensor (All)",),
    f"smsp__issue_active{ACTIVE}": ("One or More Eligible",),
    f"sm__warps_active{ACTIVE}": ("Achieved Occupancy",),
    "sm__maximum_warps_per_active_cycle_pct": ("Theoretical Occupancy",),
    "lts__t_sector_hit_rate.pct": ("L2 Hit Rate",),
    "derived__local_spilling_requests": ("Local Memory Spilling Requests",),
    "smsp__inst_executed.sum": ("Executed Instructions",),
    "smsp__average_warp_latency_per_inst_issued.ratio": ("Warp Cycles Per Issued Instruction",),
    STALL.format("long_scoreboard"): ("Stall Long Scoreboard",),
    STALL.format("lg_throttle"): ("Stall LG Throttle",),
    "smsp__thread_inst_executed_per_inst_executed.ratio": ("Avg. Active Threads Per Warp",),
    "smsp__thread_inst_executed_pred_on_per_inst_executed.ratio": (
        "Avg. Not Predicated Off Threads Per Warp",
    ),
    "launch__grid_size": ("Grid Size",),
    "launch__block_size": ("Block Size",),
    "launch__sm_count": ("# SMs",),
    "launch__waves_per_multiprocessor": ("Waves Per SM",),
    "launch__registers_per_thread": ("Registers Per Thread",),
    "launch__shared_mem_per_block_static": ("Static Shared Memory Per Block",),
    "launch__shared_mem_per_block_dynamic": ("Dynamic Shared Memory Per Block",),
    "launch__occupancy_limit_registers": ("Block Limit Registers",),
    "launch__occupancy_limit_shared_mem": ("Block Limit Shared Mem",),
    "launch__occupancy_limit_warps": ("Block Limit Warps",),
    "launch__occupancy_limit_blocks": ("Block Limit SM",),
    "launch__occupancy_limit_barriers": ("Block Limit Barriers",),
}
LABELS = {label: metric for metric, labels in _LABELLED.items() for label in labels}
_BY_LOWER_LABEL = {label.lower(): metric for label, metric in LABELS.items()}

_METRIC = re.compile(r"(?:.* \()?(?:\w+\.)*?([a-z0-9]+_[\w.]+)\)?")
_WHOLE = re.compile(r".*\.(sum|max)|(launch__(?!waves)|memory_|sass__|device__|derived__local).*")
# In a raw page these have a dot whatever the locale, beside numbers that follow it.
_SIX_DECIMALS = re.compile(r"[0-9]+\.[0-9]{6}")
_LARGEST = 1e30
_SMALLEST = 1e-12


@dataclass
class Launch:
    """One result, as printed."""

    name: str
    line: int
    process: str = ""
    capability: str = ""
    grid: str = ""
    block: str = ""
    invocations: str = ""
    cells: dict[str, tuple[str, str, int]] = field(default_factory=dict)
    """By metric: its value, its unit and its line."""
    sections: set[str] = field(default_factory=set)
    remarks: list[str] = field(default_factory=list)

    def add(self, metric: str | None, unit: str, value: str, line: int) -> None:
        # Instances follow the total, in brackets.
        value = value.partition(" (")[0]
        if metric and value[:1].isdigit():
            self.cells.setdefault(metric, (value, unit, line))


@functools.lru_cache(maxsize=8192)
def metric_named(label: str, unit: str) -> str | None:
    """From a label, a name or both. None for a metric that no rule reads."""
    label = " ".join(label.lower().split())
    if label == "memory throughput" and unit != "%":
        return "dram__bytes.sum.per_second"
    if label in _BY_LOWER_LABEL:
        return _BY_LOWER_LABEL[label]
    match = _METRIC.fullmatch(label[:300])
    return match[1] if match and is_known(match[1]) else None


def kernels_of(opened: Opened, launches: list[Launch]) -> list[Kernel]:
    if not launches:
        raise opened.refusal("it holds no kernel's results: it is cut short, or none was profiled.")
    texts = (cell[0] for launch in launches[:200] for cell in launch.cells.values())
    decimal = decimal_mark(text for text in texts if not _SIX_DECIMALS.fullmatch(text))
    has_rules = any(launch.remarks for launch in launches)
    return [_kernel(opened, launch, decimal, has_rules) for launch in launches]


def is_usable(value: float) -> bool:
    """No counter is negative or beyond these bounds, within which the rules' sums stay finite."""
    return value == 0 or _SMALLEST < value < _LARGEST


def may_be_triton(process: str, block: list[int]) -> bool:
    """Triton is launched from Python, with blocks of one dimension."""
    return math.prod(block[1:]) == 1 and (not process or "python" in process.lower())


def _kernel(opened: Opened, launch: Launch, decimal: str | None, has_rules: bool) -> Kernel:
    values = {}
    for metric, (text, unit, line) in launch.cells.items():
        factor, base = base_unit(unit)
        if metric.startswith("gpu__time") and base != "s":
            raise opened.refusal(f"line {line}: the duration's unit, {unit[:20]!r}, is no time.")
        whole = bool(_WHOLE.fullmatch(metric)) and factor in (1.0, 1e-9)
        try:
            value = parse_number(text.removesuffix("%"), None if whole else decimal, whole)
        except AmbiguousNumberError as error:
            raise opened.refusal(f"line {line}: {error}") from None
        if value is None:
            raise opened.refusal(f"line {line}: {text[:40]!r} is not a number.")
        if is_usable(value * factor):
            values[metric] = value * factor
    grid, block = (
        [int(n) for n in re.findall("[0-9]{1,10}", text)[:3]]
        for text in (launch.grid, launch.block)
    )
    capability = re.fullmatch("([0-9]{1,2})(?:[.,]([0-9])0*)?", launch.capability)
    kernel = Kernel(
        demangled(launch.name),
        triton=None if may_be_triton(launch.process, block) else False,
        arch=f"sm_{capability[1]}{capability[2] or 0}" if capability else None,
        launches=max(1, int(re.sub("[^0-9]", "", launch.invocations)[:12] or 1)),
        blocks=math.prod(grid) if grid else None,
        block_threads=math.prod(block) if block else None,
    )
    if launch.name.startswith("_Z"):
        kernel.triton = False
    if has_rules:
        said = " ".join(" ".join(launch.remarks).split())
        moved = values.get("dram__bytes.sum.per_second", 0) * values.get(LABELS["Duration"], 0)
        values = ncu_remarks.remarked(said, launch.sections, moved) | values
        kernel.cleared = ncu_remarks.judged(launch.sections)
        kernel.uses_local_memory = ncu_remarks.mentions_local_memory(said) or None
    fill(kernel, values)
    return kernel
