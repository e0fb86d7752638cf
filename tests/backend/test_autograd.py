"""The back end under autograd's modes and hooks, and gradients across its cuts."""

import functools

import pytest
import torch
from backend.calls import assert_compiled, assert_trains_alike, close, compiled, gated, rand
from compiling_programs import DEVICE
from torch.utils.checkpoint import checkpoint

from tritonize.backend import reports
from tritonize.problem.files import import_file

pytestmark = pytest.mark.filterwarnings("ignore::tritonize.backend.FallbackWarning")


def test_the_first_call_may_be_in_a_checkpoint_and_under_anomaly_detection():
    call, args = compiled(gated), (rand(3, 8, grad=True), rand(8, grad=True))
    with torch.autograd.set_detect_anomaly(True):
        assert_trains_alike(
            lambda *args: checkpoint(call, *args, use_reentrant=False), gated, *args
        )
        assert torch.is_anomaly_enabled()
    assert_compiled()


def gradients(function, *args):
    """Of the first result. None where it does not depend on an argument."""
    return torch.autograd.grad(function(*args)[0].sum(), args, allow_unused=True)


def logged(x, weight):
    root, y = (x * weight).sqrt(), x * 2
    with torch.no_grad():
        mean = root.mean()
    return y, mean


def written_through_a_view(x, weight):
    y, product = x * 2, x * weight
    view = y[:2]
    with torch.no_grad():
        mean = x.mean()
    view.add_(product[:2])
    return y, mean


def unused(x, weight):
    root = weight.sqrt()
    with torch.no_grad():
        mean = x.mean()
    return x * (root > 0), root, mean


def partly_unused(x, weight):
    return x * weight, x.sin()[1:] * 2


@pytest.mark.parametrize("program", [logged, written_through_a_view, unused, partly_unused])
def test_a_cut_makes_no_gradient_and_loses_none(program):
    args = [torch.arange(3.0, device=DEVICE).requires_grad_() for _ in range(2)]
    close(gradients(compiled(program), *args), gradients(program, *args))
    assert reports()[0].kernels


def test_backward_under_autocast_keeps_a_float32_island(request):
    def island(x, weight):
        with torch.autocast(DEVICE, enabled=False):
            return (x.sin() @ weight).tanh()

    # TF32 sends the products to PyTorch.
    flags = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, flags, "fp32_precision", flags.fp32_precision))
    flags.fp32_precision = "tf32"
    args = rand(4, 8, grad=True), rand(8, 8, grad=True)
    with torch.autocast(DEVICE, torch.bfloat16):
        found = gradients(compiled(island), *args)
    close(found, gradients(island, *args), 2e-2)
    assert_compiled()
    assert reports()[0].torch_ops


@pytest.mark.slow
def test_a_written_file_whose_backward_calls_pytorch_compiles_whole(tmp_path):
    def program(x):
        return torch.special.i0e(x * 2)

    compiled(program, output_dir=tmp_path)(x := rand(4, grad=True))
    (path,) = reports()[0].files
    assert "with torch.autocast(" in path.read_text()
    call = torch.compile(getattr(import_file(path), path.stem), fullgraph=True, backend="aot_eager")
    assert_trains_alike(lambda x: call(x)[0], program, x)


def test_a_hook_on_an_intermediate_value_keeps_the_graph_in_pytorch():
    def program(x):
        hidden = x.sin()
        y = hidden * hidden
        hidden.register_hook(lambda gradient: gradient * 3)
        return y

    nodes = []
    torch.compile(program, backend=lambda module, _: nodes.extend(module.graph.nodes) or module)(
        x := rand(3, grad=True)
    )
    if not any("register_hook" in node.name for node in nodes):
        pytest.skip("This Dynamo keeps hooks out of its graphs.")
    assert_trains_alike(compiled(program), program, x)
    assert "a hook" in reports()[0].fallbacks[0]


@pytest.mark.skipif(not hasattr(torch._dynamo.config, "trace_autograd_ops"), reason="too old")
def test_a_graph_that_differentiates_stays_in_pytorch():
    def program(x):
        return torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0].square()

    with torch._dynamo.config.patch(trace_autograd_ops=True):
        assert_trains_alike(compiled(program), program, rand(3, grad=True))
    assert reports()[0].fallbacks == ["a graph with a backward pass of its own"]


def test_two_gradients_share_no_memory_and_only_those_that_would_are_copied(tmp_path):
    def program(a, b, c):
        return torch.cat([a + b.view(3, 4), c]).sin()

    def accumulated(call):
        args = [torch.ones(x, device=DEVICE, requires_grad=True) for x in [(3, 4), 12, (2, 4)]]
        for _ in range(2):
            call(*args).sum().backward()
        return [x.grad for x in args]

    close(accumulated(compiled(program)), accumulated(program))
    assert_compiled()
    (path,) = (tmp_path / "cache/graphs").iterdir()
    assert path.read_text().count(".clone()") == 1


def test_a_lazily_negated_input_keeps_its_sign():
    def program(x, weight):
        return (x * 2).sin() * weight

    call, weight = compiled(program), rand(8, grad=True)
    z = torch.complex(rand(3, 8), rand(3, 8))
    for x in (z.imag, z.conj().imag, z.imag):
        assert_trains_alike(call, program, x, weight)
    assert_compiled()


def test_gradients_that_are_only_marked_as_negated_or_as_zero():
    args = rand(3, 8, grad=True), rand(8, grad=True)
    negated = torch.complex(rand(3, 8), rand(3, 8)).conj().imag
    outs = compiled(gated)(*args), gated(*args)
    close(*(torch.autograd.grad(out, args, negated, retain_graph=True) for out in outs))
    close(*(torch.autograd.grad(out.sgn().sum(), args) for out in outs))
    assert_compiled()


@pytest.mark.parametrize("norm", [torch.nn.BatchNorm1d, torch.nn.LayerNorm])
def test_an_empty_batch_trains(norm):
    model = torch.nn.Sequential(norm(3)).to(DEVICE)
    assert_trains_alike(compiled(model), model, rand(0, 3, grad=True))
    assert_compiled()
    assert "retype" not in repr(reports())
