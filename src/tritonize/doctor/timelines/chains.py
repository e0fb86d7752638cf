"""Find the chains of small kernels that repeat in a run, with what their backward passes cost."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise

from tritonize.doctor.timelines.dataflow import Value, connect
from tritonize.doctor.timelines.intervals import Nest
from tritonize.doctor.timelines.names import operation, work_kind
from tritonize.doctor.timelines.operands import OPS, Operands, Tensor, op_name
from tritonize.doctor.timelines.record import NO_LINK
from tritonize.doctor.timelines.run import Run

SHORTEST, LONGEST = 3, 48
_BACKWARD = "autograd::engine::evaluate_function"
_NO_ARITHMETIC = ("copy", "fill", "zero")


@dataclass(slots=True)
class _Link:
    """One op, with all its kernels."""

    name: str
    operands: Operands | None
    op: int
    call: int
    time: float
    sequence: int
    kernels: int = 1


@dataclass
class Chain:
    names: tuple[str, ...]
    values: list[Value] | None
    """None without shapes and dtypes."""
    tensor: Tensor | None
    """Its largest operand."""
    call: int
    kernels: int
    runs: int = 0
    time: float = 0.0
    longest: float = 0.0
    """The time of its longest op, over all runs."""
    backward_kernels: int = 0
    backward_time: float = 0.0

    @property
    def arithmetic(self) -> list[str]:
        return [name for name in self.names if name not in _NO_ARITHMETIC]

    @property
    def idioms(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(value.idiom for value in self.values or () if value.idiom))


@dataclass
class Chains:
    chains: dict[object, Chain] = field(default_factory=dict)
    optimizer: list[int] = field(default_factory=list)
    """The kernels of optimiser steps, which have a cure of their own."""
    optimizer_name: str = ""


def find_chains(run: Run, waits: list[float]) -> Chains:
    """`waits` are the times at which the host waited. No chain reaches across one, or a step."""
    found, timeline = Chains(), run.timeline
    work, calls, ops = timeline.work, timeline.calls, timeline.ops
    optimizers = Nest(timeline.ranges, run.ranges["optimizer"])
    marks = (timeline.ranges.start[index] for index in run.ranges["step"])
    breaks = sorted([*waits, *marks], reverse=True)
    owners: dict[int, Chain] = {}
    streams: dict[str, list[_Link]] = {}

    def close(stream: str) -> None:
        for piece in _pieces(streams.pop(stream, [])):
            _count(piece, found, owners)

    for index in run.work:
        name, stream, call = work.name[index], work.lane[index], run.launch[index]
        kind, time = work_kind(name), work.length(index)
        issued = calls.start[call] if call >= 0 else work.start[index]
        while breaks and breaks[-1] <= issued:
            breaks.pop()
            close(stream)
        if kind == "memset":
            continue
        small = kind == "pointwise" or "multi_tensor_apply" in name
        if small and call >= 0 and (inside := optimizers.around(calls.lane[call], issued)):
            found.optimizer.append(index)
            found.optimizer_name = timeline.ranges.name[inside[0]]
            kind = ""
        around = run.ops_around(call) if kind == "pointwise" else []
        node = next((op for op in around if ops.name[op].startswith(_BACKWARD)), None)
        if kind != "pointwise" or node is not None:
            close(stream)
            if node is not None and (owner := owners.get(ops.link[node])):
                owner.backward_kernels += 1
                owner.backward_time += time
            continue
        links = streams.setdefault(stream, [])
        if not around:
            links.append(_Link(operation(name), None, -1, call, time, NO_LINK))
        elif links and links[-1].op == around[0]:
            links[-1].time += time
            links[-1].kernels += 1
        elif (op := op_name(ops.name[around[0]])) in OPS:
            sequence = max(ops.link[op] for op in around if ops.name[op].startswith("aten::"))
            links.append(_Link(op, ops.detail[around[0]], around[0], call, time, sequence))
        elif op not in _NO_ARITHMETIC:
            close(stream)
    for stream in list(streams):
        close(stream)
    return found


def _pieces(links: list[_Link]) -> Iterator[list[_Link]]:
    """A loop with nothing else in it is one long run of small kernels: cut it into its rounds."""
    if len(links) < SHORTEST:
        return
    start, end, period = _rounds([hash((link.name, link.operands)) for link in links])
    # A round of one or two ops is more likely applied again and again to its own result.
    length = period if period >= SHORTEST else 8
    # Counted from the end, since the start-up that was left out may have ended within a round.
    rounds = range(end, start - 1, -length) if end - start >= 2 * length else range(0)
    for before, after in pairwise(sorted({0, *rounds, len(links)})):
        for place in range(before, after, LONGEST):
            yield links[place : min(after, place + LONGEST)]


def _rounds(keys: list[int]) -> tuple[int, int, int]:
    """The start, end and period of a repetition that fills most of `keys`, or zeros."""
    middle = len(keys) // 2
    for period in range(1, min(LONGEST, middle) + 1):
        start = end = middle
        while (
            start > 0
            and start + period <= len(keys)
            and keys[start - 1] == keys[start - 1 + period]
        ):
            start -= 1
        while end < len(keys) and keys[end] == keys[end - period]:
            end += 1
        if end - start >= max(2 * period, 0.7 * len(keys)):
            return start, end, period
    return 0, 0, 0


@lru_cache(1 << 12)
def _groups(steps: tuple[tuple[str, Operands], ...]) -> list[list[Value]]:
    return connect(steps)


def _count(piece: list[_Link], found: Chains, owners: dict[int, Chain]) -> None:
    groups: list[tuple[list[_Link], list[Value] | None]] = [(piece, None)]
    if any(map(_typed, piece)):
        # An op whose operands could not be read fits nothing, so it drops out of every group.
        connected = _groups(tuple((link.name, _typed(link)) for link in piece))
        groups = [([piece[value.place] for value in group], group) for group in connected]
    for links, values in groups:
        names = tuple(link.name for link in links)
        if len(links) < SHORTEST or sum(name not in _NO_ARITHMETIC for name in names) < 2:
            continue
        key = names, tuple(link.operands for link in links)
        if not (chain := found.chains.get(key)):
            tensors = [tensor for link in links for tensor in _tensors(link)]
            largest = max(tensors, key=lambda tensor: tensor.bytes, default=None)
            # Its middle, since the ends may be a residual or a cast in the calling function.
            call, kernels = links[len(links) // 2].call, sum(link.kernels for link in links)
            chain = found.chains[key] = Chain(names, values, largest, call, kernels)
        chain.runs += 1
        chain.time += sum(link.time for link in links)
        chain.longest += max(link.time for link in links)
        owners.update((link.sequence, chain) for link in links if link.sequence != NO_LINK)


def _typed(link: _Link) -> Operands:
    return link.operands if link.operands and all(t.dtype for t in _tensors(link)) else ()


def _tensors(link: _Link) -> list[Tensor]:
    return [operand for operand in link.operands or () if isinstance(operand, Tensor)]
