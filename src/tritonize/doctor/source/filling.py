"""A studied launch as the record that Nsight Compute's counters also fill."""

from dataclasses import replace

from tritonize.doctor.kernels.record import Kernel
from tritonize.doctor.source.chips import Chip
from tritonize.doctor.source.cures import is_scattered
from tritonize.doctor.source.estimate import Case, estimate, peak_flops
from tritonize.doctor.source.study import Study
from tritonize.targets import SECTOR_BYTES

_LIMITS = {"shared": "shared memory", "tmem": "tensor memory"}


def kernel_of(study: Study, chip: Chip) -> Kernel:
    compiled = study.compiled
    misses_cores = any(flag.kind == "no tensor cores" for flag in compiled.flags)
    blocks = study.programs * int(compiled.config.get("num_ctas") or 1)
    kernel = Kernel(
        compiled.name,
        triton=True,
        arch=chip.target.name,
        launches=study.launches,
        location=study.location,
        blocks=blocks,
        block_threads=compiled.threads,
        sms=chip.sms,
        waves=blocks / (chip.sms * max(compiled.blocks_per_sm, 1)),
        registers=compiled.registers,
        dynamic_shared_bytes=compiled.shared_bytes,
        spill_store_bytes=study.spill_bytes,
        occupancy_limit=compiled.occupancy,
        block_limits={_LIMITS.get(by, by): limit for by, limit in study.block_limits.items()},
        l2_capacity_bytes=chip.cache_bytes,
        footprint_bytes=study.tensor_bytes or None,
        multiplies_matrices=misses_cores or bool(compiled.matrix_instructions),
        tensor_flops=0 if misses_cores else None,
    )
    return _with_work(kernel, Case(study, study.work, chip)) if study.work else kernel


def _with_work(kernel: Kernel, case: Case) -> Kernel:
    flows, products = case.work.flows, case.work.products
    time_us = estimate(case).time_us
    # A share of peak is of the whole GPU, however few of its SMs have work.
    share = {unit: us / time_us for unit, us in estimate(replace(case, spread=True)).units.items()}
    busy = max(us for unit, us in share.items() if unit != "latency")
    on_cores = sum(2 * product.products for product in products if product.form == "tensor")
    off_cores = sum(2 * product.products for product in products if product.form != "tensor")
    return replace(
        kernel,
        time_us=time_us,
        compute_share=max(share["tensor"], share["fma"]),
        memory_share=max(share["dram"], share["l2"], share["port"], share["l1"]),
        dram_share=share["dram"],
        l1_share=share["l1"],
        l2_share=share["l2"],
        tensor_share=share["tensor"],
        fma_share=share["fma"],
        sectors=sum(f.request_bytes for f in flows) / SECTOR_BYTES,
        ideal_sectors=sum(f.used if is_scattered(f) else f.request_bytes for f in flows)
        / SECTOR_BYTES,
        stalls={"global memory": 1 - busy if share["latency"] > busy else 0.0},
        footprint_bytes=sum(flow.first for flow in flows),
        l1_bytes=sum(flow.request_bytes for flow in flows if flow.requests),
        l2_bytes=sum(flow.l2 if flow.kind == "load" else flow.request_bytes for flow in flows),
        dram_bytes=sum(flow.dram for flow in flows),
        flops=on_cores + off_cores + case.work.float_ops,
        tensor_flops=on_cores,
        multiplies_matrices=bool(products),
        peak_flops_per_second=peak_flops(case),
        peak_dram_bytes_per_second=case.chip.dram_bytes * 1e6,
    )


def merged(estimated: Kernel, measured: Kernel) -> Kernel:
    """What was measured wins. Estimates go only where no counter could have spoken."""
    from_source = ("triton", "launches", "location", "multiplies_matrices")
    if_missing = ("footprint_bytes", "spill_store_bytes", "occupancy_limit", "l2_capacity_bytes")
    names = [*from_source, *(name for name in if_missing if getattr(measured, name) is None)]
    return replace(measured, **{name: getattr(estimated, name) for name in names})
