"""New values in the same memory for each timed call, so that no result can be remembered."""

import random

import torch

from tritonize.measure.stage import Stage
from tritonize.problem.pickling import is_dense
from tritonize.problem.tensors import pieces, tensors_in

_OTHER_SEEDS = 2
_SMALLEST_SCALE = 0.25


class Fresh:
    """Writes the inputs of call number `index`. The same number always gives the same values.

    Floating-point values are the example's, rotated and scaled down: that keeps their range and
    their distribution. Where inputs obey rules of their own or are all integers, a few seeds of
    the example take turns instead. Parameters stay as they are.
    """

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._tensors = _refreshed(stage.inputs)
        self._varied: list[tuple[torch.Tensor, torch.Tensor, bool]] = []
        self._pool: list[list[torch.Tensor]] = []
        self._memories = _memories(self._tensors)
        stage.restore()
        try:
            floats = [memory for memory in self._memories if _inexact(memory)]
            if floats and stage.problem.make_inputs is None:
                self._vary(floats)
            if not self._varied:
                self._draw()
        except torch.OutOfMemoryError:
            self._varied, self._pool = [], []

    @property
    def varies(self) -> bool:
        """False if there are inputs, and every call gets the same."""
        return bool(self._varied or len(self._pool) > 1 or not self._memories)

    def write(self, index: int, announced: bool = True, ulps: int = 0) -> None:
        """`announced` raises the version counters, as a change made by PyTorch would.

        `ulps` moves the floats that are varied by about so many units in the last place.
        """
        chance = random.Random(index)
        self._stage.restore(but=[memory for memory, _, _ in self._varied])
        for memory, original, rotates in self._varied:
            cut = chance.randrange(len(memory)) if rotates else 0
            cut -= cut % 64 if len(memory) > 4096 else 0  # so that the copies stay aligned
            scale = chance.uniform(_SMALLEST_SCALE, 1) * (1 + ulps * torch.finfo(memory.dtype).eps)
            torch.mul(original[cut:], scale, out=memory[: len(memory) - cut])
            torch.mul(original[:cut], scale, out=memory[len(memory) - cut :])
        if self._pool:
            for memory, values in zip(
                self._memories, self._pool[index % len(self._pool)], strict=True
            ):
                memory.copy_(values)
        if announced:
            torch.autograd.graph.increment_version(self._tensors)

    def reset(self) -> None:
        """Back to the example itself."""
        for memory, original, _ in self._varied:
            memory.copy_(original)
        for memory, values in zip(
            self._memories, self._pool[0] if self._pool else (), strict=False
        ):
            memory.copy_(values)
        self._stage.restore()

    def _vary(self, floats: list[torch.Tensor]) -> None:
        """With rotation if the reference takes that as it takes the example, else without."""
        usual = self._finite()
        originals = [(memory, memory.clone()) for memory in floats]
        for rotation in (True, False):
            self._varied = [(m, o, rotation and _is_noise(o)) for m, o in originals]
            self.write(0)
            taken = self._finite() == usual
            self.reset()
            if taken:
                return
        self._varied = []

    def _finite(self) -> list[bool] | None:
        try:
            results = self._stage.call_reference()
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return None
        finally:
            self._stage.restore()
        dense = [x for x in tensors_in(results) if is_dense(x)]
        return [all(map(_is_finite, pieces(x))) for x in dense]

    def _draw(self) -> None:
        stage, pool = self._stage, [[memory.clone() for memory in self._memories]]
        for seed in range(stage.seed + 1, stage.seed + 1 + _OTHER_SEEDS if self._memories else 0):
            tensors = _refreshed(stage.drawn(seed))
            other = _memories(tensors)
            alike = _forms(tensors) == _forms(self._tensors) and _forms(other) == _forms(pool[0])
            if alike and not all(map(torch.equal, other, pool[0])):
                pool.append(other)
        self._pool = pool


def _refreshed(inputs: object) -> list[torch.Tensor]:
    return [x for x in tensors_in(inputs) if not isinstance(x, torch.nn.Parameter)]


def _memories(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Each storage behind these tensors once, as a flat tensor with no autograd history."""
    parts = []
    for tensor in tensors:
        if tensor.layout == torch.sparse_csr:
            parts += [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
        elif is_dense(tensor):
            parts.append(tensor)
    by_address = {part.untyped_storage().data_ptr(): part for part in parts if part.numel()}
    return [
        torch.empty(0, dtype=part.dtype, device=part.device).set_(part.untyped_storage())
        for part in by_address.values()
    ]


def _forms(tensors: list[torch.Tensor]) -> list[tuple[object, ...]]:
    return [(x.shape, x.dtype, is_dense(x) and x.stride()) for x in tensors]


def _inexact(memory: torch.Tensor) -> bool:
    return (memory.is_floating_point() and memory.itemsize > 1) or memory.is_complex()


def _is_finite(tensor: torch.Tensor) -> bool:
    # Most 8-bit floats have no `isfinite`.
    return bool((tensor if tensor.itemsize > 1 else tensor.half()).isfinite().all())


def _is_noise(memory: torch.Tensor) -> bool:
    """Whether position is unlikely to matter, as it does in a mask or a triangular matrix."""
    some = memory[:: len(memory) // 100_003 + 1]
    return bool(some.isfinite().all() and 4 * (some == 0).sum() < len(some))
