"""The rules. Each gives a Fault, None for healthy code, or UNKNOWN if its figures are missing."""

import enum
from collections.abc import Callable
from dataclasses import dataclass

from tritonize.doctor.cpu.record import CpuRun, ratio

# Where the top-down method calls a share of the pipeline's slots worth a look.
MEMORY_BOUND, BAD_SPECULATION = 0.2, 0.15
WORTH_FIXING = 0.1

# Typical costs, for counts that come with no stall times. A miss to DRAM takes some 250 cycles,
# but about three overlap.
MISPREDICT_CYCLES, L1_MISS_CYCLES, LLC_MISS_CYCLES = 17, 5, 80
CYCLES_PER_US = 3000
BUSY_IPC = 2.0
"""A core that retires this much is hiding its misses, however many there are."""
LANES = 4


class _Unknown(enum.Enum):
    UNKNOWN = enum.auto()


UNKNOWN = _Unknown.UNKNOWN


@dataclass(frozen=True)
class Fault:
    evidence: str
    advice: str
    share: float | None
    """What a fix could save of this run's time."""


Verdict = Fault | _Unknown | None

_LOCALITY = (
    "Walk memory in the order it is laid out (innermost loop over the last axis), block loops so "
    "that a tile is reused while in cache, and replace pointer chasing with flat arrays."
)
_ADVICE_BY_LEVEL = {
    "L1": "Loads wait although they hit L1: align data, avoid strides that are multiples of 4 KiB, "
    "keep values in registers instead of storing and reloading them, and try huge pages.",
    "L3": "Block loops so that a tile fits in L2, and give each thread data of its own, padded to "
    "64 bytes, so that cache lines do not bounce between cores.",
    "stores": "Pad what each thread writes to 64 bytes against false sharing, write in order, and "
    "use streaming stores for output that is not read soon.",
}


def cpu_cache(run: CpuRun) -> Verdict:
    if run.memory_bound is not None:
        share = run.memory_bound
        evidence = f"{share:.0%} of pipeline slots wait for memory"
    elif run.stalls:
        share = max(run.stalls.values())
        evidence = "The core waits for memory"
    elif run.back_end_bound is not None and run.back_end_bound < MEMORY_BOUND:
        return None
    else:
        return _cache_by_counts(run)
    if share < MEMORY_BOUND:
        return None
    level = max(run.stalls, key=lambda name: run.stalls[name], default="")
    if run.stalls.get(level):
        evidence += f", with {run.stalls[level]:.0%} of cycles stalled on {level}"
    else:
        level = ""
    advice = _ADVICE_BY_LEVEL.get(level, _LOCALITY)
    if (run.bandwidth_bound or 0) >= MEMORY_BOUND:
        evidence += f". DRAM is near its peak for {run.bandwidth_bound:.0%} of the time"
        advice = "Move fewer bytes: fuse passes over the data, block loops, and use smaller types."
    if (run.remote_accesses or 0) >= MEMORY_BOUND:
        evidence += f"; {run.remote_accesses:.0%} of DRAM accesses go to another socket"
        advice += " Pin threads, and have each touch its own data first (or use numactl)."
    return Fault(f"{evidence}.", advice, share)


def _cache_by_counts(run: CpuRun) -> Verdict:
    levels = (
        ("last-level cache", run.llc_misses, run.llc_accesses, LLC_MISS_CYCLES),
        ("L1", run.l1_misses, run.l1_loads, L1_MISS_CYCLES),
    )
    cycles = _cycles(run)
    if not cycles or all(misses is None for _, misses, _, _ in levels):
        return UNKNOWN
    costs = [((misses or 0) * cost / cycles, name, misses, of) for name, misses, of, cost in levels]
    share = min(sum(cost for cost, *_ in costs), run.back_end_bound or 0.8)
    if share < MEMORY_BOUND or (run.ipc or 0) >= BUSY_IPC:
        return None
    _, name, misses, accesses = max(costs, key=lambda cost: cost[0])
    rate = ratio(misses, accesses)
    evidence = f"{misses:,.0f} {name} misses" + (f" ({rate:.0%} of accesses)" if rate else "")
    evidence += f" cost an estimated {share:.0%} of the cycles"
    evidence += f", at {run.ipc:.2f} instructions a cycle." if run.ipc else "."
    return Fault(evidence, _LOCALITY, share)


def branch_misses(run: CpuRun) -> Verdict:
    rate = ratio(run.branch_misses, run.branches)
    counted = ratio(run.branch_misses, (_cycles(run) or 0) / MISPREDICT_CYCLES)
    slots = run.bad_speculation if run.mispredict_bound is None else run.mispredict_bound
    wrong = "" if rate is None else f"{rate:.1%} of branches are mispredicted"
    if slots is not None:
        # Bad speculation also holds machine clears, which no branch causes.
        clears = run.mispredict_bound is None and counted is not None and counted < slots / 4
        if slots < BAD_SPECULATION or clears:
            return None
        share = slots
        lost = f"{slots:.0%} of pipeline slots go to work that is thrown away"
        evidence = f"{wrong}, and {lost}." if wrong else f"{lost}."
    elif counted is not None:
        if counted < WORTH_FIXING:
            return None
        share = min(counted, 0.8)
        wrong = wrong or f"{run.branch_misses:,.0f} branches are mispredicted"
        evidence = f"{wrong}, which costs an estimated {share:.0%} of the cycles."
    else:
        return UNKNOWN
    advice = (
        "Replace branches on data with selects, min and max, or masks; or sort or partition the "
        "data first. `perf record -e branch-misses` finds the lines."
    )
    return Fault(evidence, advice, share)


def unvectorised(run: CpuRun) -> Verdict:
    if run.floating_point is not None and run.floating_point < WORTH_FIXING:
        return None
    if run.packed is None:
        return UNKNOWN
    if run.packed >= 0.5:
        return None
    evidence, share = f"{1 - run.packed:.0%} of floating-point instructions are scalar", None
    if run.floating_point is not None:
        evidence += f", and floating point is {run.floating_point:.0%} of all instructions"
        # Each scalar op brings about a load and some loop overhead, which vectorise with it.
        loops = min(1.0, 3 * run.floating_point * (1 - run.packed))
        share = loops * (1 - 1 / LANES) * (1 - (run.memory_bound or 0))
    advice = (
        "Compile with -O3 -march=native, and see why loops stay scalar with -fopt-info-vec-missed "
        "(Clang: -Rpass-missed=loop-vectorize). Mark pointers `restrict`, keep the inner stride at "
        "1, and give sums `#pragma omp simd reduction`."
    )
    return Fault(f"{evidence}.", advice, share)


_BALANCE = (
    "Split the work into more, smaller pieces that idle threads take (OpenMP: schedule(dynamic)), "
    "and shorten the serial parts between parallel ones."
)


def thread_imbalance(run: CpuRun) -> Verdict:
    if run.whole_cpu_us is not None or run.threads == 1:
        return None
    verdicts = [_spinning(run), _uneven_loads(run), _idle_threads(run)]
    if fault := next((each for each in verdicts if isinstance(each, Fault)), None):
        return fault
    return None if None in verdicts else UNKNOWN


def _spinning(run: CpuRun) -> Verdict:
    at_barriers, spinning = ratio(run.barrier_us, run.cpu_us), ratio(run.spin_us, run.cpu_us)
    if at_barriers is not None and at_barriers >= WORTH_FIXING:
        evidence = (
            f"{at_barriers:.0%} of the CPU time is spent waiting for other threads to finish."
        )
        return Fault(evidence, _BALANCE, at_barriers)
    if spinning is not None and spinning >= WORTH_FIXING:
        evidence = f"{spinning:.0%} of the CPU time is spent spinning, on locks or at barriers."
        return Fault(evidence, f"{_BALANCE} Hold locks for less time, or shard them.", spinning)
    # Threads that sleep while they wait leave no sign here.
    return UNKNOWN


def _uneven_loads(run: CpuRun) -> Verdict:
    if not run.loads:
        return UNKNOWN
    most = max(run.loads)
    # Threads that hardly run are a runtime's housekeeping, and no part of the work.
    working = [load for load in run.loads if load > 0.05 * most]
    busiest = None
    if run.loads_are == "thread times":
        busiest = ratio(most, run.wall_us)
    elif run.wall_us:
        busiest = most / (run.wall_us * CYCLES_PER_US * 0.6)  # A busy core may clock low.
    # If even the busiest mostly waits, the others' share of the work is not what takes the time.
    if len(working) < 2 or (busiest is not None and busiest < 0.6):
        return None
    mean = sum(working) / len(working)
    if 1 - mean / most < 2 * WORTH_FIXING:
        return None
    kind = "CPUs" if run.loads_are == "CPU cycles" else "threads"
    evidence = (
        f"Of {len(working)} working {kind}, the busiest runs {most / mean:.1f} times as long as "
        f"the average, and {most / min(working):.1f} times as long as the least busy."
    )
    return Fault(evidence, _BALANCE, (1 - mean / most) * min(busiest or 1.0, 1.0))


def _idle_threads(run: CpuRun) -> Verdict:
    used = run.cpus_used
    if used is None or run.loads:
        return UNKNOWN
    if run.threads is None or run.logical_cpus is None:
        return None if used <= 1.1 else UNKNOWN
    possible = min(run.threads, run.logical_cpus)
    # Near one CPU, the program is serial and its other threads are only helpers.
    if used <= 1.2 or used >= possible / 2:
        return None
    evidence = f"{run.threads} threads keep only {used:.1f} of {run.logical_cpus} CPUs busy."
    advice = f"{_BALANCE} If they wait for I/O or locks, `vtune -collect threading` shows which."
    # Some of the threads are helpers, and some CPUs share a core.
    return Fault(evidence, advice, (1 - used / possible) / 2)


def _cycles(run: CpuRun) -> float | None:
    time_us = run.cpu_us or run.wall_us
    return run.cycles or (time_us and time_us * CYCLES_PER_US)


@dataclass(frozen=True)
class Rule:
    judge: Callable[[CpuRun], Verdict]
    perf: str
    vtune: str
    """With `perf`, the commands that collect what it needs."""


_DETAILED = "perf stat -d -- COMMAND"
_SNAPSHOT = "vtune -collect performance-snapshot -- COMMAND"
_FLOPS = "perf stat -e instructions,fp_arith_inst_retired.scalar,fp_arith_inst_retired.vector"

RULES = {
    "cpu-cache": Rule(cpu_cache, _DETAILED, _SNAPSHOT),
    "branch-misses": Rule(branch_misses, _DETAILED, _SNAPSHOT),
    "unvectorised": Rule(unvectorised, f"{_FLOPS} -- COMMAND", _SNAPSHOT),
    "thread-imbalance": Rule(
        thread_imbalance,
        "perf stat --per-thread -e task-clock -p PID",
        "vtune -collect threading -- COMMAND",
    ),
}
