"""What a reference must cost, however it is implemented."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch

from tritonize.compat.torch_modes import OpMode, op_name, operands
from tritonize.compat.torch_schemas import arrays_of, changed_arguments, named_arguments
from tritonize.graph import flops
from tritonize.graph.calls import Call
from tritonize.graph.footprint import Access, Axis, Buffer, Region, Step, footprint
from tritonize.graph.usage import Usage, usage_of
from tritonize.problem.tensors import tensors_in
from tritonize.records.roofline import Costs

_UNINITIALISED = flops.names(
    "empty empty_like empty_strided empty_permuted new_empty new_empty_strided"
)
_SOFTMAXES = flops.names("_softmax _safe_softmax _log_softmax")
_ALGEBRA: dict[str, Literal["sum", "linear", "product"]] = {
    **dict.fromkeys(flops.names("sum mean"), "sum"),
    **dict.fromkeys(flops.names("add sub rsub neg mul div clone _to_copy"), "linear"),
    **dict.fromkeys([*flops.FACTORS, *flops.CONVOLUTIONS], "product"),
}


def count_costs(function: Callable[..., Any], inputs: Sequence[Any]) -> Costs:
    """The least work that gives the results of `function(*inputs)`, which is called once.

    The call has its usual effects: it changes what it changes, and draws random numbers.
    """
    with _layers_op_by_op(), _Tracer() as tracer:
        result = function(*inputs)
    results = [region for tensor in tensors_in(result) for region in tracer.regions(tensor)]
    del result
    total = footprint(tracer.steps, results)
    return Costs(
        bytes_read=round(total.bytes_read),
        bytes_written=round(total.bytes_written),
        flops={unit: count for unit, count in sorted(total.flops.items()) if count},
        uncounted=sorted(total.uncounted),
    )


@contextlib.contextmanager
def _layers_op_by_op() -> Iterator[None]:
    """In evaluation a transformer layer would be one op, whose parts no mode can see."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


class _Tracer(OpMode):
    """Notes what each op reads and writes. It keeps no tensor alive."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self._buffers: weakref.WeakKeyDictionary[torch.UntypedStorage, Buffer] = (
            weakref.WeakKeyDictionary()
        )

    def regions(self, tensor: torch.Tensor) -> list[Region]:
        return [
            Region(
                self._buffer(array, outside=True),
                int(array.storage_offset()) * array.itemsize,
                array.itemsize,
                [_axis(array, dim) for dim in range(array.dim())],
            )
            for array in arrays_of(tensor)
            if array.numel()
        ]

    def handle(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if torch.is_inference_mode_enabled():  # there, composite ops arrive whole
            with self:
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = op(*args, **kwargs)
        name, results = op_name(op), operands(result)
        if name == "lift_fresh":  # a constant, from `torch.tensor`
            self._adopt(results, [])
        elif not op.is_view and torch.Tag.inplace_view not in op.tags:
            made = self._adopt(results, operands(args, kwargs))
            if name not in _UNINITIALISED:
                self._note(op, named_arguments(op, args, kwargs), results, made)
        return result

    def _buffer(self, array: torch.Tensor, outside: bool) -> Buffer:
        return self._buffers.setdefault(array.untyped_storage(), Buffer(outside))

    def _adopt(self, results: list[torch.Tensor], given: list[torch.Tensor]) -> list[torch.Tensor]:
        """The arrays among the results that are in new memory."""
        for tensor in given:
            for array in arrays_of(tensor):
                self._buffer(array, outside=True)
        arrays = [array for tensor in results for array in arrays_of(tensor)]
        made = [array for array in arrays if array.untyped_storage() not in self._buffers]
        for array in made:
            self._buffer(array, outside=False)
        return made

    def _note(
        self,
        op: Any,
        arguments: dict[str, Any],
        results: list[torch.Tensor],
        made: list[torch.Tensor],
    ) -> None:
        changed = changed_arguments(op)
        targets = operands([], {key: arguments[key] for key in changed})
        arguments = {key: item for key, item in arguments.items() if not changed.get(key)}
        pointwise = torch.Tag.pointwise in op.tags
        call = Call(op_name(op), arguments, results, "self" in changed, pointwise)
        escapes = torch.Tag.data_dependent_output in op.tags
        if not (made or targets or escapes):
            return
        if call.name == "cat" and results[0].layout == torch.strided:
            return self._note_pieces(call)

        usage, work = _assessed(call)
        writes = self._accesses(made, 1.0)
        writes += self._accesses(targets, usage.changes if call.in_place else 1.0)
        couples = _axis(results[0], call["dim"]) if call.name in _SOFTMAXES else None
        reads = self._reads(call, usage)
        self.steps.append(Step(call.name, reads, writes, work, escapes, couples, _algebra(call)))

    def _note_pieces(self, call: Call) -> None:
        """A concatenation is a copy for each piece, of which only some may be wanted."""
        start, dim = 0, call["dim"]
        for piece in call["tensors"]:
            if piece.numel():
                place = call.results[0].narrow(dim, start, piece.shape[dim])
                reads, writes = self._accesses([piece], 1.0), self._accesses([place], 1.0)
                self.steps.append(Step(call.name, reads, writes))
                start += piece.shape[dim]

    def _reads(self, call: Call, usage: Usage) -> list[Access]:
        reads = []
        for key, item in call.arguments.items():
            lines = None
            if key == "self" and usage.lines:
                lines = _axis(item, usage.lines[0]), usage.lines[1]
            if share := usage.reads.get(key, 1.0):
                tensors = operands([item])
                if call.name not in flops.FACTORS:  # a sparse operand's values may be enough
                    tensors = [array for tensor in tensors for array in arrays_of(tensor)[-1:]]
                reads += self._accesses(tensors, share, lines)
        return reads

    def _accesses(
        self, tensors: list[torch.Tensor], share: float, lines: tuple[Axis, float] | None = None
    ) -> list[Access]:
        return [Access(region, share, lines) for item in tensors for region in self.regions(item)]


def _assessed(call: Call) -> tuple[Usage, flops.Flops | None]:
    """A call that cannot be understood reads and changes nothing, which keeps the floor a floor."""
    nothing, given = Usage(dict.fromkeys(call.arguments, 0.0), changes=0.0), call.tensors.values()
    if not all(map(arrays_of, [*given, *call.results])):
        return nothing, None
    if not all(tensor.numel() for tensor in [*list(given)[:3], *call.results[:1]]):
        return nothing, {}
    try:
        return usage_of(call), flops.flops_of(call)
    except (LookupError, torch.OutOfMemoryError):  # an overload with other arguments; a full GPU
        return nothing, None


def _axis(tensor: torch.Tensor, dim: int) -> Axis:
    if not tensor.dim() or tensor.layout != torch.strided:
        return 1, 0
    return tensor.shape[dim], tensor.stride(dim) * tensor.itemsize


def _algebra(call: Call) -> Literal["sum", "linear", "product"] | None:
    """A factor counts as linear only if it is broadcast, as a scale is."""
    shapes = [tensor.shape for tensor in call.tensors.values()]
    if call.name in ("mul", "div") and len(set(shapes)) < len(shapes):
        return None
    return _ALGEBRA.get(call.name)
