"""Matmuls and convolutions by every route, against float64, at the example's sizes and others."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from compiling_programs import DEVICE, assert_same, rivals, sliced, tensor, transposed
from torch import nn

from tritonize.problem.devices import running
from tritonize.problem.spec import Settings
from tritonize.problem.tensors import map_tensors

SLOW = pytest.mark.slow
SINGLE, TF32, HALF = 1e-6, 6e-4, 6e-3


def slow(*values):
    return pytest.param(*values, marks=SLOW)


def error(actual, exact):
    assert actual.shape == exact.shape
    return float((actual.double() - exact).norm() / exact.norm().clamp(min=1e-30))


def assert_close(call, reference, args, bound, layouts=(lambda x: x,)):
    wide = copy.deepcopy(reference).double() if isinstance(reference, nn.Module) else reference
    with torch.no_grad():
        exact = wide(*map_tensors(args, torch.Tensor.double))
        for layout in layouts:
            actual = call(*map_tensors(args, layout))
            assert actual.dtype == args[0].dtype
            assert error(actual, exact) < bound


def own(reference, *example, route="Triton", settings=None):
    (found,) = (x for x in rivals(reference, *example, settings=settings) if route in x.route)
    assert found.torch_ops == []
    return found


def tensors(*shapes, dtype=torch.float32):
    return [tensor(*shape, dtype=dtype, seed=k) for k, shape in enumerate(shapes)]


MATMULS = [
    (lambda a, b: a @ b, [(9, 5), (5, 7)], [(150, 37), (37, 70)]),
    (
        lambda a, b, c: F.linear(a, b, c).relu(),
        [(2, 3, 5), (9, 5), (9,)],
        [(3, 7, 40), (1, 40), (1,)],
    ),
    slow(lambda a, b: a.mT @ b.mT, [(2, 5, 3), (2, 7, 5)], [(3, 33, 1), (3, 20, 33)]),
    slow(lambda a, b: a @ b, [(2, 1, 3, 5), (4, 5, 7)], [(3, 1, 9, 0), (2, 0, 4)]),
    slow(lambda a, b: (a.exp() @ (b + 1)).tril(), [(6, 5), (5, 7)], [(0, 3), (3, 2)]),
    slow(
        lambda a, b, c: torch.baddbmm(c, a, b, beta=0.5, alpha=3),
        [(2, 3, 5), (2, 5, 7), (3, 1)],
        [(1, 9, 4), (1, 4, 2), (9, 1)],
    ),
    slow(
        lambda a, b: torch.einsum("bihd,hdjk->kbij", a, b),
        [(2, 3, 4, 5), (4, 5, 6, 7)],
        [(3, 2, 3, 17), (3, 17, 2, 9)],
    ),
    slow(lambda a, b: a[::2, 1:] @ b.view(-1, 3), [(8, 7), (18,)], [(9, 4), (9,)]),
    (lambda a, b: (a @ b).sigmoid(), [(6, 5), (5,)], [(3, 70), (70,)]),
]


@pytest.mark.parametrize("program, example, other", MATMULS)
def test_matmuls_keep_float32(program, example, other):
    result = own(program, *tensors(*example))
    layouts = [lambda x: x] + [transposed, sliced] * ("view" not in program.__code__.co_names)
    assert_close(result.call, program, tensors(*example), SINGLE, layouts)
    assert_close(result.call, program, tensors(*other), SINGLE)


@pytest.mark.parametrize("dtype, bound", [(torch.float32, SINGLE), slow(torch.bfloat16, HALF)])
def test_a_long_sum_with_a_small_result_is_shared(dtype, bound):
    def program(x, weight, bias):
        return F.linear(x, weight, bias).relu()

    result = own(program, *tensors((3, 1600), (5, 1600), (5,), dtype=dtype))
    assert "parts = " in result.source
    for length in (0, 7, 333):
        args = tensors((4, length), (2, length), (2,), dtype=dtype)
        assert_close(result.call, program, args, bound, [lambda x: x, transposed])


@SLOW
def test_attention_with_wide_heads_may_be_two_matmuls():
    def program(q, k, v):
        return F.scaled_dot_product_attention(q, k, v)

    vendor, ours = rivals(program, *tensors(*[(2, 3, 5, 300)] * 3))
    assert (len(vendor.torch_ops), ours.torch_ops) == (1, [])
    args = tensors((1, 2, 7, 9), (1, 2, 4, 9), (1, 2, 4, 9))
    assert_close(ours.call, program, args, SINGLE)
    with pytest.raises(ValueError, match=r"q.shape\[3\] must be at least 1"):
        ours.call(*tensors(*[(1, 2, 4, 0)] * 3))


def test_infinities_and_nan_reach_only_their_own_rows_and_columns():
    a, b = tensors((9, 5), (5, 7))
    a[0, 1], a[2, 2], a[4], b[3, 4], b[0, 6] = math.inf, math.nan, 1, -math.inf, 3.4028e38
    a[:, 0] /= 8
    assert_same(own(torch.matmul, a, b).call(a, b), (a.double() @ b.double()).float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float16)])
def test_half_types_prefer_the_vendor_and_copy_nothing(dtype):
    def program(x, weight):
        return F.gelu(F.linear(x, weight))

    args = tensors((20, 33), (17, 33), dtype=dtype)
    vendor, ours = rivals(program, *args)
    assert (vendor.torch_ops, ours.torch_ops, ours.kernels) == (["aten::linear"], [], 1)
    assert_close(ours.call, program, args, HALF)


def test_tf32_is_used_only_while_the_flag_allows_it():
    args = tensors((20, 33), (33, 17))
    result = own(torch.matmul, *args, settings=Settings(tf32=True))
    assert any("matmul.fp32_precision" in line for line in result.domain)
    with pytest.raises(ValueError, match="TF32 must be allowed for matmul"):
        result.call(*args)
    with running(DEVICE, Settings(tf32=True), False):
        assert_close(result.call, torch.matmul, args, TF32)


def test_a_convolution_that_may_not_use_tf32_does_not():
    def program(x, weight):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return F.conv1d(x, weight)

    args = tensors((2, 6, 9), (5, 6, 3))
    assert_close(own(program, *args, route="GEMM").call, program, args, SINGLE)


CONVOLUTIONS = [
    (nn.Conv2d(3, 5, 3, padding=1), (2, 3, 6, 7), (1, 3, 1, 35)),
    (nn.ConvTranspose2d(3, 4, (3, 4), (2, 3), 1, (1, 0)), (2, 3, 4, 5), (1, 3, 1, 2)),
    (nn.Conv1d(4, 4, 3, padding="same", groups=4), (2, 4, 9), (1, 4, 700)),
    slow(nn.Conv2d(6, 4, (2, 3), (2, 1), (0, 3), (1, 2), 2, False), (2, 6, 7, 5), (0, 6, 3, 3)),
    slow(nn.Conv2d(2, 2, 3, padding=1, groups=2), (2, 2, 1, 1), (3, 2, 1, 1)),
    slow(nn.Conv2d(5, 18, 1), (2, 5, 33, 32), (3, 5, 2, 3)),
    slow(nn.Conv2d(2, 6, 3, 2, groups=2), (2, 2, 7, 7), (1, 2, 3, 4)),
    slow(nn.Conv3d(1, 3, (2, 1, 3), padding=(1, 0, 0)), (2, 1, 3, 4, 5), (1, 1, 2, 2, 3)),
    slow(nn.Conv2d(7, 1, 2, padding=1, padding_mode="reflect"), (2, 7, 4, 5), (1, 7, 2, 3)),
    slow(nn.ConvTranspose1d(5, 3, 3, padding=3, dilation=2), (2, 5, 9), (1, 5, 3)),
    slow(nn.ConvTranspose1d(3, 2, 3, 2, 1, dilation=2), (2, 3, 1100), (3, 3, 2)),
    slow(nn.ConvTranspose1d(3, 2, 3, 5, 1, 3, dilation=2), (2, 3, 5), (1, 3, 1)),
    slow(nn.ConvTranspose1d(2, 2, 7, 4, 9, 1, dilation=6), (2, 2, 5), (1, 2, 1)),
    slow(
        nn.ConvTranspose2d(4, 6, (3, 5), (2, 3), (1, 2), 0, 2, True, (2, 1)),
        (2, 4, 3, 4),
        (1, 4, 2, 2),
    ),
    slow(nn.ConvTranspose3d(2, 3, 3, 2, 1, 1), (2, 2, 2, 3, 2), (1, 2, 1, 1, 3)),
]


@pytest.mark.parametrize("layer, example, other", CONVOLUTIONS, ids=str)
def test_convolutions_by_every_route(layer, example, other):
    torch.manual_seed(0)  # The error of a dozen results in TF32 varies widely with the weights.
    layer.reset_parameters()
    layer = layer.to(DEVICE)
    found = rivals(layer, tensor(*example))
    assert found[0].torch_ops == [] and found[-1].route == "convolution in PyTorch"
    for result in found:
        bound = SINGLE if "stencil" in result.route else TF32
        assert_close(result.call, layer, tensors(example), bound, [lambda x: x, sliced])
        assert_close(result.call, layer, tensors(other), bound)


@SLOW
def test_a_half_convolution_keeps_channels_last():
    layer = nn.Conv2d(5, 6, 3).to(DEVICE, torch.bfloat16, memory_format=torch.channels_last)
    x = tensor(2, 5, 6, 7, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
    for result in rivals(layer, x):
        assert_close(result.call, layer, [x], HALF)
        assert result.call(x).stride() == layer(x).stride()


def test_another_geometry_is_refused_by_name():
    layer, x = nn.Conv1d(5, 3, 3).to(DEVICE), tensor(2, 5, 9)
    call = own(layer, x, route="GEMM").call
    with pytest.raises(ValueError, match=r"shape\[2\] must be at least 3"):
        call(x[..., :2])
    call.stride = (2,)
    with pytest.raises(ValueError, match=r"self.stride must be \(1,\)"):
        call(x)


# Kernels: those that pack, the product, and one that combines the tiles of a long reduction.
EPILOGUES = [
    (lambda y: y.softmax(1), 3),
    (lambda y: F.gelu(y).mean((2, 3)), 4),
    slow(lambda y: y.min(1, keepdim=True)[0].tanh(), 3),
    slow(lambda y: y.square().sum((1, 2, 3)), 4),
    slow(lambda y: y.amax((1, 2)), 4),
    slow(lambda y: y.var((2, 3)), 4),
    slow(lambda y: y - y.amax(), 4),
    slow(lambda y: y + y.flip(3), 4),
]


@pytest.mark.parametrize("tail, kernels", EPILOGUES)
@pytest.mark.parametrize("stride", [0, slow(2)])
def test_what_follows_a_convolution_joins_it(tail, kernels, stride):
    def program(x, weight):
        return tail(F.conv_transpose2d(x, weight, stride=2) if stride else F.conv2d(x, weight))

    result = own(program, *tensors((2, 5, 35, 36), (5, 5, 3, 3)), route="GEMM")
    assert result.kernels == kernels
    assert_close(result.call, program, tensors((2, 6, 14, 15), (6, 6, 3, 3)), 4 * TF32)


@SLOW
def test_a_depthwise_convolution_takes_in_the_mean_of_its_pixels():
    def program(x, weight):
        return F.conv2d(x, weight, groups=x.shape[1]).mean((2, 3))

    args = tensors((2, 3, 40, 40), (3, 1, 3, 3))
    assert_close(own(program, *args, route="stencil").call, program, args, 10 * SINGLE)


@SLOW
def test_a_phase_may_leave_a_tile_empty():
    def program(x, weight):
        return F.conv_transpose1d(x, weight, stride=2).var(2)

    call = own(program, *tensors((2, 5, 1100), (5, 4, 3)), route="GEMM").call
    assert_close(call, program, tensors((2, 5, 128), (5, 4, 3)), TF32)


@pytest.mark.parametrize(
    "program, kernels",
    [
        (lambda a, b: (a @ b).relu().sum(1), 3),
        slow(lambda a, b: (a @ b).amax(0), 3),
        slow(lambda a, b: F.silu(a @ b) * (a @ b.cos()), 3),
        slow(lambda a, b: (a @ b).tanh() @ b.T, 3),
    ],
)
def test_what_follows_a_matmul_joins_it(program, kernels):
    result = own(program, *tensors((300, 9), (9, 200)))
    assert result.kernels <= kernels + 1
    assert_close(result.call, program, tensors((131, 5), (5, 70)), SINGLE)


def test_only_a_layers_width_is_held_to_one_tile():
    result = own(nn.Sequential(nn.Linear(9, 10), nn.Softmax(1)).to(DEVICE), tensor(300, 9))
    assert result.kernels == 2 and "self[0].weight.shape[0] must be at most 128." in result.domain
    result = own(lambda a, b: (a @ b).softmax(1), *tensors((300, 9), (9, 10)))
    assert not any("at most" in line for line in result.domain)


@pytest.mark.parametrize("kind", [nn.LSTM, slow(nn.GRU), slow(nn.RNN)])
def test_a_recurrent_layer_is_one_call_for_any_length(kind):
    layer = kind(6, 8, 2, batch_first=True, bidirectional=kind is nn.GRU).to(DEVICE)
    (result,) = rivals(layer, tensor(2, 5, 6))
    assert len(result.torch_ops) == 1
    assert_same(result.call(x := tensor(3, 7, 6)), layer(x))


@pytest.mark.parametrize(
    "program, shapes, dtype",
    [
        (torch.matmul, [(3, 4), (4, 5)], torch.float64),
        (lambda x, w: F.conv1d(x, w), [(3, 9), (2, 3, 3)], torch.float32),
        (lambda x: torch.einsum("ii,ij->j", x, x), [(4, 4)], torch.float32),
    ],
)
def test_the_rest_stays_in_pytorch(program, shapes, dtype):
    args = tensors(*shapes, dtype=dtype)
    (result,) = rivals(program, *args)
    assert len(result.torch_ops) == 1
    assert_close(result.call, program, args, TF32)


def test_sizes_that_are_equal_in_the_example_are_held_equal():
    def program(x, flat):
        return torch.bmm(x, flat.view(-1, 3, 3))

    ours = rivals(program, tensor(4, 10, 3), tensor(6, 6))[0]
    assert not ours.torch_ops
    args = tensor(2, 5, 3), tensor(9, 2)
    assert_same(ours.call(*args), program(*args), tolerance=1e-5)
    with pytest.raises(ValueError, match=r"x.shape\[0\]"):
        ours.call(tensor(5, 5, 3), tensor(9, 2))


@pytest.mark.parametrize("equation", ["ij,jk", "kj,ja", "...j,jZ", "Bj,ja"])
def test_einsum_without_an_arrow(equation):
    def program(a, b):
        return torch.einsum(equation, a, b)

    args = tensor(5, 6), tensor(6, 7)
    ours = rivals(program, *args)[0]
    assert not ours.torch_ops
    assert_same(ours.call(*args), program(*args), tolerance=1e-5)
