"""`check --backward`. The candidates are PyTorch, since only their gradients are in question."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tritonize.errors import InputError
from tritonize.problem.live import live_spec
from tritonize.problem.spec import Settings
from tritonize.verify.candidates import live_candidate

pytestmark = pytest.mark.slow


@pytest.fixture
def check(checker_for):
    def check(reference, candidate, *args):
        checker = checker_for(live_spec(reference, args, Settings(backward=True)))
        options = {"needs_kernel": False, "shrink": False, "exact_shapes": True, "finite": True}
        return checker.check(live_candidate(candidate), **options)

    return check


def product(x, y):
    return x.sin() * y


def with_backward(backward):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.save_for_backward(x, y)
            return product(x, y)

    Product.backward = staticmethod(lambda ctx, grad: backward(grad, *ctx.saved_tensors))
    return lambda x, y: Product.apply(x, y)


def refuse(*args):
    raise NotImplementedError("forward only")


def only_x(grad, x, y):
    return grad * x.cos() * y, None


def flat(grad, x, y):
    """Right for any gradient but an expanded one."""
    grad = grad * 0 if 0 in grad.stride() else grad
    return grad * x.cos() * y, grad * x.sin()


@pytest.mark.parametrize(
    "candidate, words",
    [
        (lambda x, y: product(x, y).detach(), "forward only"),
        (with_backward(refuse), "raises in the backward pass"),
        (with_backward(only_x), "gradient of y"),
        (with_backward(flat), "gradient of"),
    ],
)
def test_gradients_are_required(check, candidate, words):
    verdict = check(product, candidate, torch.randn(4, 6), torch.randn(4, 6))
    assert verdict.verdict == "wrong" and verdict.failures[0].check == "gradient"
    assert words in verdict.failures[0].detail


def test_only_the_stated_gradients_are_required(check):
    x, y = torch.randn(4, 6, requires_grad=True), torch.randn(4, 6)
    verdict = check(product, with_backward(only_x), x, y)
    assert verdict.correct and verdict.method.gradients, str(verdict)


def adding(grad, x, y):
    """As a reversible block does, it leaves the gradient of y in `.grad`."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        product(x, y).backward(grad)
    return x.grad, None


def test_what_a_backward_pass_adds_to_grad_counts(check):
    args = torch.randn(4, 6), torch.randn(4, 6)
    verdict = check(with_backward(adding), with_backward(only_x), *args)
    assert verdict.verdict == "wrong" and "gradient of y" in verdict.failures[0].detail
    assert check(product, with_backward(adding), *args).correct


def sharp_loss(logits, temperature=0.07, turned=False):
    target = torch.arange(len(logits), device=logits.device) % 3
    logits, target = (logits.flip(1), 2 - target) if turned else (logits, target)
    return F.cross_entropy(logits / temperature, target)


def test_pytorchs_own_loss_is_right_with_its_classes_in_another_order(check):
    """Where a class is all but certain, its gradient is what rounding leaves of `p - 1`."""
    x = torch.randn(8193, 3, generator=torch.Generator().manual_seed(0))
    assert check(sharp_loss, lambda x: sharp_loss(x, turned=True), x).correct
    assert check(sharp_loss, lambda x: sharp_loss(x, 0.070007), x).verdict == "wrong"


def test_a_result_without_a_gradient_is_an_error(check):
    with pytest.raises(InputError, match="nothing to differentiate"):
        check(lambda x: x.argmax(-1), lambda x: x.argmax(-1), torch.randn(4, 6))


class Normed(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.norm, self.fault = nn.BatchNorm1d(6), fault

    def forward(self, x):
        norm = self.norm
        if self.fault == "eval" and not self.training:
            return F.batch_norm(x, None, None, norm.weight, norm.bias, True)
        if self.fault == "statistics" and self.training:
            return F.batch_norm(x, None, None, norm.weight, norm.bias, True)
        return norm(x)


@pytest.mark.parametrize("fault", [None, "eval", "statistics"])
def test_both_modes_are_checked(check, fault):
    reference = Normed().train(fault != "statistics")
    verdict = check(reference, Normed(fault), torch.randn(9, 6))
    assert verdict.correct == (fault is None), str(verdict)
    if fault:
        assert f"after {'eval' if fault == 'eval' else 'train'}()" in verdict.failures[0].trial
    else:
        assert "train and eval modes" in str(verdict)


class Redrawn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return F.dropout(x, 0.1)

    @staticmethod
    def backward(ctx, grad):
        return F.dropout(grad, 0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_random_gradient_must_fit_its_own_forward_pass(check, dtype):
    def dropped(x):
        return F.dropout(x.tanh(), 0.1)

    x = torch.randn(24, 40, dtype=dtype)
    verdict = check(dropped, dropped, x)
    assert verdict.correct and "own forward pass" in str(verdict), str(verdict)
    verdict = check(dropped, lambda x: Redrawn.apply(x.tanh()), x)
    assert [failure.check for failure in verdict.failures] == ["gradient"], str(verdict)
