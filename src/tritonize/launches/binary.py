"""What a compiled kernel needs and uses, and which of a target's limits that exceeds."""

import re
import subprocess
import tempfile
from typing import Any

from tritonize.compat import triton_jit
from tritonize.compat.triton_compiled import Stages, needs_of, stages_of
from tritonize.launches import instructions
from tritonize.records.porting import Misfit, MisfitKind
from tritonize.records.timing import Record
from tritonize.targets import RESERVED_SHARED, Target


class Binary(Record):
    registers: int
    """Of one thread. On AMD, vector and accumulator registers together."""
    scalar_registers: int = 0
    spill_bytes: int
    shared_bytes: int
    threads: int
    blocks_per_program: int = 1
    barriers: int = 1
    tensor_memory_columns: int = 0
    parameter_bytes: int
    scratch_bytes: int = 0
    """Global memory that each program gets from the allocator of `triton.set_allocator`."""
    load_bits: int | None = None
    matrix_instructions: tuple[str, ...] = ()
    copy_instructions: tuple[str, ...] = ()
    dots: tuple[str, ...] = ()
    """The operand type of each kind of `tl.dot` in the source."""
    inline_assembly: tuple[str, ...] = ()


def binary_of(kernel: Any, target: Target) -> Binary:
    """Read a `CompiledKernel`, without loading it."""
    stated, stages = needs_of(kernel), stages_of(kernel)
    source, assembly = stages.source_ir, stages.assembly
    needs = _nvidia_needs(stages, target) if target.backend == "cuda" else _amd_needs(assembly)
    needs["shared_bytes"] += stated.shared_bytes
    return Binary(
        threads=stated.warps * target.warp_size,
        blocks_per_program=stated.blocks_per_program,
        tensor_memory_columns=stated.tensor_memory_columns,
        scratch_bytes=stated.scratch_bytes,
        load_bits=instructions.widest_load(assembly),
        matrix_instructions=instructions.used(instructions.MATRIX, assembly),
        copy_instructions=instructions.used(instructions.COPY, assembly),
        dots=instructions.dots(source),
        inline_assembly=instructions.inline_assembly(source),
        **needs,
    )


def _nvidia_needs(stages: Stages, target: Target) -> dict[str, Any]:
    usage = inspected(stages.cubin, "cuobjdump", "-res-usage")
    # From sm_90 on, a cubin counts what the driver reserves for each block as its own.
    reserved = RESERVED_SHARED if target.capability >= (9, 0) else 0
    return {
        "registers": _number("REG:", usage),
        "spill_bytes": _number("STACK:", usage),
        "shared_bytes": max(_number("SHARED:", usage) - reserved, 0),
        "parameter_bytes": instructions.parameter_bytes(stages.assembly),
        "barriers": instructions.barriers(stages.assembly),
    }


def _amd_needs(assembly: str) -> dict[str, Any]:
    return {
        "registers": _number(".vgpr_count:", assembly),
        "scalar_registers": _number(".sgpr_count:", assembly),
        "spill_bytes": _number(".private_segment_fixed_size:", assembly),
        "shared_bytes": _number(".group_segment_fixed_size:", assembly),
        "parameter_bytes": _number(".kernarg_segment_size:", assembly),
    }


def misfits_of(binary: Binary, grid: tuple[int, int, int], target: Target) -> list[Misfit]:
    """The compiler enforces none of these."""
    x, y, z = target.max_grid
    # AMD counts a grid in threads, in 32 bits.
    x = (2**32 - 1) // binary.threads if target.backend == "hip" else x // binary.blocks_per_program
    columns, registers = binary.tensor_memory_columns, binary.registers * binary.threads
    needs: list[tuple[MisfitKind, str, int, int]] = [
        ("shared memory", "bytes of shared memory", binary.shared_bytes, target.shared_per_block),
        ("tensor memory", "columns of tensor memory", columns, target.tensor_memory_columns),
        ("threads", "threads a block", binary.threads, target.threads_per_block),
        ("registers", "registers a block", registers, target.registers_per_sm),
        ("parameter bytes", "bytes of parameters", binary.parameter_bytes, target.parameter_bytes),
        ("cluster size", "blocks a cluster", binary.blocks_per_program, target.cluster_blocks),
        ("grid size", "programs along grid axis 0", grid[0], x),
        ("grid size", "programs along grid axis 1", grid[1], y),
        ("grid size", "programs along grid axis 2", grid[2], z),
    ]
    misfits = [
        Misfit(
            kind=kind,
            detail=f"needs {needed:,} {what}, and {target.name} allows {limit:,}",
            needed=needed,
            limit=limit,
        )
        for kind, what, needed, limit in needs
        if needed > limit
    ]
    # Newer LLVMs complain of PTX on AMD, leave it out, and give a binary all the same.
    ptx = [name for name in instructions.mnemonics(binary.inline_assembly) if "." in name]
    if ptx and target.backend == "hip":
        detail = f"has inline PTX ({ptx[0]}), which is not for AMD"
        misfits.append(Misfit(kind="unsupported instruction", detail=detail))
    return misfits


def _number(label: str, text: str) -> int:
    return max(map(int, re.findall(re.escape(label) + r"\s*(\d+)", text)))


def inspected(cubin: bytes, tool: str, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([triton_jit.nvidia_tool(tool), option, file.name], text=True)
