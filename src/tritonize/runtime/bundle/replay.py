"""Replay one recorded call on one GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import increment_version

from .driver import Gpu
from .errors import BundleError
from .launching import Launch
from .manifest import Json
from .signature import leaves, span
from .values import maker, scalar_of

Step = Callable[[list, list[int]], object]
"""Takes the buffers and their addresses: first the arguments, then each allocation."""


class Replay:
    def __init__(
        self,
        names: list[str],
        call: Json,
        program: Json,
        kernels: list[tuple[Json, bytes]],
        gpu: Gpu,
        device: torch.device,
    ) -> None:
        """`names` are those of the tensor arguments, in the order in which `run` gets them."""
        self._gpu, self._device, self._kernels = gpu, device, kernels
        self._layouts = {name: call["takes"][name] for name in names}
        self._names = names
        self._slots = slots = {name: slot for slot, name in enumerate(names)}
        self._spans = [span(form) for form in self._layouts.values()]
        self._aliases = [(slots[a], slots[b], gap) for a, b, gap in call["aliases"]]
        self._written = [slots[name] for name in program["written"]]
        family = {alias: first for alias, first, _ in self._aliases}
        self._apart = [
            (one, other)
            for one in self._written
            for other in range(len(names))
            if family.get(one, one) != family.get(other, other)
            and self._spans[one]
            and self._spans[other]
        ]
        self._steps = [self._step(step) for step in program["steps"]]
        self._result = maker(program["returns"], slots, self._layouts)

    def run(self, buffers: list, addresses: list[int]) -> Any:
        if self._aliases or self._apart:
            self._check_overlap(addresses)
        if torch.is_grad_enabled():
            for tensor in buffers:
                if tensor.requires_grad:
                    return self._run_under_autograd(buffers, addresses)
        self._launch(buffers, addresses)
        return self._result(buffers)

    def _launch(self, buffers: list, addresses: list[int]) -> None:
        switched = self._gpu.enter()
        try:
            for step in self._steps:
                step(buffers, addresses)
        finally:
            if switched:
                self._gpu.leave()
        for slot in self._written:
            increment_version(buffers[slot])

    def _check_overlap(self, addresses: list[int]) -> None:
        names, spans = self._names, self._spans
        for alias, first, gap in self._aliases:
            if addresses[alias] - addresses[first] != gap:
                raise BundleError(
                    f"{names[alias]} must start {gap} bytes after {names[first]}, in the same "
                    "memory, as it did when the bundle was built."
                )
        for one, other in self._apart:
            if -spans[other] < addresses[other] - addresses[one] < spans[one]:
                raise BundleError(
                    f"{names[one]} is written to, so it must not overlap {names[other]}."
                )

    def _run_under_autograd(self, buffers: list, addresses: list[int]) -> Any:
        """Run, and give all that was computed a history that raises in backward."""
        sources = [tensor for tensor in buffers if tensor.requires_grad]
        for slot in self._written:
            base = buffers[slot] if buffers[slot]._base is None else buffers[slot]._base
            if base.requires_grad and base.is_leaf:
                raise BundleError(
                    f"{self._names[slot]} is written to, so it must not be a leaf that requires "
                    "grad, nor a view of one. Call the bundle under torch.no_grad()."
                )
        with torch.no_grad():
            self._launch(buffers, addresses)
        for slot in self._written:
            _forbid_backward(buffers[slot], sources)
        result = self._result(buffers)
        # A view of an argument has its true gradient already.
        given = buffers[: len(self._names)]
        for _, value in leaves([("", result)]):
            if isinstance(value, torch.Tensor) and not value.requires_grad:
                base = value if value._base is None else value._base
                if not any(base is tensor or base is tensor._base for tensor in given):
                    _forbid_backward(value, sources)
        return result

    def _step(self, step: Json) -> Step:
        kind = step["op"]
        if kind == "allocate":
            return self._allocation(step)
        if kind == "release":
            slot = self._slots[step["buffer"]]
            return lambda buffers, addresses: buffers.__setitem__(slot, None)
        if kind == "launch":
            kernel, image = self._kernels[step["kernel"]]
            return Launch(self._gpu, step, kernel, image, self._slots).run
        view = maker(step["view"], self._slots, self._layouts)
        if kind == "fill":
            value = scalar_of(step["value"])
            return lambda buffers, addresses: view(buffers).fill_(value)
        low, high = step["low"], step["high"]
        return lambda buffers, addresses: view(buffers).random_(low, high)

    def _allocation(self, step: Json) -> Step:
        self._slots[step["buffer"]] = len(self._slots)
        self._layouts[step["buffer"]] = step
        shape, strides = tuple(step["shape"]), tuple(step["strides"])
        dtype, device = getattr(torch, step["dtype"]), self._device

        def allocate(buffers: list, addresses: list[int]) -> None:
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            buffers.append(tensor)
            addresses.append(tensor.data_ptr())

        return allocate


def _forbid_backward(tensor: torch.Tensor, sources: list[torch.Tensor]) -> None:
    if tensor.is_floating_point() or tensor.is_complex():
        _ForwardOnly.apply(tensor, *(source for source in sources if source is not tensor))


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        raise RuntimeError("A bundle has no backward pass: it holds the forward kernels only.")
