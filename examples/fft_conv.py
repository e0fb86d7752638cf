"""A long causal convolution through the FFT, with a skip connection and a gate."""

import torch


def fft_conv(x, kernel, gate):
    length = x.shape[-1]
    spectrum = torch.fft.rfft(kernel, n=2 * length)
    y = torch.fft.irfft(torch.fft.rfft(x, n=2 * length) * spectrum, n=2 * length)[..., :length]
    return (y + x) * torch.sigmoid(gate)


def get_inputs():
    return [torch.randn(16, 512, 2048), torch.randn(512, 2048) / 45, torch.randn(16, 512, 2048)]
