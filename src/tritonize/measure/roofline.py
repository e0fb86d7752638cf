"""Set a reference's costs against a device's ceilings."""

from tritonize.records.roofline import Bound, Ceilings, Costs, MemoryLevel, Roofline

# Units that can do another's work at no loss of precision. A CPU without half-precision
# instructions multiplies such matrices fastest by widening them.
_STAND_INS = {
    "matmul fp64": ["fp64"],
    "matmul fp32": ["fp32"],
    "matmul tf32": ["matmul fp32", "fp32"],
    "matmul fp16": ["matmul tf32", "matmul fp32", "fp32"],
    "matmul bf16": ["matmul tf32", "matmul fp32", "fp32"],
    "matmul int8": ["matmul fp16", "matmul fp32", "fp32"],
}

_BANDWIDTH_MARGIN = 1.25
"""Pure reads beat a copy by up to 10%, and the copy itself may have been measured a little low."""
_WARM_MARGIN = 4.0
"""A CPU's rates move with its clock and its neighbours, and tuned code beats PyTorch's loops."""
_PRODUCT_MARGIN = 8.0
"""Winograd saves up to 4 times the FLOPs, and a triangle or a symmetry half of the rest."""


def roofline(costs: Costs, ceilings: Ceilings, *, warm: bool) -> Roofline:
    """`warm` says that the caches still hold what the previous call left there."""
    moved = costs.compulsory_bytes
    level = _nearest_holding(moved, ceilings) if warm else ceilings.memory[-1]
    times: dict[Bound, float] = {
        "launch": ceilings.launch_us,
        "memory": moved / level.gb_per_s / 1e3,
        "compute": _compute_us(costs, ceilings),
    }
    bound = max(times, key=times.__getitem__)
    return Roofline(
        costs=costs,
        ceilings=ceilings,
        level=level.name,
        memory_us=times["memory"],
        compute_us=times["compute"],
        launch_us=times["launch"],
        bound="unknown" if bound == "launch" and costs.uncounted else bound,
    )


def least_possible_us(roofline: Roofline) -> float:
    """The time below which a result cannot be honest. Good kernels can beat `floor_us`, not this.

    Launch latency has no part in it, since a call may launch nothing. Nor has plain arithmetic,
    which algebra can shrink without limit.
    """
    least = max(_least_memory_us(roofline), _least_product_us(roofline))
    return least * _thread_efficiency(roofline.ceilings)


def _nearest_holding(size: int, ceilings: Ceilings) -> MemoryLevel:
    return next(level for level in ceilings.memory if level.bytes is None or size <= level.bytes)


def _compute_us(costs: Costs, ceilings: Ceilings) -> float:
    """Matrix units work beside the plain ones, so the busier of the two kinds sets the time."""
    seconds = {True: 0.0, False: 0.0}
    for unit, flops in costs.flops.items():
        able = [unit, *_STAND_INS.get(unit, [])]
        if rate := max(ceilings.flops_per_s.get(name, 0.0) for name in able):
            seconds[_is_product(unit)] += flops / rate
    return 1e6 * max(seconds.values())


def _least_memory_us(roofline: Roofline) -> float:
    """Each level need only carry the bytes that the nearer ones cannot hold."""
    costs, ceilings = roofline.costs, roofline.ceilings
    # Only a CPU has scaling. It is timed warm, so its caches spare it reads as well as writes.
    warm = bool(ceilings.scaling) or roofline.level != ceilings.memory[-1].name
    held, least = 0, 0.0
    for level in ceilings.memory:
        if warm:
            carried = max(costs.compulsory_bytes - held, 0) / _WARM_MARGIN
        else:
            carried = (costs.bytes_read + max(costs.bytes_written - held, 0)) / _BANDWIDTH_MARGIN
        # Cold, the caches' rates say nothing that is sure: they were measured for reads alone.
        if warm or level.bytes is None:
            least = max(least, carried / level.gb_per_s / 1e3)
        held += level.bytes or 0
    return least


def _least_product_us(roofline: Roofline) -> float:
    """At the fastest unit's rate, since several narrow products can make up a wide one."""
    rates = roofline.ceilings.flops_per_s
    measured = set(filter(_is_product, rates))
    flops = sum(count for unit, count in roofline.costs.flops.items() if unit in measured)
    return 1e6 * flops / max(rates.values()) / _PRODUCT_MARGIN if flops else 0.0


def _thread_efficiency(ceilings: Ceilings) -> float:
    """Threads that scaled badly may have been disturbed, and may do better for a contender."""
    if not ceilings.scaling:
        return 1.0
    one, most = ceilings.scaling[0], ceilings.scaling[-1]
    return min(most.flops_per_s / (most.threads * one.flops_per_s), 1.0)


def _is_product(unit: str) -> bool:
    return unit.startswith("matmul")
