"""The results of an op that PyTorch cannot run without data, found by running it on some.

A generated file checks each call's results against these sizes, so a bad guess raises.
"""

import contextlib
from typing import Any

import torch

from tritonize.compat import fake
from tritonize.graph.nodes import leaves, map_leaves
from tritonize.graph.refusals import RefusalError
from tritonize.graph.symbols import Symbols


def probed_result(symbols: Symbols, op: fake.Op, args: tuple, kwargs: dict) -> Any:
    """New fake tensors; or an operand, where the op returns that."""
    operands = [item for item in leaves([args, kwargs]) if torch.is_tensor(item)]
    runs = []
    for turn in range(2):
        with contextlib.suppress(Exception):
            runs.append(_run(symbols, op, args, kwargs, turn))
    if not runs or not all(map(_is_plain, leaves(runs[0][1]))):
        raise RefusalError(
            f"what {op.name()} returns cannot be found without the real values",
            "Call it in the caller, and pass its result as an argument. For an op of your own, "
            "torch.library.register_fake says what it returns.",
        )
    is_fixed = all(symbol in symbols.unknown for symbol in symbols.examples)

    def described(index: int, result: Any) -> Any:
        for operand, real in zip(operands, runs[0][0], strict=True):
            if result is real and op.is_view is False:
                return operand
        shapes = [list(leaves(results))[index].shape for _, results in runs]
        sizes = _borrowed(shapes, operands, [given for given, _ in runs])
        for found in list(zip(*shapes, strict=True))[len(sizes) :]:
            is_known = is_fixed and len(set(found)) == 1
            sizes.append(found[0] if is_known else symbols.world.unknown_size())
        return symbols.world.contiguous(sizes, result.dtype, result.device)

    numbered = enumerate(leaves(runs[0][1]))
    made = iter([None if result is None else described(k, result) for k, result in numbered])
    return map_leaves(runs[0][1], lambda _: next(made))


def _borrowed(shapes: list[torch.Size], operands: list[Any], given: list[list[Any]]) -> list[Any]:
    """The sizes of the first operand with whose whole shape the result's begins in every run."""
    for operand, *reals in zip(operands, *given, strict=True):
        pairs = zip(shapes, reals, strict=True)
        if operand.ndim and all(shape[: operand.ndim] == real.shape for shape, real in pairs):
            return list(operand.shape)
    return []


def _run(symbols: Symbols, op: fake.Op, args: tuple, kwargs: dict, turn: int) -> tuple[list, Any]:
    """The operands and the result. What depends on values differs from one turn to the next."""
    generator = torch.Generator().manual_seed(turn)

    def real(item: Any) -> Any:
        if isinstance(item, fake.SYMBOLIC):
            guesses = dict.fromkeys(symbols.of(item).free_symbols & symbols.unknown, 1 + turn)
            return symbols.traced(symbols.of(item).subs(guesses))
        if not torch.is_tensor(item):
            return item
        shape = [real(size) for size in item.shape]
        if item.is_floating_point() or item.is_complex():
            return torch.rand(shape, generator=generator, device="cpu").to(item.device, item.dtype)
        return torch.full(shape, turn, dtype=item.dtype, device=item.device)

    with fake.for_real():
        args, kwargs = map_leaves([args, kwargs], real)
        return [x for x in leaves([args, kwargs]) if torch.is_tensor(x)], op(*args, **kwargs)


def _is_plain(result: Any) -> bool:
    is_dense = torch.is_tensor(result) and result.layout == torch.strided
    return result is None or (is_dense and not result.is_quantized)
