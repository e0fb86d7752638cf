"""Write a readable `get_inputs()` for inputs that came from `--input` or a running program."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tritonize.problem.grammar import Scalar, TensorInput
from tritonize.problem.pickling import is_dense

DEFAULT_INTEGERS = (0, 100)
_WIDTH = 88
_GRAD = ".requires_grad_()"


class UnwritableError(Exception):
    """A value that no short expression builds."""


def stated_source(inputs: Sequence[TensorInput | Scalar]) -> str:
    items = [
        _random(i) + _GRAD * i.requires_grad if isinstance(i, TensorInput) else expression(i)
        for i in inputs
    ]
    return function_source("get_inputs", items)


def stated_inputs(inputs: Sequence[TensorInput | Scalar]) -> Callable[[], list[Any]]:
    """The very function that `stated_source` puts into the generated file."""
    names: dict[str, Any] = {"torch": torch}
    exec(compile(stated_source(inputs), "<frozen --input>", "exec"), names)
    return names["get_inputs"]


def function_source(name: str, items: Sequence[str]) -> str:
    """A function without arguments that returns a list of these expressions."""
    body = f"    return [{', '.join(items)}]"
    if len(body) > _WIDTH:
        body = "\n".join(["    return [", *(f"        {item}," for item in items), "    ]"])
    return f"def {name}():\n{body}\n"


def expression(value: Any, tensors: bool = True, gradients: bool = False) -> str:
    """Source that builds `value`; for a tensor, a random one of its sizes, strides and dtype."""
    if isinstance(value, torch.Tensor) and tensors:
        return _like(value) + _GRAD * (gradients and value.requires_grad)
    if type(value) is float and not math.isfinite(value):
        return f'float("{value}")'
    if value is None or type(value) in (bool, int, float, complex, bytes):
        return repr(value)
    if type(value) is str:
        return json.dumps(value) if value.isascii() else repr(value)
    if isinstance(value, torch.dtype):
        return str(value)
    if isinstance(value, torch.device):
        return f'torch.device("{value}")'
    if isinstance(value, dict):
        pairs = (
            f"{expression(k, tensors)}: {expression(v, tensors, gradients)}"
            for k, v in value.items()
        )
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        items = ", ".join(expression(item, tensors, gradients) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    raise UnwritableError(type(value).__name__)


def _random(tensor: TensorInput) -> str:
    shape, dtype = expression(tensor.shape), f", dtype=torch.{tensor.dtype}"
    if tensor.dtype == "bool":
        return f"torch.randint(0, 2, {shape}{dtype})"
    if "int" in tensor.dtype:
        low, high = tensor.range or DEFAULT_INTEGERS
        return f"torch.randint({low}, {high}, {shape}{dtype * (tensor.dtype != 'int64')})"
    sizes = ", ".join(map(str, tensor.shape)) or "()"
    if tensor.dtype.startswith("float8"):
        return f"torch.randn({sizes}).to(torch.{tensor.dtype})"
    dtype *= tensor.dtype != "float32"
    if tensor.range:
        return f"torch.empty({sizes}{dtype}).uniform_({tensor.range[0]}, {tensor.range[1]})"
    return f"torch.randn({sizes}{dtype})"


def _like_csr(matrix: torch.Tensor) -> str:
    """With about as many entries, in rows of one length."""
    rows, indices = matrix.shape[0], matrix.crow_indices().dtype
    each = -(-matrix.values().numel() // max(rows, 1))
    values = _random(TensorInput(str(matrix.dtype).removeprefix("torch."), (rows * each,), None))
    starts = f"torch.arange({rows + 1}, dtype={indices}) * {each}"
    columns = f"torch.arange({each}, dtype={indices}).repeat({rows})"
    return f"torch.sparse_csr_tensor({starts}, {columns}, {values}, {tuple(matrix.shape)})"


def _like(tensor: torch.Tensor) -> str:
    if tensor.layout == torch.sparse_csr and tensor.dim() == 2:
        return _like_csr(tensor)
    if not is_dense(tensor):
        raise UnwritableError(f"{tensor.layout} tensor")
    dtype = str(tensor.dtype).removeprefix("torch.")
    bounds = None
    if TensorInput(dtype, ()).is_integer and tensor.numel() and not tensor.is_meta:
        # They may be indices, so stay within the values that the example has.
        low, high = int(tensor.min()), min(int(tensor.max()) + 1, 2**63 - 1)
        bounds = (min(low, high - 1), high)

    def fresh(shape: Sequence[int]) -> str:
        return _random(TensorInput(dtype, tuple(shape), bounds))

    if tensor.is_contiguous():
        return fresh(tensor.shape)
    order = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis])
    if tensor.permute(order).is_contiguous():
        back = ", ".join(str(order.index(axis)) for axis in range(tensor.dim()))
        return f"{fresh(tensor.permute(order).shape)}.permute({back})"
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return f"{fresh([span])}.as_strided({tuple(tensor.shape)}, {tensor.stride()})"
