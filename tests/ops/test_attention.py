"""Attention against a masked softmax in float64."""

import numpy
import pytest
import torch
from ops.comparing import DEVICE, error, exact, gradient_errors, randn, replayed
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tritonize import ops
from tritonize.ops.kernels import attention as kernels

BOUNDS = {torch.float32: 3e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def ints(*values):
    return torch.tensor(values, device=DEVICE)


def heads(batch, count, length, size, dtype):
    """Transposed, as a model's are."""
    return randn(batch, length, count, size, dtype=dtype).transpose(1, 2).requires_grad_()


def worst(inputs, mask=None, **options):
    shared = {name: options[name] for name in ("scale", "enable_gqa") if name in options}
    if mask is None:
        shared["is_causal"] = options.get("is_causal", False)
    ours, theirs = lambda *xs: ops.attention(*xs, **options), lambda *xs: sdpa(*xs, mask, **shared)
    return max(gradient_errors(ours, theirs, *inputs))


@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "size", "width", "causal"),
    [
        (torch.bfloat16, 200, 200, 64, 64, True),
        (torch.float16, 131, 70, 128, 128, False),
        (torch.float16, 70, 131, 40, 24, True),
        (torch.float32, 33, 65, 7, 7, True),
        (torch.bfloat16, 1, 40, 256, 256, False),
    ],
)
def test_shapes_with_grouped_heads(dtype, queries, keys, size, width, causal):
    shapes = (2, queries, size), (1, keys, size), (1, keys, width)
    inputs = [heads(1, *shape, dtype) for shape in shapes]
    assert worst(inputs, is_causal=causal, enable_gqa=True) < BOUNDS[dtype]


QUERY, KEY = torch.arange(90)[:, None], torch.arange(170)
STARTS, ENDS = torch.tensor([70, 0]).view(2, 1, 1, 1), torch.tensor([170, 33]).view(2, 1, 1, 1)
REAL = (KEY >= STARTS) & (KEY < ENDS)
OF_QUERY, OF_KEY = (QUERY >= 10).int() + (QUERY >= 80), (KEY >= 100).int() + 2 * (KEY >= 165)
PLACE = QUERY + torch.where(OF_QUERY == 0, 90, 85)
PADDED = {"key_starts": (70, 0), "key_ends": (170, 33)}
PACKED = {"query_offsets": (0, 10, 10, 80), "key_offsets": (0, 100, 100, 165)}
CAUSAL_RIGHT = {"is_causal": True, "bottom_right": True}
MASKS = {
    "window": ({"window": 9}, (QUERY - KEY).abs() < 9),
    "decoding": ({"window": 140, **CAUSAL_RIGHT}, (KEY <= QUERY + 80) & (KEY > QUERY - 60)),
    "padded": ({"is_causal": True, **PADDED}, REAL & (KEY <= QUERY)),
    "padded cache": (CAUSAL_RIGHT | PADDED, REAL & (KEY <= QUERY + ENDS - 90)),
    "packed": (PACKED, OF_QUERY == OF_KEY),
    "packed cache": (CAUSAL_RIGHT | PACKED, (OF_QUERY == OF_KEY) & (KEY <= PLACE)),
}


@pytest.mark.parametrize(("options", "mask"), MASKS.values(), ids=MASKS)
def test_masks(options, mask):
    options = {name: ints(*x) if isinstance(x, tuple) else x for name, x in options.items()}
    inputs = [heads(2, 1, length, 64, torch.float16) for length in (90, 170, 170)]
    assert worst(inputs, mask, **options) < BOUNDS[torch.float16]


@pytest.mark.parametrize(
    ("shapes", "scale"),
    [
        (((5, 16), (6, 16), (6, 16)), -0.5),
        (((2, 1, 1, 5, 16), (2, 2, 6, 16), (1, 6, 16)), None),
        (((2, 5, 16), (2, 0, 16), (2, 0, 16)), None),
    ],
)
def test_other_ranks_broadcasting_and_no_keys(shapes, scale):
    inputs = [randn(*shape, dtype=torch.float16, grad=True) for shape in shapes]
    assert worst(inputs, scale=scale) < BOUNDS[torch.float16]


def paged(lengths, page, size, dtype, spare=2):
    """Unused slots hold NaN, and unused entries of the table -1."""
    counts = [-(-length // page) for length in lengths]
    order = torch.randperm(sum(counts) + 1).tolist()
    k, v = torch.full((2, len(order), page, 2, size), torch.nan, dtype=dtype, device=DEVICE)
    table = torch.full((len(lengths), max(counts) + spare), -1, dtype=torch.int32, device=DEVICE)
    q, expected = randn(len(lengths), 6, size, dtype=dtype), []
    for row, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        table[row, :count] = torch.tensor([order.pop() for _ in range(count)])
        at, pair = torch.arange(length, device=DEVICE), randn(2, length, 2, size, dtype=dtype)
        k[table[row, at // page], at % page], v[table[row, at // page], at % page] = pair
        expected.append(sdpa(exact(q[row]).view(2, 3, size), *exact(pair).transpose(1, 2)))
    return (q, k, v, table, ints(*lengths)), torch.stack(expected).flatten(1, 2)


@pytest.mark.parametrize(
    ("lengths", "page", "size", "dtype"),
    [
        ([70, 0, 1], 16, 128, torch.bfloat16),
        ([900, 5], 256, 40, torch.float16),
        ([37], 3, 16, torch.float32),
    ],
)
def test_paged(lengths, page, size, dtype):
    inputs, expected = paged(lengths, page, size, dtype)
    assert error(ops.paged_attention(*inputs), expected) < BOUNDS[dtype]


def test_under_torch_compile():
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    ends = ints(20)

    def ours(*inputs):
        return ops.attention(*inputs, is_causal=True, key_ends=ends)

    def theirs(q, k, v):
        return sdpa(q, k[:, :, :20], v[:, :, :20], is_causal=True)

    inputs = [heads(1, 2, 32, 64, torch.float16) for _ in range(3)]
    compiled = torch.compile(ours, fullgraph=True, backend=backend)
    assert max(gradient_errors(compiled, theirs, *inputs)) < 1e-3
    inputs, expected = paged([70, 0, 1], 16, 128, torch.bfloat16)
    compiled = torch.compile(ops.paged_attention, fullgraph=True, backend=backend)
    assert error(compiled(*inputs), expected) < BOUNDS[torch.bfloat16]


@pytest.mark.parametrize(
    ("q", "k", "options", "says"),
    [
        ((4, 5, 264), (4, 5, 264), {}, "head size of q must be 1 to 256"),
        ((4, 5, 8), (4, 5, 16), {}, "k must have the head size 8"),
        ((4, 5, 8), (2, 5, 8), {}, "without enable_gqa"),
        ((4, 5, 8), (3, 5, 8), {"enable_gqa": True}, "3 heads of k must divide"),
        ((2, 4, 5, 8), (3, 4, 5, 8), {}, "batches of q, k and v"),
        ((4, 5, 8), (4, 5, 8), {"window": 0}, "window must be"),
        ((4, 5, 8), (4, 5, 8), {"window": 2.5}, "window must be"),
    ],
)
def test_bad_arguments(q, k, options, says):
    with pytest.raises(RuntimeError, match=says):
        ops.attention(randn(*q), randn(*k), randn(*k), **options)


def test_autocast_and_numpy_scalars_are_taken_as_by_pytorch():
    q, k, v = randn(2, 5, 16), randn(2, 5, 16), randn(2, 5, 16, dtype=torch.float16)
    with torch.autocast(DEVICE, torch.float16):
        ours = ops.attention(q, k, v, scale=numpy.float32(0.5), window=numpy.int64(5))
        torch.testing.assert_close(ours, sdpa(q, k, v, scale=0.5), rtol=2e-3, atol=2e-3)


def test_paged_compiles_with_grad_enabled_and_raises_in_backward():
    (q, *rest), expected = paged([3], 4, 16, torch.float32)
    compiled = torch.compile(ops.paged_attention, fullgraph=True, backend="aot_eager")
    result = compiled(q.requires_grad_(), *rest)
    assert error(result, expected) < BOUNDS[torch.float32]
    with pytest.raises(RuntimeError, match="has no gradient"):
        result.sum().backward()


def test_offsets_inside_a_page_may_pass_32_bits():
    room = torch.empty(2**31 + 16, dtype=torch.float16, device=DEVICE)  # It is hardly touched.
    cache = room.as_strided((1, 3, 1, 16), (16, 2**30, 16, 1)).normal_()
    q, rest, dense = randn(1, 1, 16, dtype=torch.float16), (ints([0]), ints(3)), cache.contiguous()
    results = (ops.paged_attention(q, x, x, *rest) for x in (cache, dense))
    assert torch.equal(*results)


def test_bad_dtypes_and_head_ratios():
    with pytest.raises(RuntimeError, match=r"q must be of .* not torch\.float64"):
        ops.attention(*[randn(4, 8).double()] * 3)
    (q, *rest), _ = paged([3], 4, 16, torch.float32)
    with pytest.raises(RuntimeError, match="5 heads of q"):
        ops.paged_attention(q[:, :5], *rest)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "length"), [(128, 1050), (64, 4100), (40, 300), (96, 65)])
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"window": 300}])
def test_hoppers_kernels_agree_with_the_portable_ones(size, length, options, monkeypatch):
    shapes = (12, length), (4, length + 200), (4, length + 200)
    inputs = [heads(3, *shape, size, torch.bfloat16) for shape in shapes]
    grad = randn(3, 12, length, size, dtype=torch.bfloat16)

    def results():
        out = ops.attention(*inputs, enable_gqa=True, **options)
        return out, *torch.autograd.grad(out, inputs, grad)

    first = results()
    assert kernels.ATTENTION_HOPPER["wanted"]
    monkeypatch.setitem(kernels.ATTENTION_HOPPER, "wanted", False)
    second = results()
    torch.testing.assert_close(first[0], second[0], rtol=0.02, atol=4e-3)
    for ours, portable in zip(first[1:], second[1:], strict=True):
        assert error(ours, exact(portable)) < BOUNDS[torch.bfloat16]
        assert (ours - portable).abs().max() < 0.02 * portable.abs().max()


@pytest.mark.gpu
def test_a_repeated_launch_reads_its_own_tensors():
    batches = [[randn(9, 31, 700, 64, dtype=torch.float16) for _ in range(3)] for _ in range(3)]
    results = [ops.attention(*inputs, is_causal=True) for inputs in batches]
    assert kernels.ATTENTION_HOPPER["wanted"]
    for inputs, result in zip(batches, results, strict=True):
        torch.testing.assert_close(result, sdpa(*inputs, is_causal=True), rtol=2e-3, atol=2e-3)


@pytest.mark.gpu
def test_paged_in_a_cuda_graph():
    (q, *rest), _ = paged([70, 0, 1], 16, 128, torch.bfloat16)
    result = replayed(lambda q: ops.paged_attention(q, *rest), q)
    assert torch.equal(result, ops.paged_attention(q, *rest))


def test_a_row_that_ends_inside_16_bytes_gets_no_descriptor(monkeypatch):
    monkeypatch.setattr(kernels, "attention_generation", lambda device: "sm_90")
    wide = randn(1, 1, 4, 16, dtype=torch.bfloat16)
    assert kernels.attention_strides(wide[..., :8]) and not kernels.attention_strides(wide[..., :7])
