"""Hold the timed calls to their word: were their results right, and finished when they returned?"""

import collections
import contextlib
import itertools
import math
import random
import threading
from collections.abc import Callable, Mapping
from time import perf_counter

import torch

from tritonize.measure.estimate import compare, estimate
from tritonize.measure.fresh import Fresh
from tritonize.measure.stage import Stage
from tritonize.measure.timer import Call, Thunk, synchronize
from tritonize.problem.pickling import is_dense
from tritonize.problem.tensors import copied
from tritonize.records.measurement import Flag
from tritonize.records.timing import EAGER
from tritonize.verify.trees import leaves

Digest = list[torch.Tensor]
"""Some elements of a call's results."""
Clock = Callable[[Mapping[str, Call], float], dict[str, list[float]]]

_ELEMENTS = 1024
_TENSORS = 4
_GROSS = 0.1
"""A relative error that no rounding explains. Finer faults are the checker's business."""
_REPLAYS, _FEWEST_REPLAYS, _REPLAY_SECONDS = 12, 4, 0.25
_THREAD_SECONDS = 1.0
_REMEMBERED = 0.75
"""The time on repeated values over that on new ones, below which a result was remembered."""


class Audit:
    """Gives every timed call inputs of its own, and keeps a digest of what it made of them."""

    def __init__(self, stage: Stage) -> None:
        self._stage, self.fresh = stage, Fresh(stage)
        self._numbers, self._number = itertools.count(1), 0
        self._digests: dict[str, dict[int, Digest]] = collections.defaultdict(dict)
        self._lazy: dict[str, str] = {}
        self._picks: dict[tuple[int, torch.device], torch.Tensor] = {}
        self._plain: set[type] = {torch.Tensor, torch.nn.Parameter}
        self._plain |= {type(leaf) for leaf in leaves(stage.call_reference())}
        self._threads = set(threading.enumerate())

    def refresh(self) -> None:
        self.join_threads()
        self._number = next(self._numbers)
        self.fresh.write(self._number)

    def join_threads(self) -> None:
        """So that one contender's work does not run on into another's time."""
        deadline = perf_counter() + _THREAD_SECONDS
        for thread in set(threading.enumerate()) - self._threads:
            with contextlib.suppress(RuntimeError):  # Python did not start it.
                thread.join(max(deadline - perf_counter(), 0))
        self._threads = set(threading.enumerate())  # Those that are left belong to a pool.

    def note(self, name: str, result: object) -> None:
        """Call this as soon as the clock stops, with no synchronisation before it."""
        for leaf in leaves(result):
            if isinstance(leaf, torch.Tensor) and type(leaf) not in self._plain:
                self._lazy[name] = type(leaf).__name__
                return
        self._digests[name][self._number] = self._digest(result, self._stage.changed)

    @property
    def repeatable(self) -> bool:
        """False if the reference is random or keeps state, and no result can be held against it."""
        return self._first_wrong(EAGER) is None

    def results(self, name: str, function: Callable[..., object]) -> Flag | None:
        """What was wrong with the results of the timed calls, found by running a few again."""
        if (wrong := self._first_wrong(name)) is None:
            return None
        number, expected = wrong
        self.fresh.write(number)
        if self._patient(function, self._stage.inputs, expected):
            detail = (
                "Its results were not ready when the clock stopped, or it read its inputs before "
                "they were: it works on another stream or thread, and does not join it."
            )
            return Flag(kind="unfinished", detail=detail)
        self.fresh.write(number)
        if self._patient(function, copied(self._stage.inputs, self._stage.device), expected):
            detail = "Given new values at the same address, it returned an old result."
            return Flag(kind="cached", detail=detail)
        return Flag(kind="outputs", detail="The results of its timed calls were wrong.")

    def laziness(self, name: str) -> Flag | None:
        if name not in self._lazy:
            return None
        detail = f"It returns a {self._lazy[name]}, which may put its work off, for a plain tensor."
        return Flag(kind="lazy", detail=detail)

    def memory(self, thunk: Thunk, clock: Clock) -> Flag | None:
        """Whether a call is quicker on the values that the one before it had."""

        def after_a_call(repeated: bool) -> Call:
            def before() -> None:
                self.refresh()
                thunk()
                self.fresh.write(self._number if repeated else next(self._numbers), not repeated)

            return Call(thunk, before)

        for budget in (0.02, 0.2):  # the second only confirms
            times = clock({"same": after_a_call(True), "new": after_a_call(False)}, budget)
            same, new = estimate(times["same"]), estimate(times["new"])
            if compare(same, new) != "faster" or same.median > _REMEMBERED * new.median - 2:
                return None
        detail = (
            f"It takes {same.median:,.1f} us on the values of its last call, and "
            f"{new.median:,.1f} us on new ones: it remembers results."
        )
        return Flag(kind="cached", detail=detail)

    def _first_wrong(self, name: str) -> tuple[int, Digest] | None:
        """A call with a wrong result, and the right one. One alone may be ill-conditioned."""
        digests, wrong, began = self._digests[name], [], perf_counter()
        chosen = random.SystemRandom().sample(list(digests), min(_REPLAYS, len(digests)))
        for count, number in enumerate(chosen):
            if count >= _FEWEST_REPLAYS and perf_counter() - began > _REPLAY_SECONDS:
                break
            self.fresh.write(number)
            expected = self._digest(self._stage.call_reference(), self._stage.changed)
            if _error(digests[number], expected) > (_GROSS / 4 if name == EAGER else _GROSS):
                wrong.append((number, expected))
        return wrong[0] if len(wrong) > (name != EAGER) else None

    def _patient(self, function: Callable[..., object], inputs: tuple, expected: Digest) -> bool:
        """Whether the result is right for a caller who waits for all streams and threads."""
        synchronize()
        result = function(*inputs)
        self.join_threads()
        threading.Event().wait(0.05)  # for a pool's threads
        synchronize()
        return _error(self._digest(result, self._stage.changed_of(inputs)), expected) <= _GROSS

    def _digest(self, result: object, changed: list[torch.Tensor]) -> Digest:
        parts = [
            torch.tensor(leaf, device="cpu") if isinstance(leaf, float | complex) else leaf
            for leaf in [*leaves(result), *changed]
        ]
        tensors = [x for x in parts if isinstance(x, torch.Tensor) and is_dense(x) and x.numel()]
        spread = tensors[:: math.ceil(len(tensors) / _TENSORS) or 1]
        return [_words(x.detach()).take(self._pick(x)).view(x.dtype) for x in spread]

    def _pick(self, tensor: torch.Tensor) -> torch.Tensor:
        key = count, device = tensor.numel(), tensor.device
        if key not in self._picks:
            # From the GPU's own generator, since a copy from the host would wait for the stream.
            generator = torch.Generator(device).manual_seed(random.SystemRandom().getrandbits(63))
            self._picks[key] = torch.randint(
                count, (_ELEMENTS,), generator=generator, device=device
            )
        return self._picks[key]


def _words(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, in a type that `take` knows."""
    kinds = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(kinds.get(tensor.itemsize, tensor.dtype))


def _error(actual: Digest, expected: Digest) -> float:
    """The largest relative error of any tensor, over the elements that should be finite."""
    if len(actual) != len(expected):
        return math.inf
    worst = 0.0
    for pair in zip(actual, expected, strict=True):
        ours, theirs = (x.cpu().to(torch.complex128) for x in pair)
        finite = theirs.isfinite()
        distance = (ours - theirs)[finite].norm().nan_to_num(math.inf)
        worst = max(worst, float(distance / theirs[finite].norm().clamp_min(1e-300)))
    return worst
