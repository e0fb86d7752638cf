"""Turn complex arithmetic into real arithmetic on two parts, which the compiler can fuse.

A value is taken apart, or put together, only when something asks for it in that form.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
import torch

from tritonize.compat.fake import keyword_names
from tritonize.compiler.library.editing import operands, value_like, visible
from tritonize.graph.nodes import Graph, Node, Value, View, map_leaves

ALIASES = {
    "real",
    "imag",
    "view_as_real",
    "view_as_complex",
    "conj",
    "_conj",
    "as_pairs",
    "as_complex",
}
"""These only view memory. The last two are the rewrite's own."""


class Pair(NamedTuple):
    """Each part is a Value or a number. `imag` is None for what is known to be real."""

    real: Any
    imag: Any


def only_rotates(graph: Graph) -> bool:
    """Whether its complex numbers are only made, viewed and multiplied, as in a rotary embedding.

    In other ops PyTorch passes a NaN from one part to the other. A transform does so anyway.
    """
    for node in graph.nodes:
        kinds = {
            x.dtype.is_complex for x in [*operands(node), *node.results] if isinstance(x, Value)
        }
        is_product = node.name == "mul.Tensor" and kinds == {True} and len([*operands(node)]) == 2
        if True in kinds and not (
            is_product or node.name in {*ALIASES, "view", "polar", "complex"}
        ):
            return False
    return True


def split_complex(graph: Graph) -> None:
    splitter = _Splitter(graph)
    for node in graph.nodes:
        splitter.add(node)
    for value in visible(graph):
        splitter.make_whole(value)
    graph.nodes[:] = splitter.nodes


class _Splitter:
    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = []
        self.inputs = {item.value for item in graph.inputs}
        self.shown = set(visible(graph))
        for node in reversed(graph.nodes):
            if (node.name == "view" or node.name in ALIASES) and node.results[0] in self.shown:
                self.shown.add(node.args["self"])
        self.pairs: dict[Value, Pair] = {}
        self.unjoined: set[Value] = set()
        self.views: dict[Value, Node] = {}
        """Complex views, which go to the tensor or to its parts as they are used."""
        self.result: Any = None
        """Of the node that is being rewritten."""

    def add(self, node: Node) -> None:
        values = [x for x in [*operands(node), *node.results] if isinstance(x, Value)]
        rule = _RULES.get(node.name) or _RULES.get(node.name.partition(".")[0])
        if not any(x.dtype.is_complex for x in values):
            self.nodes.append(node)
        elif any(x.dtype in (torch.float64, torch.complex128, torch.complex32) for x in values):
            self._keep(node)
        elif node.name == "view" and node.args["view"].kind != "view":
            self.views[node.results[0]] = node
            self.unjoined.add(node.results[0])
        elif rule is None or "out" in node.args or self._must_alias(node):
            self._keep(node)
        else:
            self._rewrite(node, rule)

    def _must_alias(self, node: Node) -> bool:
        is_shown = node.name in ALIASES and node.results[0] in self.shown
        return is_shown and (not node.name.endswith("conj") or node.args["self"] in self.inputs)

    def _keep(self, node: Node) -> None:
        for operand in operands(node):
            self.make_whole(operand)
        self.nodes.append(node)

    def _rewrite(self, node: Node, rule: Callable[..., Any]) -> None:
        (result,) = node.results
        self.result = result
        outcome = rule(self, node)
        if outcome is None:
            self._keep(node)
        elif isinstance(outcome, Pair):
            self.pairs[result] = Pair(*(self._filled(part, result) for part in outcome))
            self.unjoined.add(result)
            for part, word in zip(self.pairs[result], Pair._fields, strict=True):
                part.name = part.name or (result.name and f"{result.name}_{word}")
        else:
            self.nodes.append(Node("to", {"self": outcome}, [result]))

    def _filled(self, part: Any, whole: Value) -> Value:
        """`part` as float32 of the whole's shape."""
        if isinstance(part, Value) and (part.shape, part.dtype) == (whole.shape, torch.float32):
            return part
        filled = value_like(whole, dtype=torch.float32)
        self.nodes.append(Node("fill", {"self": None, "value": part or 0}, [filled]))
        return filled

    def op(self, name: str, *args: Any, shape: tuple[Any, ...] | None = None) -> Value:
        """A real op, of the shape of the result at hand unless another is given."""
        result = value_like(self.result, shape, torch.float32)
        self.nodes.append(Node(name, {str(k): arg for k, arg in enumerate(args)}, [result]))
        return result

    def _viewed(self, base: Value, view: View, like: Value) -> Value:
        result = dataclasses.replace(like, dtype=torch.float32, name=None)
        self.nodes.append(Node("view", {"self": base, "view": view}, [result]))
        return result

    def unstacked(self, both: Value, like: Value) -> Pair:
        views = (View("select", (len(like.shape), sympy.Integer(k))) for k in range(2))
        return Pair(*(self._viewed(both, view, like) for view in views))

    def pair(self, item: Any) -> Pair:
        if isinstance(item, complex):
            return Pair(item.real, item.imag)
        if not (isinstance(item, Value) and item.dtype.is_complex):
            return Pair(item, None)
        if item not in self.pairs:
            if item in self.views:
                base, view = self.views[item].args.values()
                self.pairs[item] = Pair(*(self._viewed(x, view, item) for x in self.pair(base)))
            else:
                both = _stacked_like(item)
                self.nodes.append(Node("as_pairs", {"self": item}, [both]))
                self.pairs[item] = self.unstacked(both, item)
        return self.pairs[item]

    def make_whole(self, value: Value) -> None:
        if value not in self.unjoined:
            return
        self.unjoined.remove(value)
        if value in self.views:
            self._keep(self.views[value])
            return
        both = _stacked_like(value)
        self.nodes.append(Node("stack", {"tensors": list(self.pairs[value]), "dim": -1}, [both]))
        self.nodes.append(Node("as_complex", {"self": both}, [value]))

    def each(self, node: Node, real_args: Any, imag_args: Any) -> Pair:
        """The node's own op, once on each part."""
        parts = [dataclasses.replace(node.results[0], dtype=torch.float32, name=None) for _ in "ri"]
        for args, part in zip((real_args, imag_args), parts, strict=True):
            self.nodes.append(dataclasses.replace(node, args=args, results=[part]))
        return Pair(*parts)

    def positional(self, node: Node) -> list[Pair]:
        keywords = keyword_names(node.op) if node.op else set()
        return [self.pair(item) for name, item in node.args.items() if name not in keywords]

    def times(self, a: Any, b: Any) -> Any:
        return None if a is None or b is None else self.op("mul", a, b)

    def plus(self, a: Any, b: Any, name: str = "add") -> Any:
        if b is None or (a is None and name == "add"):
            return b if a is None else a
        return self.op("neg", b) if a is None else self.op(name, a, b)

    def product(self, a: Pair, b: Pair) -> Pair:
        real = self.plus(self.times(a.real, b.real), self.times(a.imag, b.imag), "sub")
        return Pair(real, self.plus(self.times(a.real, b.imag), self.times(a.imag, b.real)))

    def polar(self, length: Any, angle: Any) -> Pair:
        return Pair(*(self.times(length, self.op(name, angle)) for name in ("cos", "sin")))


def _stacked_like(value: Value) -> Value:
    name, order = value.name and f"{value.name}_pairs", (*value.order, len(value.shape))
    return Value((*value.shape, sympy.Integer(2)), torch.float32, order, name, value.origin)


def _sum(name: str, swapped: bool = False) -> Callable[[_Splitter, Node], Pair]:
    def rule(s: _Splitter, node: Node) -> Pair:
        a, b = (s.pair(node.args[key]) for key in ("self", "other")[:: -1 if swapped else 1])
        if node.args["alpha"] != 1:
            b = s.product(b, s.pair(node.args["alpha"]))
        return Pair(s.plus(a.real, b.real, name), s.plus(a.imag, b.imag, name))

    return rule


def _quotient(s: _Splitter, node: Node) -> Pair:
    a, b = s.positional(node)
    if b.imag is not None:  # Through the unit vector, since the squared length may overflow.
        length = s.op("hypot", *b)
        a = s.product(
            a, Pair(s.op("div", b.real, length), s.op("neg", s.op("div", b.imag, length)))
        )
        b = Pair(length, None)
    return Pair(s.op("div", a.real, b.real), s.op("div", a.imag, b.real))


def _converted(s: _Splitter, node: Node) -> Any:
    source = s.pair(node.args["self"])
    return source if node.results[0].dtype.is_complex else None


def _linear(*keys: str) -> Callable[[_Splitter, Node], Pair | None]:
    """For an op that treats both parts alike. `keys` are its arguments that have parts."""

    def rule(s: _Splitter, node: Node) -> Pair | None:
        if not node.results[0].dtype.is_complex or node.args.get("dtype"):
            return None

        def part(item: Any, k: int) -> Any:
            found = s.pair(item)[k]
            if found is None and isinstance(item, Value):
                return s.op("fill", None, 0, shape=item.shape)
            return 0 if found is None and item is not None else found

        given = {key: item for key, item in node.args.items() if key in keys}
        real, imag = (node.args | map_leaves(given, functools.partial(part, k=k)) for k in range(2))
        return s.each(node, real, imag)

    return rule


def _unary(formula: Callable[[_Splitter, Pair], Any]) -> Callable[[_Splitter, Node], Any]:
    return lambda s, node: formula(s, s.pair(node.args["self"]))


def _conjugate(s: _Splitter, node: Node) -> Pair:
    z = s.pair(node.args["self"])
    return Pair(z.real, s.op("neg", z.imag))


def _zeros(s: _Splitter, node: Node) -> Pair | None:
    return Pair(0, 0) if node.results[0].dtype.is_complex else None


def _constant(s: _Splitter, node: Node) -> Pair:
    real, imag = (map_leaves(node.args, operator.attrgetter(part)) for part in Pair._fields)
    return s.each(node, real, imag)


_RULES: dict[str, Callable[[_Splitter, Node], Any]] = {
    "real": _unary(lambda s, z: z.real),
    "imag": _unary(lambda s, z: z.imag),
    "abs": _unary(lambda s, z: s.op("hypot", *z)),
    "angle": _unary(lambda s, z: s.op("atan2", z.imag, z.real)),
    "exp": _unary(lambda s, z: s.polar(s.op("exp", z.real), z.imag)),
    "square": _unary(lambda s, z: s.product(z, z)),
    "view_as_real": _unary(lambda s, z: s.op("stack", list(z), -1)),
    "view_as_complex": lambda s, node: s.unstacked(node.args["self"], node.results[0]),
    **dict.fromkeys(["conj", "_conj", "conj_physical", "_conj_physical"], _conjugate),
    **dict.fromkeys(["to", "_to_copy", "type_as", "clone", "lift_fresh_copy"], _converted),
    "complex": lambda s, node: Pair(node.args["real"], node.args["imag"]),
    "polar": lambda s, node: s.polar(node.args["abs"], node.args["angle"]),
    "add": _sum("add"),
    "sub": _sum("sub"),
    "rsub": _sum("sub", swapped=True),
    "mul": lambda s, node: s.product(*s.positional(node)),
    **dict.fromkeys(["div.Tensor", "div.Scalar"], _quotient),
    **dict.fromkeys(["neg", "sum", "mean", "roll", "flip", "repeat"], _linear("self")),
    **dict.fromkeys(["pad", "constant_pad_nd", "masked_fill", "fill"], _linear("self", "value")),
    **dict.fromkeys(["cat", "stack"], _linear("tensors")),
    **dict.fromkeys(["zeros", "zeros_like", "new_zeros", "zero"], _zeros),
    "constant": _constant,
    "where": _linear("self", "other"),
    "copy": _linear("self", "src"),
    "update": _linear("self", "part"),
}
