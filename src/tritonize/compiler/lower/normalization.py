"""Softmax and the normalisation layers: a reduction, and then every element again."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import sympy
import torch

from tritonize.compiler.arrays import Array, Index, Reader
from tritonize.compiler.expr import Expr, cast, const, position, walk, where
from tritonize.compiler.lower import formulas as f
from tritonize.compiler.lower.call import Body, Call, Lowering
from tritonize.compiler.lower.layout import reshaped
from tritonize.compiler.lower.reductions import Along, Averaged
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


def _stored_if_pooled(x: Array) -> Array:
    """`x`, for a norm that reads it more than once. Windows cost less to store than to repeat."""

    def body(read: Reader, index: Index) -> Expr:
        value = read(x, index)
        loads = Counter(
            e.detail[0] for e in walk([value]) if e.op == "load" and e.axes >= value.axes
        )
        return read.from_memory(x, index) if max(loads.values(), default=0) >= 4 else value

    return Array(x.shape, x.dtype, body, x.order, op="view")


def _regrouped(call: Call, x: Array, groups: Any) -> Array:
    shape = (x.shape[0], sympy.sympify(groups), Div(x.shape[1], groups), *x.shape[2:])
    grouped = call.step(None, shape, lambda read, index: read(x, reshaped(index, shape, x.shape)))
    if x.order:
        pairs = [(1, 2) if dim == 1 else (dim + (dim > 0),) for dim in x.order]
        grouped.order = tuple(dim for pair in pairs for dim in pair)
    return grouped


def _group_norm(
    call: Call, x: Array, groups: Any, weight: Any, bias: Any, eps: Any, *_: Any
) -> Body:
    x = _stored_if_pooled(x)
    grouped = _regrouped(call, x, groups)
    body = _standardized(Along.of(call, grouped, range(2, len(grouped.shape))), eps)
    whole = _affine(
        call, lambda r, i: body(r, reshaped(i, x.shape, grouped.shape)), weight, bias, _channel
    )
    if (planes := _plane_moments(call, x)) is None:
        return whole
    spreads, means = (_regrouped(call, each, groups) for each in planes)
    variance, mean = _pooled_moments(call, spreads, means, 2, "group")

    def standardized(read: Reader, index: Index) -> Expr:
        at = reshaped(index, planes[1].shape, means.shape)
        # The variance goes first, so that each plane's two moments are stored in one pass.
        return f.rsqrt(read(variance, at) + eps) * (read(means, at) - read(mean, at))

    return _averaged(call, whole, standardized, weight, bias)


def _averaged(call: Call, whole: Body, standardized: Body, weight: Any, bias: Any) -> Body:
    """A norm is affine within a plane, so the plane's mean is the norm of its input's mean."""
    if call.dtype != call.working:  # Each element is rounded before it is averaged.
        return whole

    def plane_mean(read: Reader, index: Index) -> Expr:
        value = _affine(call, standardized, weight, bias, _channel)(read, index)
        if weight is None:
            return value
        # An infinite weight would make infinities of both signs, whose mean is NaN.
        return where(f.is_infinite(call.operand(read, weight, _channel(index))), math.nan, value)

    shape = (*call.shape[:2], *[sympy.S.One] * (len(call.shape) - 2))
    return Averaged(whole, call.step("plane_mean", shape, plane_mean))


def _plane_moments(call: Call, x: Array) -> tuple[Array, Array] | None:
    """The variance and mean of each channel of each sample; None if that is one element."""
    if len(x.shape) < 3 or (within := Along.of(call, x, range(2, len(x.shape)))).count == 1:
        return None
    return within.moments()[:2]


def _pooled_moments(
    call: Call, spreads: Array, means: Array, dim: int, name: str
) -> tuple[Array, Array]:
    """The variance and mean of equal parts that lie along `dim`, from those of each."""
    across = Along.of(call, means, [dim])
    mean = across.average(f"{name}_mean", across.value, is_centre=True)

    def spread(read: Reader, index: Index) -> Expr:
        gap = read(means, index) - read(mean, index)
        return read(spreads, index) + gap * gap

    return across.average(f"{name}_variance", spread), mean


def _running_norm(per_sample: bool) -> Lowering:
    """Batch and instance norm. Any running statistics that they update are the first results."""

    def lowering(call: Call, x: Array, weight: Any, bias: Any, *rest: Any) -> Body | list[Body]:
        running_mean, running_variance, from_input, momentum, eps, _ = rest

        def stored(read: Reader, index: Index) -> Expr:
            mean, variance = (call.operand(read, item, _channel(index)) for item in rest[:2])
            centred = cast(read(x, index), call.working) - mean
            return centred * f.rsqrt(variance + const(eps, call.working))

        if not from_input:
            return _affine(call, stored, weight, bias, _channel)
        x = _stored_if_pooled(x)
        along = Along.of(call, x, [dim for dim in range(2 * per_sample, len(x.shape)) if dim != 1])
        # A channel's moments are put together from each sample's, which gives enough rows to fill
        # the GPU, and rows that are whole in memory.
        planes = None if per_sample else _plane_moments(call, x)
        variance, mean = (
            _pooled_moments(call, *planes, 0, "channel") if planes else along.moments()[:2]
        )
        scale = call.step("scale", along.shape, lambda r, i: f.rsqrt(r(variance, i) + eps))
        centred = call.step("centred", x.shape, lambda r, i: along.value(r, i) - r(mean, i))

        def updated(running: Array, statistic: Array, correction: int) -> Body:
            if per_sample:
                samples = Along.of(call, statistic, [0])
                statistic = samples.average(None, samples.value)

            def body(read: Reader, index: Index) -> Expr:
                old = call.operand(read, running, index)
                new = read(statistic, (0, *index, *[0] * (len(x.shape) - 2)))
                if correction:
                    new *= const(along.count, new.dtype)
                    new /= const(along.count - correction, new.dtype)
                # An empty batch leaves them alone.
                has_elements = position(along.count) > 0
                return where(has_elements, (1 - momentum) * old + momentum * new, old)

            return body

        whole = _affine(call, lambda r, i: r(centred, i) * r(scale, i), weight, bias, _channel)
        if planes:
            means, result = planes[1], dataclasses.replace(call, shape=x.shape, dtype=x.dtype)
            whole = _averaged(
                result, whole, lambda r, i: r(scale, i) * (r(means, i) - r(mean, i)), weight, bias
            )
        kept = [(running_mean, mean, 0), (running_variance, variance, 1)]
        return [
            *(updated(*item) for item in kept if item[0] is not None),
            whole,
        ]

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
