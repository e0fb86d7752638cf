"""Guess which op feeds which. A trace has each operand's shape and dtype, but not its identity."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from tritonize.doctor.timelines.idioms import INPUT, Move, idioms
from tritonize.doctor.timelines.operands import ITEMSIZE, OPS, Operand, Operands, Tensor, Unrecorded

Step = tuple[str, Operands]


@dataclass(eq=False)
class Value:
    """The result of an op, or an input of the chain if it has none."""

    tensor: Tensor
    op: str = ""
    operands: list["Value | Operand"] = field(default_factory=list)
    place: int = -1
    used: bool = False
    idiom: str = ""
    over: tuple[tuple[int, ...], bool] = ((), False)
    """The axes of a reduction, and whether they are kept."""

    @property
    def sources(self) -> list["Value"]:
        return [operand for operand in self.operands if isinstance(operand, Value)]


def connect(steps: Sequence[Step]) -> list[list[Value]]:
    """The groups of ops that seem to feed each other, each in order."""
    values: list[Value] = []
    place = 0
    while place < len(steps):
        found = _idiom(steps, place, values) or _plain(steps[place], place, values)
        for value in found:
            for source in value.sources:
                source.used = True
        values += found
        place += len(found) or 1
    groups: list[list[Value]] = []
    for value in values:
        touched = {*value.sources}
        joined = [g for g in groups if any(v in touched or touched & {*v.sources} for v in g)]
        groups = [group for group in groups if group not in joined]
        members = [value, *(member for group in joined for member in group)]
        groups.append(sorted(members, key=lambda member: member.place))
    return groups


def _tensors(step: Step) -> list[int]:
    """Which operands the op reads. A copy's first is where it writes."""
    op, operands = step
    if op not in OPS:
        return []
    read = range(op == "copy", min(OPS[op].operands, len(operands)))
    return [index for index in read if isinstance(operands[index], Tensor)]


def _source(tensor: Operand, values: list[Value], taken: list[Value], reduced: bool) -> Value:
    """Python evaluates expressions as a stack does, so the latest unused result comes first."""
    assert isinstance(tensor, Tensor)
    fitting = [value for value in reversed(values) if value.tensor == tensor and value not in taken]
    unused = [value for value in fitting if not value.used]
    if unused or not reduced:
        # A new input is the safe guess: the caller can still pass one tensor twice.
        return unused[0] if unused else Value(tensor)
    # What is combined with a reduction's result is most often what was reduced.
    seen = [source for value in reversed(values) for source in value.sources]
    return next((value for value in seen if value.tensor == tensor), Value(tensor))


def _plain(step: Step, place: int, values: list[Value]) -> list[Value]:
    operands: list[Value | Operand] = list(step[1])
    taken: list[Value] = []
    pending = [value.tensor for value in values if not value.used and _from_reduction(value)]
    reduced = any(step[1][index] in pending for index in _tensors(step))
    for index in reversed(_tensors(step)):
        taken.append(_source(step[1][index], values, taken, reduced))
        operands[index] = taken[-1]
    value = _value(step, operands, place)
    return [value] if value else []


def _from_reduction(value: Value) -> bool:
    while value.op and OPS[value.op].result != "reduced" and len(value.sources) == 1:
        value = value.sources[0]
    return bool(value.op) and OPS[value.op].result == "reduced"


def _idiom(steps: Sequence[Step], place: int, values: list[Value]) -> list[Value]:
    for name, moves in idioms():
        if moves[0].op == steps[place][0] and (found := _follow(moves, steps, place, values)):
            for value in found:
                value.idiom = name if value.op != "copy" else ""
            return found
    return []


def _follow(
    moves: list[Move], steps: Sequence[Step], place: int, values: list[Value]
) -> list[Value]:
    """Casts may come between an idiom's ops, as under autocast."""
    made: dict[int, list[Value]] = {}
    found: list[Value] = []
    for number, move in enumerate(moves):
        casts = []
        while found and place < len(steps) and steps[place][0] == "copy":
            casts.append(place)
            place += 1
        if place == len(steps) or steps[place][0] != move.op:
            return []
        step, read = steps[place], _tensors(steps[place])
        if len(read) != len(move.tensors):
            return []
        if not found:
            first = _source(step[1][read[0]], values, [], False)
            # Autocast widens the first op's operand, but later ops still take the original.
            made[INPUT] = [*(first.sources if first.op == "copy" else []), first]
        for cast in casts:
            versions = (made[source] for source in move.tensors)
            wanted = steps[cast][1][1:2]
            held = next((held for held in versions if (held[-1].tensor,) == wanted), None)
            if not held or not (value := _value(steps[cast], [None, held[-1]], cast)):
                return []
            held.append(value)
            found.append(value)
        operands: list[Value | Operand] = [
            move.constant if isinstance(item, Unrecorded) and index < 2 and move.constant else item
            for index, item in enumerate(step[1])
        ]
        sources = move.tensors
        for order in (sources, sources[::-1] if move.op in ("add", "mul") else sources):
            fitting = [
                [value for value in made[source] if value.tensor == step[1][index]]
                for index, source in zip(read, order, strict=True)
            ]
            if all(fitting):
                break
        else:
            return []
        for index, choices in zip(read, fitting, strict=True):
            operands[index] = choices[-1]
        if not (value := _value(step, operands, place)):
            return []
        made[number] = [value]
        found.append(value)
        place += 1
    return found


def _value(step: Step, operands: list[Value | Operand], place: int) -> Value | None:
    """None if the operands are not what the op takes."""
    name, recorded = step
    if not _tensors(step):
        return None
    op = OPS[name]
    tensors = [item for item in recorded[: op.operands] if isinstance(item, Tensor)]
    if len(recorded) < op.operands:
        return None
    shape, dtype = _broadcast(tensors), _promoted(tensors)
    if op.result in ("first", "reduced"):
        if not isinstance(recorded[0], Tensor):
            return None
        dtype = recorded[0].dtype
    if op.result == "reduced":
        return _reduction(name, recorded, operands[:1], place)
    if name.endswith("softmax") and recorded[2:3] == (True,):
        dtype = "float32"
    if op.result == "bool" or (op.result == "float" and "float" not in dtype):
        dtype = "bool" if op.result == "bool" else "float32"
    if name == "copy":
        operands = [None, operands[1]]
    kept = op.operands + (name in ("add", "sub"))  # Their third is a factor.
    return None if shape is None else Value(Tensor(shape, dtype), name, operands[:kept], place)


def _reduction(
    name: str, recorded: Operands, source: list[Value | Operand], place: int
) -> Value | None:
    tensor, given = recorded[0], recorded[1] if len(recorded) > 1 else None
    assert isinstance(tensor, Tensor)
    if isinstance(given, Tensor) or not (rank := len(tensor.shape)):
        return None
    flags = [item for item in recorded[2:] if isinstance(item, bool)]
    keep = flags[-1] if flags else False
    axes = (given,) if type(given) is int else given if isinstance(given, tuple) else ()
    if isinstance(given, Unrecorded):
        axes, keep = (-1,), True
    if not all(-rank <= axis < rank for axis in axes):
        return None
    gone = {axis % rank for axis in axes} or set(range(rank))
    shape = tuple(
        1 if i in gone else n for i, n in enumerate(tensor.shape) if keep or i not in gone
    )
    dtype = "int64" if name == "sum" and "float" not in tensor.dtype else tensor.dtype
    if name in ("var", "std"):
        # The correction, or the older `unbiased`.
        source = [*source, next((int(item) for item in recorded[2:3] if item in (0, 1)), 1)]
    return Value(Tensor(shape, dtype), name, source, place, over=(axes, keep))


def _broadcast(tensors: list[Tensor]) -> tuple[int, ...] | None:
    columns = zip_longest(*(tensor.shape[::-1] for tensor in tensors), fillvalue=1)
    sizes = [set(column) - {1} or {1} for column in columns][::-1]
    return None if any(len(size) > 1 for size in sizes) else tuple(min(size) for size in sizes)


def _promoted(tensors: list[Tensor]) -> str:
    dtypes = {tensor.dtype for tensor in tensors if tensor.shape} or {t.dtype for t in tensors}
    if {"float16", "bfloat16"} <= dtypes:
        dtypes.add("float32")
    return max(dtypes, key=list(ITEMSIZE).index)
