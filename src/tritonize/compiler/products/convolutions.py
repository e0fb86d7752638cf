"""Convolutions, plain and transposed: rows are pixels, columns are the result's channels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import sympy
import torch

from tritonize.compiler.arrays import Array, Index, Label, Reader
from tritonize.compiler.expr import Expr, apply, cast, conjuncts, dot, every, position, walk, where
from tritonize.compiler.plan import Tiling
from tritonize.compiler.products import factors
from tritonize.graph.convolutions import Sweep, sweeps_of
from tritonize.graph.nodes import Graph, Node, Value
from tritonize.graph.sizes import Axis, Div, Mod, Pick, Size, axes_in, new_axis, product, quotient

# An image with fewer pixels would leave much of its last tile empty, so tiles run across images.
_LEAST_PIXELS = 1024
ZERO, ONE = sympy.S.Zero, sympy.S.One
_FILTERS = "a convolution's weight, in the order in which its loop reads it"


@dataclass(frozen=True)
class _Line:
    """One spatial dimension, as a program sees it."""

    pixel: Size
    """The axis that the tile's rows run along."""
    step: Size
    """The axis of the sum."""
    result: Size
    source: Size
    tap: Size
    phase: Size = ZERO
    count: Size = ONE
    """Of the steps. For some phases it is 0, while an axis has a size of at least 1."""
    scalars: Mapping[Axis, Size] = field(default_factory=dict)


def _line(move: Sweep, length: Size, graph: Graph, way: str) -> _Line:
    """For a result of `length`. `way` is the dimension's letter."""
    if move.transposed and move.stride > 1:
        return _phased(move, length, graph, way)
    pixel, taps = new_axis(length, f"out_{way}"), sympy.Integer(move.taps)
    step = new_axis(move.taps, f"{'step' if move.transposed else 'tap'}_{way}")
    # Backwards through a transposed filter, so that the input is read forwards.
    tap = move.taps - 1 - step if move.transposed else step
    before = move.reach - move.padding if move.transposed else move.padding
    source = pixel * move.stride + step * move.dilation - before
    return _Line(pixel, step, pixel, source, tap, count=taps)


def _phased(move: Sweep, length: Size, graph: Graph, way: str) -> _Line:
    """Results `stride` apart use the same few taps, so a program takes one such phase.

    Tap t reaches result o from the input at `(o + padding - t * dilation) / stride`, if that is
    whole. For one phase, those taps are evenly spaced.
    """
    stride, shared = move.stride, math.gcd(move.stride, move.dilation)
    spacing, phase = stride // shared, new_axis(stride, f"phase_{way}")
    pixels = factors.named(graph, f"pixels_{way}", Div(length + stride - 1, stride))
    pixel = new_axis(pixels, f"pixel_{way}")
    shifted = phase + move.padding
    scalars: dict[Axis, Size] = {}

    def scalar(name: str, value: Size, bound: int) -> Size:
        if not axes_in(value):
            return value
        axis = Axis(name, integer=True, nonnegative=True)
        axis.size, axis.role, scalars[axis] = sympy.Integer(bound), f"{name}_{way}", value
        return axis

    inverse, most = pow(move.dilation // shared, -1, spacing), -(-move.taps // spacing)
    first = scalar("first_tap", Mod(Div(shifted, shared) * inverse, spacing), spacing)
    count = sympy.Integer(most)
    if move.taps % spacing:
        count = scalar("taps", Div(move.taps + spacing - 1 - first, spacing), most + 1)
    step = new_axis(ONE if most == 1 else count, f"step_{way}")
    # Triton's division rounds towards zero, so what is divided is kept above it.
    lift = max(-((move.padding - (spacing - 1) * move.dilation) // stride), 0)
    lifted = Div(shifted + lift * stride - first * move.dilation, stride)
    offset = scalar("offset", lifted, lift + move.padding + 2) - lift
    source = pixel + offset - step * (move.dilation // shared)
    count, tap = Pick(Mod(shifted, shared), 1, count, 0), first + step * spacing
    return _Line(pixel, step, pixel * stride + phase, source, tap, phase, count, scalars)


def _margins(move: Sweep) -> tuple[int, int]:
    """How far the filter reaches before the input, and after it."""
    if not move.transposed:
        return move.padding, move.padding
    over = move.reach - move.padding
    return max(over // move.stride, 0), max((over + move.output_padding) // move.stride, 0)


def _inside(places: Sequence[Size], sizes: Sequence[Size], moves: Sequence[Sweep]) -> Expr:
    conditions = []
    for place, size, (before, after) in zip(places, sizes, map(_margins, moves), strict=True):
        conditions += [position(place) >= 0] * bool(before)
        conditions += [position(place) < position(size)] * bool(after)
    return every(conditions)


class _Convolution:
    def __init__(self, node: Node, arrays: Mapping[Value, Array], graph: Graph) -> None:
        self.node, self.graph, self.moves = node, graph, sweeps_of(node)
        self.x, self.weight = arrays[node.args["input"]], arrays[node.args["weight"]]
        self.bias = arrays.get(node.args["bias"])
        (self.result,), self.groups = node.results, sympy.sympify(node.args["groups"])
        whole, part = self.weight.shape[:2]
        each = quotient(whole, self.groups) or Div(whole, self.groups)
        # The channels of one group, going in and coming out.
        self.taken: Size = each if self.moves[0].transposed else part
        self.made: Size = part if self.moves[0].transposed else each
        self.taps = [sympy.Integer(move.taps) for move in self.moves]
        self.ways = "dhw"[-len(self.moves) :]
        self.tap_roles = [f"tap_{way}" for way in self.ways]

    def _filter(self, read: Reader, group: Size, made: Size, taken: Size, taps: Index) -> Expr:
        exists = position(taken) < position(self.taken)
        if self.moves[0].transposed:
            index = (group * self.taken + taken, made, *taps)
        else:
            index = (group * self.made + made, taken, *taps)
        return where(exists, read(self.weight, index, when=exists), 0)

    def _axes(self) -> tuple[Size, Size, Size, list[_Line]]:
        each = zip(self.moves, self.result.shape[2:], self.ways, strict=True)
        lines = [_line(move, length, self.graph, way) for move, length, way in each]
        image, group = new_axis(self.result.shape[0], "image"), new_axis(self.groups, "group")
        return image, group, new_axis(self.made), lines

    def _finished(
        self,
        read: Reader,
        total: Expr,
        axes: tuple[Size, Size, Size, list[_Line]],
        channels: Size,
        vector: int = 1,
    ) -> factors.Element:
        image, group, made, lines = axes
        read.labels[total] = Label(None, self.result.origin)
        channel = group * self.made + made
        index = (image, channel, *(line.result for line in lines))
        value = total if self.bias is None else total + read(self.bias, [channel])
        batch, rows = factors.moving([image]), factors.moving([line.pixel for line in lines])
        if not rows or self.graph.example(product(axis.size for axis in rows)) < _LEAST_PIXELS:
            batch, rows = (), batch + rows
        bounds = [
            position(line.result) < position(length)
            for line, length in zip(lines, self.result.shape[2:], strict=True)
            if line.phase != 0 and quotient(length, line.phase.size) is None
        ]
        tiling = Tiling(
            batch + factors.moving([group]),
            rows,
            factors.moving([made]),
            channels * product(line.count for line in lines),
            vector,
            phases=factors.moving([line.phase for line in lines]),
            scalars={axis: size for line in lines for axis, size in line.scalars.items()},
            bounds=every(bounds),
            is_convolution=True,
        )
        return index, value, tiling

    def stencil(self) -> Array:
        """A multiply and an add for each tap, in float32."""
        shape = (self.groups, self.taken, *self.taps, self.made)
        weights = Array(
            shape,
            torch.float32,
            lambda read, i: self._filter(read, i[0], i[-1], i[1], i[2:-1]),
            name="filters",
            roles=("group", "channel", *self.tap_roles, "out_channel"),
            purpose=_FILTERS,
        )

        def element(read: Reader) -> factors.Element:
            image, group, made, lines = axes = self._axes()
            taken, places = new_axis(self.taken, "channel"), [line.source for line in lines]
            summed = factors.moving([taken, *(line.step for line in lines)])
            inside = _inside(places, self.x.shape[2:], self.moves)
            index = (image, group * self.taken + taken, *places)
            x = cast(factors.streamed(read, self.x, index, summed, inside), torch.float32)
            if not set(conjuncts(inside)) <= set(walk([x])):  # along a dimension of size 1
                x = where(inside, x, 0)
            taps = [line.tap for line in lines]
            if self.made == 1 and self.weight in read.buffers:  # It needs no turning round.
                weight = self._filter(read, group, made, taken, tuple(taps))
            else:
                (weight,) = factors.loads(read, [weights], (group, taken, *taps, made))
            return self._finished(read, dot("stencil", [x, weight], summed), axes, self.taken)

        return factors.product_for(self.node, element)

    def _padded(self, channels: Size, precision: str) -> Array:
        """The input with its margins, channels last, so that the loop needs no masks."""
        margins, sizes = list(map(_margins, self.moves)), self.x.shape[2:]
        lengths = [
            factors.named(self.graph, f"padded_size_{way}", size + sum(margin))
            for size, margin, way in zip(sizes, margins, self.ways, strict=True)
        ]

        def body(read: Reader, index: Index) -> Expr:
            image, group, *places, taken = index
            places = [place - margin[0] for place, margin in zip(places, margins, strict=True)]
            exists = _inside(places, sizes, self.moves) & (position(taken) < position(self.taken))
            value = read(self.x, (image, group * self.taken + taken, *places), when=exists)
            return where(exists, value, 0)

        shape = (self.x.shape[0], self.groups, *lengths, channels)
        roles = ("image", "group", *(f"pixel_{way}" for way in self.ways), "channel")
        precision = precision.replace("tf32x3", "exact")
        purpose = "a convolution's input with its margins, channels last"
        return factors.packed("padded", purpose, self.x.dtype, shape, body, precision, roles)[0]

    def gemm(self) -> Array:
        """Each pixel's taps and channels are one row of a matrix that is never built."""
        precision, vector = factors.precision_of(self.node, "conv"), factors.vector_of(self.x.dtype)
        # A filter of one tap reads each element once, so a copy of the input would not pay.
        is_direct = self.taken != 1 and all(
            (move.taps, move.stride, move.padding, move.output_padding) == (1, 1, 0, 0)
            for move in self.moves
        )
        vectors = factors.named(self.graph, "vectors", Div(self.taken + vector - 1, vector))
        channels = self.taken if is_direct else vector * vectors
        padded = self.x if is_direct else self._padded(channels, precision)
        weights = factors.packed(
            "filters",
            _FILTERS,
            self.weight.dtype,
            (self.groups, self.made, *self.taps, channels),
            lambda read, i: self._filter(read, i[0], i[1], i[-1], self._in_step_order(i[2:-1])),
            precision,
            ("group", "out_channel", *self.tap_roles, "channel"),
        )

        def element(read: Reader) -> factors.Element:
            image, group, made, lines = axes = self._axes()
            taken = new_axis(channels, "channel")
            summed = factors.moving([*(line.step for line in lines), taken])
            places = [x.source + _margins(m)[0] for x, m in zip(lines, self.moves, strict=True)]
            if is_direct:
                index = (image, group * self.taken + taken, *places)
                x = factors.streamed(read, padded, index, summed)
                x = apply("tf32", x) if precision == "tf32" else x
            else:
                (x,) = factors.loads(read, [padded], (image, group, *places, taken))
            taps = self._in_step_order(tuple(line.tap for line in lines))
            weight = factors.loads(read, weights, (group, made, *taps, taken))
            return self._finished(
                read,
                dot(precision, [x, *weight], summed),
                axes,
                channels,
                1 if is_direct else vector,
            )

        return factors.product_for(self.node, element)

    def _in_step_order(self, taps: Index) -> Index:
        """A packed filter lies as the loop reads it. This maps either way."""
        return tuple(
            move.taps - 1 - tap if move.transposed and move.stride == 1 else tap
            for move, tap in zip(self.moves, taps, strict=True)
        )


def lower_stencil(node: Node, arrays: Mapping[Value, Array], graph: Graph) -> Array:
    return _Convolution(node, arrays, graph).stencil()


def lower_gemm(node: Node, arrays: Mapping[Value, Array], graph: Graph) -> Array:
    return _Convolution(node, arrays, graph).gemm()
