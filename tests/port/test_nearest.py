"""Which block sizes the search may change, and what it says of the grid."""

import pytest

FILE = """
import triton, triton.language as tl

@triton.heuristics({{"EVEN": lambda args: args["n"] % args["BLOCK_M"] == 0}})
@triton.jit
def scores(x, n, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr, EVEN: tl.constexpr):
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    dim, key = tl.arange(0, BLOCK_D), tl.arange(0, 16)[None, :]
    q, k = tl.load(x + row * BLOCK_D + dim[None, :]), tl.load(x + dim[:, None] * 16 + key)
    tl.store(x + row * 16 + key, tl.dot(q, k))

def run(x):
    scores[{grid}](x, 192, 128, BLOCK_D=512, num_stages=1, num_warps=8)
"""


@pytest.mark.parametrize(
    ("grid", "expected"), [('lambda c: (-(-192 // c["BLOCK_M"]),)', (3, 1, 1)), ("(2,)", None)]
)
def test_a_tile_shrinks_and_a_block_that_covers_a_head_does_not(ported, tmp_path, grid, expected):
    (tmp_path / "scores.py").write_text(FILE.format(grid=grid))
    (kernel,) = ported(tmp_path / "scores.py", "rtx4090", ["f16[192,512]"]).targets[0].kernels
    assert not kernel.fits and not kernel.config["EVEN"]
    assert kernel.nearest.changes == {"BLOCK_M": 64} and kernel.nearest.config["EVEN"]
    assert kernel.nearest.grid == expected
