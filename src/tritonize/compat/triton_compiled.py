"""What Triton keeps of a compiled kernel: its code at each stage, and what it needs to run."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Stages:
    source_ir: str
    """The first IR. Gluon's kernels start at the GPU's."""
    gpu_ir: str
    assembly: str
    """PTX, or AMDGCN."""
    cubin: bytes
    """Empty for AMD."""


@dataclass(frozen=True)
class Needs:
    warps: int
    blocks_per_program: int
    shared_bytes: int
    """The dynamic part, which the launcher asks for."""
    tensor_memory_columns: int
    scratch_bytes: int


def stages_of(compiled: Any) -> Stages:
    asm = compiled.asm
    gpu_ir, assembly = asm["ttgir"], asm.get("ptx") or asm["amdgcn"]
    return Stages(asm.get("ttir", gpu_ir), gpu_ir, assembly, asm.get("cubin", b""))


def needs_of(compiled: Any) -> Needs:
    given = compiled.metadata
    on_nvidia = given.target.backend == "cuda"
    columns, scratch = (given.tmem_size, given.global_scratch_size) if on_nvidia else (0, 0)
    return Needs(given.num_warps, given.num_ctas, given.shared, columns or 0, scratch or 0)
