"""Sparse and grouped products from the library, and what a file that holds it promises."""

import subprocess

import pytest
import torch
import torch.nn.functional as F
from compiling_programs import DEVICE, assert_matches, assert_same, compiled, tensor
from ruff.__main__ import find_ruff_bin

from tritonize.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def half(*shape):
    return tensor(*shape, dtype=torch.float16) / 4


def sparse(rows, cols):
    return tensor(rows, cols).relu().to_sparse_csr()


def factors(count):
    return [half(2 + k % 3, 4) for k in range(count)], [half(4, 3) for _ in range(count)]


def products(tokens, weights):
    return [x @ w for x, w in zip(tokens, weights, strict=True)]


@pytest.mark.parametrize(
    "reference",
    [
        lambda a, x, b: (b - a @ x.tanh()) / a.shape[0],
        lambda a, x, b: torch.addmv(b, a, x, beta=0.5, alpha=-2),
        lambda a, x, b: torch.sparse.mm(a, x[:, None]) if a.is_sparse_csr else None,
    ],
)
def test_a_csr_matrix_times_a_vector(reference):
    file = compiled(reference, sparse(5, 5), tensor(5), tensor(5))
    assert (file.generator, file.torch_ops) == ("library", [])
    args = sparse(9, 4), tensor(8)[::2], tensor(9)
    assert_same(file.call(*args), reference(*args))
    with pytest.raises(TypeError, match="a must have the layout"):
        file.call(tensor(9, 4), *args[1:])
    with pytest.raises(ValueError, match=r"x.shape\[0\] must be a.shape\[1\]"):
        file.call(sparse(9, 5), *args[1:])


class Propagate(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("links", sparse(6, 6))
        self.weights = torch.nn.Parameter(sparse(4, 6))

    def forward(self, x):
        return self.weights.mv(torch.mv(self.links, x).relu())


def test_a_sparse_parameter_and_buffer():
    model, x = Propagate(), tensor(6)
    result = compiled(model, x).call(x)
    assert_same(result, model(x))
    with pytest.raises(RuntimeError, match="--backward"):
        result.sum().backward()


@pytest.mark.parametrize(
    "reference",
    [lambda a, x: a.values() * 2, lambda a, x: a.t() @ x, lambda a, x: a @ x.expand(5, 5)],
)
def test_other_uses_of_a_sparse_matrix_are_refused(reference):
    with pytest.raises(InputError, match="product with a vector"):
        compiled(reference, sparse(5, 5), tensor(5))


def test_a_map_over_two_lists_takes_any_length():
    file = compiled(products, *factors(2))
    assert (file.kernels, file.torch_ops) == (1, [])
    assert_matches(file.call, products, *factors(3))
    assert file.call([], []) == []
    with pytest.raises(ValueError, match=r"tokens\[1\].shape\[1\] must be weights\[1\].shape\[0\]"):
        file.call(factors(2)[0], [half(4, 3), half(5, 3)])
    with pytest.raises(ValueError, match="weights must have the length of tokens"):
        file.call(factors(2)[0], factors(3)[1])


def test_code_that_could_count_keeps_the_examples_length():
    def first_three(tokens, weights):
        return [x @ w for x, w in zip(tokens[:3], weights, strict=False)]

    with pytest.raises(ValueError, match="tokens must have length 2"):
        compiled(first_three, *factors(2)).call(*factors(4))


def test_a_map_that_reaches_outside_itself_keeps_the_examples_length():
    labels = ["first", "second"]

    def mm(x, w):
        return x @ w if x.shape[0] < 4 else -x @ w

    def branching(tokens, weights):
        return [mm(x, w) for x, w in zip(tokens, weights, strict=True)]

    def cut_short(tokens, weights):
        return [x @ w for x, w, _ in zip(tokens, weights, labels, strict=False)]

    def plain(tokens, weights):
        """Only PyTorch's own functions."""
        return list(map(torch.mm, tokens, weights))

    for reference in (branching, cut_short):
        with pytest.raises(ValueError, match="tokens must have length 2"):
            compiled(reference, *factors(2)).call(*factors(3))
    assert_matches(compiled(plain, *factors(2)).call, plain, *factors(3))


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = torch.nn.ModuleList(torch.nn.Linear(4, 6, bias=False) for _ in range(2))
        self.down = torch.nn.Parameter(torch.randn(2, 6, 4) / 4)

    def forward(self, parts):
        return [F.relu(self.up[k](x)) @ self.down[k] for k, x in enumerate(parts)]


def test_each_layer_of_the_experts_is_one_launch():
    model = Experts().to(DEVICE, torch.float16)
    file = compiled(model, [half(3, 4), half(2, 4)])
    assert (file.source.count(" = grouped_lists("), file.torch_ops) == (2, [])
    assert file.source.count("def forward_") == 1  # for the activations of both
    assert_matches(file.call, model, [half(5, 4), half(0, 4)])


def test_a_product_waits_for_the_sizes_and_writes_before_it():
    def steps(x, w):
        first = x @ w
        x.mul_(2)
        count = int((first[:, 0] > 9).sum()) + 2
        return first, x @ w, torch.ones(count, 4, dtype=w.dtype, device=w.device) @ w

    file = compiled(steps, half(3, 4), half(4, 4))
    assert file.source.count(" = grouped_lists(") == 1
    assert_matches(file.call, steps, half(3, 4), half(4, 4))


@pytest.mark.parametrize(
    ("reference", "make", "left"),
    [
        (lambda x, w: x @ w @ w, half, ["aten::matmul"]),
        (lambda x, w: (x @ w, w @ x), tensor, []),
        (lambda x, w: (F.linear(x, w, w[0]), F.linear(w, x, w[1])), half, ["aten::linear"]),
    ],
)
def test_a_chain_or_float32_or_a_bias_is_not_grouped(reference, make, left):
    file = compiled(reference, make(4, 4), make(4, 4))
    assert (file.generator, file.torch_ops) == ("compiler", left)


def test_offsets_stay_on_the_device():
    def mixture(x, weights, ends):
        return F.grouped_mm(x, weights, offs=ends).relu()

    ends = torch.tensor([2, 2, 5], dtype=torch.int32, device=DEVICE)
    args = half(5, 8).bfloat16(), half(3, 8, 8).bfloat16(), ends
    file = compiled(mixture, *args)
    assert (file.generator, file.torch_ops) == ("library", [])
    assert_same(file.call(*args), mixture(*args))


def scaled(tokens, weights, unused, scale, shift):
    return torch.cat(products(tokens, weights)) * scale + shift


@pytest.mark.parametrize(
    ("reference", "make"),
    [
        (lambda x: torch.fft.rfft(x).abs(), lambda: [tensor(2, 3)]),
        (lambda x, h: torch.fft.irfft(torch.fft.rfft(x, 4) * h), lambda: [tensor(2, 3), tensor(3)]),
        (products, lambda: factors(2)),
        (scaled, lambda: [*factors(2), [tensor() for _ in range(60)], 0.5, 2]),
    ],
)
def test_it_is_one_operator_and_raises_in_backward(reference, make):
    args = make()
    file = compiled(reference, *args)
    first = args[0] if torch.is_tensor(args[0]) else args[0][0]
    first.requires_grad_()
    traced = torch.compile(file.call, fullgraph=True, backend="aot_eager")
    for call in (traced, file.call):  # The tracer goes first, and must leave no table behind.
        result = call(*args)
        assert_same(result, reference(*args))
        with pytest.raises(RuntimeError, match="--backward"):
            result[0].sum().backward()


def test_a_sparse_product_runs_under_torch_compile():
    file = compiled(lambda a, x: a @ x, sparse(5, 4), tensor(4))
    matrix, x = sparse(3, 4), tensor(4)
    assert_same(torch.compile(file.call, backend="aot_eager")(matrix, x), matrix @ x)


def test_it_holds_only_what_it_uses_and_gives_way_to_the_users_names():
    def max(fft_rows, len):
        cached_table = torch.fft.rfft(fft_rows)
        return cached_table.abs() * len

    file = compiled(max, tensor(2, 4), 2.0)
    assert_same(file.call(x := tensor(2, 4), 3.0), max(x, 3.0))
    assert not any(
        word in file.source for word in ("spmv", "grouped", "fft_convolve", "import tritonize")
    )
    command = [find_ruff_bin(), "check", "--isolated", "--no-cache", "--stdin-filename=file.py"]
    assert subprocess.run(command, input=file.source, text=True).returncode == 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("reference", "make"),
    [
        (lambda x: torch.fft.rfft(x).abs(), lambda: [tensor(4, 100)]),
        (lambda a, x: a @ x, lambda: [sparse(300, 200), tensor(200)]),
        (products, lambda: factors(3)),
    ],
)
def test_a_cuda_graph_replays_it(reference, make):
    args, graph = make(), torch.cuda.CUDAGraph()
    file = compiled(reference, *args)
    file.call(*args)
    with torch.cuda.graph(graph):
        result = file.call(*args)
    (args[-1] if torch.is_tensor(args[-1]) else args[-1][0]).mul_(2)
    graph.replay()
    assert_same(result, reference(*args), 4e-3)
