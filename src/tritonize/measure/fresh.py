"""New values in the same memory for each timed call, so that no result can be remembered."""

import contextlib
import random

import torch

from tritonize.compat.torch_schemas import arrays_of
from tritonize.errors import InputError
from tritonize.measure.stage import Stage
from tritonize.problem.pickling import is_dense
from tritonize.problem.tensors import pieces, tensors_in
from tritonize.verify.trees import leaves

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
        self._unseen: dict[int, list[torch.Tensor]] = {}
        self._memories = _memories(self._tensors)
        stage.restore()
        try:
            floats = [memory for memory in self._memories if _inexact(memory)]
            if floats and stage.problem.make_inputs is None:
                self._vary(floats)
            if not self._varied:
                self._fill_pool()
        except torch.OutOfMemoryError:
            self._varied, self._pool = [], []

    @property
    def varies(self) -> bool:
        """False if there are inputs, and every call gets the same."""
        return bool(self._varied or len(self._pool) > 1 or not self._tensors)

    def make_unseen(self, index: int) -> None:
        """Where a few seeds take turns, give this call one that no call has had."""
        self._unseen = {}
        if len(self._pool) > 1:
            with contextlib.suppress(InputError, torch.OutOfMemoryError):
                if other := self._drawn(random.SystemRandom().getrandbits(31)):
                    self._unseen = {index: other}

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
            drawn = self._unseen.get(index) or self._pool[index % len(self._pool)]
            for memory, values in zip(self._memories, drawn, strict=True):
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

    def _fill_pool(self) -> None:
        self._pool, first = [[memory.clone() for memory in self._memories]], self._stage.seed + 1
        for seed in range(first, first + _OTHER_SEEDS if self._memories else 0):
            if other := self._drawn(seed):
                self._pool.append(other)

    def _drawn(self, seed: int) -> list[torch.Tensor] | None:
        """The memory of inputs that differ from the example in their tensors' values alone."""
        example = self._pool[0]
        for inputs in self._stage.others(seed):
            other = _memories(_refreshed(inputs))
            alike = _forms(inputs) == _forms(self._stage.inputs) and _forms(other) == _forms(
                example
            )
            if alike and not all(map(torch.equal, other, example)):
                return other
        return None


def _refreshed(inputs: object) -> list[torch.Tensor]:
    return [x for x in tensors_in(inputs) if not isinstance(x, torch.nn.Parameter)]


def _memories(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Each storage behind these tensors once, as a flat tensor with no autograd history."""
    parts = [part for tensor in tensors for part in arrays_of(tensor) if is_dense(part)]
    by_address = {part.untyped_storage().data_ptr(): part for part in parts if part.numel()}
    return [
        torch.empty(0, dtype=part.dtype, device=part.device).set_(part.untyped_storage())
        for part in by_address.values()
    ]


def _forms(inputs: object) -> list[object]:
    """Integers stay the example's, and may describe its tensors, as a longest row does."""
    numbers = [leaf for leaf in leaves(inputs) if isinstance(leaf, int)]
    return [*numbers, *((x.shape, x.dtype, is_dense(x) and x.stride()) for x in _refreshed(inputs))]


def _inexact(memory: torch.Tensor) -> bool:
    return (memory.is_floating_point() and memory.itemsize > 1) or memory.is_complex()


def _is_finite(tensor: torch.Tensor) -> bool:
    # Most 8-bit floats have no `isfinite`.
    return bool((tensor if tensor.itemsize > 1 else tensor.half()).isfinite().all())


def _is_noise(memory: torch.Tensor) -> bool:
    """Whether position is unlikely to matter, as it does in a mask or a triangular matrix."""
    some = memory[:: len(memory) // 100_003 + 1]
    return bool(some.isfinite().all() and 4 * (some == 0).sum() < len(some))
