"""Ratios and roots before a jump, where a last bit is a whole step.

The interpreter divides exactly whatever the source says, so only a GPU can fail the comparisons.
"""

import pytest
import torch
import torch.nn.functional as F
from compiler.test_backward import assert_trains_alike, trainable, wanting
from compiling_programs import DEVICE, compiled, tensor

WHOLE = torch.arange(1.0, 1025.0, device=DEVICE)[:, None].repeat(1, 7)

EXACT = {
    "floor": lambda x, y: (x / y).floor(),
    "ceil": lambda x, y: (x * 3 / y).ceil(),
    "round": lambda x, y: (x * 1.5 / y).round(),
    "cast": lambda x, y: (x / y * 255).clamp(0, 255).t().to(torch.uint8),
    "comparison": lambda x, y: x / y.amax(1, keepdim=True) == 1,
    "beside a plain one": lambda x, y: (x / y + 1).sum(1) * 0 + (x / y).floor().sum(1),
    "reciprocal": lambda x, y: (x.reciprocal() * y).floor(),
    "sqrt": lambda x, y: (x * y).sqrt().long(),
    "power": lambda x, y: ((x * y) ** 0.5).long(),
    "pooling": lambda x, y: F.avg_pool1d(x, 7).long(),
}


@pytest.mark.parametrize("name", EXACT)
def test_each_step_is_pytorchs(name):
    program, x, y = EXACT[name], WHOLE, WHOLE.clone()
    result = compiled(program, x, y)
    assert "_rn(" in result.source and not result.torch_ops
    assert torch.equal(result.call(x, y), program(x, y))


def test_a_mean_of_equal_numbers_is_that_number():
    x = WHOLE[:, :1].repeat(1, 41)
    result = compiled(lambda x: x.mean(1).floor(), x)
    assert "div_rn(" in result.source
    assert torch.equal(result.call(x), x[:, 0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_quantizing_gives_pytorchs_bits(dtype):
    def quantize(x):
        scale = x.abs().amax(-1, keepdim=True).float() / 127
        return (x / scale).round().to(torch.int8), scale

    x = tensor(2**16 if DEVICE == "cuda" else 16, 128, dtype=dtype, seed=0)
    result = compiled(quantize, x)
    assert "div_rn(x, scale)" in result.source and "/ 127.0" in result.source
    assert all(map(torch.equal, result.call(x), quantize(x)))


def test_other_ratios_and_roots_stay_fast():
    def program(x, y):
        return torch.where(x > 0, (x / y).sqrt(), y.mean()), (x.double() / y).floor()

    assert "_rn(" not in compiled(program, tensor(4, 9), tensor(4, 9)).source


def test_a_ratio_that_is_written_twice_is_one_number():
    def fraction(x, y):
        return x / y - (x / y).floor()

    result = compiled(fraction, WHOLE, WHOLE.clone())
    assert result.source.count("div_rn(") == 1 and "= x / y" not in result.source
    assert not result.call(WHOLE, WHOLE.clone()).any()


class Stepped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return x / y

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return grad * (x / y).floor(), grad * ((x / y).abs() <= 1)


@pytest.mark.parametrize(
    "program",
    [
        lambda x, y: (x / y).amax(1),
        lambda x, y: (x / y).floor() * x * y,
        lambda x, y: Stepped.apply(x, y),
    ],
)
def test_both_passes_divide_alike(program):
    """The gradient of `amax` compares, and finds nothing if the quotients differ by a bit."""
    result = trainable(program, *wanting((4, 9), (4, 9)))
    kernels = [x for x in result.source.split("@triton.jit")[1:] if "x_ptr" in x]
    assert len(kernels) > 1 and all("div_rn(x, y)" in x for x in kernels)
    assert_trains_alike(result.call, program, [WHOLE.clone().requires_grad_() for _ in "xy"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "program",
    [
        lambda x: (x * 255 + 0.5).clamp(0, 255).to(torch.uint8),
        lambda x: (x.clamp(0, 1) * 255 + 0.5).to(torch.uint8),
        lambda x: (x * x + x).mul(512).floor(),
        lambda x: (0.5 - (x * x * 200).t()).floor(),
        lambda x: ((x.float() * 255).to(x.dtype).float() + 0.5).to(x.dtype).long(),
    ],
)
def test_a_half_product_is_rounded_before_it_is_added(program, dtype):
    x = torch.linspace(0, 1, 4096, device=DEVICE).view(64, 64).to(dtype)
    result = compiled(program, x)
    assert result.source.count("settled_product(") == 2  # Its definition, and one call.
    assert torch.equal(result.call(x), program(x))


def test_other_products_may_be_fused():
    def program(x, y):
        return x * 3 + y, (x * y).floor(), (x.float() * 3 + 0.5).floor()

    x = tensor(9, dtype=torch.bfloat16)
    assert "def settled" not in compiled(program, x, x + 1).source
