"""Expressions as Triton statements, under the user's names and beside their source lines."""

import math
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import sympy
import torch

from tritonize.compiler.arrays import Index, Label
from tritonize.compiler.emit.frame import Frame, Group
from tritonize.compiler.emit.loads import Loads
from tritonize.compiler.emit.naming import Naming
from tritonize.compiler.emit.primitives import INFIX, function_for, is_negative_zero, triton_type
from tritonize.compiler.emit.stencils import leads, shift_terms, stencil_centres
from tritonize.compiler.emit.text import comment, tidy
from tritonize.compiler.expr import (
    TRUE,
    Buffer,
    Expr,
    Lookup,
    axes_of,
    cast,
    walk,
    working,
)
from tritonize.compiler.plan import Kernel, Store
from tritonize.graph.nodes import Origin
from tritonize.graph.sizes import Axis, Size, axes_in, number
from tritonize.problem.tensors import HALVES

# An unnamed expression longer than this gets a statement of its own.
_LONGEST = 64
_EXTREMES = {2**63 - 1: "2**63 - 1", -(2**63): "-(2**63)"}
_BEFORE_OVERWRITING = "tl.debug_barrier()  # no thread may overwrite what another has yet to load"


@dataclass
class Scope:
    """The body of the kernel, or of a loop over the `own` group."""

    parent: "Scope | None" = None
    own: Group | None = None
    lines: list[str] = field(default_factory=list)
    known: dict[object, str] = field(default_factory=dict)
    origin: Origin | None = None
    quoted: set[Origin] = field(default_factory=set)
    eviction: str | None = None

    def lookup(self, key: object) -> str | None:
        return self.known.get(key) or (self.parent and self.parent.lookup(key)) or None

    def add(self, statement: str, origin: Origin | None = None) -> None:
        if origin and origin.text and origin != self.origin:
            self.lines += [""] * (self.origin is None and bool(self.lines)) + comment(origin.text)
            self.origin = origin
            self.quoted.add(origin)
        self.lines.append(tidy(statement))


class Printer:
    def __init__(self, kernel: Kernel, frame: Frame, link: Callable[[str], str]) -> None:
        self.kernel = kernel
        self.frame = frame
        self.link = link
        self.parameters = frame.parameters
        self.whole_mask: str | None = None
        """The conjunction of every group's mask."""
        self.reduce: Callable[[Expr, Scope], str] | None = None
        """Set where a reduction is one expression, and not a loop."""
        self.scan: Callable[[Expr, Scope], None] | None = None
        """Emits the statements that give a scan its name."""
        self.random: Callable[[str, Size], str | None] = lambda seed, place: None
        self._centres = stencil_centres(kernel)
        self._names: dict[object, str] = {}
        self.wishes: dict[str, str] = {}
        """For each variable that holds an expression, the name that it would rather have."""
        self._users: dict[Expr, list[str]] = {}
        for expr in walk(store.value for store in kernel.stores):
            for arg in expr.args:
                self._users.setdefault(arg, []).append(expr.op)
        self._stored = Counter(store.value for store in kernel.stores)
        self._loads = Loads(kernel)
        self._naming = Naming(kernel, self._centres, self._loads)

    def name(self, key: object, wish: str = "value") -> str:
        """The same in every loop."""
        if key not in self._names:
            wish = self._naming.wish(key, wish) if isinstance(key, Expr) else wish
            self._names[key] = self.parameters.names.fresh(wish)
            self.wishes |= {self._names[key]: wish} if isinstance(key, Expr) else {}
        return self._names[key]

    def origin(self, expr: Expr) -> Origin | None:
        return self._label(expr).origin

    def _label(self, expr: Expr) -> Label:
        return self.kernel.labels.get(expr) or Label()

    def prepare(self, roots: Iterable[Expr], scope: Scope) -> None:
        """Emit the statements that `roots` need: loads first, then in the user's order."""
        needed = [
            e for e in walk(roots, stop=lambda e: bool(scope.lookup(e))) if not scope.lookup(e)
        ]
        masks = set(walk(expr.args[0] for expr in needed if expr.op == "load"))
        # What leads to an index is the user's own work, and keeps its place among their lines.
        masks -= set(walk(arg for expr in needed if expr.op == "load" for arg in expr.args[1:]))
        early = masks | set(filter(self._loads.within, needed))
        rank: dict[Expr, int] = {}
        for expr in needed:
            origin = None if expr in early else self.origin(expr)
            rank[expr] = max([origin.order if origin else 0, *(rank.get(a, 0) for a in expr.args)])
        late: dict[Expr, int] = {}
        for expr in reversed(needed):
            rank[expr] = late.get(expr, rank[expr])
            for arg in filter(self._comes_late, expr.args):
                late[arg] = min(late.get(arg, rank[expr]), rank[expr])
        # A step with no line of its own, such as one tap of a window, takes the one it leads to.
        lines: dict[Expr, Origin | None] = {}
        for expr in reversed(needed):
            lines[expr] = (self.origin(expr) if rank[expr] else None) or lines.get(expr)
            for arg in expr.args:
                lines[arg] = lines[expr] or lines.get(arg)
        length: dict[Expr, int] = {}
        for expr in sorted(needed, key=rank.__getitem__):
            length[expr] = 8 + sum(length.get(arg, 4) for arg in expr.args)
            is_last = not self._users.get(expr)
            if expr in self._loads.covered:
                continue
            if self._deserves_statement(expr) or (length[expr] > _LONGEST and not is_last):
                # Random bits stand among the loads, ahead of the line that they serve.
                is_step = expr not in early and expr.op != "random" and not self.origin(expr)
                own = self.origin(expr) if rank[expr] and expr not in late else None
                self.define(expr, scope, lines[expr] if is_step else own)
                # What uses a neighbour comes next.
                length[expr] = _LONGEST if self._neighbouring(expr) else 4

    def _neighbouring(self, expr: Expr) -> tuple[Buffer, Index] | None:
        """What it loads, if that is one of a stencil's neighbours."""
        load = self._loads.within(expr)
        return load.detail if load and load.detail in self._centres else None

    def _comes_late(self, expr: Expr) -> bool:
        access = self._neighbouring(expr)
        return access is not None and not leads(*access, self._centres[access])

    def _deserves_statement(self, expr: Expr) -> bool:
        users = self._users.get(expr, [])
        if expr.op == "load" and users == ["cast"] and not self._stored[expr]:
            return expr.dtype not in HALVES
        if self._loads.within(expr) or expr.op in ("reduce", "scan", "random"):
            return True
        if _is_weak(expr) or (expr.op == "size" and isinstance(expr.detail, Axis)):
            return False
        is_short = expr.op == "size" and sympy.count_ops(expr.detail) <= 2
        shared = len(users) + self._stored[expr] > 1 and not is_short
        return shared or bool(self._label(expr).name)

    def define(self, expr: Expr, scope: Scope, origin: Origin | None) -> None:
        if expr.op == "scan":
            assert self.scan is not None
            self.scan(expr, scope)
            scope.known[expr] = self.name(expr)
            return
        if expr.op in ("maximum", "minimum"):  # A window's would nest one call for each tap.
            before = expr.args[0]
            if before.op == expr.op and not scope.lookup(before):
                self.define(before, scope, origin)
        text = self.typed(expr, scope)
        name = scope.known[expr] = self.name(expr)
        scope.add(f"{name} = {text}", origin)

    def hoist(self, roots: Sequence[Expr], scope: Scope, moving: Iterable[Axis]) -> None:
        """Emit, ahead of a loop, the parts of `roots` that do not change in it."""
        axes = set(moving)
        parts = walk(roots, stop=lambda expr: not expr.axes & axes)
        fixed = [expr for expr in parts if not expr.axes & axes and not _is_weak(expr)]
        self.prepare(fixed, scope)

    def text(self, expr: Expr, scope: Scope) -> str:
        """Source for the value. A number stays a Python number, and takes its partner's type."""
        if name := scope.lookup(expr):
            return name
        op, args = expr.op, expr.args
        if op == "const":
            return f"({_literal(expr.detail)})" if _survives_as_literal(expr) else self._full(expr)
        if op == "size":
            if not expr.detail.is_integer:
                return self.parameters.real(expr.detail, expr.dtype, self._naming.number(expr))
            return self.index(expr.detail, scope)
        if op == "load":
            return self._load(expr, scope)
        if (load := self._loads.padded.get(expr)) and not scope.lookup(args[1]):
            loaded = self._load(load, scope, other=_literal(args[2].detail))
            return loaded + f".to({triton_type(expr.dtype)})" * (load is not args[1])
        if op == "reduce":
            assert self.reduce is not None
            return self.reduce(expr, scope)
        if op == "random":
            seed = self.text(args[0], scope)
            place = self.index(expr.detail, scope)
            place = place if axes_in(expr.detail) else f"tl.cast({place}, tl.int64)"
            return self.random(seed, expr.detail) or self.call("{random_bits}", seed, place)
        if op in ("cast", "bitcast"):
            option = ", bitcast=True" * (op == "bitcast")
            return f"{self.typed(args[0], scope)}.to({triton_type(expr.dtype)}{option})"
        if op == "neg" and expr.dtype.is_floating_point and self._sees_sign_of_zero(expr):
            return f"(-1.0 * {self.typed(args[0], scope)})"  # Triton's -x is 0 - x
        if op in ("neg", "not"):
            return f"({'-' if op == 'neg' else '~'}{self.typed(args[0], scope)})"
        texts = self._operands(expr, scope)
        if op in INFIX:
            return f"({texts[0]} {INFIX[op]} {texts[1]})"
        return self.call(function_for(op, expr.dtype.is_floating_point), *texts)

    def _sees_sign_of_zero(self, expr: Expr) -> bool:
        blind = {"exp", "exp2", "add", "sub", "sigmoid", "lt", "le", "gt", "ge", "eq", "ne"}
        return not blind.issuperset(self._users.get(expr, []))

    def _operands(self, expr: Expr, scope: Scope) -> list[str]:
        values = expr.args[-2:] if expr.op == "where" else expr.args
        anchored = not all(map(_is_weak, values))
        wide = expr.args[-1].dtype in (torch.float32, torch.float64, torch.int32, torch.int64)
        lenient = expr.op in (*INFIX, "where", "settled_product")
        lenient |= expr.op in ("maximum", "minimum") and wide
        return [
            self.text(arg, scope)
            if lenient and (anchored or arg is not values[0]) and arg in values
            else self.typed(arg, scope)
            for arg in expr.args
        ]

    def typed(self, expr: Expr, scope: Scope) -> str:
        """Source for the value as a Triton tensor of exactly its type."""
        return self._full(expr, scope) if _is_weak(expr) else self.text(expr, scope)

    def _full(self, expr: Expr, scope: Scope | None = None) -> str:
        if is_negative_zero(expr):
            return f"(tl.full([], 0.0, {triton_type(expr.dtype)}) * -1.0)"
        value = _literal(expr.detail) if expr.op == "const" else self.text(expr, scope or Scope())
        value = str(int(expr.detail)) if expr.op == "const" and expr.dtype == torch.bool else value
        if expr.op == "size" and expr.detail.is_integer:
            return f"tl.cast({value}, {triton_type(expr.dtype)})"
        return f"tl.full([], {value}, {triton_type(expr.dtype)})"

    def call(self, function: str, *args: str) -> str:
        return self.linked(f"{function}({', '.join(args)})")

    def linked(self, source: str) -> str:
        """`source`, with each `{name}` replaced by that function's name in this file."""
        return source.format_map(_Linking(self.link))

    def index(self, size: Size, scope: Scope) -> str:
        return self.frame.index(size, lambda axis: self._member(axis, scope))

    def _member(self, axis: Axis, scope: Scope) -> str:
        if isinstance(axis, Lookup):
            return self.typed(axis.value, scope)
        if not scope.lookup(axis):
            group, wish, source = self.frame.member(axis, lambda x: self._member(x, scope))
            home = scope if scope.own is group or scope.parent is None else scope.parent
            home.known[axis] = self.name(axis, wish)
            home.add(f"{home.known[axis]} = {source}")
        return self._names[axis]

    def mask(self, axes: Iterable[Axis]) -> list[str]:
        masks = [group.mask for group in self.frame.touched(axes) if group.mask]
        return [self.whole_mask] if len(masks) > 1 and self.whole_mask else masks

    def offset(self, buffer: Buffer, index: Index, scope: Scope) -> str:
        return self.frame.offset(buffer, index, lambda axis: self._member(axis, scope))

    def address(self, buffer: Buffer, index: Index, scope: Scope, of: str | None = None) -> str:
        """`of` is the user's name for what lies there."""
        pointer = self.parameters.pointer(buffer)
        if not (offset := scope.lookup((buffer, index))):
            offset = self.offset(buffer, index, scope)
            if " if CONTIGUOUS " in offset:
                wish = f"{of or buffer.name}_at"
                name = scope.known[buffer, index] = self.name((buffer, index), wish)
                scope.add(f"{name} = {offset}")
                offset = name
        offset = tidy(offset)
        return pointer if offset == "0" else f"{pointer} + {offset}"

    def _neighbour(self, buffer: Buffer, index: Index, scope: Scope) -> str:
        centre = self._centres[buffer, index]
        key = buffer, centre, "pointer"
        if not scope.lookup(key):
            address = self.address(buffer, centre, scope)
            scope.known[key] = self.name(key, f"{buffer.name}_here")
            scope.add(f"{scope.known[key]} = {address}")
        return self._names[key] + "".join(shift_terms(buffer, index, centre, self.parameters))

    def _load(self, expr: Expr, scope: Scope, other: str = "") -> str:
        (buffer, index), condition = expr.detail, expr.args[0]
        if expr.detail in self._centres:
            address = self._neighbour(buffer, index, scope)
        else:
            widened = cast(expr, working(expr.dtype))
            name = self._naming.told_apart(widened) or self._label(widened).name
            address = self.address(buffer, index, scope, name)
        along = self.frame.touched(axes_of(index))
        # An address needs the shape of its mask, to which a scalar adds nothing.
        for group in self.frame.touched(expr.axes):
            address += f" + 0 * {group.name}" * (group not in along and group.mask is not None)
        masks = self.mask(expr.axes) + [self.typed(condition, scope)] * (condition is not TRUE)
        options = f", mask={' & '.join(masks)}" * bool(masks)
        options += f", other={other}" * bool(masks and other)
        # What does not move with every axis is read again by other programs.
        members = {axis for group in self.frame.groups for axis in group.members}
        if scope.eviction and members <= axes_of(index):
            options += f', eviction_policy="{scope.eviction}"'
        return f"tl.load({address}{options})"

    def store(self, stores: Sequence[Store], scope: Scope) -> None:
        """All values are computed before any is stored, since a store may overwrite an input."""
        values = [as_stored(store) for store in stores]
        self.prepare(values, scope)
        if len(self.kernel.stores) > 1 and any(store.buffer.strided for store in stores):
            scope.lines.append(_BEFORE_OVERWRITING)
        for store, value in zip(stores, values, strict=True):
            address, masks = self.address(store.buffer, store.index, scope), self.mask(store.axes)
            options = f", mask={' & '.join(masks)}" * bool(masks)
            options += f', eviction_policy="{scope.eviction}"' * bool(scope.eviction)
            is_quoted = scope.lookup(value) and store.origin in scope.quoted
            origin = None if is_quoted else store.origin
            scope.add(f"tl.store({address}, {self.typed(value, scope)}{options})", origin)


class _Linking(dict):
    def __init__(self, link: Callable[[str], str]) -> None:
        self.link = link

    def __missing__(self, name: str) -> str:
        return self.link(name)


def as_stored(store: Store) -> Expr:
    """A store rounds to a half type by itself."""
    value = store.value
    if store.buffer.dtype in HALVES and value.op == "cast":
        narrow = cast(value, store.buffer.dtype)
        if narrow.op == "cast" and narrow is value.args[0]:
            return narrow.args[0]
    return value


def _is_weak(expr: Expr) -> bool:
    """Whether its source may be a Python number: Triton makes a parameter that is 1 a constant."""
    return expr.op == "const" or (expr.op == "size" and not expr.axes)


def _literal(value: float) -> str:
    if isinstance(value, int):
        return _EXTREMES.get(value) or number(value)
    mantissa, exponent = math.frexp(value)
    return f"2.0 ** {exponent - 1}" if mantissa == 0.5 and exponent < -12 else number(value)


def _survives_as_literal(constant: Expr) -> bool:
    """Triton reads a float literal as float32 if that is in range, and as float64 if not."""
    value = constant.detail
    if not constant.dtype.is_floating_point or value != value or abs(value) in (0, float("inf")):
        return constant.dtype != torch.bool and not is_negative_zero(constant)
    if not 2.0**-126 <= abs(value) <= torch.finfo(torch.float32).max:
        return False
    return (
        constant.dtype != torch.float64 or struct.unpack("f", struct.pack("f", value))[0] == value
    )
