"""Run the reference in other arithmetic: exact, exact but nudged, and as coarse as a GPU may be."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import numpy
import torch
from torch.overrides import TorchFunctionMode

from tritonize.compat.torch_modes import OpMode, is_mutating, op_name, operands
from tritonize.problem.tensors import piecewise
from tritonize.verify.survey import COMPARISONS

_WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
MATMULS = {"mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv"}
CONVOLUTIONS = {"convolution", "_convolution", "convolution_backward"}

# Ops that only choose or move values. Every right kernel gets them exactly, ties included.
_EXACT = frozenset(
    """
    _to_copy _unsafe_view abs all amax amin aminmax any argmax argmin cat ceil clamp clamp_max
    clamp_min clone constant_pad_nd copy cummax cummin embedding eq fill flip floor full full_like
    gather ge gt hardtanh index index_select isinf isnan le lt masked_fill masked_select max
    max_pool2d_with_indices max_pool3d_with_indices maximum min minimum nan_to_num ne neg
    new_full new_ones new_zeros nonzero ones ones_like reflection_pad1d reflection_pad2d relu
    repeat replication_pad1d replication_pad2d roll round scalar_tensor sign stack tril triu trunc
    where zero zeros zeros_like empty empty_like new_empty empty_strided _local_scalar_dense
    bucketize searchsorted threshold_backward threshold hardshrink
    """.split()  # noqa: SIM905
)
_ROUNDING_OF_AN_OP = 4
"""In units of eps. A GPU's exp, division and square root are approximate."""


def widened(tensor: torch.Tensor) -> torch.Tensor:
    wide = tensor.detach().to(_WIDER.get(tensor.dtype, tensor.dtype))
    return torch.nn.Parameter(wide, False) if isinstance(tensor, torch.nn.Parameter) else wide


def _each(args: tuple, kwargs: dict[str, Any], change: Callable[[Any], Any]) -> tuple[tuple, dict]:
    return _changed(args, change), {key: _changed(item, change) for key, item in kwargs.items()}


def _changed(item: Any, change: Callable[[Any], Any]) -> Any:
    if type(item) in (list, tuple):
        return type(item)(_changed(part, change) for part in item)
    return change(item)


def _with_real_ends(spectrum: torch.Tensor, dim: int, n: int) -> torch.Tensor:
    """`irfft` is defined to ignore these imaginary parts, but cuFFT does not at every size."""
    ends = torch.arange(spectrum.shape[dim], device=spectrum.device) * 2 % n == 0
    ends = ends.view(-1, *[1] * (spectrum.ndim - 1 - dim))
    return torch.complex(spectrum.real, spectrum.imag.masked_fill(ends, 0))


class Exact(OpMode):
    """Every floating dtype becomes float64, so that an inner `.float()` does not spoil it."""

    def __init__(self, single: bool = False) -> None:
        """With `single`, comparisons are with the float32 constants that the reference uses."""
        super().__init__()
        self.single = single

    def handle(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if op.is_view:
            return op(*args, **kwargs)
        target = args[0] if is_mutating(op) else None

        compares = self.single and op_name(op) in COMPARISONS

        def promote(item: Any) -> Any:
            if compares and type(item) is float and abs(item) < 1e38:
                return float(numpy.float32(item))
            if isinstance(item, torch.Tensor) and item is not target and item.dtype in _WIDER:
                return item.to(_WIDER[item.dtype])
            return _WIDER.get(item, item) if isinstance(item, torch.dtype) else item

        args, kwargs = _each(args, kwargs, promote)
        if op_name(op) == "_fft_c2r" and len(args[1]) == 1:
            args = (_with_real_ends(args[0], args[1][0], args[3]), *args[1:])
        return self.compute(op, args, kwargs)

    def compute(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)


class Nudged(Exact):
    """As `Exact`, but an input moves by a relative `size` where it enters arithmetic.

    Where it is only compared or copied it stays, so `>=` for `>` is not excused as rounding.
    """

    def __init__(self, size: float, eps: float, seed: int, sign: int, single: bool = False) -> None:
        super().__init__(single)
        self.size, self.eps, self.seed, self.sign = size, eps, seed, sign
        self._computed: dict[int, bool] = {}

    def compute(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        exact = op_name(op) in _EXACT
        computed = not exact or any(map(self._is_computed, operands(args, kwargs)))
        if not exact:
            # An op that writes to its operands must get the very tensors.
            in_place = is_mutating(op) or "batch_norm" in op_name(op)
            first: Any = args[0] if args else None

            def nudge(item: Any) -> Any:
                if not _nudgeable(item) or self._is_computed(item):
                    return item
                if not in_place:
                    return self._moved(item, self.size)
                return item.copy_(self._moved(item, self.size)) if item is first else item

            args, kwargs = _each(args, kwargs, nudge)
        result = op(*args, **kwargs)
        for tensor in filter(_nudgeable, operands(result)):
            self._computed[tensor.untyped_storage().data_ptr()] = computed
            if not exact:
                tensor.copy_(self._moved(tensor, _ROUNDING_OF_AN_OP * self.eps))
            if op_name(op).lstrip("_") == "log_softmax":
                # The sum under its logarithm is near 1, however near 0 the result is.
                tensor.add_(self._steps(torch.ones_like(tensor)))
            if op_name(op).startswith("_fft_") and tensor.numel():
                tensor.copy_(self._smeared(tensor, args[1]))
            if op_name(op) == "convolution" and not args[1].isfinite().all():
                tensor.masked_fill_(_meets_padding(op, *args), self._anything)
        return result

    @property
    def _anything(self) -> float:
        """One of the two is infinitely far from whatever the reference gave."""
        return math.nan if self.sign > 0 else math.inf

    def _steps(self, ones: torch.Tensor) -> torch.Tensor:
        """Errors of `eps` that do not shrink with a value. A nudge would leave a 1 alone."""
        return (self._moved(ones * 2, self.eps) - ones * 2) / 2

    def _smeared(self, spectrum: torch.Tensor, dims: list[int]) -> torch.Tensor:
        """An FFT's rounding goes with its largest result, and lands on any of the others.

        Where an input is not finite, which results are depends on the algorithm.
        """
        peak = spectrum.abs().amax(dims, keepdim=True)
        ones = torch.ones_like(spectrum) * (1 + 1j if spectrum.is_complex() else 1)
        smeared = spectrum + self._steps(ones) * peak
        anything = self._anything
        fill = complex(anything, anything) if spectrum.is_complex() else anything
        return smeared.masked_fill(~peak.isfinite(), fill)

    def _is_computed(self, tensor: torch.Tensor) -> bool:
        return _nudgeable(tensor) and self._computed.get(tensor.untyped_storage().data_ptr(), False)

    def _moved(self, tensor: torch.Tensor, size: float) -> torch.Tensor:
        if tensor.is_complex():  # Moved together, parts that cancel would still cancel exactly.
            return torch.complex(self._moved(tensor.real, size), self._moved(tensor.imag, size))
        self.seed += 1
        generator = torch.Generator(tensor.device).manual_seed(self.seed)

        def move(part: torch.Tensor) -> torch.Tensor:
            noise = torch.empty(part.shape, dtype=torch.float32, device=part.device)
            noise.uniform_(-0.5, 0.5, generator=generator)
            noise += 0.5 * noise.sign()
            moved = part * noise.double().mul_(self.sign * size).add_(1)
            # A probability stays one: some ops assert it.
            return torch.where(part.abs() <= 1, moved.clamp(-1, 1), moved)

        return piecewise(move, tensor)


def _meets_padding(
    op: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any, *settings: Any
) -> torch.Tensor:
    """The results in which a weight that is not finite has no element of `x` to multiply.

    An implicit GEMM multiplies it by zero and gets NaN, and a direct convolution leaves it out.
    """
    bad, transposed, groups = (~weight.isfinite()).double(), settings[3], settings[5]
    if transposed:
        total = bad.reshape(groups, len(bad) // groups, bad.shape[1], -1).sum((1, 3))
    else:
        total = bad.flatten(1).sum(1)
    met = op(torch.ones_like(x, dtype=bad.dtype), bad, None, *settings)
    return met < total.reshape(-1, *[1] * (x.ndim - 2)) - 0.5


def _nudgeable(item: Any) -> bool:
    if not isinstance(item, torch.Tensor) or item.layout != torch.strided:
        return False
    return item.dtype in (torch.float64, torch.complex128)


class Coarse(OpMode):
    """Matrix products with the operands that a tensor core would be given."""

    def __init__(self, half: torch.dtype | None, tf32: bool, nearest: bool = False) -> None:
        """`nearest` rounds to TF32 as cuBLAS and cuDNN do. The tensor core itself truncates."""
        super().__init__()
        self.half, self.tf32, self.nearest = half, tf32, nearest

    def handle(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        name = op_name(op)
        if name not in MATMULS | CONVOLUTIONS or is_mutating(op):
            return op(*args, **kwargs)

        def coarsen(item: Any) -> Any:
            plain = isinstance(item, torch.Tensor) and item.layout == torch.strided
            if not plain or item.dtype != torch.float32:
                return item
            if self.half:
                return item.to(self.half).float()
            if may_use_tf32({name}, self.tf32):
                return piecewise(self._as_tf32, item)
            return item

        if self.nearest:  # A bias is added in float32.
            first = int(name.startswith(("add", "badd")))
            pair = map(coarsen, args[first : first + 2])
            return op(*args[:first], *pair, *args[first + 2 :], **kwargs)
        args, kwargs = _each(args, kwargs, coarsen)
        return op(*args, **kwargs)

    def _as_tf32(self, tensor: torch.Tensor) -> torch.Tensor:
        bits = tensor.view(torch.int32)
        if self.nearest:  # A NaN could carry into the sign.
            bits = torch.where(tensor.isfinite(), bits + 0x1000, bits)
        return (bits & -0x2000).view(torch.float32)


def may_use_tf32(ops: set[str], tf32: bool) -> bool:
    """cuDNN does by default, and `tf32` says whether cuBLAS may."""
    convolves = ops & CONVOLUTIONS and (tf32 or torch.backends.cudnn.allow_tf32)
    return bool(convolves or (tf32 and ops & MATMULS))


class Defaults(TorchFunctionMode):
    """Keeps the constants that a reference derives from a dtype as they are, in float64 too."""

    def __init__(self) -> None:
        super().__init__()
        self._dtypes: list[torch.dtype] = []
        self._replay: Iterator[torch.dtype] | None = None

    @contextlib.contextmanager
    def applied(self, replay: bool) -> Iterator[None]:
        self._replay = iter(self._dtypes) if replay else None
        finfo, before = torch.finfo, torch.get_default_dtype()
        torch.set_default_dtype(torch.float64 if replay else before)
        try:
            with mock.patch.object(torch, "finfo", lambda *dtype: self._finfo(finfo, *dtype)), self:
                yield
        finally:
            torch.set_default_dtype(before)

    def _finfo(self, finfo: Any, dtype: torch.dtype | None = None) -> Any:
        dtype = dtype or torch.get_default_dtype()
        if self._replay is not None:
            return finfo(next(self._replay, dtype))
        self._dtypes.append(dtype)
        return finfo(dtype)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        is_rms_norm = getattr(func, "__name__", "") == "rms_norm"
        if is_rms_norm and (args[3] if len(args) > 3 else kwargs.get("eps")) is None:
            # PyTorch takes the epsilon of the type in which it computes.
            eps = torch.finfo(torch.promote_types(args[0].dtype, torch.float32)).eps
            args, kwargs = args[:3], kwargs | {"eps": eps}
        return func(*args, **kwargs)
