"""What to know about a kernel that compiles: it misses the tensor cores, or is tied to a GPU."""

import re

from tritonize.launches.binary import Binary
from tritonize.launches.instructions import mnemonics
from tritonize.records.porting import Flag
from tritonize.targets import Target

# The first that matches says where an instruction exists.
_GENERATIONS = (
    (r"^wgmma", "sm_90 alone"),
    (r"^tcgen05|^cvt\.rs\.", "the sm_100 family"),
    (r"e2m1|e2m3|e3m2|ue8m0|\.f32x2", "sm_100 and later"),
    (
        r"^(griddepcontrol|cp\.(reduce\.)?async\.bulk|elect|multimem|mapa|stmatrix|setmaxnreg"
        r"|tensormap|barrier\.cluster|fence\.proxy\.async|(tanh|ex2|add|sub|mul|atom|red)\..*bf16)",
        "sm_90 and later",
    ),
    (r"e4m3|e5m2", "sm_89 and later"),
)


def flags_of(binary: Binary, target: Target) -> list[Flag]:
    flags = [_tensor_cores(binary, target), _inline_assembly(binary, target)]
    return [flag for flag in flags if flag]


def _tensor_cores(binary: Binary, target: Target) -> Flag | None:
    if binary.dots and not binary.matrix_instructions:
        why = "its types or tile sizes have no matrix instruction here"
        if binary.dots == ("f32",):
            why = "they have no IEEE float32; input_precision='tf32x3' comes close and uses them"
        return Flag(kind="no tensor cores", detail=f"tl.dot misses the tensor cores: {why}")
    best = target.best_matrix_instruction
    # Float64 has only the older instruction.
    if best and "mma" in binary.matrix_instructions and binary.dots != ("f64",):
        which = "one tl.dot" if best in binary.matrix_instructions else "tl.dot"
        why = "needs tiles of at least 64 rows, and num_warps of 4 or 8"
        if "i8" in binary.dots or "scaled" in binary.dots:
            why += ", and does not take every type"
        return Flag(kind="older tensor cores", detail=f"{which} uses mma, not {best}, which {why}")
    return None


def _inline_assembly(binary: Binary, target: Target) -> Flag | None:
    if not binary.inline_assembly:
        return None
    names = mnemonics(binary.inline_assembly)
    language, home = ("PTX", "NVIDIA") if target.backend == "cuda" else ("AMDGCN", "AMD")
    for pattern, generation in _GENERATIONS if target.backend == "cuda" else ():
        if special := [name for name in names if re.search(pattern, name)]:
            names, home = special, generation
            break
    shown = ", ".join(names[:3]) + ", ..." * (len(names) > 3)
    return Flag(kind="inline assembly", detail=f"inline {language} ({shown}) ties it to {home}")
