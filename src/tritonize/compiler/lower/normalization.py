"""Softmax and the normalisation layers: a reduction, and then every element again."""

from collections.abc import Callable
from typing import Any

import sympy
import torch

from tritonize.compiler.arrays import Array, Index, Reader, UnsupportedError
from tritonize.compiler.expr import Expr, cast, const
from tritonize.compiler.lower import formulas as f
from tritonize.compiler.lower.call import Body, Call, Lowering
from tritonize.compiler.lower.layout import reshaped
from tritonize.compiler.lower.reductions import Along
from tritonize.graph.sizes import Div


def _softmax(logarithm: bool) -> Lowering:
    def lowering(call: Call, x: Array, dim: int, *_: Any) -> Body:
        along = Along.of(call, x, dim)
        peak, total = along.exponentials()

        def body(read: Reader, index: Index) -> Expr:
            shifted = along.value(read, index) - read(peak, index)
            if logarithm:
                return shifted - f.log(read(total, index))
            return f.exp(shifted) / read(total, index)

        return body

    return lowering


def _standardized(along: Along, eps: float) -> Body:
    variance, _, centred = along.moments()
    scale = along.call.step("scale", along.shape, lambda r, i: f.rsqrt(r(variance, i) + eps))
    return lambda read, index: read(centred, index) * read(scale, index)


def _affine(call: Call, body: Body, weight: Any, bias: Any, at: Callable[[Index], Index]) -> Body:
    def scaled(read: Reader, index: Index) -> Expr:
        value = body(read, index)
        value = value if weight is None else value * call.operand(read, weight, at(index))
        return value if bias is None else value + call.operand(read, bias, at(index))

    return scaled


def _channel(index: Index) -> Index:
    return index[1:2]


def _layer_norm(
    call: Call, x: Array, shape: list, weight: Any, bias: Any, eps: Any, *_: Any
) -> Body:
    along = Along.of(call, x, range(-len(shape), 0))
    return _affine(call, _standardized(along, eps), weight, bias, tuple)


def _rms_norm(call: Call, x: Array, shape: list, weight: Any, eps: float | None) -> Body:
    along = Along.of(call, x, range(-len(shape), 0))
    eps = torch.finfo(call.working).eps if eps is None else eps
    square = along.average("mean_square", lambda r, i: along.value(r, i) * along.value(r, i))

    def body(read: Reader, index: Index) -> Expr:
        return along.value(read, index) * f.rsqrt(read(square, index) + eps)

    return _affine(call, body, weight, None, tuple)


def _group_norm(
    call: Call, x: Array, groups: Any, weight: Any, bias: Any, eps: Any, *_: Any
) -> Body:
    shape = (x.shape[0], sympy.sympify(groups), Div(x.shape[1], groups), *x.shape[2:])
    grouped = call.step(None, shape, lambda read, index: read(x, reshaped(index, shape, x.shape)))
    if x.order:
        pairs = [(1, 2) if dim == 1 else (dim + (dim > 0),) for dim in x.order]
        grouped.order = tuple(dim for pair in pairs for dim in pair)
    body = _standardized(Along.of(call, grouped, range(2, len(shape))), eps)
    return _affine(call, lambda r, i: body(r, reshaped(i, x.shape, shape)), weight, bias, _channel)


def _running_norm(per_sample: bool) -> Lowering:
    """Batch and instance norm. Updating the running statistics is left to PyTorch."""

    def lowering(call: Call, x: Array, weight: Any, bias: Any, *rest: Any) -> Body:
        mean, variance, from_input, _, eps, _ = rest
        if from_input and mean is not None:
            raise UnsupportedError

        def stored(read: Reader, index: Index) -> Expr:
            centred = cast(read(x, index), call.working) - call.operand(read, mean, _channel(index))
            spread = call.operand(read, variance, _channel(index)) + const(eps, call.working)
            return centred * f.rsqrt(spread)

        dims = [dim for dim in range(2 * per_sample, len(x.shape)) if dim != 1]
        body = _standardized(Along.of(call, x, dims), eps) if from_input else stored
        return _affine(call, body, weight, bias, _channel)

    return lowering


LOWERINGS: dict[str, Lowering] = {
    **dict.fromkeys(["softmax", "_softmax"], _softmax(logarithm=False)),
    **dict.fromkeys(["log_softmax", "_log_softmax"], _softmax(logarithm=True)),
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "batch_norm": _running_norm(per_sample=False),
    "instance_norm": _running_norm(per_sample=True),
}
