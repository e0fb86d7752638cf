"""Grouped GEMM against a loop in float64."""

import itertools

import pytest
import torch
from ops.comparing import DEVICE, error, exact, gradient_errors, randn, replayed

from tritonize import ops
from tritonize.launches.record import record_launches

BOUNDS = {torch.float16: 5e-4, torch.bfloat16: 4e-3}


def half(*shape, grad=False):
    return randn(*shape, dtype=torch.float16, grad=grad)


def offsets(*ends, dtype=torch.int32):
    return torch.tensor(ends, dtype=dtype, device=DEVICE)


def by_rows(a, b, ends):
    parts = [a[i:j] @ w for (i, j), w in zip(itertools.pairwise([0, *ends]), b, strict=True)]
    return torch.cat([*parts, a.new_zeros(len(a) - ends[-1], b.shape[-1])])


def by_depth(a, b, ends):
    return torch.stack([a[:, i:j] @ b[i:j] for i, j in itertools.pairwise([0, *ends])])


LISTS = {
    "aligned": lambda r: ([r(70, 24), r(1, 136)], [r(24, 72), r(136, 8)]),
    "transposed": lambda r: ([r(24, 72).T, r(8, 8).T], [r(16, 24).T, r(80, 8).T]),
    "odd": lambda r: ([r(9, 5), r(3, 70)[:, 1:]], [r(5, 131), r(69, 2)]),
    "mixed": lambda r: ([r(8, 16)[:, ::2], r(5, 3).T], [r(1, 8).expand(8, 8), r(5, 4)]),
    "empty": lambda r: ([r(0, 8), r(3, 0), r(8, 8), r(2, 8)], [r(8, 8), r(0, 8), r(8, 8), r(8, 0)]),
    "several bands": lambda r: ([r(600, 8)], [r(8, 300)]),
}


@pytest.mark.parametrize("lists", LISTS.values(), ids=LISTS)
@pytest.mark.parametrize("dtype", BOUNDS)
def test_lists(lists, dtype):
    a, b = lists(lambda *shape: randn(*shape, dtype=dtype))
    for result, x, y in zip(ops.grouped_mm(a, b), a, b, strict=True):
        assert result.dtype == dtype and error(result, exact(x) @ exact(y)) < BOUNDS[dtype]
    assert len(record_launches(lambda: ops.grouped_mm(a, b))) <= 1


@pytest.mark.parametrize(("k", "n", "ends"), [(16, 24, [30, 30, 95]), (5, 7, [0, 1, 100])])
def test_experts_with_gradients(k, n, ends):
    a, offs = half(100, k, grad=True), offsets(*ends)
    for b, loop in (
        (half(3, k, n), by_rows),
        (half(3, n, k).mT, by_rows),
        (half(100, n), by_depth),
    ):
        left = a.T if loop is by_depth else a
        ours, theirs = lambda a, b: ops.grouped_mm(a, b, offs), lambda a, b, f=loop: f(a, b, ends)
        assert max(gradient_errors(ours, theirs, left, b.requires_grad_())) < 5e-4


def test_offsets_out_of_range_stay_inside_the_tensors():
    result = ops.grouped_mm(half(20, 8), half(3, 8, 8), offsets(-4, 10**10, 3, dtype=torch.int64))
    assert result.shape == (20, 8) and result.isfinite().all()


def test_an_unused_group_gets_no_gradient():
    a = [torch.ones(8, 8, dtype=torch.float16, device=DEVICE)] * 2
    weights = [x.clone().requires_grad_() for x in a]
    ops.grouped_mm(a, weights)[0].sum().backward()
    assert weights[0].grad.eq(8).all() and weights[1].grad is None


def test_gradients_and_torch_compile():
    offs, frozen = offsets(3, 9), half(8, 8)

    def layers(x, w, v, multiply=ops.grouped_mm, experts=lambda a, b: ops.grouped_mm(a, b, offs)):
        return sum(multiply([experts(x, w), x], [v, frozen.to(x)]))

    def loops(*inputs):
        return layers(*inputs, lambda a, b: map(torch.mm, a, b), lambda a, b: by_rows(a, b, [3, 9]))

    inputs = half(9, 8, grad=True), half(2, 8, 8, grad=True), half(8, 8, grad=True)
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    for ours in (layers, torch.compile(layers, fullgraph=True, backend=backend)):
        assert max(gradient_errors(ours, loops, *inputs)) < 2e-3


@pytest.mark.parametrize(
    ("arguments", "kind", "says"),
    [
        (lambda: ([half(2, 3)], half(1, 3, 2)), TypeError, "b is Tensor"),
        (lambda: ([half(2, 3), None], [half(3, 2)] * 2), TypeError, r"a\[1\] must be a tensor"),
        (lambda: ([half(2, 3)], []), RuntimeError, "b must have the 1"),
        (lambda: ([randn(2, 3)], [randn(3, 2)]), RuntimeError, r"a\[0\] must be of"),
        (lambda: ([half(2, 3)], [half(3, 2).bfloat16()]), RuntimeError, r"b\[0\] must be of"),
        (lambda: ([half(2, 3)], [half(4, 2)]), RuntimeError, r"a\[0\] and b\[0\] cannot"),
        (lambda: (half(2, 3), half(1, 3, 2)), RuntimeError, "offs must hold"),
        (lambda: (half(2, 3), half(1, 3, 2), offsets(1, 2)), RuntimeError, "offs must have an end"),
        (
            lambda: (half(2, 3), half(1, 3, 2), offsets(2).to("meta")),
            RuntimeError,
            "offs must be on",
        ),
    ],
)
def test_bad_arguments(arguments, kind, says):
    with pytest.raises(kind, match=says):
        ops.grouped_mm(*arguments())


@pytest.mark.gpu
def test_in_a_cuda_graph_and_with_no_wait():
    a, b, offs = half(3000, 520), half(3, 520, 1000), offsets(5, 1700, 3000)

    def both(a, b):
        return ops.grouped_mm(a, b, offs), *ops.grouped_mm([a, a[1:]], [b[0], b[1]])

    results = replayed(both, a, b)
    wide, weights = exact(a), exact(b)
    expected = by_rows(wide, weights, [5, 1700, 3000]), wide @ weights[0], wide[1:] @ weights[1]
    assert max(map(error, results, expected)) < 5e-4
    torch.cuda.set_sync_debug_mode("error")
    try:
        both(a.clone(), b)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_in_the_cuda_graphs_of_torch_compile():
    compiled = torch.compile(lambda a, b: ops.grouped_mm(a, b), mode="reduce-overhead")
    for _ in range(4):  # It warms up, records, and replays.
        a, b = [half(70, 24), half(9, 16)], [half(24, 72), half(16, 8)]
        for result, x, y in zip(compiled(a, b), a, b, strict=True):
            assert error(result, exact(x) @ exact(y)) < 5e-4
