"""Random ops follow PyTorch's generator and distributions, though not its exact stream."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiling_programs import compiled, imported, tensor
from scipy import stats

SAME_BITS = """
@triton.jit
def same_bits(agree_ptr, seed):
    i = tl.arange(0, 64)
    counter = i.to(tl.int64) * 123456789
    a, b, c, d = philox(seed, counter)
    e, f, g, h = tl.randint4x(seed, counter)
    tl.store(agree_ptr + i, (a == e) & (b == f) & (c == g) & (d == h))
"""


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("draw, law", [(torch.rand_like, "uniform"), (torch.randn_like, "norm")])
def test_distribution(draw, law, dtype):
    x = tensor(20_001, dtype=dtype)
    call = compiled(lambda x: (draw(x), draw(x)), x).call
    torch.manual_seed(0)
    first, second = (values.cpu() for values in call(x))
    assert stats.kstest(first, law).pvalue > 1e-4
    for a, b in [(first, second), (first[1:], first[:-1]), (first[4:], first[:-4])]:
        assert abs(stats.pearsonr(a, b).statistic) < 0.03


def test_the_seed_comes_from_pytorch():
    x = tensor(100)
    call = compiled(lambda x: x + torch.rand_like(x), x).call
    torch.manual_seed(1)
    first, second = call(x), call(x)
    torch.manual_seed(1)
    assert torch.equal(call(x), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("cols", [50, 4099])
def test_every_kernel_sees_the_same_draw(cols):
    def program(x):
        noise = torch.rand_like(x)
        return noise.sum(0), noise.sum(1), noise.t().contiguous(), noise[:, 1:] + 0

    by_column, by_row, turned, tail = compiled(program, tensor(4, 6)).call(tensor(3, cols))
    torch.testing.assert_close(by_column, turned.sum(1))
    torch.testing.assert_close(by_row, turned.sum(0))
    assert torch.equal(tail, turned.t()[:, 1:])


def test_a_half_draw_is_never_one():
    x = tensor(20_000, dtype=torch.bfloat16)
    assert 0.99 < compiled(torch.rand_like, x).call(x).max() < 1


def test_dropout():
    x = torch.ones_like(tensor(20_000))
    kept = compiled(lambda x: F.dropout(x, 0.2), x).call(x)
    assert set(kept.tolist()) == {0, 1.25}
    assert abs(kept.mean() - 1) < 0.02


def test_a_count_is_exact_and_its_points_never_reach_memory():
    def count(n):
        x, y = torch.rand(n, device="cuda"), torch.rand(n, device="cuda")
        return (x * x + y * y <= 1).sum(), (x < 1).sum()

    result = compiled(count, 10**8)
    assert "torch.empty((n" not in result.source
    hits, everything = result.call(50_003)
    assert (everything.dtype, everything.item()) == (torch.int64, 50_003)
    assert abs(4 * hits.item() / 50_003 - math.pi) < 0.04


def test_philox_is_tritons():
    x = tensor(64)
    module = imported(compiled(torch.rand_like, x).source + SAME_BITS)
    agree = torch.zeros(64, dtype=torch.bool, device=x.device)
    module.same_bits[(1,)](agree, 2**40 + 12345)
    assert agree.all()


@pytest.mark.parametrize("cols", [4099, 4100, 6000])
def test_a_row_that_is_only_reduced_has_the_same_draw(cols):
    def weighted(x):
        return (torch.rand_like(x) * torch.arange(x.shape[1], device=x.device)).sum(1)

    x, results = tensor(3, cols), []
    for program in (weighted, torch.rand_like):
        call = compiled(program, tensor(4, 6)).call
        torch.manual_seed(2)
        results.append(call(x))
    sums, noise = results
    torch.testing.assert_close(sums, (noise * torch.arange(cols, device=x.device)).sum(1))
