"""Every kind of op, against PyTorch, at the example's sizes and at others."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiling_programs import DEVICE, assert_matches, assert_same, compiled, tensor

HALF, BRAIN, DOUBLE = torch.float16, torch.bfloat16, torch.float64


def assign_interior(x):
    out = torch.zeros_like(x)
    out[1:-1, 1:-1] = x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2] - 4 * x[1:-1, 1:-1]
    return out


def assign_in_steps(x):
    y = x.clone()
    y[:, ::2] = 0
    y[0] = y[-1] * 2
    y[y < -1] = 7
    y.t()[1].add_(1)
    return y


def jacobi(x):
    for _ in range(6):
        p = F.pad(x, (1, 1, 1, 1))
        x = 0.25 * (p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2])
    return x


def rotate_pairs(x):
    pairs = x.reshape(x.shape[0], -1, 2)
    return torch.stack([-pairs[..., 1], pairs[..., 0]], dim=-1).flatten(1)


def swiglu(x):
    gate, value = x.chunk(2, dim=-1)
    return F.silu(gate) * value


def long_chain(x):
    for k in range(300):
        x = x * 0.999 + k * 1e-3
    return x


# Each takes one matrix with an even number of columns. The number is the kernels that it needs.
MATRIX = {
    "chain": (lambda x: (x * 2 + 1).tanh().relu() / 3, 1),
    "broadcast": (lambda x: x * x[:1] + x[:, :1] - x[0, 0], 1),
    "outer": (lambda x: x[:, 0, None] * x[None, :, 1], 1),
    "where": (lambda x: torch.where(x > 0, x, 0.5).masked_fill(x < -1, -math.inf), 1),
    "casts": (lambda x: (x * 3).int() + x.half().float() + (x > 0), 1),
    "transpose": (lambda x: x.t().contiguous(), 1),
    "flatten": (lambda x: x.t().reshape(-1) + 1, 1),
    "steps": (lambda x: x[1::2, ::3] * 2, 1),
    "cat": (lambda x: torch.cat([x, x[:, 1:].exp(), x[:, :1].double()], 1), 1),
    "cat_rows": (lambda x: torch.cat([x * 2, x[:1]]), 1),
    "stack": (lambda x: torch.stack([x, -x, x * x], 1), 1),
    "pad": (lambda x: F.pad(x, (1, 2, 0, 3), value=1.5), 1),
    "pad_negative": (lambda x: F.pad(x, (-1, 2)), 1),
    "reflect": (lambda x: F.pad(x[None], (1, 1, 1, 0), mode="reflect"), 1),
    "replicate": (lambda x: F.pad(x[None], (2, 3), mode="replicate"), 1),
    "circular": (lambda x: F.pad(x[None], (2, 1), mode="circular"), 1),
    "roll": (lambda x: x.roll((1, -3), (0, 1)) + x.roll(-1, 1) + x.roll(100), 1),
    "flip": (lambda x: x.flip(0, -1) - x, 1),
    "repeat": (lambda x: x.repeat(2, 1, 3), 1),
    "repeat_interleave": (lambda x: x.repeat_interleave(3, 0), 1),
    "triangles": (lambda x: x.tril(1) + 2 * x.triu(-1), 1),
    "unfold": (lambda x: x.unfold(1, 2, 1).sum(-1), 1),
    "assign_interior": (assign_interior, 1),
    "assign_in_steps": (assign_in_steps, 1),
    "jacobi": (jacobi, 6),
    "rotate_pairs": (rotate_pairs, 1),
    "swiglu": (swiglu, 1),
    "long_chain": (long_chain, 3),
    "arange": (lambda x: x + torch.arange(x.shape[1], device=x.device) / len(x), 1),
    "linspace": (lambda x: x[:, :1] * torch.linspace(-1, 1, 7, device=x.device), 1),
    "constant": (lambda x: x[:, :2] * torch.tensor([1.5, -2.0], device=x.device), 1),
    "scaled_by_size": (lambda x: x / math.sqrt(x.shape[-1]), 1),
    "sum_rows": (lambda x: x.sum(1), 1),
    "sum_columns": (lambda x: x.sum(0), 1),
    "sum_all": (lambda x: x.sum(), 1),
    "mean_of_sums": (lambda x: x.sum(1).square().mean(), 2),
    "centre_both": (lambda x: x - x.mean(0) - x.mean(1, keepdim=True), 2),
    "max_with_index": (lambda x: x.round().max(1), 1),
    "argmin": (lambda x: x.round().argmin(), 1),
    "aminmax": (lambda x: torch.aminmax(x, dim=0), 1),
    "prod": (lambda x: x[:, :2].prod(1), 1),
    "var_mean": (lambda x: torch.var_mean(x, 1), 1),
    "std": (lambda x: x.std(0, unbiased=False, keepdim=True), 1),
    "any_all": (lambda x: ((x > 1).any(1), (x > -2).all(1), (x > 0).sum(1)), 1),
    "softmax": (lambda x: x.softmax(1), 1),
    "softmax_columns": (lambda x: x.log_softmax(0), 1),
    "logsumexp": (lambda x: x.logsumexp((0, 1)), 1),
    "norms": (lambda x: x.norm(dim=1) + x.norm(1, 1) + x.norm(math.inf, 1) + x.norm(3, 1), 1),
    "normalize": (lambda x: F.normalize(x), 1),
    "layer_norm": (lambda x: F.layer_norm(x, x.shape[1:], x[0], x[1]), 1),
    "rms_norm": (lambda x: F.rms_norm(x, x.shape[1:], x[0]), 1),
    "group_norm": (lambda x: F.group_norm(x.t()[None], 2, x[0], x[1]), 1),
    "instance_norm": (lambda x: F.instance_norm(x[None]), 1),
    "residual_norm": (lambda x: (F.rms_norm(x + 1, x.shape[1:]), x + 1), 1),
    "item": (lambda x: x.sum().item() / len(x), 1),
    "item_inside": (lambda x: x / x.abs().max().item(), 2),
}


@pytest.mark.parametrize("name", MATRIX)
def test_matrix_program(name):
    program, kernels = MATRIX[name]
    result = compiled(program, tensor(6, 10))
    assert set(result.torch_ops) <= {"aten::item"}
    assert result.kernels <= kernels
    for shape in [(6, 10), (37, 70), (3, 4)]:
        assert_matches(result.call, program, tensor(*shape, seed=1), tolerance=1e-4)


@pytest.mark.parametrize("example", [(3, 2**19), (2**13, 40)], ids=["wide", "tall"])
@pytest.mark.parametrize("name", ["sum_rows", "sum_columns", "softmax", "std", "max_with_index"])
@pytest.mark.slow
def test_split_reductions(name, example):
    program, _ = MATRIX[name]
    result = compiled(program, torch.empty(example, device="meta"))
    for shape in [(2, 20001), (700, 3), (1, 2)]:
        assert_matches(result.call, program, tensor(*shape, seed=2), tolerance=3e-4)


@pytest.mark.parametrize("name", ["softmax", "layer_norm", "logsumexp", "var_mean", "any_all"])
@pytest.mark.parametrize("cols", [2049, 4112, 5003])
def test_long_rows(name, cols):
    program, _ = MATRIX[name]
    result = compiled(program, tensor(6, 10))
    assert_matches(result.call, program, tensor(3, cols, seed=3), tolerance=1e-4)


@pytest.mark.parametrize("name", ["softmax_columns", "std", "aminmax"])
def test_long_columns(name):
    program, _ = MATRIX[name]
    assert_matches(compiled(program, tensor(6, 10)).call, program, tensor(301, 35, seed=4))


@pytest.mark.parametrize("dims", [(0, 2), (1, 3), (1,), (-1, -2), (0, 1, 2, 3)])
def test_any_axes(dims):
    def standardize(x):
        return (x - x.mean(dims, keepdim=True)) / x.amax(dims, keepdim=True), x.var(dims)

    result = compiled(standardize, tensor(2, 3, 4, 5))
    assert_matches(result.call, standardize, tensor(3, 5, 2, 7, seed=5).abs())


@pytest.mark.parametrize("cols", [9, 2500])
@pytest.mark.parametrize(
    "program",
    [
        lambda x: x.softmax(1),
        lambda x: (x - x.amax(1, keepdim=True)).exp().sum(1),
        lambda x: (x.logsumexp(1), x.amax(1), x.amin(1), x.argmax(1), x.nansum(1)),
        lambda x: (x.relu(), x.clamp(-1, 1), x.maximum(-x), x.fmin(x * 0), x.nan_to_num(), 1 / -x),
    ],
)
def test_nan_and_infinity(program, cols):
    x = tensor(6, cols, seed=6)
    x[0, -1], x[1, 2], x[2, :-1], x[3], x[4, 3] = math.nan, math.inf, -math.inf, -math.inf, 0
    assert_matches(compiled(program, x).call, program, x, tolerance=1e-4)


@pytest.mark.parametrize("dtype", [HALF, BRAIN])
def test_halves_accumulate_in_float32(dtype):
    ones = torch.ones(2, 4096, dtype=dtype, device=DEVICE)
    assert compiled(lambda x: x.sum(1), ones).call(ones).tolist() == [4096, 4096]


def test_float64_keeps_its_constants_and_scalars():
    def program(x, scale):
        return torch.where(x > 0.1, x * 0.1, 0.7) * scale + x.clamp(min=0.3).sqrt()

    x = tensor(50, dtype=DOUBLE)
    x[0] = 0.1 + 1e-12
    assert_matches(compiled(program, x, 0.3).call, program, x, 1 / 3, tolerance=1e-14)


@pytest.mark.parametrize(
    "first, second",
    [
        (torch.int32, torch.int64),
        (torch.uint8, torch.int8),
        (torch.bool, torch.bool),
        (torch.int64, HALF),
        (BRAIN, HALF),
        (torch.bool, DOUBLE),
    ],
)
def test_type_promotion(first, second):
    def program(a, b):
        return a + b, a * b[0], a / 2, a * 2.5, a < b, torch.maximum(a, b), a.sum(), a == 1

    a, b = tensor(40, dtype=first), tensor(40, dtype=second)
    assert_matches(compiled(program, a, b).call, program, a, b)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.float32])
def test_division_rounds_as_pytorch_does(dtype):
    def program(a, b):
        return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a % -3, a**2

    a, b = tensor(99, dtype=torch.int64).to(dtype), tensor(99, dtype=torch.int64).to(dtype)
    b[b == 0] = 3
    assert_matches(compiled(program, a, b).call, program, a, b)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (1, 1)])
def test_empty_and_single(shape):
    def program(x):
        return x + 1, x.sum(1), x.mean(0), x.softmax(1), x.t().contiguous(), x.logsumexp(1)

    assert_matches(compiled(program, tensor(4, 6)).call, program, tensor(*shape))


@pytest.mark.parametrize(
    "program, left",
    [
        (lambda x: (x.relu().double() @ x.t().double()).softmax(1) * 2, ["aten::matmul"]),
        (lambda x: (x * 2).sort(1)[0].t() + 1, ["aten::sort"]),
        (lambda x: (x + 1).renorm_(2, 0, 1.0).abs(), ["aten::renorm"]),
        (lambda x: x[x > 0].exp().sum(), ["aten::index"]),
        (lambda x: torch.fft.rfft(x.double())[:, 1:].abs() + 1, ["aten::fft_rfft", "aten::abs"]),
    ],
)
def test_other_ops_stay_in_pytorch(program, left):
    result = compiled(program, tensor(6, 10))
    assert result.torch_ops == left
    assert result.kernels > 0
    assert_matches(result.call, program, tensor(7, 12, seed=7), tolerance=1e-4)


@pytest.mark.parametrize("dtype", [HALF, BRAIN])
def test_halves_that_lead_to_a_jump_are_rounded_as_in_eager(dtype):
    def quantize(x):
        scale = x.abs().amax(-1, keepdim=True) * 0.01
        return (x * scale * 900).round().to(torch.int8), x * 0.125 + x > scale

    x = tensor(8, 500, dtype=dtype, seed=8)
    assert_matches(compiled(quantize, x).call, quantize, x)


def test_dropout_does_nothing_in_eval_mode():
    x = tensor(100)
    assert torch.equal(compiled(lambda x: F.dropout(x, 0.5, training=False) * 2, x).call(x), x * 2)


def test_bits_of_one_type_as_another():
    def program(x):
        return (x * 2).view(torch.int16) >> 3, x.float().contiguous().view(torch.int8) + 1

    x = tensor(4, 6, dtype=BRAIN)
    assert_same(compiled(program, x).call(x), program(x))
