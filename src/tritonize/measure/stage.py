"""Make a problem's contenders ready to time: the same inputs, the same modes, all warmed up."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tritonize.compat.torch_tensors import version
from tritonize.compat.torch_timing import placing_backend
from tritonize.errors import InputError
from tritonize.measure import OUT_OF_MEMORY
from tritonize.measure.timer import Thunk, synchronize
from tritonize.measure.training import Training
from tritonize.problem.devices import running
from tritonize.problem.errors import user_error
from tritonize.problem.load import Problem
from tritonize.problem.pickling import is_dense
from tritonize.problem.tensors import copied, tensors_in
from tritonize.verify.candidates import Loaded
from tritonize.verify.trial import Candidate

_LONGEST_GAP = 200


@dataclass(frozen=True)
class Entry:
    """A contender that has been called once."""

    function: Callable[..., Any]
    thunk: Thunk
    """The function, on the stage's inputs."""
    first_call_seconds: float


@dataclass(frozen=True)
class Gap:
    """Why a contender cannot be timed."""

    reason: str


class Stage:
    """A problem's inputs on a device, and its reference, warmed up as `eager`."""

    def __init__(self, problem: Problem, device: str = "cuda", seed: int = 0) -> None:
        self.problem, self.device, self.seed = problem, torch.device(device), seed
        self.redirected = self.device.type == "cpu" and _names_cuda(problem, seed)
        """Whether tensors that are asked for on CUDA are sent to the CPU, in every call."""
        self.inputs = problem.inputs(device, seed)
        self.reference = problem.reference(device)
        self.default_device = problem.default_device
        self._changed: list[int] = []
        self._originals: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []
        self._training = self._trained() if problem.settings.backward else None
        if self._training:  # As inputs, they are renewed between calls, whoever overwrites them.
            self.inputs = (*self.inputs, self._training.cotangents)
        self.step = self._step(self.reference)
        """One call of the reference, which takes `inputs`: with `backward`, both passes."""
        self.eager = self._warm_eager()
        self.changed = self.changed_of(self.inputs)
        """The inputs that the reference changes in place."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The modes in which every contender is called."""
        with self._modes(self.default_device):
            yield

    def changed_of(self, inputs: object) -> list[torch.Tensor]:
        tensors = tensors_in(inputs)
        return [tensors[index] for index in self._changed]

    def restore(self, but: Sequence[torch.Tensor] = ()) -> None:
        """Undo the reference's changes to its inputs, which would add up from call to call."""
        for memory, original in self._originals:
            if not any(tensor.untyped_storage() is memory for tensor in but):
                memory.copy_(original)

    def call_reference(self) -> object:
        return self.step(*self.inputs)

    def others(self, seed: int) -> Iterator[tuple[Any, ...]]:
        """As `inputs`, from this seed: the example, and then what the file's rules make."""
        yield self._whole(self.problem.inputs(self.device, seed))
        if self.problem.make_inputs:
            yield self._whole(self.problem.make_inputs(seed, self.device))

    def compiled(self, mode: str | None = None) -> Entry | Gap:
        """torch.compile, specialised to the example's sizes."""
        if self.redirected:
            return Gap("the reference names CUDA")
        options: Any = {"mode": mode}
        if self.default_device:
            options = {"backend": placing_backend(self.device, mode=mode)}
        try:
            compiled = torch.compile(self.reference, dynamic=False, **options)
            return self._enter(self._step(compiled, self.reference))
        except Exception as error:
            cause = getattr(error, "inner_exception", error)
            if isinstance(cause, torch.OutOfMemoryError):
                return Gap(OUT_OF_MEMORY)
            first_line = str(cause).strip().partition("\n")[0][:_LONGEST_GAP]
            return Gap(f"{type(cause).__name__}: {first_line}".removesuffix(": "))

    def candidate(self, candidate: Candidate) -> Entry | Gap:
        """Any error of its own but a lack of memory is raised."""
        began = perf_counter()  # An extension compiles when it is imported.
        function = Loaded(candidate, self.problem).built(self.reference, self.device)
        function = self._step(function)
        before = _gpu_allocations()
        entry = self._enter(function, self.problem.default_device, began)
        if self.device.type == "cpu" and _gpu_allocations() != before:
            return Gap("it works on the GPU, and the CPU is being timed")
        if isinstance(entry, Gap) or self.default_device == self.problem.default_device:
            return entry
        if not self._needs_default_device(entry.thunk):
            return entry

        def on_device(*inputs: object) -> object:
            with self.device:
                return function(*inputs)

        return Entry(
            on_device, functools.partial(on_device, *self.inputs), entry.first_call_seconds
        )

    def _whole(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*inputs, copied(self.inputs[-1], self.device)) if self._training else inputs

    def _trained(self) -> Training | None:
        """None if memory runs out. Nothing can be timed then."""
        try:
            with self.running():
                return Training(self.problem.name, self.reference, self.inputs, self.seed)
        except torch.OutOfMemoryError:
            return None
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            advice = "With --backward, PyTorch itself must be able to."
            raise user_error(
                error, f"differentiating the reference on {self.device}", advice
            ) from error

    def _step(
        self, function: Callable[..., Any], owner: Callable[..., Any] | None = None
    ) -> Callable[..., Any]:
        owner = function if owner is None else owner
        return self._training.step(function, owner) if self._training else function

    def _warm_eager(self) -> Entry | Gap:
        tensors = tensors_in(self.inputs)
        versions = [version(tensor) for tensor in tensors]
        try:
            entry = self._enter(self.step)
        except (Exception, SystemExit) as error:
            advice = "Fix it so that it runs there, with every tensor on its inputs' device."
            raise user_error(error, f"running the reference on {self.device}", advice) from error
        self._changed = [
            index
            for index, tensor in enumerate(tensors)
            if version(tensor) != versions[index] and is_dense(tensor)
        ]
        if self._changed:
            originals = self.changed_of(next(self.others(self.seed)))
            self._originals = [
                (tensor.untyped_storage(), original.untyped_storage())
                for tensor, original in zip(self.changed_of(self.inputs), originals, strict=True)
            ]
        if self.default_device and isinstance(entry, Entry):
            self.default_device = self._needs_default_device(entry.thunk)
        return entry

    def _enter(
        self, function: Callable[..., Any], default_device: bool = False, began: float = 0.0
    ) -> Entry | Gap:
        if self.problem.settings.backward and not self._training:
            return Gap(OUT_OF_MEMORY)
        thunk, began = functools.partial(function, *self.inputs), began or perf_counter()
        try:
            self._call(thunk, default_device or self.default_device)
        except torch.OutOfMemoryError:
            return Gap(OUT_OF_MEMORY)
        return Entry(function, thunk, perf_counter() - began)

    def _call(self, thunk: Thunk, default_device: bool) -> None:
        self.restore()
        with self._modes(default_device):
            thunk()
        synchronize()

    @contextlib.contextmanager
    def _modes(self, default_device: bool) -> Iterator[None]:
        settings, timed = self.problem.settings, not self.redirected
        with running(self.device, settings, default_device, timed), torch.no_grad():
            yield

    def _needs_default_device(self, thunk: Thunk) -> bool:
        """A default device is a mode that slows every PyTorch call: do without it if possible."""

        def placements(default_device: bool) -> list[str | None]:
            watch = _Placements()
            self._call(functools.partial(watch.call, thunk), default_device)
            return watch.devices

        placed = placements(default_device=True)
        if None in placed:
            return True
        try:
            return placements(default_device=False) != placed  # it may ask for the default
        except Exception:
            return True


def _names_cuda(problem: Problem, seed: int) -> bool:
    """A reference that fails for another cause will fail when it is redirected too."""
    reference, inputs = problem.reference("cpu"), problem.inputs("cpu", seed)
    before = _gpu_allocations()
    try:
        with running("cpu", problem.settings, False, timed=True), torch.no_grad():
            reference(*inputs)
    except (Exception, SystemExit):
        return True
    return _gpu_allocations() != before


def _gpu_allocations() -> int:
    stats = torch.cuda.memory_stats() if torch.cuda.is_initialized() else {}
    return int(stats.get("allocation.all.allocated", 0))


class _Placements(TorchFunctionMode):
    """Notes the device that code names for each tensor it makes from nothing, or None."""

    def __init__(self) -> None:
        super().__init__()
        self.devices: list[str | None] = []

    def call(self, thunk: Thunk) -> None:
        with self:
            thunk()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor) and not tensors_in([args, kwargs]):
            self.devices.append(None if kwargs.get("device") is None else result.device.type)
        return result
