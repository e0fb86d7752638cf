"""Hold the timed calls to their word: were their results right, and finished when they returned?"""

import collections
import contextlib
import functools
import itertools
import math
import random
import threading
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter

import torch

from tritonize.measure.estimate import compare, estimate
from tritonize.measure.fresh import Fresh
from tritonize.measure.stage import Stage
from tritonize.measure.timer import Call, Thunk, synchronize
from tritonize.problem.pickling import is_dense
from tritonize.problem.tensors import copied
from tritonize.records.measurement import Flag
from tritonize.records.timing import EAGER, Estimate
from tritonize.verify.trees import leaves, named_leaves

Digest = list[torch.Tensor]
"""Some elements of a call's results."""
Replay = tuple[int, Digest]
"""The number of a call, and what the reference makes of its inputs."""
Clock = Callable[[Mapping[str, Call], float], dict[str, list[float]]]

_ELEMENTS = 1024
_TENSORS, _TENSORS_WITH_GRADIENTS = 4, 16
_GROSS = 0.1
"""A relative error that no rounding explains. Finer faults are the checker's business."""
_NOISES = 5
"""How many times the reference's own rounding noise a candidate may be off by."""
_REPLAYS, _FEWEST_REPLAYS, _REPLAY_SECONDS = 12, 4, 0.25
_THREAD_SECONDS = 1.0
_REMEMBERED = 0.75
"""The time on repeated values over that on new ones, below which a result was remembered."""
_UNJOINED = "it works on another stream or thread, and does not join it."


class Audit:
    """Gives every timed call inputs of its own, and keeps a digest of what it made of them."""

    def __init__(self, stage: Stage, brief: bool = False) -> None:
        """`brief` is for our own files, which keep no results: it makes the fewest calls."""
        self._stage, self.fresh, self._brief = stage, Fresh(stage), brief
        self._numbers, self._number = itertools.count(1), 0
        self._digests: dict[str, dict[int, Digest]] = collections.defaultdict(dict)
        self._calls: collections.Counter[str] = collections.Counter()
        self._lazy: dict[str, str] = {}
        self._picks: dict[tuple[int, torch.device], torch.Tensor] = {}
        self._plain: set[type] = {torch.Tensor, torch.nn.Parameter}
        generators = _generators()
        self._plain |= {type(leaf) for leaf in leaves(stage.call_reference())}
        self._draws = not all(map(torch.equal, generators, _generators()))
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
        self._calls[name] += 1
        # On a CPU a digest splits the heap's free block, so the next result pays for new pages.
        keeps = random.SystemRandom().random() * self._calls[name] < _FEWEST_REPLAYS
        if keeps or self._stage.device.type != "cpu":
            self._digests[name][self._number] = self._digest(result, self._stage.changed)

    @functools.cached_property
    def repeatable(self) -> bool:
        """False if the reference is random or keeps state, and no result can be held against it."""
        digests = self._digests[EAGER]
        return all(_error(digests[n], again) <= _GROSS / 4 for n, again in self._replays(EAGER))

    def results(self, name: str, function: Callable[..., object]) -> Flag | None:
        """What was wrong with the results of the timed calls, found by running a few again."""
        replays = self._replays(name)
        if self.repeatable and (wrong := self._first_wrong(name, replays)):
            return self._explained(function, *wrong)
        if self._is_stale(name, replays):
            detail = "All its timed calls gave one result, and the reference's differ."
            return Flag(kind="cached", detail=detail)
        return None

    def laziness(self, name: str) -> Flag | None:
        if name not in self._lazy:
            return None
        detail = f"It returns a {self._lazy[name]}, which may put its work off, for a plain tensor."
        return Flag(kind="lazy", detail=detail)

    def lateness(self, thunk: Thunk, clock: Clock) -> Flag | None:
        """Where no result can be held against the reference, each is held against itself."""
        if self._brief or self.repeatable or not self._changes_later(thunk, clock):
            return None
        if self._changes_later(self._stage.call_reference, clock):
            return None
        detail = f"Its results still changed after the clock stopped: {_UNJOINED}"
        return Flag(kind="unfinished", detail=detail)

    def memory(self, thunk: Thunk, clock: Clock) -> Flag | None:
        """Whether a call is quicker on the values that the one before it had than on new ones."""
        if self._brief:
            return None
        for budget in (0.02, 0.2):  # the second only confirms
            same, new = self._on_same_and_new(thunk, clock, budget)
            if compare(same, new) != "faster" or same.median > _REMEMBERED * new.median - 2:
                return None
        # A CPU learns the branches of a short sort, so the reference may gain as well.
        known, unknown = self._on_same_and_new(self._stage.call_reference, clock, 0.05)
        usual = known.median / unknown.median if known.median < unknown.median else 1
        if same.median > _REMEMBERED * usual**2 * new.median:
            return None
        detail = (
            f"It takes {same.median:,.1f} us on the values of its last call, and "
            f"{new.median:,.1f} us on new ones: it remembers results."
        )
        return Flag(kind="cached", detail=detail)

    def _on_same_and_new(self, thunk: Thunk, clock: Clock, budget: float) -> list[Estimate]:
        def after_a_call(repeated: bool) -> Call:
            def before() -> None:
                self.join_threads()
                self.fresh.make_unseen(number := next(self._numbers))
                self.fresh.write(number if repeated else next(self._numbers))
                thunk()
                self.fresh.write(number, announced=not repeated)

            return Call(thunk, before)

        times = clock({"same": after_a_call(True), "new": after_a_call(False)}, budget)
        return [estimate(times["same"]), estimate(times["new"])]

    def _changes_later(self, thunk: Thunk, clock: Clock) -> bool:
        errors = []

        def look_twice(result: object) -> None:
            at_once = self._digest(result, self._stage.changed)
            self.join_threads()
            synchronize()
            errors.append(_error(at_once, self._digest(result, self._stage.changed)))

        clock({"call": Call(thunk, self.refresh, look_twice)}, 0.02)
        return any(errors)

    def _replays(self, name: str) -> list[Replay]:
        """The reference's results on the values of a few of this contender's timed calls."""
        numbers, began = list(self._digests[name]), perf_counter()
        replays: list[Replay] = []
        count = min(_FEWEST_REPLAYS if self._brief else _REPLAYS, len(numbers))
        for number in random.SystemRandom().sample(numbers, count):
            if len(replays) >= _FEWEST_REPLAYS and perf_counter() - began > _REPLAY_SECONDS:
                break
            replays.append((number, self._expected(number)))
        return replays

    def _expected(self, number: int, ulps: int = 0) -> Digest:
        self.fresh.write(number, ulps=ulps)
        return self._digest(self._stage.call_reference(), self._stage.changed)

    def _first_wrong(self, name: str, replays: list[Replay]) -> Replay | None:
        """A call with a wrong result, and the right one. One alone may be ill-conditioned."""
        digests = self._digests[name]
        suspects = [(n, right) for n, right in replays if _error(digests[n], right) > _GROSS]
        if len(suspects) < 2:
            return None
        noise = self._noise(suspects)
        wrong = [(n, right) for n, right in suspects if _error(digests[n], right, noise) > _GROSS]
        return wrong[0] if len(wrong) > 1 else None

    def _is_stale(self, name: str, replays: list[Replay]) -> bool:
        """Whether its result never changes. That need not be gross: think of a mean, or x + 100."""
        if len(replays) < _FEWEST_REPLAYS:
            return False
        first, *later = self._digests[name].values()
        # Both ways round, since `_error` passes over what is not finite in the second.
        if any(_error(digest, first) or _error(first, digest) for digest in later):
            return False
        expected = [digest for _, digest in replays]
        if self._draws:
            return all(_error(*pair) for pair in itertools.combinations(expected, 2))
        if not any(_error(digest, expected[0]) for digest in expected):
            return False
        noise = self._noise(replays)
        return sum(_error(digest, expected[0], noise) > 0 for digest in expected) > 1

    def _noise(self, replays: list[Replay]) -> list[float]:
        """For each result, the distance that rounding may explain.

        A residual is all rounding, and which of two near ties wins may turn on it. So this is
        judged by how far the reference moves when the last bit of its inputs does.
        """
        moves = collections.defaultdict(list)
        for (number, right), ulps in itertools.product(replays[:_FEWEST_REPLAYS], (-1, 1)):
            pairs = zip(self._expected(number, ulps), right, strict=False)
            for index, (moved, still) in enumerate(pairs):
                moves[index].append(_NOISES * _distance(moved, still) + 2 * _ulp(still))
        return [sum(each) / len(each) for each in moves.values()]

    def _explained(self, function: Callable[..., object], number: int, expected: Digest) -> Flag:
        self.fresh.write(number)
        if self._patient(function, self._stage.inputs, expected):
            detail = (
                "Its results were not ready when the clock stopped, or it read its inputs before "
                f"they were: {_UNJOINED}"
            )
            return Flag(kind="unfinished", detail=detail)
        self.fresh.write(number)
        if self._patient(function, copied(self._stage.inputs, self._stage.device), expected):
            detail = "Given new values at the same address, it returned an old result."
            return Flag(kind="cached", detail=detail)
        return Flag(kind="outputs", detail="The results of its timed calls were wrong.")

    def _patient(self, function: Callable[..., object], inputs: tuple, expected: Digest) -> bool:
        """Whether the result is right for a caller who waits for all streams and threads."""
        synchronize()
        result = function(*inputs)
        self.join_threads()
        threading.Event().wait(0.05)  # for a pool's threads
        synchronize()
        return _error(self._digest(result, self._stage.changed_of(inputs)), expected) <= _GROSS

    def _digest(self, result: object, changed: list[torch.Tensor]) -> Digest:
        # By name, since the order of a dict is no part of a result.
        found = [leaf for _, leaf in sorted(named_leaves(result, ""), key=lambda pair: pair[0])]
        parts = [
            torch.tensor(leaf, device="cpu") if isinstance(leaf, float | complex) else leaf
            for leaf in [*found, *changed]
        ]
        tensors = [x for x in parts if isinstance(x, torch.Tensor) and is_dense(x) and x.numel()]
        if not tensors:  # Beside tensors, integers are mostly their sizes.
            tensors = [torch.tensor(x % 2**62, device="cpu") for x in found if isinstance(x, int)]
        most = _TENSORS_WITH_GRADIENTS if self._stage.problem.settings.backward else _TENSORS
        spread = tensors[:: math.ceil(len(tensors) / most) or 1]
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


def _error(actual: Digest, expected: Digest, noise: Sequence[float] = ()) -> float:
    """The largest relative error of any tensor that is further off than its `noise`."""
    if len(actual) != len(expected):
        return math.inf
    worst, excuses = 0.0, itertools.chain(noise, itertools.repeat(0.0))
    for ours, theirs, excused in zip(actual, expected, excuses, strict=False):
        if (distance := _distance(ours, theirs)) > excused:
            worst = max(worst, distance / max(_size(theirs), 1e-300))
    return worst


def _distance(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Over the elements that should be finite."""
    ours, theirs = _widened(actual), _widened(expected)
    return float((ours - theirs)[theirs.isfinite()].norm().nan_to_num(math.inf))


def _size(values: torch.Tensor) -> float:
    return _distance(torch.zeros((), device="cpu"), values)


def _ulp(values: torch.Tensor) -> float:
    inexact = values.is_floating_point() or values.is_complex()
    return torch.finfo(values.dtype).eps * _size(values) if inexact else 0.0


def _widened(values: torch.Tensor) -> torch.Tensor:
    return values.cpu().to(torch.complex128)


def _generators() -> list[torch.Tensor]:
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return [torch.get_rng_state(), *on_gpu]
