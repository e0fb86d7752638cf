"""Scans against PyTorch, on each skeleton, and what is fused with them."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiling_programs import DEVICE, assert_matches, compiled, tensor


def keep_the_start(x):
    y = x.clone()
    y[:, 2:] = x.cumsum(1)[:, 2:]
    return y


# The number is the kernels that it needs.
PROGRAMS = {
    "rows": (lambda x: (x * 2).cumsum(1).tanh(), 1),
    "columns": (lambda x: x.cumsum(0) + x, 1),
    "product": (lambda x: (1 + x / 64).cumprod(-1), 1),
    "logarithms": (lambda x: x.logcumsumexp(1), 1),
    "drawdown": (lambda x: x.cumsum(1).cummax(1).values - x.cumsum(1), 1),
    "least_so_far": (lambda x: tuple(x.cummin(0)), 1),
    "last_positive": (lambda x: (x > 0).cummax(1).indices, 1),
    "most_to_come": (lambda x: x.flip(1).cummax(1).values.flip(1), 1),
    "masked": (lambda x: (x * (x > 0)).cumsum(1), 1),
    "reversed": (lambda x: x.flip(1).cumsum(1).flip(1), 1),
    "reversed_columns": (lambda x: x.flip(0).logcumsumexp(0).flip(0), 1),
    "exclusive": (lambda x: F.pad(x.cumsum(1)[:, :-1], (1, 0)), 1),
    "offsets": (lambda x: torch.cat([x[:, :1], (x > 0).cumsum(1)], 1), 1),
    "of_softmax": (lambda x: x.softmax(1).cumsum(1), 1),
    "then_reduced": (lambda x: x.cumsum(1) - x.cumsum(1).amax(1, keepdim=True), 1),
    "twice": (lambda x: (x / 64).cumsum(1).tanh().cumsum(1), 1),
    "in_place": (lambda x: x.cumsum_(1), 1),
    "both_axes": (lambda x: (x / 8).cumsum(0).cumsum(1), 2),
    "both_ways": (lambda x: x.cumsum(1) + x.flip(1).cumsum(1).flip(1), 2),
    "across_a_reduction": (lambda x: (x - x.mean(0)).cumsum(1).sum(0), 3),
    "shared_by_rows": (lambda x: x * x[0].cumsum(0), 2),
    "late_start": (lambda x: x.cumsum(1)[:, 2:] + x.cumsum(1)[:, -1:], 3),
    "partly_used": (keep_the_start, 1),
    "flattened": (lambda x: x.flatten().cumsum(0), 1),
    "of_a_constant": (lambda x: torch.ones_like(x).cumsum(0), 1),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_short(name):
    program, kernels = PROGRAMS[name]
    result = compiled(program, tensor(6, 10))
    assert not result.torch_ops
    assert result.kernels <= kernels
    assert_matches(result.call, program, tensor(7, 13, seed=1), tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_long(name):
    program, _ = PROGRAMS[name]
    call = compiled(program, tensor(6, 10)).call
    for shape in [(2, 4100), (300, 5)]:
        assert_matches(call, program, tensor(*shape, seed=2, dtype=torch.float32), tolerance=1e-3)


def test_a_reversed_scan_reads_forwards():
    source = compiled(PROGRAMS["reversed"][0], tensor(6, 10)).source
    assert "reverse=True" in source and "- col" not in source


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (1, 1), (6, 9), (6, 4100)])
def test_edges(shape):
    def program(x):
        return x.cumsum(1), x.tanh().cumprod(1), x.logcumsumexp(1), *x.cummax(1), *x.cummin(1)

    x = tensor(*shape, seed=3)
    if len(x) == 6:
        x[0, 4], x[1, 2:4], x[2, :-1], x[3], x[4, 3] = math.nan, math.inf, -math.inf, -math.inf, 0
    call = compiled(program, tensor(4, 6)).call
    torch.testing.assert_close(call(x), program(x), rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.bfloat16, torch.float64])
def test_types(dtype):
    def program(x):
        return x.cumsum(1), x.cumprod(1), x.abs().cumsum(1, dtype=torch.int8) if signed else x

    signed = dtype != torch.bool
    x = tensor(2, 5, 3, dtype=dtype, seed=4)
    assert_matches(compiled(program, x).call, program, x)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.bfloat16, torch.float64])
def test_of_equal_extremes_the_last_wins(dtype):
    def program(x):
        return *x.cummax(1), *x.cummin(-1)

    x = (tensor(3, 70, 9, seed=4) * 2).abs().round().to(dtype)
    result = compiled(program, x)
    assert not result.torch_ops
    torch.testing.assert_close(result.call(x), program(x), rtol=0, atol=0)


def test_an_extreme_is_found_again_by_a_kernel_that_sums_in_another_order():
    def program(x):
        values, indices = x.softmax(1).cummax(1)
        return values / values[:, -1:], indices

    x = tensor(6, 300, seed=1)
    torch.testing.assert_close(compiled(program, x).call(x), program(x))


def test_a_product_stays_infinite_or_zero():
    x = tensor(2, 4200, seed=5) * torch.tensor([[0.1], [100]], device=DEVICE)
    x[0, 0], x[1, 0] = -math.inf, 0
    expected = x.cpu().cumprod(1).to(DEVICE)
    assert torch.equal(compiled(lambda x: x.cumprod(1), x).call(x), expected)


def test_few_long_rows_stay_in_pytorch():
    result = compiled(lambda x: x.cumsum(0) * 2, torch.empty(2**20, device="meta"))
    assert result.torch_ops == ["aten::cumsum"]
