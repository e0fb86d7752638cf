"""A kernel's parameters, and its indices as the variables that its skeleton defines."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import sympy
import torch

from tritonize.compiler.addresses import dense_offset
from tritonize.compiler.arrays import Index
from tritonize.compiler.expr import Buffer
from tritonize.graph.names import Names
from tritonize.graph.sizes import Axis, Size, axes_in, flatten, product, python, same, unflatten


@dataclass(eq=False)
class Group:
    """Axes that a kernel runs over with one variable, such as `row`."""

    name: str
    members: tuple[Axis, ...]
    mask: str | None = None
    """The variable or condition that says which lanes are in range. None for a scalar."""
    narrow: bool = False
    """Whether it stays below 2**31, so that its members can come from the quicker division."""
    variable: Axis = field(init=False)

    def __post_init__(self) -> None:
        self.variable = Axis(self.name, integer=True, nonnegative=True)
        self.variable.size = product(axis.size for axis in self.members)

    def name_of(self, start: int, stop: int | None = None) -> str:
        """Of one member, or of the joint index of several."""
        members = range(start, stop or start + 1)
        roles = [role for k in members if (role := self.members[k].role)]
        if len(roles) == len(members):
            return "_".join(roles)
        return self.name + "".join(map(str, members))

    @property
    def flat(self) -> Size:
        return flatten(self.members, [axis.size for axis in self.members])


def as_multiple(size: Size, members: Sequence[Axis]) -> tuple[Size, Size] | None:
    """`(factor, rest)`, if `size` depends on the axes only through their flat position."""
    size = sympy.expand(size)
    factor = size.coeff(members[-1])
    rest = sympy.expand(size - factor * flatten(members, [axis.size for axis in members]))
    return None if axes_in(rest) & set(members) or axes_in(factor) else (factor, rest)


@dataclass
class Parameters:
    """What a kernel takes, in the launcher's order. Each maps a name to its source on the host."""

    names: Names
    pointers: dict[Buffer, str] = field(default_factory=dict)
    extents: dict[str, Size] = field(default_factory=dict)
    ints: dict[Size | str, str] = field(default_factory=dict)
    contiguous: dict[Buffer, None] = field(default_factory=dict)
    """The buffers whose layout the CONTIGUOUS flag vouches for."""
    floats: dict[tuple[Size, torch.dtype], str] = field(default_factory=dict)
    vector: int = 1
    """While it is set, a size that is a multiple of it is written as one."""
    preferred: dict[Size | str, str] = field(default_factory=dict)
    """Names for numbers that have several uses, where the first use's would mislead."""

    def pointer(self, buffer: Buffer) -> str:
        if buffer not in self.pointers:
            self.pointers[buffer] = self.names.fresh(f"{buffer.name}_ptr")
        return self.pointers[buffer]

    def stride(self, buffer: Buffer, dim: int) -> str:
        return self.whole(f"{buffer.name}.stride({dim})", f"{buffer.name}_stride{dim}")

    def whole(self, source: Size | str, wish: str) -> str:
        if source not in self.ints:
            self.ints[source] = self.names.fresh(self.preferred.get(source, wish))
        return self.ints[source]

    def real(self, size: Size, dtype: torch.dtype, wish: str) -> str:
        if (size, dtype) not in self.floats:
            self.floats[size, dtype] = self.names.fresh(size.name if size.is_Symbol else wish)
        return self.floats[size, dtype]

    def size(self, size: Size, wish: str = "size") -> str:
        """A number that is the same for the whole launch.

        Parameters are 32 bits wide where they fit, so the host does whatever might overflow.
        """
        if size.is_Integer:
            return f"({size})"
        content, rest = size.as_content_primitive() if self.vector > 1 else (1, size)
        if self.vector > 1 and content % self.vector == 0:
            count = content // self.vector * rest
            return f"({self.whole(count, count.name if count.is_Symbol else wish)} * {self.vector})"
        for name, extent in reversed(self.extents.items()):
            gap = sympy.expand(size - extent)
            if gap == 0 or (gap.is_Integer and not extent.is_Integer and gap < 0):
                return f"({name} - {-gap})" if gap else name
        constant, moving = size.as_coeff_Add()
        if moving.is_Symbol and moving.is_nonnegative and constant < 0:
            return f"({self.size(moving)} - {-constant})"
        return self.whole(size, size.name if size.is_Symbol else wish)


def _unbracketed(factor: str) -> str:
    """For after an index, which is 64 bits wide: by itself, `stride * 4` might overflow."""
    return factor[1:-1] if re.fullmatch(r"\(\w+ \* \d+\)", factor) else factor


def _terms(
    total: Size, named: Callable[[Size], str | None], step: Callable[[Size, Size], str]
) -> list[str]:
    """One term for each moving part, outermost first, and one for all that is fixed."""
    factors: dict[Size, Size] = {}
    for term in total.args:
        factor, moving = term.as_independent(*axes_in(term), as_Add=False)
        factors[moving] = factors.get(moving, 0) + factor

    def rank(moving: Size) -> tuple:
        factor = sympy.sympify(factors[moving])
        weight = sum(len(term.free_symbols) for term in sympy.Add.make_args(factor))
        return moving == 1, factor.could_extract_minus_sign(), -weight, factor == 1, str(moving)

    terms = []
    for moving in sorted(factors, key=rank):
        factor = sympy.sympify(factors[moving])
        sign = -1 if all(t.could_extract_minus_sign() for t in sympy.Add.make_args(factor)) else 1
        parts = [python(moving, named)] if moving != 1 else []
        if moving == 1 or sign * factor != 1:
            parts.append(step(moving, sign * factor))
        terms.append("-" * (sign < 0) + " * ".join(parts))
    return terms


class Frame:
    def __init__(self, groups: Iterable[Group], parameters: Parameters) -> None:
        self.groups = list(groups)
        self.parameters = parameters
        self.shortcuts: dict[Size, str] = {}
        """Variables that the skeleton has already computed."""

    def touched(self, axes: Iterable[Axis]) -> list[Group]:
        wanted = set(axes)
        return [group for group in self.groups if wanted & set(group.members)]

    def grouped(self, size: Size) -> Size:
        """`size`, in the groups' own variables wherever that needs no division."""
        for group in self.touched(axes_in(size)):
            if len(group.members) == 1:
                size = size.xreplace({group.members[0]: group.variable})
            elif parts := as_multiple(size, group.members):
                size = parts[0] * group.variable + parts[1]
        return size

    def needs_members(self, size: Size) -> bool:
        return bool(self.touched(axes_in(self.grouped(size))))

    def shortcut(self, size: Size) -> str | None:
        grouped = self.grouped(size)
        return next((name for known, name in self.shortcuts.items() if same(known, grouped)), None)

    def member(self, axis: Axis, member: Callable[[Axis], str]) -> tuple[Group, str, str]:
        """The group of an axis, a name for it, and how to compute it."""
        (group,) = self.touched([axis])
        k = group.members.index(axis)
        name = group.name_of(k)
        place = unflatten(group.variable, [each.size for each in group.members])[k]
        place = self.grouped(place)  # A phase has a count of taps of its own.
        source = self._unflattened(place, member, group, name)
        if group.narrow:
            names = "|".join(each.name for each in self.groups)
            source = re.sub(rf"\b({names})\b", r"\1.to(tl.int32)", source)
            source += ".to(tl.int64)"
        return group, name, source

    def _unflattened(
        self, place: Size, member: Callable[[Axis], str], group: Group, name: str
    ) -> str:
        """A divisor is named as one member's size, or else as the span of a step of `name`."""
        sizes = {axis.size: f"{group.name_of(k)}_size" for k, axis in enumerate(group.members)}
        return self._text(place, member, f"{name}_span", sizes)

    def index(self, size: Size, member: Callable[[Axis], str], wish: str = "size") -> str:
        """An index as source. `member` names the variable of an axis that shares its group."""
        return self.shortcut(size) or self._text(self.grouped(size), member, wish)

    def _text(
        self,
        size: Size,
        member: Callable[[Axis], str],
        wish: str,
        wishes: Mapping[Size, str] | None = None,
    ) -> str:
        variables = {group.variable: group.name for group in self.groups}

        def step(moving: Size, factor: Size) -> str:
            """A stride is named after the index that it multiplies."""
            if moving == 1:
                return self.parameters.size(factor, re.sub("stride$", "offset", wish))
            tensor, index = wish.removesuffix("stride"), python(moving, named)
            name = f"{tensor}{index}_stride" if tensor != wish and index.isidentifier() else wish
            return _unbracketed(self.parameters.size(factor, name))

        def named(part: Size) -> str | None:
            if isinstance(part, Axis):
                return variables.get(part) or member(part)
            if not axes_in(part):
                return self.parameters.size(part, (wishes or {}).get(part, wish))
            if type(part).__name__ == "Pick":
                a, b, c, d = (python(arg, named) for arg in part.args)
                return f"tl.where({a} < {b}, {c}, {d})"
            if part.is_Add:
                return " + ".join(_terms(part, named, step)).join("()").replace("+ -", "- ")
            fixed, moving = part.as_independent(*axes_in(part), as_Add=False)
            if part.is_Mul and not fixed.is_Number and not part.could_extract_minus_sign():
                return f"({python(moving, named)} * {step(moving, fixed)})"
            return None

        return python(size, named)

    def offset(self, buffer: Buffer, index: Index, member: Callable[[Axis], str]) -> str:
        """Where an element lies, as terms to add to the pointer."""
        dense, wish = dense_offset(buffer, index), f"{buffer.name}_stride"
        if not buffer.strided:
            return self.index(dense, member, wish)
        terms = []
        for dim, place in enumerate(index):
            if place == 0:
                continue
            if axes_in(place):
                terms.append(f"{self.index(place, member)} * {self.parameters.stride(buffer, dim)}")
            else:
                source = f"{python(place)} * {buffer.name}.stride({dim})"
                terms.append(self.parameters.whole(source, f"{buffer.name}_offset"))
        # Offsets that are 32 bits wide go last, so that the sum is already 64.
        general = " + ".join(sorted(terms, key=lambda term: bool(re.fullmatch(r"\w+", term))))
        if dense is None or self.needs_members(dense):
            return general or "0"
        if self.shortcut(dense) or any(map(self.needs_members, index)):
            self.parameters.contiguous[buffer] = None
            return f"{self.index(dense, member, wish)} if CONTIGUOUS else {general}"
        return general or "0"
