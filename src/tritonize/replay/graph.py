"""One captured call: inputs are copied in, and results are copied out."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tritonize.compat.torch_tensors import version
from tritonize.compat.torch_trees import tree_flatten, tree_unflatten
from tritonize.errors import InputError
from tritonize.replay.arguments import CONSTANTS, Arguments


class Graph:
    """Capturing runs the function's Python code, but none of its GPU work."""

    def __init__(self, function: Callable[..., Any], like: Arguments, written: set[int]) -> None:
        """`written` are the tensors that a real call was seen to change, by their positions."""
        static, self._graph = like.copied(), torch.cuda.CUDAGraph()
        self._inputs = static.tensors
        self._stream = torch.cuda.current_stream()
        versions = [version(x) for x in self._inputs]
        try:
            with _capturing(self._graph):
                leaves, self._structure = tree_flatten(static.given_to(function))
            self._tracked = [isinstance(x, torch.Tensor) and x.requires_grad for x in leaves]
            self._results = [x.detach() if isinstance(x, torch.Tensor) else x for x in leaves]
            copy.deepcopy([x for x in leaves if not isinstance(x, torch.Tensor)])
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"This call cannot be replayed as a CUDA graph: {_first_line(error)} "
                "It must not wait for the GPU, as .item(), .cpu(), nonzero() and an `if` on a "
                "tensor do, and an optimizer in it needs capturable=True."
            ) from error
        self.written = written | {
            k for k, x in enumerate(self._inputs) if version(x) != versions[k]
        }

    def replay(self, tensors: list[torch.Tensor]) -> Any:
        stream = torch.cuda.current_stream()
        if stream != self._stream:  # The last call may still be using the buffers.
            stream.wait_stream(self._stream)
            self._stream = stream
        for static, given in zip(self._inputs, tensors, strict=True):
            static.copy_(given)
        self._graph.replay()
        for k in self.written:
            tensors[k].copy_(self._inputs[k])
        results = map(_own, self._results, self._tracked)
        return tree_unflatten(list(results), self._structure)


def _own(result: Any, tracked: bool) -> Any:
    """A copy that the next replay will not overwrite."""
    if not isinstance(result, torch.Tensor):
        return result if isinstance(result, CONSTANTS) else copy.deepcopy(result)
    return _NoBackward.apply(result.detach().requires_grad_()) if tracked else result.clone()


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: torch.Tensor) -> torch.Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> None:
        raise RuntimeError(
            "A result of tritonize.graphed has no backward pass. Graph the whole training step, "
            "with its backward() and its optimizer."
        )


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    # Casts that autocast has cached would be freed under the graph.
    caching, debugging = torch.is_autocast_cache_enabled(), torch.cuda.get_sync_debug_mode()
    # Other threads, such as a DataLoader's, may go on using CUDA.
    capture = torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local")
    with capture, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.set_autocast_cache_enabled(False)
        # A wait that reached CUDA would break the capture, and leave the generator unusable.
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(debugging)
            torch.set_autocast_cache_enabled(caching)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") + "."
