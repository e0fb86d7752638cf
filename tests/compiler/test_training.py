"""Losses, and norms that keep running statistics."""

import copy

import pytest
import torch
import torch.nn.functional as F
from compiling_programs import DEVICE, assert_matches, assert_same, compiled, tensor
from torch import nn

SLOW = pytest.mark.slow


def signs(y):
    return torch.where(y > 0, 1.0, -1.0)


LOSSES = {
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "smooth_l1": lambda x, y, **how: F.smooth_l1_loss(x, y, beta=0.7, **how),
    "huber": lambda x, y, **how: F.huber_loss(x, y, delta=0.7, **how),
    "kl_div": lambda x, y, **how: F.kl_div(x, y.relu(), **how),
    "binary": lambda x, y, **how: F.binary_cross_entropy(x.clamp(0, 1), y.sigmoid(), y[0], **how),
    "logits": lambda x, y, **how: F.binary_cross_entropy_with_logits(
        x * 50, y.sigmoid(), y[:, :1], pos_weight=y[0].abs(), **how
    ),
    "soft_margin": lambda x, y, **how: F.soft_margin_loss(x, signs(y), **how),
    "hinge": lambda x, y, **how: F.hinge_embedding_loss(x, signs(y), 0.5, **how),
    "ranking": lambda x, y, **how: F.margin_ranking_loss(x, y, signs(x * y), 0.5, **how),
    "cosine": lambda x, y, **how: F.cosine_embedding_loss(x, y, signs(y[:, 0]), 0.1, **how),
    "triplet": lambda x, y, **how: F.triplet_margin_loss(x, y, x * y, swap=True, **how),
}


@pytest.mark.parametrize(
    "reduction", ["mean", *(pytest.param(name, marks=SLOW) for name in ("sum", "none"))]
)
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.filterwarnings("ignore:reduction")
def test_loss(name, reduction):
    def program(x, y):
        return LOSSES[name](x, y, reduction=reduction)

    result = compiled(program, tensor(6, 10), tensor(6, 10))
    assert result.torch_ops == []
    x, y = tensor(5, 7, seed=1), tensor(5, 7, seed=2)
    assert_same(result.call(x, y), program(x, y), tolerance=1e-4)


def test_a_loss_refuses_operands_that_do_not_match():
    result = compiled(lambda x, y: F.mse_loss(x, y), tensor(6, 10), tensor(6, 10))
    assert result.call(tensor(0, 3), tensor(0, 3)).isnan()
    with pytest.raises(ValueError, match="shape"):
        result.call(tensor(6, 10), tensor(6, 9))


def test_gates():
    def program(x):
        return F.glu(x), F.glu(x, 0), F.prelu(x, x[0]), F.cosine_similarity(x, x.exp())

    result = compiled(program, tensor(6, 10))
    assert result.torch_ops == []
    assert_matches(result.call, program, tensor(4, 14, seed=1))
    with pytest.raises(ValueError, match="multiple of 2"):
        result.call(tensor(4, 7))


@pytest.mark.parametrize(
    "norm, example, others",
    [
        (nn.BatchNorm1d(3), (4, 3), [(9, 3), (0, 3), (2, 3)]),
        (nn.BatchNorm2d(3, momentum=0.3), (2, 3, 4, 5), [(3, 3, 2, 7), (0, 3, 2, 2), (2, 3, 1, 1)]),
        (nn.BatchNorm1d(3, momentum=None), (4, 3), [(9, 3), (0, 3), (2, 3), (5, 3)]),
        (nn.InstanceNorm1d(3, track_running_stats=True), (2, 3, 5), [(4, 3, 9), (1, 3, 2)]),
        pytest.param(nn.BatchNorm1d(3, affine=False), (2, 3, 5), [(2, 3, 2500)], marks=SLOW),
    ],
    ids=["batch_1d", "batch_2d", "averaged", "instance", "long"],
)
def test_running_statistics(norm, example, others):
    ours, theirs = (copy.deepcopy(norm).to(DEVICE) for _ in range(2))
    result = compiled(ours, tensor(*example))
    assert result.torch_ops == []
    for seed, shape in enumerate(others):
        x = tensor(*shape, seed=seed) * 2 + 5
        assert_same(result.call(x), theirs(x), tolerance=1e-4)
        assert_same(result.call.state_dict(), theirs.state_dict())
    assert not any(buffer.requires_grad for buffer in result.call.buffers())


def test_statistics_are_read_after_their_update():
    def program(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True) + mean[:, None]

    args = tensor(4, 3, 5), tensor(3), tensor(3).abs()
    assert_matches(compiled(program, *args).call, program, *args)


def test_the_first_of_the_averaged_statistics_loses_no_digits():
    ours, theirs = (nn.BatchNorm1d(3, momentum=None).to(DEVICE) for _ in range(2))
    x = tensor(32, 3) * 1e-3
    call = compiled(ours, x).call
    call(x), theirs(x)
    torch.testing.assert_close(call.running_var, theirs.running_var, rtol=1e-5, atol=0)
