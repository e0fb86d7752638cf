"""Reading at indices that are themselves loaded, and the losses that do."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiling_programs import DEVICE, assert_matches, assert_same, compiled, tensor


def indices(*shape, high):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def each_row(x, i):
    return x[torch.arange(len(x), device=x.device), i[:, 0]]


# Each takes a matrix, and as many rows of indices that suit both its dimensions.
PROGRAMS = {
    "gather": (lambda x, i: (x * 2).gather(1, i) + 1, 1),
    "gather_columns": (lambda x, i: x.gather(0, i), 1),
    "embedding": (lambda x, i: F.embedding(i.int(), x), 1),
    "embedding_norm": (lambda x, i: F.layer_norm(F.embedding(i, x) + x[0], x.shape[1:]), 1),
    "bag": (lambda x, i: F.embedding(i, x).mean(1), 1),
    "select": (lambda x, i: x.index_select(1, i[0]), 1),
    "select_one": (lambda x, i: x.index_select(0, i[0, 0]), 1),
    "negative": (lambda x, i: x[i - 2], 1),
    "pairs": (lambda x, i: x[i[:, :1], -i[0]], 1),
    "apart": (lambda x, i: torch.stack([x, -x], 1)[None][:, i[0], :, i[1]], 1),
    "listed": (lambda x, i: x[:, [2, 0, -1]], 1),
    "each_row": (each_row, 1),
    "take": (lambda x, i: x.t().take(i * 3 - 4), 1),
    "take_along": (lambda x, i: x.take_along_dim(i[:1], 1), 1),
    "chained": (lambda x, i: x[i[i[:, 0]]], 1),
    "at_the_maximum": (lambda x, i: x.sin().gather(1, x.argmax(1, keepdim=True)), 1),
    "log_probability": (lambda x, i: x.log_softmax(1).gather(1, i[:, :1]), 1),
    "of_softmax": (lambda x, i: x.softmax(1).gather(1, i), 3),
    "of_padding": (lambda x, i: F.pad(x, (2, 1)).gather(1, i), 1),
    "padded": (lambda x, i: torch.cat([x, x[i[0]]]), 1),
    "of_a_scan": (lambda x, i: x.cumsum(1).gather(1, i).cumsum(1), 2),
    "of_truths": (lambda x, i: (x > 0)[i], 1),
    "in_place": (lambda x, i: x.copy_(x[i[:, 0]]), 1),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_lookup(name):
    program, kernels = PROGRAMS[name]
    result = compiled(program, tensor(6, 10), indices(6, 4, high=6))
    assert not result.torch_ops
    assert result.kernels <= kernels
    assert_matches(result.call, program, tensor(9, 21, seed=1), indices(9, 5, high=9))


def test_an_index_out_of_range_reads_nothing():
    def program(x, i):
        return x[i], F.embedding(i, x), x.long()[i]

    x, i = tensor(3, 4) + 9, torch.tensor([2, -1, 3, -4, 2**40, -(2**63)], device=DEVICE)
    result = compiled(program, x, i.clamp(0, 2))
    wrapped, embedded, whole = result.call(x, i)
    assert wrapped.isnan().all(1).tolist() == [False] * 2 + [True] * 4
    assert embedded.isnan().all(1).tolist() == [False] + [True] * 5
    assert not whole[2:].any()
    assert result.call(x[:0], i)[0].isnan().all()
    assert any("out of range" in line for line in result.domain)


def test_sizes_that_pytorch_refuses_are_refused():
    call = compiled(lambda x, i: x.gather(1, i), tensor(6, 10), indices(5, 4, high=6)).call
    with pytest.raises(ValueError, match="shape"):
        call(tensor(3, 10), indices(5, 4, high=6))
    call = compiled(lambda x, t: F.cross_entropy(x, t), tensor(6, 10), indices(6, high=6)).call
    with pytest.raises(ValueError, match="shape"):
        call(tensor(3, 10), indices(5, high=6))


def losses(reduction):
    def program(x, t, w):
        options = {"reduction": reduction, "ignore_index": 1}
        return (
            F.nll_loss(x, t, w, **options),
            F.cross_entropy(x, t, **options),
            F.cross_entropy(x, t, w, label_smoothing=0.1, **options),
            F.cross_entropy(x, x.cos().abs(), w, reduction=reduction, label_smoothing=0.2),
        )

    return program


def scored(shape):
    classes = shape[min(len(shape) - 1, 1)]
    target = indices(*shape[:1] * (len(shape) > 1), *shape[2:], high=3)
    return tensor(*shape, seed=2) + 100, target, tensor(classes, seed=3).abs()


@pytest.mark.parametrize(
    "reduction, example, other",
    [
        ("mean", (6, 10), (9, 21)),
        pytest.param("none", (6, 10), (5, 2501), marks=pytest.mark.slow),
        pytest.param("sum", (2, 5, 3, 4), (3, 4, 5, 2), marks=pytest.mark.slow),
        pytest.param("mean", (5,), (5,), marks=pytest.mark.slow),
        pytest.param("mean", (6, 10), (0, 5), marks=pytest.mark.slow),
    ],
)
def test_losses(reduction, example, other):
    result = compiled(losses(reduction), *scored(example))
    assert not result.torch_ops
    assert_matches(result.call, losses(reduction), *scored(other))


@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
def test_classes_may_be_bytes(loss):
    result = compiled(lambda x, t: loss(x, t), tensor(6, 200), indices(6, high=200).byte())
    x, t = tensor(256, 256), torch.arange(256, device=DEVICE).byte()
    assert result.torch_ops == []
    assert_same(result.call(x, t), loss(x, t), 1e-4)


def test_cross_entropy_with_nan_and_infinity():
    def program(x, t):
        return [F.cross_entropy(x, t, reduction="none", label_smoothing=s) for s in (0.0, 0.1)]

    x, t = tensor(6, 9), torch.tensor([0, -100, 2, 3, 4, 5], device=DEVICE)
    x[:2, 1], x[2, 2], x[3, 0], x[4, 0] = math.nan, -math.inf, -math.inf, math.inf
    result = compiled(program, x, t)
    assert result.kernels == 1
    assert_matches(result.call, program, x, t)


def test_cross_entropy_of_the_rows_that_a_mask_keeps():
    def program(x, t):
        return F.cross_entropy(x[t > 0], t[t > 0])

    result = compiled(program, tensor(6, 10), indices(6, high=3))
    assert_matches(result.call, program, tensor(9, 5), torch.arange(9, device=DEVICE) % 3)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("lengths", [tuple, torch.tensor])
def test_ctc_loss_stays_in_pytorch(reduction, lengths):
    def loss(x, targets):
        sizes = lengths([6, 5]), lengths([3, 2])
        return F.ctc_loss(x.log_softmax(2), targets, *sizes, reduction=reduction) * 2

    args = tensor(6, 2, 5), torch.tensor([[1, 2, 2], [4, 3, 1]], device=DEVICE)
    result = compiled(loss, *args)
    assert result.torch_ops == ["aten::ctc_loss"]
    assert_matches(result.call, loss, *args)
