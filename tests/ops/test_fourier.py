"""The FFT family against torch.fft in float64."""

import pytest
import torch
from ops.comparing import DEVICE, error, exact, gradient_errors, randn, replayed

from tritonize import ops
from tritonize.ops.kernels import fft as kernels
from tritonize.ops.kernels.tables import cached_table
from tritonize.problem.devices import cuda_redirected

C64 = torch.complex64
BOUND = 4e-7


def chain(x, spectrum):
    n = 2 * (spectrum.shape[-1] - 1)
    return torch.fft.irfft(torch.fft.rfft(x, n) * spectrum)[..., : x.shape[-1]]


@pytest.mark.parametrize("n", [1, 2, 4, 8, 32, 64, 512, 8192, 3, 12, 97])
def test_lengths(n):
    x = randn(1 if n > 1000 else 3, n, dtype=C64)
    assert error(ops.fft(x), torch.fft.fft(exact(x))) < (BOUND if n & (n - 1) else BOUND / 2)


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("fft", torch.float32, {"n": 16, "norm": "forward"}),
        ("ifft", C64, {"n": 4, "dim": 1, "norm": "ortho"}),
        ("ifft", C64, {"dim": 0}),
        ("rfft", torch.float32, {"n": 7}),
        ("rfft", torch.float32, {"n": 8, "dim": -2, "norm": "ortho"}),
        ("irfft", C64, {}),
        ("irfft", C64, {"n": 5, "dim": 1, "norm": "forward"}),
        ("irfft", torch.float32, {"n": 32}),
    ],
)
def test_results_and_gradients(name, dtype, options):
    ours, theirs = (lambda x, m=m: getattr(m, name)(x, **options) for m in (ops, torch.fft))
    assert max(gradient_errors(ours, theirs, randn(2, 5, 9, dtype=dtype, grad=True))) < BOUND


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.conj(),
        lambda x: x.conj().imag,
        lambda x: x[::2, 1:, :, ::2],
        lambda x: x.permute(3, 1, 0, 2),
        lambda x: x[:1, :1].expand(2, 3, -1, -1),
        lambda x: x.real.to(torch.int32),
    ],
)
def test_views(view):
    x = view(randn(4, 3, 2, 8, dtype=C64))
    for dim in (-1, 2):
        assert error(ops.fft(x, dim=dim), torch.fft.fft(exact(x), dim=dim)) < BOUND


def test_empty_inputs():
    assert ops.rfft(randn(0, 8)).shape == (0, 5)
    assert not ops.fft(randn(2, 0), n=4).any()


@pytest.mark.parametrize(
    ("x", "spectrum", "dtype"),
    [
        ((2, 3, 8), (3, 9), C64),
        ((5,), (2, 1, 5), torch.float32),
        ((2, 11), (2, 5), C64),
        ((2, 3), (4,), C64),
    ],
)
def test_convolution(x, spectrum, dtype):
    inputs = randn(*x, grad=True), randn(*spectrum, dtype=dtype, grad=True)
    assert max(gradient_errors(ops.fft_conv, chain, *inputs)) < 2 * BOUND


@pytest.mark.parametrize("n", [2, 4, 16, 128, 1024, 16384])
def test_convolution_of_every_length_on_chip(n):
    x, spectrum = randn(1 if n > 1000 else 5, n - 1), randn(n // 2 + 1, dtype=C64)
    assert error(ops.fft_conv(x, spectrum), chain(exact(x), exact(spectrum))) < BOUND


@pytest.mark.parametrize("view", [lambda x: x.t(), lambda x: x[1:, 1::3]], ids=["across", "gaps"])
def test_convolution_of_views(view):
    x = view(randn(37, 70))
    spectrum = randn(len(x), 65, dtype=C64)
    assert error(ops.fft_conv(x, spectrum), chain(exact(x), exact(spectrum))) < BOUND


def test_rows_that_do_not_fit_on_chip(monkeypatch):
    monkeypatch.setattr(kernels, "FFT_ON_CHIP", 1024)
    x, spectrum = randn(1500), randn(1025, dtype=C64)
    assert error(ops.fft_conv(x, spectrum), chain(exact(x), exact(spectrum))) < BOUND
    assert error(ops.irfft(spectrum, 700), torch.fft.irfft(exact(spectrum), 700)) < BOUND


def test_an_empty_axis_among_strides_that_do_not_merge():
    x = randn(2, 3, 4, 1).permute(2, 1, 0, 3)[..., :0]
    assert torch.equal(ops.fft(x, n=4), randn(4, 3, 2, 4, dtype=C64).zero_())


def test_a_real_spectrum_does_not_take_a_complex_ones_launch(monkeypatch):
    keys = []
    monkeypatch.setattr("tritonize.runtime.launcher.LAUNCHES", {})
    monkeypatch.setattr("tritonize.runtime.launcher.first_launch", lambda key, *_: keys.append(key))
    for dtype in (C64, torch.float32):
        ops.fft_conv(randn(2, 4), randn(5, dtype=dtype))
    assert len(set(keys)) == 2


def test_forward_mode_raises_rather_than_give_zeros():
    x = randn(4)
    with pytest.raises(NotImplementedError, match="x has a tangent"):
        torch.func.jvp(ops.fft, (x,), (x,))
    with torch.autograd.forward_ad.dual_level():
        assert error(ops.fft(x), torch.fft.fft(exact(x))) < BOUND


def test_a_row_of_nan_stays_to_itself():
    x = randn(4, 16)
    x[1, 3] = torch.nan
    assert ops.fft_conv(x, randn(17, dtype=C64)).isnan().all(1).tolist() == [0, 1, 0, 0]


def test_under_torch_compile():
    def filtered(x, spectrum, fft=ops, convolve=ops.fft_conv):
        return convolve(fft.irfft(fft.rfft(x) * 2), spectrum)

    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(filtered, fullgraph=True, dynamic=True, backend=backend)
    inputs = randn(2, 8, grad=True), randn(9, dtype=C64, grad=True)
    errors = gradient_errors(compiled, lambda *xs: filtered(*xs, torch.fft, chain), *inputs)
    assert max(errors) < 2 * BOUND


@pytest.mark.parametrize(
    ("name", "dtype", "options", "says"),
    [
        ("rfft", C64, {}, "x must be of"),
        ("fft", torch.bfloat16, {}, "x must be of"),
        ("fft", C64, {"dim": 2}, "dim is 2"),
        ("fft", C64, {"n": 0}, "n must be at least"),
        ("fft", C64, {"n": 2.5}, "n must be an int"),
        ("ifft", C64, {"norm": "none"}, "norm must be"),
        ("irfft", C64, {"dim": 0}, "x has too few"),
    ],
)
def test_bad_arguments_raise_as_in_torch(name, dtype, options, says):
    x = randn(1, 4, dtype=dtype)
    with pytest.raises(Exception) as theirs:
        getattr(torch.fft, name)(x, **options)
    with pytest.raises((RuntimeError, IndexError, TypeError), match=says) as ours:
        getattr(ops, name)(x, **options)
    kind = next(k for k in (RuntimeError, IndexError, TypeError) if isinstance(theirs.value, k))
    assert isinstance(ours.value, kind)


def test_a_convolution_too_long_for_32_bit_places():
    spectrum = torch.empty(2**30 + 1, dtype=C64, device="meta")
    with pytest.raises(RuntimeError, match="n must be at most"):
        ops.fft_conv(torch.empty(8, device="meta"), spectrum)


def test_a_spectrum_that_does_not_broadcast():
    with pytest.raises(RuntimeError, match="leading sizes of spectrum"):
        ops.fft_conv(randn(2, 8), randn(3, 9, dtype=C64))


@pytest.mark.gpu
@pytest.mark.parametrize("n", [16384, 1 << 15, 1 << 21, 8191, 100_003])
def test_long_rows(n):
    x = randn(3, n, dtype=C64)
    assert error(ops.ifft(x), torch.fft.ifft(exact(x))) < BOUND


@pytest.mark.gpu
def test_in_a_cuda_graph():
    x, spectrum = randn(5, 100), randn(129, dtype=C64)
    result = replayed(lambda x, spectrum: ops.rfft(ops.fft_conv(x, spectrum)), x, spectrum)
    assert error(result, torch.fft.rfft(chain(exact(x), exact(spectrum)))) < 2 * BOUND


@pytest.mark.gpu
def test_a_new_length_in_the_cuda_graphs_of_torch_compile(monkeypatch):
    monkeypatch.setattr("tritonize.ops.kernels.tables.TABLES", {})
    compiled = torch.compile(lambda x: ops.fft(x), mode="reduce-overhead")
    for _ in range(4):  # It warms up, records, and replays.
        x = randn(3, 12)
        assert error(compiled(x), torch.fft.fft(exact(x))) < BOUND


def test_meta_tensors_that_pass_for_a_gpus_ask_for_no_stream(monkeypatch):
    """That is how the checker finds what to compile ahead."""
    with cuda_redirected("meta"), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "current_stream", None)
        patch.setattr(torch.cuda, "is_current_stream_capturing", None)
        assert cached_table(kernels.fft_twiddles, 64, torch.device("meta")).shape == (64,)
