"""A generated module follows the state of its reference, or refuses the call."""

import argparse
import dataclasses
import enum
import time
import types

import pytest
import torch
from compiling_programs import DEVICE, assert_same, compiled, tensor
from torch import nn
from torch.nn.utils import prune

import tritonize
from tritonize.errors import InputError
from tritonize.problem.load import load_problem
from tritonize.problem.spec import ProblemSpec, Settings

X = tensor(4, 8)


class Layers(nn.Module):
    def __init__(self, tie=False):
        super().__init__()
        self.first, self.second = nn.LayerNorm(8, device=DEVICE), nn.LayerNorm(8, device=DEVICE)
        nn.init.normal_(self.first.weight)
        if tie:
            self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(x).tanh())


def assert_follows(call, reference):
    assert_same(call(X).detach(), reference(X).detach())


@pytest.mark.parametrize(
    "kind", ["forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"]
)
def test_a_new_hook_on_a_submodule_is_refused(kind):
    reference = Layers()
    call = compiled(reference, X).call
    with (
        getattr(reference.second, f"register_{kind}")(lambda *_: None),
        pytest.raises(ValueError, match=r"self\.second has gained or lost a hook"),
    ):
        call(X)
    assert_follows(call, reference)


def test_a_patched_forward_is_refused():
    reference = Layers()
    call = compiled(reference, X).call
    reference.first.forward = torch.tanh
    with pytest.raises(ValueError, match=r"self\.first"):
        call(X)


def test_hooks_that_the_reference_has_act_once():
    reference = Layers()
    reference.register_forward_pre_hook(lambda module, args: args[0].sin())
    reference.register_forward_hook(lambda module, args, out: out * 2)
    inner = reference.second.register_forward_hook(lambda module, args, out: out - 3)
    call = compiled(reference, X).call
    assert_follows(call, reference)
    inner.remove()
    with pytest.raises(ValueError, match="lost a hook"):
        call(X)


@pytest.mark.parametrize("tie", [True, False])
def test_tied_weights_may_be_untied(tie):
    module = compiled(Layers(tie=True), X, settings=Settings(backward=True)).module
    reference, ours = Layers(tie), module.ModelNew(tie)
    ours.load_state_dict(reference.state_dict())
    found, expected = (
        torch.autograd.grad(model(X).sin().sum(), [*model.parameters()])
        for model in (ours, reference)
    )
    assert_same(found, expected, 1e-4)


def test_tied_weights_train_in_one_full_graph():
    reference = Layers(tie=True)
    call = compiled(reference, X, settings=Settings(backward=True)).call
    whole, wanted = torch.compile(call, fullgraph=True, backend="aot_eager"), reference.first.weight
    assert_same(*(torch.autograd.grad(f(X).sin().sum(), wanted) for f in (whole, reference)), 1e-4)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.written = self.read = torch.zeros(8, device=DEVICE)

    def forward(self, x):
        self.written.add_(1)
        return x * self.read


def test_a_tied_tensor_that_is_written_must_stay_tied():
    reference = Counting()
    call = compiled(reference, X).call
    assert_same([call(X), call(X)], [X, 2 * X])
    reference.read = reference.read.clone()
    with pytest.raises(ValueError, match=r"self\.read must be self\.written"):
        call(X)


def test_a_layer_that_stands_twice_must_stay_so():
    twice = nn.Tanh()
    reference = nn.Sequential(twice, nn.Softmax(1), twice)
    call = compiled(reference, X).call
    assert_follows(call, reference)
    reference[2] = nn.Sigmoid()
    with pytest.raises(ValueError, match=r"self\[2\] must be self\[0\]"):
        call(X)


class Indirect(nn.Module):
    def __init__(self, closure=False):
        super().__init__()
        self.gain = nn.Parameter(tensor(8))
        self.step = (lambda x: x * self.gain) if closure else self.scaled

    def scaled(self, x):
        return x * self.gain

    def forward(self, x):
        return self.step(x) + 1


def test_a_bound_method_reads_the_current_parameters():
    reference = Indirect()
    call = compiled(reference, X).call
    nn.init.constant_(reference.gain, 3.0)
    assert_same(call(X).detach(), X * 3 + 1)


def test_a_parameter_in_a_closure_is_not_taken_for_a_constant():
    with pytest.raises(InputError, match="through a closure"):
        compiled(Indirect(closure=True), X)


class Rounding(enum.Enum):
    UP = 1
    DOWN = 2


@dataclasses.dataclass
class Config:
    scale: float
    dims: tuple
    rounding: Rounding
    inner: object
    unread: int = 0


class Configured(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config

    def forward(self, x):
        config = self.config
        x = x.ceil() if config.rounding is Rounding.UP else x.floor()
        return (x * config.scale).sum(config.dims) + config.inner.shift


@pytest.mark.parametrize("kind", [Config, types.SimpleNamespace])
def test_what_is_read_of_a_config_is_checked(kind):
    usual = {"scale": 2.0, "dims": (1,), "rounding": Rounding.UP}
    usual["inner"] = types.SimpleNamespace(shift=1)
    reference = Configured(kind(**usual))
    call = compiled(reference, X).call
    reference.config = kind(**usual, unread=5)
    assert_follows(call, reference)
    others = {"scale": 3.0, "dims": (0,), "rounding": Rounding.DOWN}
    others["inner"] = types.SimpleNamespace(shift=2)
    for name, other in others.items():
        reference.config = kind(**usual | {name: other})
        with pytest.raises(ValueError, match=rf"self\.config\.{name}\S* must be"):
            call(X)


class Stopwatch:
    def __enter__(self):
        self.began = time.perf_counter()

    def __exit__(self, *_):
        self.seconds = time.perf_counter() - self.began


class Timed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stopwatch, self.options = Stopwatch(), argparse.Namespace(**{"lambda": 2.0})

    def forward(self, x):
        with self.stopwatch:
            return x * getattr(self.options, "lambda")


def test_what_forward_writes_to_an_object_is_not_checked():
    assert_same(compiled(Timed(), X).module.ModelNew()(X), X * 2)


def compiled_in_place(module):
    module.compile(backend="eager")
    return module


def with_own_forward(module):
    module.forward = module.first.forward
    return module


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda module: torch.compile(module, backend="eager"),
        lambda module: torch.jit.trace(module, X),
        compiled_in_place,
        with_own_forward,
    ],
)
def test_a_module_whose_forward_cannot_be_replaced_is_refused(wrap):
    with pytest.raises(InputError, match="This module"):
        tritonize.optimize(wrap(Layers()), [X])


def test_an_instance_in_a_file_has_the_same_weights_at_each_load(tmp_path):
    file = tmp_path / "instance.py"
    file.write_text("import torch\nmodel = torch.nn.Linear(8, 8)\n")
    spec = ProblemSpec(file, "model", inputs=("f32[4,8]",))
    first, second = (load_problem(spec).reference().weight for _ in range(2))
    assert torch.equal(first, second)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "hooked",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_a_weight_that_one_of_pytorchs_hooks_computes(hooked, backward):
    torch.manual_seed(0)  # Some draws put the spectral norm near 0, where eager is inexact too.
    reference = nn.Sequential(hooked(nn.Linear(8, 8, device=DEVICE)), nn.Tanh()).eval()
    call = compiled(reference, X, settings=Settings(backward=backward)).call
    for parameter in reference.parameters():
        nn.init.uniform_(parameter, 0.1, 0.5)
    assert_follows(call, reference)
    if backward:
        wanted = [*reference.parameters()]
        assert_same(*(torch.autograd.grad(f(X).sum(), wanted) for f in (call, reference)), 1e-4)


class Encoding(nn.Module):
    def __init__(self, key, nested=False):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True, device=DEVICE)
        self.encoder, self.key = nn.TransformerEncoder(layer, 1, enable_nested_tensor=nested), key

    def forward(self, x, mask):
        return self.encoder(x, **{self.key: mask})


def test_an_encoder_takes_any_mask():
    reference, x = Encoding("mask"), tensor(2, 4, 8)
    causal = nn.Transformer.generate_square_subsequent_mask(4, DEVICE)
    call = compiled(reference, x, causal).call
    for mask in (causal, causal.t().contiguous()):
        assert_same(call(x, mask).detach(), reference(x, mask).detach(), 1e-4)


def test_an_encoder_that_drops_padding_is_refused_with_the_way_out():
    x, padding = tensor(2, 4, 8), torch.zeros(2, 4, dtype=torch.bool, device=DEVICE)
    with pytest.raises(InputError, match="enable_nested_tensor=False"):
        compiled(Encoding("src_key_padding_mask", nested=True).eval(), x, padding)
    assert compiled(Encoding("src_key_padding_mask").eval(), x, padding).kernels


class Recurrent(nn.Module):
    def __init__(self, step, buffer=False):
        super().__init__()
        self.step, hidden = step, torch.ones(4, 8, device=DEVICE)
        self.register_buffer("hidden", hidden) if buffer else setattr(self, "hidden", hidden)

    def forward(self, x):
        before = self.hidden
        self.hidden = self.step(x, self.hidden)
        return self.hidden, before - self.hidden


@pytest.mark.parametrize("buffer", [False, True])
@pytest.mark.parametrize(
    "step", [lambda x, h: (x + h).tanh(), lambda x, h: x], ids=["new", "given"]
)
def test_an_assigned_tensor_carries_over_to_the_next_call(step, buffer):
    call, reference = compiled(Recurrent(step, buffer), X).call, Recurrent(step, buffer)
    inputs = [tensor(4, 8) for _ in range(3)]
    results = [call(x) for x in inputs]
    assert_same(results, [reference(x) for x in inputs])
    assert call.hidden is results[-1][0] and ("hidden" in call.state_dict()) == buffer


@pytest.mark.parametrize(
    ("step", "backward"),
    [
        (lambda x, h: torch.cat([h, x])[:1], False),
        (lambda x, h: x.double(), False),
        (lambda x, h: x + h, True),
    ],
)
def test_any_other_assignment_is_refused(step, backward):
    with pytest.raises(InputError, match=r"assigns to self\.hidden"):
        compiled(Recurrent(step), X, settings=Settings(backward=backward))
