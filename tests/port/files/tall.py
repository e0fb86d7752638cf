"""Its programs lie along the grid's second axis, which ends at 65,535."""

import triton
import triton.language as tl


@triton.jit
def clear(x, BLOCK: tl.constexpr):
    tl.store(x + tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), 0.0)


def cleared(x):
    clear[(1, len(x) // 64)](x, 64)
    return x
