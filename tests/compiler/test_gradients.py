"""The ops that autograd brings: each is lowered, and right at sizes other than the example's."""

import pytest
import torch
import torch.nn.functional as F
from compiler.test_backward import assert_trains_alike, saved_by, step, trainable, wanting
from compiling_programs import DEVICE, assert_same, sliced
from torch import nn

from tritonize.errors import InputError
from tritonize.graph.nodes import map_leaves

aten = torch.ops.aten
pytestmark = pytest.mark.slow


def labels(x):
    return (torch.arange(x.shape[0], device=x.device) * 3) % 5


def rotate_half(x, cos):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * cos.sin()


def interleaved(x, cos):
    even, odd, cos = x[..., ::2], x[..., 1::2], cos[::2]
    return torch.stack([even * cos - odd, even + odd * cos], -1).flatten(-2)


def every_two(x, cos):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * cos + torch.stack([-odd, even], -1).flatten(-2) * cos.sin()


def written(x, w):
    y = x * w
    y[:, 1:].mul_(2)
    y[0] = w
    return y.relu_()


def without_grad(x, w):
    with torch.no_grad():
        scale = x.abs().amax()
    return x / scale * w


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


class FusedRms(torch.autograd.Function):
    """What `F.rms_norm` runs on a GPU."""

    @staticmethod
    def forward(ctx, x, w):
        out, rstd = aten._fused_rms_norm(x, [8], w, 1e-3)
        ctx.save_for_backward(x, rstd, w)
        return out

    @staticmethod
    def backward(ctx, grad):
        x, rstd, w = ctx.saved_tensors
        return aten._fused_rms_norm_backward(grad, x, [8], rstd, w, [True, True])


def activations(x, w):
    kinds = [F.gelu, F.silu, F.mish, F.elu, F.selu, F.softplus, F.hardswish, F.hardsigmoid]
    kinds += [F.relu6, F.leaky_relu, F.logsigmoid, F.softshrink, torch.tanh, torch.sigmoid]
    return sum(kind(3 * x) for kind in kinds) + F.gelu(x, approximate="tanh") * w


def losses(x, w):
    y = w.expand_as(x)
    others = F.huber_loss(x, y) + F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid())
    return F.mse_loss(x, y) + F.smooth_l1_loss(x, y, beta=0.5) + others


ROWS = {
    "layer_norm": lambda x, w: F.layer_norm(x, x.shape[-1:], w, w * 2),
    "rms_norm": lambda x, w: F.rms_norm(x, x.shape[-1:], w),
    "softmax": lambda x, w: (x * w).softmax(-1) + x.log_softmax(0),
    "cross_entropy": lambda x, w: F.cross_entropy(x, labels(x), ignore_index=3),
    "smoothed": lambda x, w: F.cross_entropy(x * w, labels(x), label_smoothing=0.1),
    "weighted": lambda x, w: F.cross_entropy(x, labels(x), w.detach().abs(), reduction="none"),
    "gather": lambda x, w: x.log_softmax(1).gather(1, labels(x)[:, None]),
    "extremes": lambda x, w: (x * w).max(1)[0] + (x * w + 1).amax(1),
    "rotate_half": rotate_half,
    "interleaved": interleaved,
    "every_two": every_two,
    "odd_lanes": lambda x, w: x[:, 1::2].exp(),
    "written": written,
    "without_grad": without_grad,
    "own_function": lambda x, w: Doubled.apply(x * w),
    "activations": activations,
    "losses": losses,
    "byte classes": lambda x, w: F.cross_entropy(F.pad(x * w, (160, 0)), labels(x).byte() + 156),
    "glu": lambda x, w: F.pad(F.glu(x * w), (1, 2)),
}


@pytest.mark.parametrize("name", ROWS)
def test_rows(name):
    result = trainable(ROWS[name], *wanting((6, 8), (8,)))
    assert result.torch_ops == []
    assert_trains_alike(result.call, ROWS[name], wanting((7, 22), (22,)))


PLANES = {
    "batch_norm": lambda x, w: F.batch_norm(x, None, None, w, w * 2, training=True),
    "frozen_norm": lambda x, w: F.batch_norm(x, w.detach(), w.detach().exp(), w, w * 2),
    "group_norm": lambda x, w: F.group_norm(x, 2, w, w * 2),
    "instance_norm": lambda x, w: F.instance_norm(x, weight=w, bias=w * 2),
    "avg_pool": lambda x, w: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "max_pool": lambda x, w: F.max_pool2d((2 * x).round() + x - x.detach(), 3, 2, 1),
    "dilated": lambda x, w: F.max_pool2d(x, 2, 1, 1, dilation=2),
    "adaptive": lambda x, w: F.adaptive_avg_pool2d(x, (3, 7)) + F.adaptive_avg_pool2d(x, 1),
}


@pytest.mark.parametrize("name", PLANES)
def test_planes(name):
    result = trainable(PLANES[name], *wanting((3, 4, 6, 8), (4,)))
    assert result.torch_ops == []
    assert_trains_alike(result.call, PLANES[name], wanting((2, 6, 7, 5), (6,)))


def test_the_fused_rms_norm_of_a_gpu():
    call = trainable(lambda x, w: FusedRms.apply(x, w), *wanting((6, 8), (8,))).call
    assert_trains_alike(call, lambda x, w: F.rms_norm(x, [8], w, 1e-3), wanting((7, 8), (8,)))


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh() * x

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(x.tanh() * x, x, grad)[0]


def test_a_backward_pass_that_runs_autograd():
    call = trainable(lambda x: Recomputed.apply(x), *wanting((6, 8))).call
    assert_trains_alike(call, Recomputed.apply, wanting((7, 9)))


@pytest.mark.parametrize("run", [lambda y: y.backward(), lambda y: torch.autograd.backward(y)])
def test_adding_to_grad_is_refused(run):
    def program(x, weight):
        run((x.detach() * weight).sum())
        return x * weight

    with pytest.raises(InputError, match=r"would not add to any \.grad"):
        trainable(program, *wanting((6, 8), (8,)))


class VendorNorm(torch.autograd.Function):
    """What `F.batch_norm` runs on a GPU."""

    @staticmethod
    def forward(ctx, x, w):
        out, *kept = aten.cudnn_batch_norm(x, w, w, None, None, True, 0.1, 1e-5)
        ctx.save_for_backward(x, w, *kept)
        return out

    @staticmethod
    def backward(ctx, grad):
        x, w, mean, rstd, reserve = ctx.saved_tensors
        found = aten.cudnn_batch_norm_backward(x, grad, w, None, None, mean, rstd, 1e-5, reserve)
        return found[0], found[1] + found[2]


def test_the_batch_norm_of_a_gpu():
    result = trainable(lambda x, w: VendorNorm.apply(x, w), *wanting((3, 4, 6, 8), (4,)))
    assert result.torch_ops == []
    args = wanting((2, 6, 7, 5), (6,))
    assert_trains_alike(result.call, lambda x, w: F.batch_norm(x, None, None, w, w, True), args)


def test_the_dropout_of_a_gpu_saves_its_mask():
    (x,) = wanting((40, 50))
    call = trainable(lambda x: aten.native_dropout(x, 0.25, True)[0], x).call
    assert [saved.dtype for saved in saved_by(call, x)] == [torch.bool]
    out = call(x)
    assert 0.2 < (out == 0).float().mean() < 0.3
    assert_same(torch.autograd.grad(out.sum(), x)[0] * x, out)


class Small(nn.Module):
    """Its calls of PyTorch span the two passes, and its weights are tied."""

    def __init__(self):
        super().__init__()
        self.table, self.norm, self.mix = nn.Embedding(11, 8), nn.LayerNorm(8), nn.Linear(8, 24)

    def forward(self, tokens):
        x = self.table(tokens)
        q, k, v = (
            y.unflatten(2, (2, 4)).transpose(1, 2) for y in self.mix(self.norm(x)).split(8, 2)
        )
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return F.cross_entropy(F.linear(x, self.table.weight).flatten(0, 1), tokens.flatten())


def test_a_language_model():
    model, tokens = Small().to(DEVICE), torch.randint(11, (3, 5), device=DEVICE)
    call, tokens = trainable(model, tokens).call, torch.randint(11, (2, 7), device=DEVICE)
    assert_same(step(call, [tokens]), step(model, [tokens]), 1e-4)


@pytest.mark.parametrize("program", [interleaved, every_two])
def test_neighbours_are_loaded_in_pairs(program):
    def inputs(*shape):
        x, cos = wanting(shape, shape[-1:], dtype=torch.bfloat16)
        return x, cos.detach()

    result = trainable(program, *inputs(3, 40, 32))
    assert result.source.count("_pairs(\n") >= result.kernels == 2
    assert_trains_alike(result.call, program, inputs(2, 5, 1030), 6e-2)


def rms_with_bias(x, w):
    return F.rms_norm(x + w, x.shape[-1:], w)


def assert_close_to_float64(call, program, args):
    wide = [x.detach().double().requires_grad_() for x in args]
    ours, theirs = step(call, args), step(program, wide)
    assert_same(map_leaves(ours, torch.Tensor.double), theirs, 1e-3)


@pytest.mark.parametrize(
    "program", [ROWS["layer_norm"], rms_with_bias, lambda x, w: (x * w).tanh()]
)
def test_rows_and_columns_are_summed_in_one_pass(program):
    result = trainable(program, *wanting((4, 2000, 64), (64,)))
    assert "_sweep(" in result.source
    assert "atomic" not in result.source
    for shape in [(3, 47, 600), (1, 1, 5), (0, 3, 8), (2, 3, 8195)]:
        assert_close_to_float64(result.call, program, wanting(shape, shape[-1:]))
    assert_trains_alike(result.call, program, [*map(sliced, wanting((2, 9, 33), (33,)))])


def test_cross_entropy_reads_the_logits_once_each_way():
    logits = torch.empty(1024, 50257, device="meta", dtype=torch.bfloat16, requires_grad=True)
    target = torch.empty(1024, device="meta", dtype=torch.int64)
    result = trainable(lambda x, y: F.cross_entropy(x, y), logits, target)
    assert "in 2 passes" not in result.source
    assert (
        "tl.sum" not in result.source.partition("backward_split_rows(")[2].partition("def nan_")[0]
    )
    for classes in (70, 16387):
        (x,) = wanting((3, classes), dtype=torch.bfloat16)
        args = [x, torch.tensor([5, -100, classes - 1], device=DEVICE)]
        assert sum(saved.numel() > 3 for saved in saved_by(result.call, *args)) == 1
        assert_same(step(result.call, args), step(F.cross_entropy, args))


def gated(x):
    gate, up = x.chunk(2, -1)
    return F.gelu(gate) * up


def thirds(x):
    a, b, c = x.chunk(3, 0)
    return a * b.sin() + c


@pytest.mark.parametrize("program, parts", [(gated, 2), (thirds, 3)])
def test_the_gradient_of_equal_chunks_is_stored_side_by_side(program, parts):
    result = trainable(program, *wanting((12, 64)))
    kernel = result.source.partition(f"def {program.__name__}_backward")[2].partition("\n\n\n")[0]
    assert (kernel.count("tl.store("), kernel.count("tl.where(")) == (parts, 0)
    assert_trains_alike(result.call, program, wanting((9, 1030)))


def test_a_sweep_stores_only_what_is_read():
    def program(x, residual, bias):
        return F.normalize(x.float() + bias + residual, dim=-1).to(x.dtype)

    def inputs(rows):
        return wanting((rows, 64), (rows, 64), (64,), dtype=torch.bfloat16)

    result = trainable(program, *inputs(8000))
    sweep = result.source.partition("_sweep(")[2].partition("\n\n\n")[0]
    assert sweep.count("tl.store(") == 3  # two gradients, and the partial sums for the bias
    args = inputs(5)
    assert_trains_alike(result.call, program, args, 6e-2)
    result.call(*(x.view_as(x) for x in args)).sum().backward()
    assert args[0].grad.data_ptr() != args[1].grad.data_ptr()
