"""Each test holds on a GPU and in the mended interpreter, which is how the two are kept alike."""

import math
import time

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritonize.launches.interpreter import OutOfBounds, interpreting, mend

if interpreting():
    mend()
DEVICE = "cpu" if interpreting() else "cuda"
NAN, INF = math.nan, math.inf

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
interpreter_only = pytest.mark.skipif(not interpreting(), reason="tests the interpreter's checks")


@triton.jit
def pairwise(x_ptr, y_ptr, out_ptr, FN: tl.constexpr, N: tl.constexpr):
    i = tl.multiple_of(tl.program_id(0) * N, N) + tl.arange(0, N)
    x = tl.load(x_ptr + i, eviction_policy="evict_last")
    tl.store(out_ptr + i, FN(x, tl.load(y_ptr + i)), eviction_policy="evict_first")


def apply(fn, x, y=None, dtype=None):
    x = torch.as_tensor(x).to(DEVICE)
    y = x if y is None else torch.as_tensor(y).to(DEVICE)
    out = torch.empty_like(x, dtype=dtype)
    pairwise[(1,)](x, y, out, fn, len(x))
    return out.cpu()


def assert_same(actual, expected):
    expected = torch.as_tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_bfloat16_rounds_as_torch_does():
    @triton.jit
    def arithmetic(x, y):
        return tl.where(x > y, x * y, -x + 0.5)

    @triton.jit
    def narrow(x, y):
        return x.to(tl.bfloat16)

    x, y = torch.randn(2, 256).bfloat16()
    assert_same(apply(arithmetic, x, y), torch.where(x > y, x * y, -x + 0.5))
    edges = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, NAN, -INF, 3.4e38, 0.0, -1.7, 255.5])
    assert_same(apply(narrow, edges), edges.bfloat16().float())
    assert_same(apply(narrow, torch.tensor([3, -257]), dtype=torch.float32), [3, -256])


def test_nan_in_maximum_and_max():
    @triton.jit
    def ignoring(x, y):
        return tl.minimum(tl.maximum(x, y), 5.0)

    @triton.jit
    def propagating(x, y):
        return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)

    @triton.jit
    def largest(x, y):
        return tl.max(x, 0) + tl.zeros_like(x)

    x, y = [NAN, 1.0, NAN, 2.0], [1.0, NAN, NAN, 3.0]
    assert_same(apply(ignoring, x, y), [1, 1, 5, 3])
    assert_same(apply(propagating, x, y), [NAN, NAN, NAN, 3])
    assert_same(apply(largest, x), [2] * 4)
    assert_same(apply(largest, [NAN, NAN]), [NAN, NAN])


def test_division_truncates():
    @triton.jit
    def quotient(x, y):
        return x // y

    @triton.jit
    def remainder(x, y):
        return x % y

    @triton.jit
    def precise(x, y):
        return tl.div_rn(tl.sqrt_rn(x), y)

    x, y = [7, -7, 7, -7], [2, 2, -2, -2]
    assert_same(apply(quotient, x, y), [3, -3, -3, 3])
    assert_same(apply(remainder, x, y), [1, -1, 1, -1])
    assert_same(apply(remainder, [-7.5, 7.5], [2.0, -2.0]), [-1.5, 1.5])
    assert_same(apply(precise, [4.0, -1.0, 1.0, 0.0], [8.0, 1.0, 0.0, 0.0]), [0.25, NAN, INF, NAN])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_libdevice(dtype):
    @triton.jit
    def several(x, y):
        smooth = libdevice.tanh(x) + libdevice.erfc(x) + libdevice.atan2(x, y) + tl.erf(y)
        return tl.where(libdevice.isnan(x), 7.0, smooth + libdevice.pow(tl.abs(x), y))

    x, y = torch.randn(2, 64, dtype=dtype)
    x[0] = NAN
    smooth = x.tanh() + x.erfc() + x.atan2(y) + y.erf() + x.abs() ** y
    torch.testing.assert_close(apply(several, x, y), smooth.nan_to_num(7.0))


def test_bools_and_logic():
    @triton.jit
    def logic(x, y):
        return (x & ~y) | ((tl.program_id(0) > 0) & y)

    x, y = [True, True, False, False], [True, False, True, False]
    assert_same(apply(logic, x, y), [False, True, False, False])


def test_scalar_arguments():
    @triton.jit
    def scalars(out_ptr, single, double: tl.float64, flag, one, large):
        tl.store(out_ptr, single.to(tl.float64))
        tl.store(out_ptr + 1, double)
        tl.store(out_ptr + 2, tl.where(flag, 2, 3))
        tl.store(out_ptr + 3, tl.cast(one, tl.int64) << 40)
        tl.store(out_ptr + 4, -large)

    out = torch.empty(5, dtype=torch.float64, device=DEVICE)
    scalars[(1,)](out, 0.1, 0.1, True, 1, 2**31 + 5)
    assert_same(out, [torch.tensor(0.1).item(), 0.1, 2, 2**40, -(2**31) - 5])


def test_an_argument_of_one_is_a_constant():
    @triton.jit
    def widen(out_ptr, n):
        tl.store(out_ptr, n.to(tl.int64))

    with pytest.raises(triton.TritonError, match="no attribute 'to'"):
        widen[(1,)](torch.empty(1, device=DEVICE), 1)


def test_loops_and_tuples():
    @triton.jit
    def loops(out_ptr, n):
        total, count = tl.cast(0, tl.int64), 0
        for i in range(n - 1, -4, -2):
            total += i.to(tl.int64) // 2
            count += 1
        parts = (total, count.to(tl.int64))
        for k in tl.static_range(2):
            tl.store(out_ptr + k, parts[k])

    out = torch.empty(2, dtype=torch.int64, device=DEVICE)
    loops[(1,)](out, 6)
    assert_same(out, [2 + 1 + 0 + 0 - 1, 5])


def test_philox_uses_all_64_bits_of_the_offset():
    @triton.jit
    def draw(out_ptr, seed, start, N: tl.constexpr):
        offsets = tl.cast(start, tl.int64) + tl.arange(0, N)
        i = tl.arange(0, 4 * N)
        a, b, c, d = tl.rand4x(seed, offsets)
        tl.store(out_ptr + i, tl.interleave(tl.interleave(a, c), tl.interleave(b, d)))
        a, b, c, d = tl.randn4x(seed, offsets)
        tl.store(out_ptr + 4 * N + i, tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), [4 * N]))

    @triton.jit
    def first_word(x, y):
        return tl.randint4x(0, x)[0].to(tl.uint32, bitcast=True)

    low, high = torch.empty(2, 2, 4096, device=DEVICE)
    draw[(1,)](low, 2**40 + 3, 0, 1024)
    draw[(1,)](high, 2**40 + 3, 2**32, 1024)
    assert (low != high).all()
    assert abs(low[0].mean() - 0.5) < 0.02 and abs(low[1].std() - 1) < 0.05
    # The published answer of Philox4x32-10 for a zero key and counter.
    assert apply(first_word, [0]).item() == 0x6627E8D5


@triton.jit
def compose(scale_a, shift_a, scale_b, shift_b):
    return scale_a * scale_b, shift_a * scale_b + shift_b


@triton.jit
def larger_by_branch(a, b):
    result = b
    if a > b:
        result = a
    return result


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_of_a_pair_keeps_its_order(reverse):
    @triton.jit
    def recurrence(x_ptr, y_ptr, out_ptr, REVERSE: tl.constexpr):
        i = tl.arange(0, 4)[:, None] * 16 + tl.arange(0, 16)[None, :]
        pair = tl.load(x_ptr + i), tl.load(y_ptr + i)
        tl.store(out_ptr + i, tl.associative_scan(pair, 1, compose, reverse=REVERSE)[1])

    x, y, out, expected = torch.rand(4, 4, 16, device=DEVICE)
    recurrence[(1,)](x, y, out, reverse)
    state = 0
    for step in reversed(range(16)) if reverse else range(16):
        expected[:, step] = state = state * x[:, step] + y[:, step]
    torch.testing.assert_close(out, expected)


def test_custom_reductions():
    @triton.jit
    def branching(x, y):
        return tl.reduce(x, 0, larger_by_branch) + tl.zeros_like(x)

    @triton.jit
    def position(x, y):
        rows = tl.reshape(x, [2, 4])
        return tl.reshape(tl.argmax(rows, 1, keep_dims=True) + tl.zeros_like(rows), [8])

    x = [1.0, 5.0, 5.0, 2.0, 9.0, 0.0, 3.0, 9.0]
    assert_same(apply(branching, x), [9] * 8)
    assert_same(apply(position, x), [1] * 4 + [0] * 4)


@interpreter_only
def test_a_long_custom_reduction_is_quick():
    @triton.jit
    def folded(x, y):
        return tl.reduce((x, y), 0, compose)[1] + tl.zeros_like(x)

    start = time.process_time()
    out = apply(folded, torch.ones(2**17), torch.ones(2**17))
    assert out[0] == 2**17 and time.process_time() - start < 2


@pytest.mark.parametrize(
    ("dtype", "precision", "low", "high"),
    [
        (torch.bfloat16, None, 0, 1e-4),
        (torch.float32, "ieee", 0, 1e-4),
        (torch.float32, None, 1e-3, 0.1),
    ],
)
def test_dot_precision(dtype, precision, low, high):
    @triton.jit
    def product(a_ptr, b_ptr, out_ptr, PRECISION: tl.constexpr):
        i = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
        out = tl.dot(tl.load(a_ptr + i), tl.load(b_ptr + i), input_precision=PRECISION)
        tl.store(out_ptr + i, out)

    a, b = torch.randn(2, 32, 32, device=DEVICE).to(dtype)
    out = torch.empty(32, 32, device=DEVICE)
    product[(1,)](a, b, out, precision)
    assert low <= (out - a.double() @ b.double()).abs().max() < high


def test_autotuning_needs_no_driver():
    @triton.autotune([triton.Config({"BLOCK": 4}), triton.Config({"BLOCK": 8})], key=["n"])
    @triton.jit
    def count(out_ptr, n, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out_ptr + i, i, mask=i < n)

    out = torch.empty(10, device=DEVICE)
    count[lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)](out, 10)
    assert_same(out, range(10))


@interpreter_only
def test_an_access_out_of_bounds_names_its_line():
    @triton.jit
    def overrun(out_ptr):
        i = tl.arange(0, 8)
        tl.store(out_ptr + i, 1.0, mask=i <= 5)

    message = (
        r"test_interpreter.py:\d+: overrun.* store .* element 5 of out_ptr.*`tl.store\(out_ptr"
    )
    with pytest.raises(triton.TritonError, match=message) as caught:
        overrun[(1,)](torch.empty(5))
    assert isinstance(caught.value.__cause__, OutOfBounds)


@interpreter_only
def test_a_false_promise_of_alignment_is_caught():
    @triton.jit
    def promise(out_ptr, start):
        tl.store(out_ptr + tl.multiple_of(start, 4), 1.0)

    with pytest.raises(triton.TritonError, match="multiple of 4, but got 6"):
        promise[(1,)](torch.empty(8), 6)
