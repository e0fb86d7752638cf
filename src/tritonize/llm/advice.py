"""Short advice for a reference's pattern, judged by its ops, and for the installed Triton."""

import re
from collections.abc import Iterator

from tritonize.records.generated import Brief

MOVES = frozenset(
    ["clone", "copy", "_to_copy", "cat", "stack", "repeat", "constant_pad_nd", "arange"]
)
"""Ops that rearrange values, and compute none."""

_PLAIN_PRODUCTS = ("mm", "bmm", "mv", "dot")
_PRODUCTS = (*_PLAIN_PRODUCTS, "addmm", "baddbmm", "addbmm", "addmv", "_grouped_mm", "_scaled_mm")
_CONVOLUTIONS = ("convolution", "_convolution")
VENDOR = {_PRODUCTS: _PLAIN_PRODUCTS, _CONVOLUTIONS: _CONVOLUTIONS}
"""The families of ops that a vendor's library does, each with its plainest members."""

_REDUCTION = (
    r"sum|mean|prod|a?max|a?min|arg(max|min)|var.*|std.*|any|all|logsumexp|.*softmax|.*norm.*"
    r"|.*_loss.*"
)
_PRODUCT = "|".join(_PRODUCTS)

# Advice applies if each of its patterns matches one of the ops.
_PATTERNS: dict[tuple[str, ...], str] = {
    (_REDUCTION,): (
        "Reduction: where a row fits in registers (up to about 32,768 elements), load it once and "
        "finish it in one program. Loop over longer rows. With few rows, split each among "
        "programs and combine. Masked lanes need the neutral element."
    ),
    (r".*softmax|logsumexp|exp", r".*softmax|logsumexp|a?max"): (
        "Exponentials: subtract the maximum. In a loop, keep a running maximum and rescale the "
        "running sum, and guard against -inf minus -inf."
    ),
    (r"var.*|std.*|.*(layer|group|batch)_norm.*",): (
        "Variance: subtract the mean first, or use Welford's update. E[x^2] - E[x]^2 fails."
    ),
    (_PRODUCT,): (
        "Matmul: tl.dot on tiles of 64 to 256 with an fp32 accumulator, 3 or 4 stages, programs "
        "grouped for L2, and the epilogue fused before the store. fp32 operands default to TF32: "
        'unless that is allowed, pass input_precision="tf32x3" (NVIDIA) or "ieee".'
    ),
    (rf"{_PRODUCT}|.*attention.*", r".*softmax|.*attention.*"): (
        "Attention: never store the scores. Loop over blocks of keys with an online softmax, use "
        "exp2 with the scale folded in, and skip blocks that the mask hides entirely."
    ),
    ("|".join(_CONVOLUTIONS),): (
        "Convolution: cuDNN is hard to beat, except for depthwise or tiny filters. The gain is "
        "mostly in fusing what surrounds it."
    ),
    (r"cum.*|logcumsumexp",): (
        "Scan: tl.cumsum or tl.associative_scan within a block, with a carry from block to block."
    ),
    (r"rand.*|normal|uniform|bernoulli|.*dropout",): (
        "Random numbers: results are compared statistically. Draw a new seed from torch at each "
        "call, give each element its own counter, and use all four outputs of tl.rand4x."
    ),
    (r"index.*|gather|scatter.*|embedding.*",): (
        "Gather and scatter: put the contiguous axis in the lanes. Indices may repeat, so a "
        "scattered sum needs tl.atomic_add."
    ),
    (r"_fft.*",): (
        "FFT: Triton has no complex type, so pass torch.view_as_real. Do Stockham passes of radix "
        "8 or 16 in registers, with twiddles computed in float64."
    ),
}
_MOVING = (
    "Data movement: both the loads and the stores must be contiguous across lanes. For a "
    "transpose, move square tiles of 64."
)
_ELEMENTWISE = (
    "Elementwise: one kernel that reads each input once and writes each result once, in blocks "
    "of 1,024 to 4,096 along the contiguous axis."
)
_TRITON = (
    "tl.arange takes a constexpr power of two, and tl.dot sizes from 16. Mask the rest.",
    "Widen fp16 and bf16 to tl.float32 on loading. tl.exp and its like take no half types.",
    "Cast program ids to tl.int64 before multiplying by a stride.",
    "tanh, pow and other math functions come from `from triton.language.extra import libdevice`.",
    "A kernel has no break or continue, and reads only globals that are tl.constexpr(...).",
    "tl.max and tl.maximum drop NaN, where PyTorch keeps it.",
    "Each autotune configuration is compiled and checked: list four at most, and name what a "
    "kernel accumulates into in reset_to_zero or restore_value.",
)


def is_vendors(op: str) -> bool:
    return any(op in family for family in VENDOR)


def pattern_advice(brief: Brief) -> list[str]:
    found = [
        advice
        for patterns, advice in _PATTERNS.items()
        if all(any(re.fullmatch(pattern, op) for op in brief.ops) for pattern in patterns)
    ]
    if found or not brief.ops:
        return found
    return [_ELEMENTWISE if brief.ops.keys() - MOVES else _MOVING]


def triton_advice(version: str) -> Iterator[str]:
    yield from _TRITON
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if release >= (3, 9):
        yield "tl.make_block_ptr is gone. Use pointers, or tensor descriptors."
    yield "tl.make_tensor_descriptor needs triton.set_allocator, and strides of 16-byte multiples."
