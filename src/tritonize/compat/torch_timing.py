"""The private parts of torch that timing needs."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._device import _device_constructors

# A slower clock only makes the wait longer, and the timer notices one that was too short.
_CYCLES_PER_US = 2000


def hold_stream(microseconds: float) -> None:
    """Queue a kernel that keeps the current stream busy for about this long, touching no memory."""
    torch.cuda._sleep(int(microseconds * _CYCLES_PER_US))


def cpu_allocations(thunk: Callable[[], object]) -> list[int]:
    """The bytes that the call holds from PyTorch's CPU allocator, after each change."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        thunk()
    events = profile.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return list(itertools.accumulate(size for _, size in changes))


def placing_backend(
    device: torch.device, backend: str = "inductor", mode: str | None = None
) -> Callable[..., Any]:
    """A torch.compile backend for code that relies on a default device.

    In torch 2.11 the traced `torch.rand(n)` has lost that default, and would run on the CPU.
    """

    def compile_graph(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        for node in graph.graph.nodes:
            if node.target in _device_constructors() and node.kwargs.get("device") is None:
                node.update_kwarg("device", device)
        graph.recompile()
        if mode:
            return torch._TorchCompileInductorWrapper(mode, None, False)(graph, inputs)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    return compile_graph
