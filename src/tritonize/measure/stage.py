"""Make a problem's contenders ready to time: the same inputs, the same modes, all warmed up."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tritonize.compat.torch_timing import placing_backend, version_of
from tritonize.measure.timer import Thunk
from tritonize.problem.devices import running
from tritonize.problem.errors import user_error
from tritonize.problem.load import Problem, load_candidate
from tritonize.problem.pickling import is_dense
from tritonize.problem.spec import CandidateSpec
from tritonize.problem.tensors import tensors_in

OUT_OF_MEMORY = "out of device memory"
_LONGEST_GAP = 200


@dataclass(frozen=True)
class Entry:
    """A contender that has been called once."""

    thunk: Thunk
    first_call_seconds: float


@dataclass(frozen=True)
class Gap:
    """Why a contender cannot be timed."""

    reason: str


class Stage:
    """A problem's inputs on a device, and its reference, warmed up as `eager`."""

    def __init__(self, problem: Problem, device: str = "cuda") -> None:
        self.problem, self.device = problem, torch.device(device)
        self.inputs = problem.inputs(device, 0)
        self.reference = problem.reference(device)
        self.default_device = problem.default_device
        self._changed: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []
        self.eager = self._warm_eager()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The modes in which every contender is called."""
        with running(self.device, self.problem.settings, self.default_device), torch.no_grad():
            yield

    def restore(self) -> None:
        """Undo the reference's changes to its inputs, which would add up from call to call."""
        for memory, original in self._changed:
            memory.copy_(original)

    def compiled(self) -> Entry | Gap:
        """torch.compile in its default mode, specialised to the example's sizes."""
        options: Any = {"backend": placing_backend(self.device)} if self.default_device else {}
        try:
            return self._enter(torch.compile(self.reference, dynamic=False, **options))
        except Exception as error:
            cause = getattr(error, "inner_exception", error)
            if isinstance(cause, torch.OutOfMemoryError):
                return Gap(OUT_OF_MEMORY)
            first_line = str(cause).strip().partition("\n")[0][:_LONGEST_GAP]
            return Gap(f"{type(cause).__name__}: {first_line}".removesuffix(": "))

    def candidate(self, spec: CandidateSpec) -> Entry | Gap:
        """The candidate. Any error of its own but a lack of memory is raised."""
        function = load_candidate(spec, self.problem, self.reference, self.device)
        entry = self._enter(function, default_device=self.problem.default_device)
        if isinstance(entry, Gap) or self.default_device == self.problem.default_device:
            return entry
        if not self._needs_default_device(entry.thunk):
            return entry

        def on_device() -> object:
            with self.device:
                return entry.thunk()

        return Entry(on_device, entry.first_call_seconds)

    def _warm_eager(self) -> Entry | Gap:
        tensors = tensors_in(self.inputs)
        versions = [version_of(tensor) for tensor in tensors]
        try:
            entry = self._enter(self.reference)
        except (Exception, SystemExit) as error:
            advice = "Fix it so that it runs there, with every tensor on its inputs' device."
            raise user_error(error, f"running the reference on {self.device}", advice) from error
        changed = [
            index
            for index, tensor in enumerate(tensors)
            if version_of(tensor) != versions[index] and is_dense(tensor)
        ]
        if changed:
            originals = tensors_in(self.problem.inputs(self.device, 0))
            self._changed = [
                (tensors[index].untyped_storage(), originals[index].untyped_storage())
                for index in changed
            ]
        if self.default_device and isinstance(entry, Entry):
            self.default_device = self._needs_default_device(entry.thunk)
        return entry

    def _enter(self, function: Callable[..., Any], default_device: bool = False) -> Entry | Gap:
        thunk = functools.partial(function, *self.inputs)
        began = perf_counter()
        try:
            self._call(thunk, default_device or self.default_device)
        except torch.OutOfMemoryError:
            return Gap(OUT_OF_MEMORY)
        return Entry(thunk, perf_counter() - began)

    def _call(self, thunk: Thunk, default_device: bool) -> None:
        self.restore()
        with running(self.device, self.problem.settings, default_device), torch.no_grad():
            thunk()
        if self.device.type == "cuda":
            torch.cuda.synchronize()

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
