"""The discrete Fourier transform of each row."""

import torch

BATCH, POINTS = 32768, 1024


def fft(signal: torch.Tensor) -> torch.Tensor:
    return torch.fft.fft(signal)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(BATCH, POINTS, dtype=torch.complex64)]
