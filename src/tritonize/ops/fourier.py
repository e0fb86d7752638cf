"""`fft` and its family: their arguments, their gradients, and their face to torch.compile."""

import operator
from typing import Any

import torch

from tritonize.ops.arguments import require_tensor
from tritonize.ops.kernels.fft import fft_convolve, fft_dft
from tritonize.runtime.tracing import is_plain

_REAL, _EITHER = (torch.float32,), (torch.float32, torch.complex64)
_POWERS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}
"""By `norm`, the power of n by which the forward transform is divided."""


def fft(
    x: torch.Tensor, n: int | None = None, dim: int = -1, norm: str | None = None
) -> torch.Tensor:
    """As `torch.fft.fft`, for complex64 and float32."""
    x, n, dim, power = _arguments("fft", x, n, dim, norm, _EITHER)
    return _dft(x, n, dim, n, False, power, False, False)


def ifft(
    x: torch.Tensor, n: int | None = None, dim: int = -1, norm: str | None = None
) -> torch.Tensor:
    """As `torch.fft.ifft`, for complex64 and float32."""
    x, n, dim, power = _arguments("ifft", x, n, dim, norm, _EITHER)
    return _dft(x, n, dim, n, True, 1 - power, False, False)


def rfft(
    x: torch.Tensor, n: int | None = None, dim: int = -1, norm: str | None = None
) -> torch.Tensor:
    """As `torch.fft.rfft`, for float32."""
    x, n, dim, power = _arguments("rfft", x, n, dim, norm, _REAL)
    return _dft(x, n, dim, n // 2 + 1, False, power, False, False)


def irfft(
    x: torch.Tensor, n: int | None = None, dim: int = -1, norm: str | None = None
) -> torch.Tensor:
    """As `torch.fft.irfft`, for complex64 and float32."""
    x, n, dim, power = _arguments("irfft", x, n, dim, norm, _EITHER)
    return _dft(x, n, dim, n, True, 1 - power, True, True)


def fft_conv(x: torch.Tensor, spectrum: torch.Tensor) -> torch.Tensor:
    """`irfft(rfft(x, n) * spectrum)[..., : x.shape[-1]]`, with `n = 2 * (spectrum.shape[-1] - 1)`.

    The leading dimensions broadcast. It is one kernel where n is a power of two up to 16,384.
    """
    require_tensor("fft_conv", "x", x, _REAL)
    require_tensor("fft_conv", "spectrum", spectrum, _EITHER, beside=x)
    if x.ndim == 0:
        raise IndexError("fft_conv: x must have at least one dimension")
    if spectrum.ndim == 0 or spectrum.shape[-1] < 2:
        raise RuntimeError(f"fft_conv: spectrum must have rows of 2 or more, not {spectrum.shape}")
    for ours, theirs in zip(x.shape[-2::-1], spectrum.shape[-2::-1], strict=False):
        if ours != theirs and ours != 1 and theirs != 1:
            raise RuntimeError(
                f"fft_conv: the leading sizes of spectrum, {list(spectrum.shape[:-1])}, must "
                f"broadcast with those of x, {list(x.shape[:-1])}"
            )
    n = 2 * (spectrum.shape[-1] - 1)
    convolve = fft_convolve if is_plain(x, spectrum) else _traced_convolve
    return convolve(x, spectrum, n, min(n, x.shape[-1]))


def _arguments(
    op: str, x: torch.Tensor, n: Any, dim: Any, norm: str | None, dtypes: tuple[torch.dtype, ...]
) -> tuple[torch.Tensor, int, int, float]:
    if isinstance(x, torch.Tensor) and not (x.is_floating_point() or x.is_complex()):
        x = x.float()
    require_tensor(op, "x", x, dtypes)
    dim = _integer(op, "dim", dim)
    if not -x.ndim <= dim < x.ndim:
        raise IndexError(f"{op}: dim is {dim}, but x has {x.ndim} dimensions")
    if n is None:
        n = 2 * (x.shape[dim] - 1) if op == "irfft" else x.shape[dim]
        if n < 1:
            raise RuntimeError(f"{op}: x has too few points along dim {dim}: {x.shape[dim]}")
    elif (n := _integer(op, "n", n)) < 1:
        raise RuntimeError(f"{op}: n must be at least 1, not {n}")
    if n > 2**29:
        raise RuntimeError(f"{op}: n must be at most 2**29, not {n}")
    if not (norm is None or isinstance(norm, str)):
        raise TypeError(f"{op}: norm must be a string, not {type(norm).__name__}")
    if norm not in _POWERS:
        raise RuntimeError(f'{op}: norm must be "forward", "backward" or "ortho", not {norm!r}')
    return x, n, dim % x.ndim, _POWERS[norm]


def _integer(op: str, name: str, value: Any) -> Any:
    if isinstance(value, int | torch.SymInt):
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{op}: {name} must be an int, not {type(value).__name__}") from None


def _dft(x: torch.Tensor, *how: Any) -> torch.Tensor:
    return _run_dft(x, *how) if is_plain(x) else _traced_dft(x, *how)


def _run_dft(
    x: torch.Tensor,
    n: int,
    dim: int,
    count: int,
    inverse: bool,
    power: float,
    hermitian: bool,
    real: bool,
) -> torch.Tensor:
    return fft_dft(x, n, dim, count, inverse, n**-power, hermitian, real)


_traced_dft = torch.library.custom_op("tritonize::dft", _run_dft, mutates_args=())
_traced_convolve = torch.library.custom_op("tritonize::fft_conv", fft_convolve, mutates_args=())


@_traced_dft.register_fake
def _(x: torch.Tensor, n: int, dim: int, count: int, *rest: Any) -> torch.Tensor:
    shape = [*x.shape[:dim], count, *x.shape[dim + 1 :]]
    return x.new_empty(shape, dtype=torch.float32 if rest[-1] else torch.complex64)


@_traced_convolve.register_fake
def _(x: torch.Tensor, spectrum: torch.Tensor, n: int, count: int) -> torch.Tensor:
    return x.new_empty([*torch.broadcast_shapes(x.shape[:-1], spectrum.shape[:-1]), count])


def _remember_dft(ctx: Any, inputs: tuple, output: torch.Tensor) -> None:
    x, *ctx.how = inputs
    ctx.shape, ctx.real = x.shape, not x.is_complex()


def _dft_backward(ctx: Any, grad: torch.Tensor) -> tuple:
    """The transform the other way, over the points of x that were used."""
    n, dim, _, inverse, power, hermitian, _ = ctx.how
    used = min(ctx.shape[dim], n // 2 + 1 if hermitian else n)
    back = _dft(grad, n, dim, used, not inverse, power, False, ctx.real)
    if hermitian:
        back = back * _uses(used, n, grad.device).view(-1, *[1] * (grad.ndim - 1 - dim))
    return _padded(back, dim, ctx.shape[dim]), *[None] * len(ctx.how)


def _remember_convolve(ctx: Any, inputs: tuple, output: torch.Tensor) -> None:
    x, spectrum, ctx.n, _ = inputs
    ctx.save_for_backward(x, spectrum)


def _convolve_backward(ctx: Any, grad: torch.Tensor) -> tuple:
    (x, spectrum), n, last = ctx.saved_tensors, ctx.n, grad.ndim - 1
    for_x = for_spectrum = None
    if ctx.needs_input_grad[0]:
        back = _traced_convolve(grad, spectrum.conj(), n, min(n, x.shape[-1]))
        for_x = _padded(back, last, x.shape[-1]).sum_to_size(x.shape)
    if ctx.needs_input_grad[1]:
        product = rfft(grad, n) * rfft(x, n).conj()
        product = product if spectrum.is_complex() else product.real
        for_spectrum = product.sum_to_size(spectrum.shape) * _uses(n // 2 + 1, n, x.device) / n
    return for_x, for_spectrum, None, None


def _uses(count: int, n: int, device: torch.device) -> torch.Tensor:
    """How often each of the first points of a real signal's spectrum stands in the whole of it."""
    return 2 - (torch.arange(count, device=device) * 2 % n == 0).float()


def _padded(x: torch.Tensor, dim: int, size: int) -> torch.Tensor:
    if x.shape[dim] == size:
        return x
    return torch.nn.functional.pad(x, [0, 0] * (x.ndim - 1 - dim) + [0, size - x.shape[dim]])


_traced_dft.register_autograd(_dft_backward, setup_context=_remember_dft)
_traced_convolve.register_autograd(_convolve_backward, setup_context=_remember_convolve)
