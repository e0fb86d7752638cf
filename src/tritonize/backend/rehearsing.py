"""Run a stretch, forward and backward, in a way that leaves no trace on the model."""

import contextlib
import re
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

# The driver, cuBLAS, cuDNN and the CPU's allocator raise a plain RuntimeError.
_NO_MEMORY = re.compile(r"out of memory|ALLOC(ATION)?_FAILED|can't allocate memory")


@dataclass(frozen=True)
class Rehearsal:
    names: Sequence[str]
    args: Sequence[Any]
    written: Container[str]
    """The arguments that must be copied first."""
    device: torch.device

    def __call__(
        self, function: Callable[..., Any], seed: int = 0, wide: bool = False
    ) -> dict[str, Any]:
        """Its results, what it wrote and its gradients, by name. `wide` runs it in float64."""
        with self.apart(seed):
            args = self.copies(wide)
            results = function(*args.values())
            found = {f"result {k}": item for k, item in enumerate(results)}
            found |= {name: item for name, item in args.items() if name in self.written}
            return _detached(found | gradients(results, args, _noise))

    def copies(self, wide: bool = False) -> dict[str, Any]:
        given = zip(self.names, self.args, strict=True)
        return {name: _copy(item, name in self.written, wide) for name, item in given}

    def apart(self, seed: int = 0) -> contextlib.AbstractContextManager[None]:
        return _apart(self.device, seed)


def fits(function: Callable[..., Any], *args: Any) -> bool:
    """Call it, and say whether the memory sufficed.

    A rehearsal holds results and all their gradients in the middle of the user's forward pass, so
    it may need more than the real step ever does.
    """
    try:
        function(*args)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return False
    return True


def is_out_of_memory(error: Exception) -> bool:
    is_named = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_named or (isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error))))


def gradients(
    results: Sequence[Any], args: dict[str, Any], cotangent: Callable[[torch.Tensor], torch.Tensor]
) -> dict[str, Any]:
    outputs = [x for x in results if torch.is_tensor(x) and x.requires_grad]
    wanted = {name: x for name, x in args.items() if torch.is_tensor(x) and x.requires_grad}
    if not (outputs and wanted and torch.is_grad_enabled()):
        return {}
    with (
        torch.autocast(outputs[0].device.type, enabled=False),
        torch.autograd.set_multithreading_enabled(False),
    ):
        cotangents = [cotangent(output) for output in outputs]
        found = torch.autograd.grad(outputs, [*wanted.values()], cotangents, materialize_grads=True)
    return {f"the gradient of {name}": x for name, x in zip(wanted, found, strict=True)}


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For passes that are not the user's.

    A checkpoint around the model counts the tensors that are saved, and anomaly detection reads
    the gradients, which may be fake.
    """
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x),
        torch.autograd.set_detect_anomaly(False),
    ):
        yield


@contextlib.contextmanager
def _apart(device: torch.device, seed: int) -> Iterator[None]:
    gpus = [device.index] if device.type == "cuda" else []
    cached = torch.is_autocast_cache_enabled()
    with torch.random.fork_rng(gpus), unobserved():
        torch.default_generator.manual_seed(seed)
        for index in gpus:
            torch.cuda.default_generators[index].manual_seed(seed)
        torch.set_autocast_cache_enabled(False)
        try:
            yield
        finally:
            torch.set_autocast_cache_enabled(cached)


def _copy(item: Any, is_written: bool, wide: bool) -> Any:
    if not isinstance(item, torch.Tensor):
        return item
    copy = item.detach().clone() if is_written else item.detach()
    if wide and item.is_floating_point() and item.element_size() > 1:
        copy = copy.double()
    return copy.requires_grad_(item.requires_grad and torch.is_grad_enabled())


def _noise(output: torch.Tensor) -> torch.Tensor:
    """The same in every run and every type: eighths are exact in all of them."""
    generator = torch.Generator(output.device).manual_seed(output.numel())
    steps = torch.randint(
        -8, 9, output.shape, generator=generator, device=output.device, dtype=torch.int8
    )
    steps.masked_fill_(steps == 0, 8)
    return torch.empty_like(output).copy_(steps.to(torch.float16).div_(8))


def _detached(found: dict[str, Any]) -> dict[str, Any]:
    return {name: x.detach() if torch.is_tensor(x) else x for name, x in found.items()}
