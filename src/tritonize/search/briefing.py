"""Describe a problem, and count what a candidate leaves to PyTorch. Both run in a worker."""

import collections
import contextlib
import inspect
import linecache
import textwrap
from collections.abc import Iterator
from typing import Any

import torch
import triton

from tritonize.compat.torch_modes import operands
from tritonize.compat.torch_tensors import stored_elements
from tritonize.compat.triton_autotune import configured
from tritonize.graph.costs import count_costs
from tritonize.launches.record import record_launches
from tritonize.measure.ceilings import ceilings
from tritonize.problem.carried import carried_source
from tritonize.problem.definitions import closure, joined, statements
from tritonize.problem.gradients import one_call
from tritonize.problem.live_source import live_definition
from tritonize.problem.load import Problem, load_problem
from tritonize.problem.spec import CandidateSpec, ProblemSpec
from tritonize.problem.tensors import tensors_in
from tritonize.records.generated import Brief
from tritonize.records.roofline import Costs
from tritonize.runtime.launcher import gpu_names
from tritonize.verify.absent import stand_in_gpu
from tritonize.verify.calls import Call, argument_names, spelled
from tritonize.verify.candidates import Loaded
from tritonize.verify.guards import Guards, Watch
from tritonize.verify.trees import named_leaves

_MOST_LINES = 60
_LARGEST_ON_CPU = 1 << 26


class _Tally(Watch):
    """The ops that the checker lists, with the elements of each call's largest tensor summed."""

    def __init__(self) -> None:
        super().__init__(_NoGuards())
        self.elements: collections.Counter[str] = collections.Counter()
        self.largest = 0

    def handle(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        self.ops.clear()
        result = super().handle(op, args, kwargs)
        for name in self.ops:
            size = max(map(stored_elements, [*operands(args, kwargs), *operands(result)]))
            self.elements[name] += size
            self.largest = max(self.largest, size)
        return result


class _NoGuards(Guards):
    def allocated(self, tensor: torch.Tensor, keep: bool) -> torch.Tensor:
        return tensor


def _devices(problem: Problem) -> list[str]:
    """Where to try a call. A reference may need values, and a meta sparse tensor has no entries."""
    tensors = tensors_in((problem.reference("meta"), problem.example))
    small = sum(x.numel() for x in tensors) <= _LARGEST_ON_CPU
    real = ["cpu"] if small else ["cuda"] * torch.cuda.is_available()
    sparse = any(x.layout != torch.strided for x in tensors)
    return [*real, "meta"] if sparse else ["meta", *real]


def brief(spec: ProblemSpec) -> Brief:
    problem = load_problem(spec)
    carried, reference = carried_source(problem), problem.reference("meta")
    standalone = joined([*carried.imports, carried.model, carried.inputs])
    tally, costs = _Tally(), None

    def count(device: str) -> Costs:
        nonlocal tally
        function, inputs = problem.reference(device), problem.inputs(device, 0)
        call = one_call(problem.settings, function, inputs)
        with problem.running(device), torch.no_grad():
            if problem.settings.backward:
                call()  # It makes the results' gradients, which are no part of the work.
            with _Tally() as tally:
                call()
            return count_costs(call, ())

    for device in _devices(problem):
        with contextlib.suppress(Exception):
            costs = count(device)
            break
    torch.cuda.empty_cache()
    return Brief(
        name="ModelNew" if problem.is_module else problem.name,
        reference=_source(problem, standalone),
        carried=standalone,
        base=carried.base,
        live_module=isinstance(problem.target, torch.nn.Module),
        inputs=_inputs(problem, reference),
        modes=list(_modes(problem, reference)),
        ops=dict(tally.elements),
        largest=tally.largest,
        costs=costs,
        versions={"torch": str(torch.__version__), "triton": triton.__version__},
        architecture=gpu_names(torch.device("cuda"))[1] if torch.cuda.is_available() else None,
        backward=problem.settings.backward,
    )


def left_to_pytorch(spec: ProblemSpec, candidate: CandidateSpec) -> dict[str, int]:
    """As `Brief.ops`, at the example's size. Without a GPU, up to where it needs values."""
    problem, tally = load_problem(spec), _Tally()

    def call(device: str) -> None:
        function = Loaded(candidate, problem).built(problem.reference(device), device)
        inputs = problem.example if device == "meta" else problem.inputs(device, 0)
        with configured(0), stand_in_gpu(), problem.running(device), torch.no_grad(), tally:
            one_call(problem.settings, function, inputs)()

    with contextlib.suppress(Exception):
        if torch.cuda.is_available():
            call("cuda")
        else:
            record_launches(lambda: call(_devices(problem)[0]))
    torch.cuda.empty_cache()
    return dict(tally.elements)


def store_ceilings() -> None:
    """A confined worker can read them, but would have to measure them again each time."""
    ceilings(torch.device("cuda"))


def _source(problem: Problem, standalone: str) -> str:
    """The rest of the user's file is none of a provider's business."""
    if problem.spec.path is None:
        if problem.is_module:
            instance = textwrap.indent(f"The instance: {problem.target!r}", "# ")
            return f"{standalone}\n{instance}\n"
        function = inspect.unwrap(problem.target)
        return live_definition(function) if inspect.isfunction(function) else ""
    whole = statements("".join(linecache.getlines(str(problem.spec.path.absolute()))))
    stated = {"get_inputs"} if problem.spec.inputs else set()
    roots = {problem.name, "get_inputs", "get_init_inputs", "make_inputs"}
    needed = closure(whole, roots, stated)
    used = roots.union(*(statement.uses for statement in needed))
    return joined(s.text for s in whole if s in needed or (s.is_import and s.defines & used))


def _inputs(problem: Problem, reference: Any) -> list[str]:
    pairs = [
        pair
        for name, argument in zip(argument_names(problem), problem.example, strict=True)
        for pair in named_leaves(argument, name)
    ]
    if isinstance(reference, torch.nn.Module):
        pairs += [(f"self.{name}", value) for name, value in reference.state_dict().items()]
    lines = [f"{name}: {_described(value)}" for name, value in pairs]
    names = argument_names(problem)
    lines += [f"{low} <= {names[k]} < {high}" for k, (low, high) in problem.ranges.items()]
    more = len(lines) - _MOST_LINES
    return lines[:_MOST_LINES] + [f"and {more} more"] * (more > 0)


def _described(value: object) -> str:
    if not isinstance(value, torch.Tensor):
        plain = value is None or isinstance(value, int | float | str | torch.dtype)
        return repr(value) if plain else f"a {type(value).__name__}"
    layout = f"strides {value.stride()}" if value.layout == torch.strided else str(value.layout)
    return f"{spelled(value.dtype, value.shape)}, {layout}"


def _modes(problem: Problem, reference: Any) -> Iterator[str]:
    settings = problem.settings
    yield "TF32 is allowed in matmuls." if settings.tf32 else "TF32 is not allowed in matmuls."
    if settings.autocast:
        yield f"Both sides run under autocast to {settings.autocast}, which kernels do not obey."
    if isinstance(reference, torch.nn.Module):
        yield f"The module is in {'training' if reference.training else 'eval'} mode."
        if settings.backward:
            yield "It is checked in both train() and eval(), running statistics included."
    if settings.backward:
        inputs = Call(reference, problem.example, argument_names(problem)).inputs()
        wanted = [name for name, tensor in inputs.items() if tensor.requires_grad]
        yield f"Forward and backward are timed together. Gradients must reach {', '.join(wanted)}."
