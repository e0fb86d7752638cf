"""Fourier transforms from the library, with the compiler around them."""

import pytest
import torch
import torch.nn.functional as F
from compiling_programs import assert_same, compiled, sliced, tensor
from torch import fft


def signal(*shape):
    return torch.complex(tensor(*shape), tensor(*shape))


def agrees(file, reference, *args):
    assert_same(file.call(*args), reference(*args), 1e-4)


def calls(file):
    """Of the library, in the function that does the work."""
    work = file.source.partition("\ndef run_")[2].partition("\n\n\n")[0]
    return [name for name in ("fft_dft", "fft_convolve") for _ in range(work.count(f" {name}("))]


@pytest.mark.parametrize(
    ("reference", "make"),
    [
        (lambda x: fft.fft(x, norm="ortho"), signal),
        (lambda x: fft.ifft(x, dim=0), tensor),
        (lambda x: fft.rfft(x, 4, norm="forward"), tensor),
        (lambda x: fft.irfft(x, 8), signal),
        (lambda x: fft.hfft(x, 4, 0), signal),
        (lambda x: fft.ihfft(x), tensor),
        (lambda x: fft.rfft2(x, norm="ortho"), tensor),
        (lambda x: fft.irfftn(x, (-1, 4)), signal),
        (lambda x: fft.hfft2(x, (2, 4)), signal),
        (lambda x: fft.ihfftn(x, dim=(1, 0)), tensor),
    ],
)
def test_each_transform_takes_other_sizes_than_the_examples(reference, make):
    file = compiled(reference, make(4, 4))
    assert (file.generator, file.torch_ops) == ("library", [])
    agrees(file, reference, sliced(make(2, 8)))


def test_a_length_is_an_argument_like_any_other():
    def transform(x, n):
        return fft.rfft(x, n)

    file = compiled(transform, tensor(2, 4), 4)
    agrees(file, transform, tensor(2, 4), 3)
    assert "n must be at least 1." in file.domain
    with pytest.raises(ValueError, match="n must be at least 1"):
        file.call(tensor(2, 4), 0)


def test_double_precision_stays_in_pytorch():
    file = compiled(lambda x: fft.rfft(x.sin()), tensor(2, 4, dtype=torch.float64))
    assert (file.generator, file.torch_ops) == ("compiler", ["aten::fft_rfft"])
    assert "fft_rows" not in file.source


def causal(x, kernel):
    length = x.shape[-1]
    spectrum = fft.rfft(kernel, n=2 * length, norm="forward")
    mixed = spectrum * fft.rfft(x, n=2 * length)
    return F.gelu(fft.irfft(mixed, n=2 * length, norm="forward")[..., :length] + x)


def given_spectrum(x, kernel):
    spectrum = fft.rfft(kernel, 8).conj()
    return fft.irfft(fft.rfft(x, 8, norm="ortho") * spectrum, 8)[:, :3]


def circular(x, kernel):
    return fft.irfft(fft.rfft(x) * fft.rfft(kernel).abs())


@pytest.mark.parametrize("reference", [causal, given_spectrum, circular])
def test_a_convolution_is_one_call(reference):
    file = compiled(reference, tensor(3, 6), tensor(6))
    assert (calls(file), file.torch_ops) == (["fft_dft", "fft_convolve"], [])
    agrees(file, reference, tensor(2, 4), tensor(4))


def test_a_spectrum_with_another_use_is_not_fused_away():
    def both(x, gain):
        spectrum = fft.rfft(x, 8)
        return fft.irfft(spectrum * gain, 8), spectrum

    file = compiled(both, tensor(2, 8), signal(5))
    assert (calls(file), file.torch_ops) == (["fft_dft", "fft_dft"], [])
    agrees(file, both, tensor(3, 8), signal(5).conj())


def spectra(x, window):
    z = fft.rfft(x * window)
    return z.abs().square().mean(0), z.real**2 + z.imag**2, (z + 1j).angle(), torch.view_as_real(z)


def arithmetic(x, window):
    z = fft.fft(torch.complex(x, -x) / 2)
    w = torch.polar(window.abs() + 1, window)
    z = (2 - z) * w.conj() / w + torch.exp(1j * window) - x
    return fft.ifft(torch.view_as_complex(torch.view_as_real(z).tanh())).real, z.sum(0)


def low_pass(x, window):
    n = x.shape[1]
    gain = fft.rfftfreq(n, device=x.device) < 0.3
    slope = 1j * fft.fftfreq(n, 0.5, device=x.device)
    return fft.irfft(fft.rfft(x) * gain, n), fft.ifft(fft.fft(x) * slope).real


def layout(x, window):
    z = fft.fftshift(fft.fft(x), dim=-1)
    z[:, 2:] = 0
    z *= window
    return torch.cat([z.T, torch.where(window > 0, z, 1j).T])[1:], F.pad(z, (1, 0)).imag.relu()


@pytest.mark.parametrize("reference", [spectra, arithmetic, low_pass, layout])
def test_complex_arithmetic_is_compiled(reference):
    file = compiled(reference, tensor(3, 6), tensor(6))
    assert file.torch_ops == []
    agrees(file, reference, tensor(2, 8), tensor(8))


def test_a_rotation_needs_no_transform():
    def rotary(x, turns):
        pairs = torch.view_as_complex(x.float().reshape(x.shape[0], -1, 2))
        return torch.view_as_real(pairs * turns).flatten(1).relu()

    file = compiled(rotary, tensor(3, 8), signal(4))
    assert (file.torch_ops, file.kernels) == ([], 1)
    agrees(file, rotary, tensor(5, 6), signal(3))
    assert compiled(lambda z: (z / z.conj()).abs() + 1, signal(4)).torch_ops != []


def test_another_complex_op_is_left_to_pytorch():
    def root(x):
        return (fft.fft(x) * 2).sqrt().abs()

    file = compiled(root, signal(2, 4))
    assert file.torch_ops == ["aten::sqrt"]
    agrees(file, root, signal(3, 4))


def test_real_zeros_made_from_a_spectrum_stay_real():
    def zeros(x):
        z = fft.fft(x)
        return z.new_zeros(3, dtype=torch.int64), torch.zeros_like(z, dtype=x.dtype) + z.real

    agrees(compiled(zeros, tensor(2, 4)), zeros, tensor(3, 4))


def test_a_complex_argument_is_updated_in_place():
    def update(z):
        z += fft.fft(z)

    ours = signal(2, 4)
    theirs = ours.clone()
    compiled(update, ours).call(ours)
    update(theirs)
    assert_same(ours, theirs, 1e-4)
