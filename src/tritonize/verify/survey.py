"""Watch the reference run, and note what bears on its trials and its tolerance."""

import math
from typing import Any

import torch

from tritonize.compat.torch_modes import OpMode, op_name, operands

COMPARISONS = {"gt", "ge", "lt", "le", "eq", "ne", "threshold", "threshold_backward", "hardshrink"}
_BOUNDED = COMPARISONS | {"clamp", "clamp_min", "clamp_max", "hardtanh"}
_MOVES = {"clone", "copy", "_to_copy", "_unsafe_view"}
_LARGEST_EDGE = 60_000
"""Within the range of float16."""
_MOST_FACTORS = 1 << 21
"""Larger trials have a GPU's own answer."""


class TooManyStepsError(Exception):
    """The reference ran more ops than it was given time for."""


class Survey(OpMode):
    def __init__(self, most_steps: float = math.inf) -> None:
        super().__init__()
        self.steps, self._most_steps = 0, most_steps
        """How many ops have run."""
        self.ops: set[str] = set()
        self.largest = 0
        """The most elements in any tensor."""
        self.work = 0
        """The elements of all operands and results."""
        self.reduction = 1
        """At least the length of the longest sum."""
        self.has_empty = False
        self.dtypes: set[torch.dtype] = set()
        self.seeded = False
        self.last = ""
        """The last op that computes, and does not just move values."""
        self.edges: set[float] = set()
        """The constants with which floating-point values are compared."""
        self.ignored: int | None = None
        """A loss's `ignore_index`."""
        self.undefined = False
        """Whether PyTorch's CPU and GPU differ, as where a cast to an integer overflows."""

    @property
    def attends(self) -> bool:
        return any("attention" in op or op == "_safe_softmax" for op in self.ops)

    @property
    def adds_causal_mask(self) -> bool:
        """As PyTorch's unfused attention does. Its fused kernels never look at a masked score."""
        return {"_safe_softmax", "tril"} <= self.ops

    def handle(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        self.steps += _steps(op_name(op), args)
        if self.steps > self._most_steps:
            raise TooManyStepsError
        if op_name(op) == "convolution" and args[0].is_meta:
            _require_channels(*args)
        if "flash_attention_for_cpu" in op_name(op) and not (args[0].shape[1] and args[1].shape[1]):
            raise RuntimeError("Attention needs a head.")  # torch 2.11 would die dividing by zero.
        if op_name(op) == "_ctc_loss" and not args[0].is_meta:
            _require_classes(*args[:2])
        result = op(*args, **kwargs)
        name, given, made = op_name(op), operands(args, kwargs), operands(result)
        self.ops.add(name)
        if given and made and not (op.is_view or name in _MOVES):
            self.last = name
        if name in _BOUNDED and given[0].is_floating_point():
            numbers = [x for x in args if type(x) in (int, float)] or [0.5] * (name == "hardshrink")
            self.edges.update(float(x) for x in numbers if 0 < abs(x) <= _LARGEST_EDGE)
        if name in ("nll_loss_forward", "nll_loss2d_forward"):
            self.ignored = args[4]
        self.seeded |= torch.Tag.nondeterministic_seeded in op.tags
        self.dtypes.update(t.dtype for t in given + made if t.is_floating_point() or t.is_complex())
        self.largest = max([self.largest, *map(_stored, given + made)])
        self.work += sum(map(_stored, given + made))
        if op.is_view or torch.Tag.pointwise in op.tags:
            self.has_empty |= any(not tensor.numel() for tensor in made)
        elif given and made:
            shrinks = given[0].numel() // max(made[0].numel(), 1)
            self.reduction = max(self.reduction, shrinks, *given[0].shape, 1)
        if name in ("_to_copy", "copy") and not made[0].is_meta:
            self.undefined |= _overflows(given[-1], made[0].dtype)
        if name in ("prod", "cumprod") and made[0].is_floating_point() and not made[0].is_meta:
            self.undefined |= _returns_from_beyond_the_range(*args)
        if name in ("multi_margin_loss", "multilabel_margin_loss_forward"):
            self.undefined |= not args[0].numel()  # The result is then unwritten.
        if (
            name == "_grouped_mm"
            and (args[0].dim(), args[1].dim()) == (2, 3)
            and not made[0].is_meta
        ):
            self.undefined |= int(args[2][-1:].sum()) != len(args[0])  # Later rows are unwritten.
        return result


def _steps(name: str, args: tuple) -> int:
    """Some ops loop inside: `F.bilinear` over its features, a multilabel loss over its classes."""
    if name == "_trilinear":
        return len(args[1])
    return math.prod(args[0].shape[-1:]) if name == "multilabel_margin_loss_forward" else 1


def _require_channels(x: torch.Tensor, weight: torch.Tensor, bias: Any, *settings: Any) -> None:
    """As a real convolution does. The meta kernel would let these sizes pass for free ones."""
    transposed, groups = settings[3], settings[5]
    channels = weight.shape[0], weight.shape[1] * groups
    taken, given = channels if transposed else channels[::-1]
    if x.shape[1] != taken or channels[0] % groups or (bias is not None and len(bias) != given):
        raise RuntimeError("The channels of the convolution do not match.")


def _require_classes(log_probs: torch.Tensor, targets: torch.Tensor) -> None:
    """`ctc_loss` would read beyond its input."""
    if (targets >= log_probs.shape[-1]).any():
        raise IndexError("A target of ctc_loss is no class.")


def _stored(tensor: torch.Tensor) -> int:
    return tensor.values().numel() if tensor.layout == torch.sparse_csr else tensor.numel()


def _overflows(source: torch.Tensor, dtype: torch.dtype) -> bool:
    if not source.is_floating_point() or source.layout != torch.strided or not source.numel():
        return False
    if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
        return False
    limits, source = torch.iinfo(dtype), source.float() if source.itemsize == 1 else source
    return not limits.min - 1 < source.min().item() <= source.max().item() < limits.max + 1


def _returns_from_beyond_the_range(factors: torch.Tensor, dim: int | None = None, *_: Any) -> bool:
    """Whether a stretch multiplies to more, or less, than a float holds, and the whole does not.

    The CPU goes through them in turn, in float64. In a parallel order they give 0, inf or NaN.
    """
    if not 0 < factors.numel() <= _MOST_FACTORS:
        return False
    most = math.log(torch.finfo(torch.promote_types(factors.dtype, torch.float32)).max)
    logs = factors.detach().double().abs().log()
    logs, dim = (logs.flatten(), 0) if dim is None else (logs, dim)
    logs = logs.nan_to_num(0, 0, -1e6).cumsum(dim)  # so that a factor of 0 ends a stretch
    rises, falls = logs - logs.cummin(dim).values > most, logs.cummax(dim).values - logs > most
    return bool((rises & (logs < 0.9 * most) | falls & (logs > -0.9 * most)).any())
