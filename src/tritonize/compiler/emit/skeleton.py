"""What every shape of kernel shares: its names, its signature and its launch."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import sympy
import torch

from tritonize.compiler.emit.frame import Frame, Group, Parameters
from tritonize.compiler.emit.reuse import with_names_reused
from tritonize.compiler.emit.statements import Printer, Scope
from tritonize.compiler.emit.text import (
    docstring,
    indented,
    listed,
    names_in,
    packed,
    tidy,
    tuple_of,
    with_casts_apart,
    without_unused,
)
from tritonize.compiler.expr import Buffer
from tritonize.compiler.plan import Kernel
from tritonize.graph.names import Names
from tritonize.graph.nodes import Graph
from tritonize.graph.sizes import Size, python

# The variables that skeletons define.
_OWN_NAMES = """
    i numel row rows col cols batch batches tile across down inside in_rows in_cols at first block
    blocks ends split splits start length BLOCK ALIGN ROWS PEEL CONTIGUOUS VECTOR
"""
# A parameter of such a name would clash with the keywords and variables of Triton's launch.
_TRITONS_NAMES = """
    debug instrumentation_mode num_warps num_stages num_ctas maxnreg params specialization options
    backend specialize_impl
"""
_NAMELESS = re.compile(r"size\d*")
# In a function, under autocast, as one of two variants.
_DEEPEST_LAUNCH = 12


@dataclass(frozen=True)
class Context:
    """What printing a kernel needs of its file."""

    graph: Graph
    stem: str
    link: Callable[[str], str]
    """Gives the name of a definition from `runtime`, and sees that the file gets it."""
    carried: frozenset[str]
    """The names that `link` may give."""


@dataclass
class Printed:
    """A kernel's source, and the host statement that launches it."""

    source: str
    launch: str
    condition: str | None = None
    """When to choose it over the next variant."""


class Skeleton:
    def __init__(
        self,
        kernel: Kernel,
        context: Context,
        groups: Sequence[Group],
        extents: dict[str, Size],
        own: str = "",
    ) -> None:
        self.kernel = kernel
        self.context = context
        self._own = f"{_OWN_NAMES} {own}".split()
        names = Names([*self._own, *_TRITONS_NAMES.split(), *context.carried])
        self.parameters = Parameters(names, extents=extents)
        for buffer, _ in sorted(kernel.accesses(), key=lambda access: not any(access[1])):
            self.parameters.pointer(buffer)
        self.frame = Frame(groups, self.parameters)
        self.printer = Printer(kernel, self.frame, context.link)
        self.body = Scope()

    def begin(self, *statements: str) -> None:
        self.body.lines += [self.printer.linked(statement) for statement in statements]

    def finish(
        self,
        suffix: str,
        plan: str,
        summary: str,
        *settings: str,
        unspecialized: Sequence[str] = (),
        notes: Sequence[str] = (),
    ) -> Printed:
        """`plan` is the name of one in `runtime`, or an expression that is linked already."""
        name, given = self._name(suffix), self.parameters
        flags = ["CONTIGUOUS: tl.constexpr"] * bool(given.contiguous)
        floats = [
            name + ": tl.float64" * (dtype == torch.float64)
            for (_, dtype), name in given.floats.items()
        ]
        constants = [f"{setting}: tl.constexpr" for setting in settings]
        numbers = [*given.extents, *given.ints.values(), *flags, *floats]
        header = packed(f"def {name}(", [[*given.pointers.values()], numbers, constants], "):")
        lines = with_names_reused(without_unused(self.body.lines, self._own), self.printer.wishes)
        explained = "\n".join(f"- {note}" for note in [*notes, *self._legend(lines)])
        described = docstring([f"{summary} {self._traffic()}", explained], indent=4)
        idle = [f'"{parameter}"' for parameter in unspecialized]
        jit = packed("@triton.jit(do_not_specialize=[", [idle], "])") if idle else "@triton.jit"
        source = "\n".join([jit, header, *with_casts_apart(indented([described, *lines]))])
        return Printed(source, self._launch(name, plan))

    def _name(self, suffix: str) -> str:
        """One that packs, or is the second of its shape, is named after what it writes."""
        names, stem = self.context.graph.names, self.context.stem
        written = self.kernel.stores[0].buffer
        if written.purpose or f"{stem}_{suffix}" in names.taken:
            stem += f"_{written.name}"
        return names.fresh(f"{stem}_{suffix}")

    def _traffic(self) -> str:
        buffers = list(self.parameters.pointers)
        reads = [buffer.name for buffer in buffers if buffer in self.kernel.reads()]
        writes = [buffer.name for buffer in buffers if buffer in self.kernel.writes()]
        return (
            f"Reads {listed(reads)}, writes {listed(writes)}."
            if reads
            else f"Writes {listed(writes)}."
        )

    def _legend(self, lines: Sequence[str]) -> Iterator[str]:
        """Sentences on the parameters that do not explain themselves."""
        given, computed = self.parameters, self.context.graph.sources
        written = (buffer for buffer in given.pointers if buffer in self.kernel.writes())
        yield from (f"`{buffer.name}` is {buffer.purpose}." for buffer in written if buffer.purpose)
        numbers = [*given.ints.items(), *((size, name) for (size, _), name in given.floats.items())]
        # A formula is in the host's names, which must not mean something else here.
        others = {name for size, name in numbers if str(size) != name}
        for size, name in numbers:
            is_nameless = _NAMELESS.fullmatch(name) or name in given.floats.values()
            if isinstance(size, str) or not (size in computed or is_nameless):
                continue
            formula = _factored(computed.get(size, size))
            if not formula.is_Symbol and others.isdisjoint(map(str, formula.free_symbols)):
                yield f"`{name}` is {tidy(python(formula))}."
        used = names_in(lines)
        if self.kernel.outer and (idle := [f"`{x}`" for x in given.extents if x not in used]):
            yield f"{listed(idle)} only {'size' if idle[1:] else 'sizes'} the launch."

    def _launch(self, name: str, plan: str) -> str:
        given, link = self.parameters, self.context.link
        ints = [
            source if isinstance(source, str) else python(_factored(source))
            for source in given.ints
        ]
        for buffer in given.pointers:  # one call is quicker than one for each dimension
            each = [f"{buffer.name}.stride({dim})" for dim in range(len(buffer.shape))]
            start = ints.index(each[0]) if each and each[0] in ints else 0
            if each and ints[start : start + len(each)] == each:
                ints[start : start + len(each)] = [f"*{buffer.name}.stride()"]
        if given.contiguous:
            ints.append(" and ".join(map(_contiguity_test, given.contiguous)))
        parts = [
            [buffer.name for buffer in given.pointers],
            [python(extent) for extent in given.extents.values()],
            ints,
            [f"float({python(size)})" for size, _ in given.floats],
        ]
        while not parts[-1]:
            parts.pop()
        plan = link(plan) if plan.isidentifier() else plan
        groups = [[name, tidy(plan)], *map(_as_tuple, parts)]
        return packed(f"{link('launch')}(", groups, ")", indent=_DEEPEST_LAUNCH)


def _factored(size: Size) -> Size:
    """Strides are multiplied out while axes are merged, and read better as products."""
    return min(size, sympy.factor(size), key=sympy.count_ops) if size.is_Add else size


def _as_tuple(items: list[str]) -> list[str]:
    """The items, with the tuple's brackets on the first and the last."""
    if len(items) == 1 and items[0].startswith("*"):
        return [items[0][1:]]
    if len(items) < 2:
        return [tidy(tuple_of(items))]
    first, *middle, last = (tidy(f"[{item}]")[1:-1] for item in items)
    return [f"({first}", *middle, f"{last})"]


def _contiguity_test(buffer: Buffer) -> str:
    order = buffer.order or ()
    permuted = f".permute{order}" if list(order) != sorted(order) else ""
    return f"{buffer.name}{permuted}.is_contiguous()"
