"""What every generated file promises its callers."""

import collections
import math
import subprocess
import sys

import pytest
import torch
from compiling_programs import DEVICE, assert_matches, assert_same, compiled, imported, tensor
from torch.fx.experimental.proxy_tensor import make_fx

from tritonize.problem.live import adopt
from tritonize.problem.spec import Settings

Pair = collections.namedtuple("Pair", ["low", "high"])


def scaled_softmax(x, scale=0.5):
    return (x * scale).softmax(-1)


def accumulate(total, x):
    total += x
    return total * 2


class Block(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = torch.nn.Linear(width, width)
        self.norm = torch.nn.LayerNorm(width)
        self.gain = 2.0
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        self.calls += 1
        hidden = self.linear(x).relu() * self.gain
        return self.norm(hidden + x) if self.training else hidden


@pytest.fixture(scope="module")
def softmax():
    return compiled(scaled_softmax, tensor(4, 6))


def test_it_stands_alone_and_passes_ruff(softmax):
    assert "import tritonize" not in softmax.source
    assert "from tritonize" not in softmax.source
    command = [sys.executable, "-m", "ruff", "check", "--isolated", softmax.module.__file__]
    assert subprocess.run(command).returncode == 0


def test_it_keeps_the_signature_and_takes_other_scalars(softmax):
    x = tensor(3, 9)
    assert_same(softmax.call(x), scaled_softmax(x))
    assert_same(softmax.call(scale=3, x=x), scaled_softmax(x, 3))


def test_it_keeps_the_users_names_and_lines():
    def program(prices):
        doubled = prices * 2  # twice """ {over} \ \N
        return doubled.exp() + doubled

    source = compiled(program, tensor(5)).source
    assert "# doubled = prices * 2" in source
    assert "\n    doubled = prices * 2.0\n" in source


def test_the_users_names_may_be_ours():
    def max(launch, min, rows, device):
        inside = launch + min
        tl = (inside * rows).softmax(0)
        return tl + device

    args = [tensor(7), tensor(7), tensor(7), 1.5]
    assert_matches(compiled(max, *args).call, max, *args)


def test_containers_as_arguments_and_results():
    def program(pair, options, count):
        a, b = pair
        return {"sum": [a + b * options["gain"], count + 1], "ends": Pair(a.min(), None)}

    result = compiled(program, (tensor(4), tensor(4)), {"gain": 2.0}, 3)
    assert_matches(result.call, program, (tensor(9), tensor(9)), {"gain": -1.0}, 5)
    with pytest.raises(ValueError, match="pair must have length 2"):
        result.call((tensor(4),), {"gain": 2.0}, 3)


def test_what_capture_assumed_is_stated_and_checked():
    def program(x, y, mode):
        return x.view(-1, 4).sum(1) + y[0] if mode == "sum" else x

    result = compiled(program, tensor(8), tensor(3), "sum")
    assert "x.shape[0] must be a multiple of 4." in result.domain
    for args, message in [
        ((tensor(9), tensor(3), "sum"), r"x.shape\[0\] must be a multiple of 4; got 9"),
        ((tensor(8), tensor(0), "sum"), r"y.shape\[0\] must be at least 1"),
        ((tensor(8), tensor(3), "max"), "mode must be 'sum'"),
        ((tensor(8).half(), tensor(3), "sum"), "x must be a tensor of torch.float32"),
        ((tensor(8), tensor(3, 1), "sum"), "y must have rank 1"),
        ((tensor(8), tensor(3).to("meta"), "sum"), "y must be on"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            result.call(*args)


def test_a_branch_on_a_size_becomes_a_check():
    call = compiled(lambda x: x + 1 if x.shape[0] > 1 else x - 1, tensor(4)).call
    with pytest.raises(ValueError, match="at least 2"):
        call(tensor(1))


def test_a_batch_of_one_is_not_baked_in():
    def program(x, bias):
        return x + bias

    assert_matches(
        compiled(program, tensor(1, 6), tensor(6)).call, program, tensor(5, 3), tensor(3)
    )
    broadcast = compiled(program, tensor(4, 6), tensor(1, 6)).call
    assert_matches(broadcast, program, tensor(5, 3), tensor(1, 3))


def test_a_module_keeps_its_constructor_state_and_mode():
    result = compiled(Block(8).to(DEVICE), tensor(4, 8))
    reference, ours = Block(12).to(DEVICE), result.module.ModelNew(12).to(DEVICE)
    ours.load_state_dict(reference.state_dict())
    ours.gain = reference.gain = 3.0
    x = tensor(5, 12)
    assert_same(ours(x).detach(), reference(x).detach())
    assert ours.calls.item() == 1
    with pytest.raises(ValueError, match=r"self\.training must be True"):
        ours.eval()(x)


def test_a_kernel_reads_the_imaginary_part_of_a_conjugate():
    def program(z):
        return z.imag * 2 + z.mH.imag.exp()

    z = torch.complex(tensor(3, 3, seed=1), tensor(3, 3, seed=2))
    call = compiled(program, z).call
    for given in (z, z.conj()):
        assert_same(call(given), program(given))


def test_autocast_is_part_of_the_problem():
    def program(x):
        return (x @ x.t()).relu() + 1

    x = tensor(4, 8)
    plain = compiled(program, x).call
    mixed = compiled(program, x, settings=Settings(autocast="bfloat16")).call
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_same(mixed(x), program(x))
        with pytest.raises(ValueError, match="autocast must be off"):
            plain(x)


@pytest.mark.parametrize("wrap", [lambda f: f, torch.compile], ids=["eager", "compiled"])
def test_it_runs_with_grad_and_raises_in_backward(softmax, wrap):
    wrap = wrap if wrap is not torch.compile else lambda f: torch.compile(f, backend="aot_eager")
    x = tensor(3, 9).requires_grad_()
    out = wrap(lambda x: softmax.call(x * 2))(x)
    assert_same(out.detach(), scaled_softmax(x * 2).detach())
    with pytest.raises(RuntimeError, match="--backward"):
        out.sum().backward()


def test_a_detached_result_has_no_gradient_to_drop():
    call = compiled(lambda x: (x.detach() * 2, x + 1, x > 0), tensor(4)).call
    assert [out.requires_grad for out in call(tensor(4).requires_grad_())] == [False, True, False]


def test_an_update_under_no_grad_may_change_a_parameter():
    @torch.no_grad()
    def step(weight, grad):
        weight -= 0.5 * grad

    weight = torch.nn.Parameter(torch.ones(5, device=DEVICE))
    compiled(step, tensor(4), tensor(4)).call(weight, torch.ones_like(weight))
    assert weight.tolist() == [0.5] * 5
    assert weight.is_leaf


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_two_files_in_one_full_graph(softmax, backend):
    again, other = imported(softmax.source), compiled(accumulate, tensor(2, 3), tensor(2, 3))

    def model(total, x):
        return other.call(total, softmax.call(x + 1) + again.scaled_softmax(x, 2.0))

    fast = torch.compile(model, fullgraph=True, backend=backend)
    for shape in [(3, 9), (5, 11), (2, 17)]:
        x, total = tensor(*shape), tensor(*shape)
        expected = total + scaled_softmax(x + 1) + scaled_softmax(x, 2.0)
        assert_same(fast(total, x), expected * 2)
        assert_same(total, expected)


def test_a_tracer_records_the_kernel(softmax):
    graph = make_fx(lambda x: softmax.call(x))(tensor(3, 9))
    x = tensor(3, 9)
    assert_same(graph(x), scaled_softmax(x))


@pytest.mark.gpu
def test_a_cpu_tensor_is_refused(softmax):
    with pytest.raises(ValueError, match="x must be on a GPU"):
        softmax.call(torch.randn(3, 9))


@pytest.mark.gpu
def test_a_cached_launch_respects_alignment_and_scalars(softmax):
    room = tensor(4 * 64 + 8)
    for offset, scale in [(0, 1.0), (0, 2.0), (1, 2.0), (4, 3.0), (0, 1.0)]:
        x = room[offset : offset + 256].view(4, 64)
        assert_same(softmax.call(x, scale), scaled_softmax(x, scale))
    assert softmax.module.LAUNCHES


@pytest.mark.gpu
def test_an_unknown_triton_takes_the_ordinary_launch(softmax):
    module = imported(softmax.source)
    module.DIRECT_LAUNCH = False
    x = tensor(3, 9)
    for _ in range(2):
        assert_same(module.scaled_softmax(x), scaled_softmax(x))
    assert not module.LAUNCHES


@pytest.mark.gpu
def test_it_runs_on_the_current_stream_without_waiting(softmax):
    x, stream = torch.zeros(64, 64, device="cuda"), torch.cuda.Stream()
    softmax.call(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**9)
        x[:, 0] = 100
        out = softmax.call(x)
        assert not stream.query()
    stream.synchronize()
    assert_same(out, scaled_softmax(x))


@pytest.mark.gpu
def test_cuda_graphs_replay_it_with_fresh_random_numbers():
    x = tensor(1000)
    call = compiled(lambda x: (x * 2, torch.rand_like(x)), x).call
    call(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        doubled, noise = call(x)
    graph.replay()
    before = noise.clone()
    x.add_(1)
    graph.replay()
    assert_same(doubled, x * 2)
    assert not torch.equal(noise, before)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_it_runs_on_its_inputs_device(softmax):
    x = tensor(3, 9).to("cuda:1")
    for _ in range(2):
        assert_same(softmax.call(x), scaled_softmax(x))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "program",
    [lambda x: x + 1, lambda x: x.t().contiguous(), lambda x: x.amax(1), lambda x: x.amax(0)],
)
@pytest.mark.parametrize("shape", [(2**16 + 1, 2**15), (2, 2**30 + 3), (1, 2**31 + 5)])
def test_offsets_do_not_wrap(program, shape):
    x = torch.randint(100, shape, dtype=torch.int8, device="cuda")
    x[-1, -1] = 120
    call = compiled(program, torch.empty(64, 64, dtype=torch.int8, device="cuda")).call
    assert torch.equal(call(x), program(x))
    assert torch.equal(call(x.t()), program(x.t()))


class Stack(torch.nn.Module):
    def __init__(self, act, depth, last=torch.relu):
        super().__init__()
        self.act = torch.nn.Sigmoid() if act == "sigmoid" else torch.nn.Tanh()
        self.layers = torch.nn.Sequential(*(torch.nn.LayerNorm(8) for _ in range(depth)))
        self.last = last

    def forward(self, x):
        return self.last(self.layers(self.act(x)))


@pytest.mark.parametrize(
    "args, message",
    [
        (("tanh", 1), r"self\.act must be a Sigmoid"),
        (("sigmoid", 3), r"self\.layers must have length 1"),
        (("sigmoid", 1, torch.exp), r"self\.last must be relu"),
    ],
)
def test_another_structure_is_refused(args, message):
    result, x = compiled(Stack("sigmoid", 1).to(DEVICE), tensor(4, 8)), tensor(4, 8)
    assert "self.layers[0].weight: float32, 1 dimension, any strides." in result.domain
    with pytest.raises(ValueError, match=message):
        adopt(result.module.ModelNew, Stack(*args).to(DEVICE))(x)


def test_a_custom_function_keeps_its_gradient():
    class Round(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.round()

    out = compiled(lambda x: Round.apply(x * 4) / 4, tensor(4)).call(tensor(4).requires_grad_())
    with pytest.raises(RuntimeError, match="--backward"):
        out.sum().backward()


def test_a_reference_that_reads_strides_gets_the_examples():
    call = compiled(lambda x: x + 1 if x.is_contiguous() else x - 1, tensor(4, 6)).call
    with pytest.raises(ValueError, match="x must be contiguous"):
        call(tensor(6, 4).t())


def test_an_int_stands_for_a_float_only_where_the_type_stays():
    with pytest.raises(TypeError, match="a must be a float"):
        compiled(lambda x, a: x * a, tensor(4, dtype=torch.int64), 2.0).call(tensor(4).long(), 2)


def test_scalars_stay_free_in_indices_and_math():
    def program(cache, x, position, t):
        cache[:, position] = x * math.exp(-t) / math.log(cache.shape[1])
        return cache[None, ..., position - 1] + 1

    call = compiled(program, tensor(2, 9), tensor(2), 3, 0.5).call
    assert_matches(call, program, tensor(3, 7), tensor(3), 5, 1.25)


def test_a_pytorch_call_does_not_narrow_the_sizes():
    def program(x, weight):
        return torch.nn.functional.conv2d(x.double(), weight.double()).relu()

    result = compiled(program, tensor(2, 3, 8, 8), tensor(4, 3, 3, 3))
    assert not [line for line in result.domain if "at most" in line]
    assert_matches(result.call, program, tensor(17, 2, 9, 7), tensor(5, 2, 5, 2), tolerance=2e-2)


def test_sizes_that_depend_on_the_data_are_checked():
    call = compiled(lambda x, y: x[x > 0] + y[y > 0], tensor(4), tensor(4)).call
    ones = torch.ones(5, device=DEVICE)
    assert_same(call(ones, ones), 2 * ones)
    with pytest.raises(ValueError, match="depend on the data"):
        call(ones, ones[:3])


def test_a_lazily_negated_tensor_is_read_with_its_sign(softmax):
    x = torch.view_as_complex(tensor(3, 9, 2)).conj().imag
    assert_same(softmax.call(x), scaled_softmax(x))
