"""What the sizes of an op's arguments must obey, for the ops that will not be left to PyTorch.

PyTorch's own guards say far more than is needed, since they also follow its choice of strides.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import sympy

from tritonize.graph import lookups
from tritonize.graph.nodes import Node, Value, leaves
from tritonize.graph.sizes import Mod, Size
from tritonize.graph.symbols import Symbols
from tritonize.graph.views import require_broadcast


def require_preconditions(symbols: Symbols, node: Node) -> None:
    rule = _RULES.get(node.name) or _RULES.get(node.name.partition(".")[0], _broadcast)
    node = _without_resized(symbols, node)
    rule(symbols, node)
    _keep_ones(symbols, node)


def _without_resized(symbols: Symbols, node: Node) -> Node:
    """PyTorch resizes an `out=` tensor that does not fit, so its old sizes say nothing."""
    resized = {
        name
        for name, new in zip(node.written, node.results, strict=False)
        if isinstance(old := node.args[name], Value) and symbols.differ(old.shape, new.shape)
    }
    return dataclasses.replace(node, args={k: x for k, x in node.args.items() if k not in resized})


def _keep_ones(symbols: Symbols, node: Node) -> None:
    """PyTorch's shapes may lose or misplace a computed size that is 1 in the example.

    One that depends on data has no example.
    """
    for source, result in itertools.product(_tensors(node.args), _tensors(node.results)):
        for size in (x for x in source.shape if not x.free_symbols & symbols.unknown):
            if size not in result.shape and size != 1 and symbols.traced(size) == 1:
                symbols.require_equal(size, sympy.S.One)


def _tensors(args: Any) -> list[Value]:
    return [leaf for leaf in leaves(args) if isinstance(leaf, Value)]


def _broadcast(symbols: Symbols, node: Node) -> None:
    if len(tensors := _tensors(node.args)) > 1:
        for tensor in tensors:
            require_broadcast(symbols, tensor.shape, node.results[0].shape)


def _cat(symbols: Symbols, node: Node) -> None:
    shape = node.results[0].shape
    for tensor in node.args["tensors"]:
        for dim, size in enumerate(tensor.shape):
            if len(tensor.shape) != len(shape):
                symbols.require_equal(size, sympy.S.Zero)
            elif dim != node.args["dim"] % len(shape):
                symbols.require_equal(size, shape[dim])


def _stack(symbols: Symbols, node: Node) -> None:
    first, *others = node.args["tensors"]
    for tensor in others:
        for size, other in zip(tensor.shape, first.shape, strict=True):
            symbols.require_equal(size, other)
    count = node.results[0].shape[node.args["dim"]]
    symbols.require_equal(count, sympy.Integer(1 + len(others)))


def _normalized(symbols: Symbols, node: Node) -> None:
    wanted = node.args["normalized_shape"]
    for tensor in _tensors(node.args):
        for size, other in zip(tensor.shape[-len(wanted) :], wanted, strict=True):
            symbols.require_equal(size, sympy.sympify(other))


def _per_channel(symbols: Symbols, node: Node) -> None:
    source, *others = _tensors(node.args)
    for tensor in others:
        symbols.require_equal(tensor.shape[0], source.shape[1])
    if "num_groups" in node.args:
        symbols.require_equal(Mod(source.shape[1], node.args["num_groups"]), sympy.S.Zero)


def _pad(symbols: Symbols, node: Node) -> None:
    shape, mode = node.args["self"].shape, node.args.get("mode", "constant")
    for k, width in enumerate(map(sympy.sympify, node.args["pad"])):
        size = shape[-1 - k // 2]
        symbols.require(node.results[0].shape[-1 - k // 2] >= 0)
        if mode != "constant" or width.is_negative:
            symbols.require(size >= {"reflect": width + 1, "replicate": 1}.get(mode, abs(width)))


def _not_empty(symbols: Symbols, node: Node) -> None:
    shape, dims = node.args["self"].shape, node.args.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(len(shape))
    for dim in dims if shape else []:
        symbols.require(shape[dim] >= 1)


def _masked(symbols: Symbols, node: Node) -> None:
    masks = node.args["indices"]
    if len(masks) == 1 and not masks[0].dtype.is_floating_point and masks[0].dtype.itemsize == 1:
        for size, other in zip(masks[0].shape, node.args["self"].shape, strict=False):
            symbols.require_equal(size, other)
        if all(symbols.traced(size) == 1 for size in node.args["values"].shape):
            for size in node.args["values"].shape:
                symbols.require_equal(size, sympy.S.One)


def _loss(symbols: Symbols, node: Node) -> None:
    """The operands broadcast with each other, and the result may be a scalar."""
    shapes = [tensor.shape for tensor in _tensors(node.args)]
    common = []
    for dim in range(-max(map(len, shapes)), 0):
        sizes = [shape[dim] for shape in shapes if len(shape) >= -dim]
        common.append(max(sizes, key=lambda size: (symbols.traced(size) != 1, size != 1)))
    for shape in shapes:
        require_broadcast(symbols, shape, tuple(common))


def _halved(symbols: Symbols, node: Node) -> None:
    symbols.require_equal(Mod(node.args["self"].shape[node.args["dim"]], 2), sympy.S.Zero)


def _sizes_exist(symbols: Symbols, node: Node) -> None:
    for size in node.results[0].shape:
        symbols.require(size >= 0)


_RULES: dict[str, Callable[[Symbols, Node], None]] = {
    **dict.fromkeys(["to", "type_as"], lambda symbols, node: None),
    **dict.fromkeys(["layer_norm", "rms_norm"], _normalized),
    **dict.fromkeys(["group_norm", "instance_norm", "batch_norm"], _per_channel),
    **dict.fromkeys(["pad", "constant_pad_nd"], _pad),
    **dict.fromkeys(["max", "min", "amax", "amin", "aminmax", "argmax", "argmin"], _not_empty),
    **dict.fromkeys(["max.other", "min.other"], _broadcast),
    **dict.fromkeys(["zeros", "ones", "full", "empty", "rand", "randn", "arange"], _sizes_exist),
    **dict.fromkeys(["mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss"], _loss),
    **dict.fromkeys(["binary_cross_entropy", "binary_cross_entropy_with_logits"], _loss),
    "glu": _halved,
    "cat": _cat,
    "stack": _stack,
    "index_put": _masked,
    **lookups.RULES,
}


def require_for_autograd(symbols: Symbols, node: Node) -> None:
    """Autograd's formulas take no empty attention, and divide by sizes on the host."""
    sizes = set[Size]()
    if node.name.startswith("_scaled_dot_product"):
        sizes = {*node.args["query"].shape, *node.args["key"].shape}
    elif isinstance(scale := node.args.get("other"), sympy.Basic):
        divisors = [x.args[1] for x in scale.atoms(sympy.Function) if x.func.__name__ == "TrueDiv"]
        products = (x for x in divisors if not x.has(sympy.Add))
        # Such as a variance's count, less its correction.
        for count in sorted((x for x in divisors if x.has(sympy.Add)), key=str):
            if any(size.is_nonnegative for size in count.free_symbols - symbols.unknown):
                whole = count.replace(lambda x: x.func.__name__ == "float", lambda x: x.args[0])
                correction, total = sympy.nsimplify(whole).as_coeff_Add()
                symbols.require(sympy.Ne(total, -correction))
        sizes = {size for x in products for size in x.free_symbols if size.is_nonnegative}
    for size in sorted(sizes - symbols.unknown, key=str):
        symbols.require(size > 0)
