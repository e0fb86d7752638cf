"""Follow the weights of a product back through a softmax, masks and scales, to `q @ k.T`."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from tritonize.compiler.library.contractions import Turned, readings
from tritonize.compiler.library.triangles import CASTS, kind_of, sides_of
from tritonize.graph.nodes import Node, Value
from tritonize.graph.sizes import Size, same


@dataclass
class Attention:
    """`result = softmax(q @ k.T * prod(factors) / prod(divisors)) @ v`."""

    q: Turned
    k: Turned
    v: Turned
    result: Turned
    factors: list[Size] = field(default_factory=list)
    divisors: list[Size] = field(default_factory=list)
    reach: Size | None = None
    """Query i sees the keys before `i + reach`."""
    adds_mask: bool = False
    is_grouped: bool = False
    inner: list[Node] = field(default_factory=list)
    """The nodes whose results the kernel never stores."""


def attentions_ending_in(node: Node, makers: Mapping[Value, Node]) -> Iterator[Attention]:
    for weights, v, result in readings(node):
        found = Attention(weights, weights, v, result)
        if weights.is_plain and _follow(weights.value, found, makers):
            yield found


def _follow(value: Value, found: Attention, makers: Mapping[Value, Node]) -> bool:
    """Fill in `found`. The kernel works in float32, and rounds the weights to the type of v."""
    is_weights = True
    while (node := makers.get(value)) and value.dtype in (found.v.value.dtype, torch.float32):
        found.inner.append(node)
        kind, source = kind_of(node), node.args.get("self")
        if kind == "softmax" and is_weights:
            if node.args["dim"] not in (-1, len(value.shape) - 1):
                return False
            is_weights = False
        elif kind not in CASTS:
            if is_weights:
                return False
            for q, keys, scores in readings(node):
                if scores.is_plain:
                    found.q, found.k = q, keys.transposed
                    return True
            source = unscaled(node, found, makers) or _unmasked(node, found, makers)
        if not isinstance(source, Value) or not alike(source.shape, value.shape):
            return False
        value = source
    return False


def alike(a: tuple[Size, ...], b: tuple[Size, ...]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def unscaled(node: Node, found: Attention, makers: Mapping[Value, Node]) -> Value | None:
    """What `node` multiplies or divides by a number, which is noted in `found`."""
    if node.name not in ("mul.Tensor", "mul.Scalar", "div.Tensor", "div.Scalar"):
        return None
    pair, is_product = (node.args["self"], node.args["other"]), kind_of(node) == "mul"
    for source, other in (pair, pair[::-1]) if is_product else (pair,):
        number = _number(other, makers)
        if number is not None and isinstance(source, Value):
            (found.factors if is_product else found.divisors).append(number)
            return source
    return None


def _number(item: Any, makers: Mapping[Value, Node]) -> Size | None:
    """A finite real number, also where it is spelled `torch.tensor(size).sqrt()`."""
    if isinstance(item, int | float):
        return sympy.sympify(item * 1) if math.isfinite(item) else None
    if not isinstance(item, Value):
        return item if isinstance(item, sympy.Expr) else None
    node = makers.get(item)
    if node is None or item.shape or item.dtype not in (torch.float32, torch.float64, torch.int64):
        return None
    if node.name == "constant":
        return _number(node.args["values"], makers)
    if item.dtype.is_floating_point and kind_of(node) in ("sqrt", *CASTS):
        number = _number(node.args["self"], makers)
        if number is not None and number.is_positive:
            return sympy.Float(math.sqrt(number)) if node.name == "sqrt" else number
    return None


def _unmasked(node: Node, found: Attention, makers: Mapping[Value, Node]) -> Any:
    """The scores that `node` sets to -inf beyond a diagonal, which is noted in `found`.

    A large finite number will not do for -inf: the scores may be lower still.
    """
    kind, args, shape = kind_of(node), node.args, node.results[0].shape
    # The scores; the mask, with its values where a key is seen and hidden; what is filled in.
    ways: list[tuple[Any, Any, tuple[float, float], Any]] = []
    if kind == "masked_fill":
        ways = [(args["self"], args["mask"], (0, 1), args["value"])]
    elif kind == "where" and "other" in args:
        ways = [(args["self"], args["condition"], (1, 0), args["other"])]
        ways += [(args["other"], args["condition"], (0, 1), args["self"])]
    elif kind == "add" and args["alpha"] == 1:
        pair = args["self"], args["other"]
        ways = [(scores, mask, (0, -math.inf), -math.inf) for scores, mask in (pair, pair[::-1])]
    for scores, mask, wanted, filling in ways:
        sides, filled = sides_of(mask, shape, makers), sides_of(filling, shape, makers)
        if sides and sides[:2] == wanted and filled == (-math.inf, -math.inf, None):
            found.reach = sides[2] if found.reach is None else sympy.Min(found.reach, sides[2])
            found.adds_mask |= kind == "add"
            return scores
    return None
