"""Ops that are recorded as others, and those where PyTorch's Python would read a value."""

import pytest
import torch
import torch.nn.functional as F
from compiler.test_backward import assert_trains_alike, trainable, wanting
from compiling_programs import DEVICE, assert_matches, assert_same, compiled, tensor
from torch.distributions import Categorical, Distribution, Normal

from tritonize.errors import InputError
from tritonize.problem.spec import Settings

SLOW = pytest.mark.slow

MOVES = {
    "pixel shuffle": lambda x: F.pixel_shuffle(x, 2).relu(),
    "pixel unshuffle": lambda x: F.pixel_unshuffle(x, 2).relu(),
    "channel shuffle": lambda x: F.channel_shuffle(x, 2).relu(),
    "nearest": lambda x: F.interpolate(x, scale_factor=(2, 3)).relu(),
    "nearest, exact": lambda x: F.interpolate(x[0], scale_factor=7, mode="nearest-exact"),
}


@pytest.mark.parametrize("name", MOVES)
def test_a_move_is_fused(name):
    result = compiled(MOVES[name], tensor(2, 8, 4, 6))
    assert (result.torch_ops, result.kernels) == ([], 1)
    # On a GPU, PyTorch's channel shuffle refuses some strides.
    assert_matches(result.call, lambda x: MOVES[name](x.contiguous()), tensor(3, 12, 2, 10))


@SLOW
@pytest.mark.parametrize("name", MOVES)
def test_so_is_its_gradient(name):
    result = trainable(MOVES[name], *wanting((2, 8, 4, 6)))
    assert result.torch_ops == []
    assert_trains_alike(result.call, MOVES[name], wanting((1, 12, 2, 10)))


@pytest.mark.parametrize("name", ["pixel shuffle", "pixel unshuffle", "channel shuffle"])
def test_sizes_that_pytorch_refuses_are_refused(name):
    with pytest.raises(ValueError, match="must be a multiple of"):
        compiled(MOVES[name], tensor(2, 8, 4, 6)).call(tensor(2, 7, 3, 6))


@pytest.mark.parametrize("name", MOVES)
def test_a_move_has_pytorchs_layout(name):
    def program(x):
        return MOVES[name](x[:, :8])

    x = tensor(2, 12, 4, 6).contiguous(memory_format=torch.channels_last)
    assert compiled(program, x).call(x).stride() == program(x).stride()


@pytest.mark.parametrize("options", [{"scale_factor": 1.5}, {"scale_factor": 41}, {"size": 9}])
def test_other_resampling_is_left_to_pytorch(options):
    def program(x):
        return F.interpolate(x, **options) + 1

    result = compiled(program, tensor(2, 3, 4))
    assert result.torch_ops == ["aten::upsample_nearest1d"]
    assert_matches(result.call, program, tensor(3, 2, 7))


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_other_resampling_has_pytorchs_own_gradient(mode):
    def program(x):
        return F.interpolate(x, scale_factor=1.1, mode=mode).tanh()

    result = trainable(program, *wanting((2, 3, 4, 5)))
    assert result.torch_ops == [f"aten::upsample_{mode}2d", f"aten::upsample_{mode}2d_backward"]
    assert_trains_alike(result.call, program, wanting((1, 2, 17, 4)))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_resampling_follows_autocast(mode):
    def program(x):
        return F.interpolate(x, scale_factor=2, mode=mode)

    x = tensor(2, 3, 4, 5, dtype=torch.bfloat16)
    call = compiled(program, x, settings=Settings(autocast="bfloat16")).call
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_same(call(x), program(x))


@pytest.mark.parametrize(
    "program, dtype",
    [
        (lambda x: torch.linalg.matmul(x, x).relu(), torch.float32),
        (lambda x: x.matrix_power(2), torch.float32),
        (lambda x: torch.tensordot(x, x, 1), torch.float32),
        (lambda x: torch.tensordot(x, x, 2), torch.float32),
        (lambda x: torch.inner(x, x), torch.float32),
        (lambda x: torch.rnn_tanh_cell(x, x, x, x), torch.float32),
        (lambda x: torch.gru_cell(x, x, x.repeat(3, 1), x.repeat(3, 1)), torch.float32),
        (lambda x: torch.lstm_cell(x, (x, x), x.repeat(4, 1), x.repeat(4, 1)), torch.float32),
        (lambda x: torch.linalg.multi_dot([x, x, x]), torch.float32),
        (lambda x: x.square(), torch.bfloat16),
        (lambda x: F.cross_entropy(x, x.argmax(1)), torch.bfloat16),
        (lambda x: torch.linalg.norm(x), torch.bfloat16),
    ],
)
@pytest.mark.parametrize("enabled", [True, False])
def test_autocast_reaches_the_parts_of_an_op(program, dtype, enabled):
    def nested(x):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=enabled):
            return program(x)

    x = tensor(4, 4, dtype=dtype)
    call = compiled(nested, x, settings=Settings(autocast="bfloat16")).call
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_same(call(x), nested(x), 3e-2)


def shifted_loss(x):
    return x[:, :-1].reshape(-1, x.shape[-1]).logsumexp(1)


@pytest.mark.parametrize(
    "program",
    [
        shifted_loss,
        lambda x: F.adaptive_avg_pool1d(x.transpose(1, 2), 1),
        lambda x: F.max_pool1d(x, 2).flatten(1),
        lambda x: x.mul(2).round().add(x - x.detach()).cumprod(-1),
    ],
    ids=["reshape", "global average, channels last", "max pool", "cumprod with zeros"],
)
def test_a_backward_pass_leaves_the_sizes_free(program):
    result = trainable(program, *wanting((3, 4, 6)))
    assert result.torch_ops == []
    for shape in [(1, 5, 7), (4, 2, 9)]:
        assert_trains_alike(result.call, program, wanting(shape))


@pytest.mark.parametrize(
    "program",
    [
        lambda x, y: F.gaussian_nll_loss(x, y, y.exp()),
        lambda x, y: Normal(x, y.exp()).log_prob(y),
        lambda x, y: Categorical(logits=x).log_prob(y.argmax(1)),
    ],
    ids=["gaussian_nll_loss", "Normal", "Categorical"],
)
def test_pytorchs_validation_is_no_branch(program, monkeypatch):
    monkeypatch.setattr(Distribution, "_validate_args", True)  # torch.compile turns it off for good
    result = compiled(program, tensor(3, 4), tensor(3, 4))
    assert result.torch_ops == []
    assert_matches(result.call, program, tensor(5, 7, seed=0), tensor(5, 7, seed=1))
    with pytest.raises(ValueError, match="scale"):  # as before capture
        Normal(0.0, -1.0)


def test_validation_that_is_asked_for_is_not_dropped():
    with pytest.raises(InputError, match="reads a tensor's value"):
        compiled(lambda x: Normal(x, x, validate_args=True).entropy(), tensor(3).abs())


CELLS = {
    "tanh": torch.nn.RNNCell,
    "relu": lambda *sizes: torch.nn.RNNCell(*sizes, bias=False, nonlinearity="relu"),
    "gru": torch.nn.GRUCell,
    "lstm": torch.nn.LSTMCell,
}


@pytest.mark.parametrize("name", CELLS)
def test_a_recurrent_cell_is_compiled(name):
    def arguments(batch):
        hidden = tensor(batch, 8)
        return tensor(batch, 6), (hidden, tensor(batch, 8)) if name == "lstm" else hidden

    cell = CELLS[name](6, 8).to(DEVICE)
    result = compiled(cell, *arguments(4))
    assert result.torch_ops == []
    assert_matches(result.call, cell, *arguments(5))
    with pytest.raises(ValueError, match="shape"):
        result.call(arguments(1)[0], arguments(5)[1])


@pytest.mark.parametrize(
    "product",
    [
        lambda a, b: torch.tensordot(a, b, ([2, 0], [-1, 1])).relu(),
        lambda a, b: torch.inner(a, b) + 1,
        lambda a, b: torch.linalg.matmul(a, b[0].T),
    ],
)
def test_a_product_by_another_name_is_compiled(product):
    result = compiled(product, tensor(3, 4, 5), tensor(6, 3, 5))
    assert result.torch_ops == []
    assert_matches(result.call, product, tensor(2, 7, 9), tensor(5, 2, 9))
