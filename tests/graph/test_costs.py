import runpy
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tritonize.graph.costs import count_costs
from tritonize.problem.devices import cuda_redirected

EXAMPLES = Path(__file__).parents[2] / "examples"
ROWS = torch.tensor([1, 1, 5, -7])  # two distinct rows of eight
TABLE = torch.randn(8, 16)


def costs(function, *inputs):
    with torch.no_grad():
        return count_costs(function, inputs)


def assign(a, b):
    a[:] = b + 1


def assign_twice(a, b):
    a[:4] = b[:4]
    a[:4] = 0


def update_then_read(a, b):
    a[:2] = b[:2]
    return a.sum()


def scatter_rows(a, b):
    a[ROWS] = b[0]


def fill_half_of_empty(a, b):
    out = torch.empty_like(a)
    out[:4] = b[:4]
    return out


def dead_code(a, b):
    (a @ b.T).exp()
    return -b


def by_groups(a, b):
    out, group = torch.empty(8, 8), torch.arange(8) % 2
    for index in range(2):
        out[group == index] = a[group == index] @ b.T
    return out


# The elements read and written, with two arguments of 8 by 16. An int64 counts as two.
MOVES = {
    "twice used": (lambda a, b: a * a + a, 128, 128),
    "view of an input": (lambda a, b: a.t()[1:], 0, 0),
    "one result twice": (lambda a, b: [c := a + 1, {"view": c[2:]}], 128, 128),
    "overlapping slices": (lambda a, b: a[:4, :8] + a[2:6, 4:12], 56, 32),
    "strided": (lambda a, b: a[:, ::2] + 1, 64, 64),
    "windows": (lambda a, b: a.unfold(1, 4, 2).sum(-1), 128, 56),
    "expanded operand": (lambda a, b: a[0].expand(8, 16) + 1, 16, 128),
    "expanded result": (lambda a, b: (a[0] + 1).expand(8, 16), 16, 16),
    "like": (lambda a, b: torch.ones_like(a) + a.new_zeros(16), 0, 128),
    "constant": (lambda a, b: a + torch.tensor([1.0] * 16), 128, 128),
    "captured": (lambda a, b: a + TABLE, 256, 128),
    "assigned": (assign, 128, 128),
    "assigned twice": (assign_twice, 0, 64),
    "read after a write": (update_then_read, 128, 33),
    "in place": (lambda a, b: a.add_(1).mul_(2), 128, 128),
    "out": (lambda a, b: torch.add(b, 1, out=a), 128, 128),
    "foreach": (lambda a, b: torch._foreach_add_([a, b], 1), 256, 256),
    "transposed in place": (lambda a, b: a.t_(), 0, 0),
    "uninitialised": (fill_half_of_empty, 64, 64),
    "dead code": (dead_code, 128, 128),
    "slice of a result": (lambda a, b: (a + b).exp()[:2], 64, 32),
    "piece of a cat": (lambda a, b: torch.cat([a, b])[8:] + 1, 128, 128),
    "rows": (lambda a, b: a[ROWS], 32 + 8, 64),
    "points": (lambda a, b: a[ROWS, ROWS], 3 + 8, 4),
    "no rows": (lambda a, b: a[ROWS[:0]], 0, 0),
    "embedding": (lambda a, b: F.embedding(ROWS[:3], a), 32 + 6, 48),
    "columns": (lambda a, b: a.index_select(1, ROWS[:3]), 16 + 6, 24),
    "gather": (lambda a, b: a.gather(1, ROWS[:3].expand(8, 3)), 16 + 6, 24),
    "scattered rows": (scatter_rows, 16 + 8, 32),
    "added rows": (lambda a, b: a.index_add_(0, ROWS[:3], b[:3]), 32 + 48 + 6, 32),
    "mask": (lambda a, b: a[torch.arange(8) < 2], 32, 32),
    "where": (lambda a, b: torch.where(torch.arange(16) < 4, a, b), 128, 128),
    "triangle": (lambda a, b: a.tril(), 36, 128),
    "upper triangle": (lambda a, b: a.triu(1), 92, 128),
    "strided pooling": (lambda a, b: F.max_pool2d(a[None], 2, 4), 32, 8),
    "strided convolution": (lambda a, b: F.conv1d(a[None], b[:1, :8, None], stride=4), 40, 4),
    "resampling": (lambda a, b: F.interpolate(a[None], scale_factor=0.25), 32, 32),
    "ignored addend": (lambda a, b: torch.addmm(a[:, :8], b, b.T, beta=0), 128, 64),
    "cross-entropy": (lambda a, b: F.cross_entropy(a, torch.arange(8)), 128, 1),
    "branch": (lambda a, b: b + 1 if a.abs().sum().item() > 0 else a, 256, 128),
    "replaced row": (lambda a, b: a.select_scatter(b[0], 0, 3), 128, 128),
    "unknown change": (lambda a, b: torch.embedding_renorm_(a, ROWS[:1], 99.0, 2.0), 0, 0),
    "search in vain": (lambda a, b: (a > 99).any().float(), 128, 1),
    "search that stops": (lambda a, b: (a < 99).any().float(), 0, 1),
    "real part": (lambda a, b: torch.view_as_complex(a.view(8, 8, 2)).real + 1, 64, 64),
    "inference mode": (torch.inference_mode()(lambda a, b: F.linear(a, b)), 256, 64),
}


@pytest.mark.parametrize("name", MOVES)
def test_bytes(name):
    function, read, written = MOVES[name]
    counted = costs(function, torch.randn(8, 16), torch.randn(8, 16))
    assert (counted.bytes_read, counted.bytes_written) == (4 * read, 4 * written)


def attend(a, b, **options):
    return F.scaled_dot_product_attention(*(x[None, None] for x in (a, b, b)), **options)


def convolve(function, **options):
    return lambda a, b: function(a.view(1, 2, 8, 8), torch.ones(2, 2, 3, 3), **options)


FLOPS = {
    "elementwise": (lambda a, b: (a * b + 1).half().exp(), {"fp32": 3 * 128}),
    "double": (lambda a, b: a.double().sum(), {"fp64": 128}),
    "integers": (lambda a, b: a.long() + 1, {}),
    "dead code": (dead_code, {"fp32": 128}),
    "product": (lambda a, b: a @ b.T, {"matmul fp32": 2048}),
    "inference mode": (torch.inference_mode()(lambda a, b: F.linear(a, b)), {"matmul fp32": 2048}),
    "by groups": (by_groups, {"matmul fp32": 2048}),
    "diagonal": (lambda a, b: (a @ b.T).diagonal(), {"matmul fp32": 256}),
    "autocast": (torch.autocast("cpu")(lambda a, b: a @ b.T), {"matmul bf16": 2048}),
    "complex": (lambda a, b: a.cdouble() @ b.T.cdouble(), {"matmul fp64": 4 * 2048}),
    "int8": (lambda a, b: torch._int_mm(a.char(), b.T.char()), {"matmul int8": 2048}),
    "vector": (lambda a, b: a @ b[0], {"fp32": 256}),
    "convolution": (convolve(F.conv2d), {"matmul fp32": 2 * 4 * 9 * 36}),
    "padded": (convolve(F.conv2d, padding=1), {"matmul fp32": 2 * 4 * 22 * 22}),
    "transposed": (convolve(F.conv_transpose2d, stride=2), {"matmul fp32": 2 * 4 * 9 * 64}),
    "attention": (attend, {"matmul fp32": 64 * 64, "fp32": 5 * 64}),
    "causal": (lambda a, b: attend(a, b, is_causal=True), {"matmul fp32": 36 * 64, "fp32": 180}),
    "masked": (
        lambda a, b: attend(a, b, attn_mask=torch.eye(8).bool()),
        {"matmul fp32": 8 * 64, "fp32": 40},
    ),
    "softmax": (lambda a, b: a.softmax(1), {"fp32": 5 * 128}),
    "fft": (lambda a, b: torch.fft.fft(torch.complex(a, b)), {"fp32": 8 * 5 * 16 * 4}),
    "real fft": (lambda a, b: torch.fft.irfft(torch.fft.rfft(a)), {"fp32": 8 * 5 * 16 * 4}),
}


@pytest.mark.parametrize("name", FLOPS)
def test_flops(name):
    function, expected = FLOPS[name]
    counted = costs(function, torch.randn(8, 16), torch.randn(8, 16))
    assert (counted.flops, counted.uncounted) == (expected, [])


def test_what_is_not_counted_is_named():
    counted = costs(lambda a: (a.sort()[0], torch.rand(3), (2 * (a @ a)).sum(1)), torch.eye(4))
    assert counted.uncounted == ["mm (only summed)", "rand", "sort"]
    assert "matmul fp32" in costs(lambda a: (a @ a).relu().sum(), torch.eye(4)).flops


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("built_inside", [False, True])
def test_csr_reads_its_three_arrays_and_the_columns_in_use(built_inside):
    arrays = torch.tensor([0, 2, 3]), torch.tensor([0, 7, 7]), torch.randn(3)
    matrix = torch.sparse_csr_tensor(*arrays, (2, 100))
    if built_inside:
        counted = costs(lambda x: torch.sparse_csr_tensor(*arrays, (2, 100)) @ x, torch.randn(100))
    else:
        counted = costs(torch.mv, matrix, torch.randn(100))
    assert (counted.bytes_read, counted.bytes_written) == (24 + 24 + 12 + 8, 8)
    assert counted.flops == {"fp32": 6}


def test_fused_layers_are_seen_through():
    x = torch.randn(1, 4, 8)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    counted = costs(layer, x)
    assert counted.bytes_read == x.nbytes + sum(weight.nbytes for weight in layer.parameters())
    assert counted.flops["matmul fp32"] == 2 * 4 * (4 * 64 + 2 * 128) + 4 * 16 * 8
    assert torch.backends.mha.get_fastpath_enabled()
    assert costs(torch.nn.LSTM(8, 8), x).flops["matmul fp32"] == 2 * 4 * (2 * 4 * 64)


def test_the_examples():
    def moved(name, *inputs):
        return costs(runpy.run_path(EXAMPLES / f"{name}.py")[name], *inputs).compulsory_bytes

    x = torch.randn(6, 10)
    assert moved("add_one", x) == moved("softmax", x) == moved("transpose", x) == 2 * x.nbytes
    assert moved("laplacian", x[None]) == 4 * ((60 - 4) + 32)  # no stencil meets a corner
    with cuda_redirected("cpu"):
        assert moved("monte_carlo_pi", 1000) == 4 + 8
    model = runpy.run_path(EXAMPLES / "layer_norm.py")["Model"](10)
    assert costs(model, x.bfloat16()).compulsory_bytes == 2 * (60 + 20 + 60)


def test_intermediates_are_not_kept_alive():
    freed = []

    def chain(x):
        for _ in range(3):
            earlier = weakref.ref((x := x + 1).untyped_storage())
            x = x * 2
            freed.append(earlier() is None)
        return x

    assert costs(chain, torch.ones(4)).compulsory_bytes == 32
    assert all(freed)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rows", "points", "mask", "cross-entropy", "strided pooling"])
def test_a_gpu_moves_the_same_bytes(name):
    function, read, written = MOVES[name]
    a, b = torch.randn(2, 8, 16, device="cuda")
    with torch.device("cuda"):
        assert costs(function, a, b).compulsory_bytes == 4 * (read + written)


@pytest.mark.gpu
def test_units_on_a_gpu():
    x = torch.randn(2, 4, 64, 64, device="cuda")
    assert costs(torch.matmul, x, x).flops.keys() == {"matmul fp32"}
    assert costs(F.conv2d, x, x[..., :3, :3]).flops.keys() == {"matmul tf32"}
    half = x.half()
    counted = costs(lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True), half)
    assert counted.flops["matmul fp16"] == 8 * (64 * 65 // 2) * 4 * 64
    assert counted.compulsory_bytes == 2 * half.nbytes
