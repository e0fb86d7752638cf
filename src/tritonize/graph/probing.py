"""The results of an op that PyTorch cannot run without data, found by running it on some.

A generated file checks each call's results against these sizes, so a bad guess raises.
"""

import contextlib
from typing import Any

import torch

from tritonize.compat import fake
from tritonize.compat.torch_schemas import changed_arguments, named_arguments
from tritonize.graph.nodes import leaves, map_leaves
from tritonize.graph.refusals import RefusalError
from tritonize.graph.symbols import Symbols


def probed_result(
    symbols: Symbols, op: fake.Op, args: tuple, kwargs: dict
) -> tuple[Any, list[torch.Tensor]]:
    """The result in fake tensors, and the operands whose memory it may show."""
    operands = [item for item in leaves([args, kwargs]) if torch.is_tensor(item)]
    named = named_arguments(op, args, kwargs)
    written = list(leaves([named[key] for key in changed_arguments(op)]))
    runs = []
    for turn in range(2):
        with contextlib.suppress(Exception):
            runs.append(_run(symbols, op, args, kwargs, turn))
    if runs and written and runs[0][1] is None:
        return None, []
    if not runs or not all(_is_plain(x) for _, results in runs for x in leaves(results)):
        raise RefusalError(
            f"what {op.name()} returns cannot be found without the real values",
            "Call it in the caller, and pass its result as an argument. For an op of your own, "
            "torch.library.register_fake says what it returns.",
        )
    is_fixed = all(symbol in symbols.unknown for symbol in symbols.examples)

    def described(index: int, result: torch.Tensor) -> torch.Tensor:
        for operand, real in zip(operands, runs[0][0], strict=True):
            if result is real and any(operand is x for x in written):
                return operand
        shapes = [list(leaves(results))[index].shape for _, results in runs]
        sizes = _borrowed(shapes, operands, [given for given, _ in runs])
        for found in list(zip(*shapes, strict=True))[len(sizes) :]:
            is_known = is_fixed and len(set(found)) == 1
            sizes.append(found[0] if is_known else symbols.world.unknown_size())
        order = sorted(range(result.ndim), key=result.stride().__getitem__, reverse=True)
        return symbols.world.dense(sizes, order, result.dtype, result.device)

    made = iter([described(k, result) for k, result in enumerate(leaves(runs[0][1]))])
    shown = [
        operand
        for given, results in runs
        for operand, real in zip(operands, given, strict=True)
        if any(fake.shares_storage(real, result) for result in leaves(results))
    ]
    return map_leaves(runs[0][1], lambda _: next(made)), shown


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
            guesses = dict.fromkeys(symbols.unknown_in(item), 1 + turn)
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
    return torch.is_tensor(result) and result.layout == torch.strided and not result.is_quantized
