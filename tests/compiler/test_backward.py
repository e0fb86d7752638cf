"""Files with a backward pass: results and gradients against PyTorch's."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from compiling_programs import DEVICE, assert_same, compiled, tensor, transposed
from torch import nn

from tritonize.graph.nodes import leaves
from tritonize.problem.spec import Settings

SLOW = pytest.mark.slow


def trainable(reference, *example, **settings):
    return compiled(reference, *example, settings=Settings(backward=True, **settings))


def wanting(*shapes, dtype=torch.float32):
    return [tensor(*s, dtype=dtype, seed=k).requires_grad_() for k, s in enumerate(shapes)]


def step(function, args, layout=lambda x: x):
    result = function(*args)
    outputs = [x for x in leaves(result) if torch.is_tensor(x) and x.requires_grad]
    cotangents = [
        layout(tensor(*x.shape, dtype=x.dtype, seed=9 + k)) for k, x in enumerate(outputs)
    ]
    wanted = [x for x in args if torch.is_tensor(x) and x.requires_grad]
    wanted += list(function.parameters()) if isinstance(function, nn.Module) else []
    return result, torch.autograd.grad(outputs, wanted, cotangents, allow_unused=True)


def assert_trains_alike(call, reference, args, tolerance=1e-4):
    for layout in (lambda x: x, transposed):
        assert_same(step(call, args, layout), step(reference, args, layout), tolerance)


def rms_norm(x, weight, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight


def halves(x, y):
    first, second = (x * y).chunk(2, -1)
    return first, second.t(), x[0], (x > y).sum()


@pytest.mark.parametrize(
    "program, example, other",
    [
        (rms_norm, [(3, 8), (8,)], [(5, 33), (33,)]),
        (lambda a, b: a.sigmoid() * a * b, [(3, 8), (3, 8)], [(5, 2), (5, 2)]),
        pytest.param(lambda a, b: a + b, [(3, 8), (3, 8)], [(5, 2), (5, 2)], marks=SLOW),
        pytest.param(lambda a, b: a.sum(), [(3, 8), (2,)], [(5, 2), (4,)], marks=SLOW),
        pytest.param(halves, [(3, 8), (3, 8)], [(5, 2), (5, 2)], marks=SLOW),
        pytest.param(lambda a, b: (a @ b).tanh(), [(3, 8), (8, 5)], [(2, 7), (7, 9)], marks=SLOW),
        pytest.param(
            lambda a, b: a.sort()[0] * b.detach(), [(3, 8), (8,)], [(2, 7), (7,)], marks=SLOW
        ),
    ],
)
def test_gradients_match_at_other_sizes(program, example, other):
    result = trainable(program, *wanting(*example))
    assert_trains_alike(result.call, program, wanting(*other))


@pytest.mark.parametrize(
    "program",
    [
        lambda a, b: (torch.complex(b, a) * torch.complex(a.tanh(), b.tanh()).conj()).real.sum(-1),
        lambda a, b: torch.fft.hfft(torch.complex(a.sin(), b.cos())) * 2,
        lambda a, b: torch.complex(a.sin(), b.sin()).conj().imag.square() * a,
        lambda a, b: a.sgn() * b + a,
    ],
    ids=["conjugate", "hfft", "saved", "sgn"],
)
def test_lazy_negations_and_zeros(program):
    args = wanting((3, 8), (3, 8))
    assert_trains_alike(trainable(program, *args).call, program, args)


def test_a_gradient_that_is_only_marked_as_zero():
    args = wanting((3, 8), (8,))
    gradients = torch.autograd.grad(trainable(rms_norm, *args).call(*args).sgn().sum(), args)
    assert not any(gradient.any() for gradient in gradients)


def saved_by(call, *args):
    result = call(*args)  # In torch 2.11, what is saved goes with it.
    return result.grad_fn.saved_tensors


def test_under_autocast_an_operand_is_cast_and_saved_once():
    def gated(x, gate, up):
        hidden = x.sin()
        return (hidden @ gate).tanh() * (hidden @ up), hidden.bfloat16().t(), hidden.bfloat16().t()

    def step_in_bf16(function):
        return step(torch.autocast(DEVICE, torch.bfloat16)(function), args)

    args = wanting((5, 8), (8, 3), (8, 3))
    result = trainable(gated, *args, autocast="bfloat16")
    assert {"hidden_bf16", "gate_bf16", "up_bf16"} <= set(re.findall(r"\w+", result.source))
    ours = step_in_bf16(result.call)
    assert_same(ours, step_in_bf16(gated), 3e-2)
    assert ours[0][1].data_ptr() != ours[0][2].data_ptr()
    with torch.autocast(DEVICE, torch.bfloat16):
        saved = saved_by(lambda *xs: result.call(*xs)[0], *args)
    assert [x.shape for x in saved if x.dtype == torch.bfloat16].count((5, 8)) == 1


def test_it_saves_inputs_and_statistics_and_computes_the_rest_again():
    x, weight = wanting((30, 80), (80,))
    result = trainable(rms_norm, x, weight)
    assert result.torch_ops == []
    assert sorted(t.numel() for t in saved_by(result.call, x, weight)) == [30, 80, 2400]


def test_a_second_derivative_and_a_missing_gradient_raise():
    x, weight = wanting((3, 8), (8,))
    call = trainable(rms_norm, x, weight.detach()).call
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(call(x, weight.detach()).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="weight gets no gradient"):
        call(x, weight).sum().backward()


@SLOW
def test_train_and_eval_both_behave_as_the_original():
    model = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.ReLU()).to(DEVICE)
    call = trainable(copy.deepcopy(model), *wanting((4, 6))).call
    for mode in (True, False, True):
        assert_trains_alike(call.train(mode), model.train(mode), wanting((7, 6)))
        assert_same(call.state_dict(), model.state_dict())


def test_dropout_drops_the_gradients_of_what_it_dropped():
    (x,) = wanting((40, 50))
    out = trainable(lambda x: F.dropout(x.exp(), 0.5), x).call(x)
    assert 0.4 < (out == 0).float().mean() < 0.6
    assert_same(torch.autograd.grad(out.sum(), x)[0], out)


@SLOW
def test_it_trains_under_torch_compile():
    args = wanting((3, 8), (8,))
    call = torch.compile(trainable(rms_norm, *args).call, fullgraph=True, backend="aot_eager")
    assert_trains_alike(call, rms_norm, args)
