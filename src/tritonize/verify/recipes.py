"""Write the source that builds a trial's tensors: their values, then their layout."""

import keyword
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from tritonize.verify.sizes import Slot, Values
from tritonize.verify.trial import NONFINITE

Shape = tuple[int, ...]

# `{x}` is the variable and `{n}` the shape. All are drawn in float32 or float64, then cast.
FLOATS = {
    "normal": "{x} = torch.randn({n})",
    "uniform": "{x} = torch.rand({n})",
    "negative": "{x} = -2 - 3 * torch.rand({n})",
    "tiny": "{x} = 1e-3 * torch.randn({n})",
    "large": "{x} = 30 * torch.randn({n})",
    "offset": "{x} = 300 + torch.randn({n})",
    "sunken": "{x} = -300 + torch.randn({n})",
    "ties": "{x} = torch.randint(-3, 4, {n}).float()",
    "sparse": "{x} = torch.randn({n}) * (torch.rand({n}) < 0.5)",
    "spike": "{x} = torch.randn({n})\n{x}[{last}] = 100",
    "constant": "{x} = torch.full({n}, {power})",
    "zeros": "{x} = torch.zeros({n})",
    "masked": "{x} = torch.randn({n})\n{x}[{most}] = -torch.inf",
    "infinite": "{x} = torch.randn({n})\n{x}.view(-1)[{few}] = torch.inf",
    "nan": "{x} = torch.randn({n})\n{x}.view(-1)[{few}] = torch.nan",
    "nan first": "{x} = torch.randn({n})\n{x}.view(-1)[0] = torch.nan",
}
SPECIAL = {
    "edges": "{x} = torch.tensor({edges}, dtype={wide})[torch.randint({count}, {n})].clone()",
    "halves": "{x} = torch.randint(-8, 8, {n}) + 0.5",
    "wide": FLOATS["normal"],
    "ignored": FLOATS["normal"],
}
"""Values that only some references are tried on."""
WIDE = {torch.int32: 2**28, torch.int64: 2**40}
"""Beyond what float32, and what int32, holds exactly."""

VALUES_SAID = {
    "normal": "randn",
    "uniform": "rand",
    "negative": "negative values",
    "tiny": "randn * 1e-3",
    "large": "randn * 30",
    "offset": "randn + 300",
    "sunken": "randn - 300",
    "ties": "small integers with ties",
    "sparse": "randn with zeros",
    "spike": "a spike in the last element",
    "constant": "constants",
    "zeros": "zeros",
    "masked": "rows that start with -inf",
    "infinite": "randn with inf",
    "nan": "randn with NaN",
    "nan first": "randn with NaN first",
    "edges": "the constants that the reference compares with",
    "halves": "half-integers",
    "wide": "large integers",
    "ignored": "randn, with ignore_index among the targets",
    "example": "the example's values",
    "make_inputs": "make_inputs",
}


def _permuted(shape: Shape, order: list[int]) -> tuple[Shape, str]:
    """The shape to allocate and the view of it, with the axes in memory in this order."""
    if order == sorted(order):
        return shape, ""
    back = ", ".join(str(order.index(axis)) for axis in range(len(shape)))
    return tuple(shape[axis] for axis in order), f".permute({back})"


def _stepped(shape: Shape) -> tuple[Shape, str]:
    return (*shape[:-1], 2 * shape[-1]), "[..., ::2]"


def _padded(shape: Shape) -> tuple[Shape, str]:
    return tuple(size + 3 for size in shape), f"[{', '.join(f'1:{size + 1}' for size in shape)}]"


def _expanded(shape: Shape, axis: int) -> tuple[Shape, str]:
    stored = tuple(1 if i == axis % len(shape) else size for i, size in enumerate(shape))
    return stored, f".expand({shape})"


LAYOUTS: dict[str, Callable[[Shape], tuple[Shape, str]]] = {
    "contiguous": lambda shape: (shape, ""),
    "transposed": lambda shape: _permuted(shape, list(reversed(range(len(shape))))),
    "channels-last": lambda shape: _permuted(shape, [0, *range(2, len(shape)), 1][: len(shape)]),
    "stepped": _stepped,
    "sliced": _padded,
    "expanded": lambda shape: _expanded(shape, 0),
    "expanded along the last axis": lambda shape: _expanded(shape, -1),
    "misaligned": lambda shape: ((torch.Size(shape).numel() + 1,), f"[1:].view({shape})"),
}


@dataclass(frozen=True)
class Integers:
    """The rules that an integer tensor's values obey: `low <= value < high`, and perhaps more."""

    low: int = 0
    high: int = 1
    bound: Slot | None = None
    """If set, `high` counts from this size."""
    plain: bool = False
    """Data, not indices or lengths, so that other magnitudes and signs are fair."""
    ascending: bool = False
    starts: bool = False
    """The first value is `low`, as in offsets that begin with the first group's start."""
    ends: bool = False
    """The last value is `high - 1`, as in all offsets."""
    distinct: bool = False
    marker: int | None = None
    """A negative value among indices, such as an `ignore_index`."""


@dataclass(frozen=True)
class TensorForm:
    """What is kept of one of the example's tensors."""

    name: str
    dtype: torch.dtype
    shape: Shape
    order: tuple[int, ...]
    """Its axes, from the longest stride to the shortest."""
    integers: Integers | None = None
    csr: torch.dtype | None = None
    """For a sparse CSR tensor, the dtype of its indices."""
    edges: tuple[float, ...] = ()
    """The constants with which the reference compares."""
    ignored: int | None = None
    """The reference's `ignore_index`."""


def variable(name: str) -> str:
    plain = re.sub(r"\W+", "_", name).strip("_") or "x"
    taken = ("torch", "reference", "candidate", "args", "name", "value", "noise", "parameters")
    return f"{plain}_" if plain in taken or keyword.iskeyword(plain) else plain


def tensor_source(
    form: TensorForm, shape: Shape, values: str, layout: str, place: int, slots: Values
) -> tuple[str, str]:
    """The lines that fill one tensor, and the line that gives it its layout."""
    x, rules = variable(form.name), form.integers
    ordered = rules is not None and (rules.ascending or rules.distinct)
    if not shape or form.csr or (ordered and layout not in ("stepped", "misaligned")):
        stored, view = shape, ""
    elif layout == "example":
        stored, view = _permuted(shape, list(form.order))
    else:
        stored, view = LAYOUTS[layout](shape)

    if form.dtype == torch.bool:
        share = {"zeros": 0, "constant": 1, "sparse": 0.05}.get(values, 0.5)
        lines = [f"{x} = torch.rand({stored}) < {share}"]
    elif rules is not None:
        if values == "wide" and rules.plain and form.dtype in WIDE:
            rules = replace(rules, high=max(rules.high, WIDE[form.dtype]))
        if values == "ignored" and not rules.plain:
            rules = replace(rules, marker=form.ignored)
        lines = _integers(x, rules, shape if ordered else stored, values, slots)
        if ordered and view:
            stretch = f"{x}.repeat_interleave(2, -1)"
            shift = f"torch.cat([{x}.new_zeros(1), {x}.view(-1)])"
            lines.append(f"{x} = {stretch if layout == 'stepped' else shift}")
    else:
        lines = _floats(x, form, stored, values, place)
    if form.dtype not in (torch.float32, torch.int64, torch.bool):
        lines.append(f"{x} = {x}.to({form.dtype})")
    if form.csr:
        lines += _sparse(x, stored, form.csr)
    return "\n".join(lines), view and f"{x} = {x}{view}"


def _floats(x: str, form: TensorForm, shape: Shape, values: str, place: int) -> list[str]:
    count, dtype = torch.Size(shape).numel(), form.dtype
    if not count or (values in NONFINITE and dtype.itemsize == 1):
        values = "normal"
    text = (FLOATS | SPECIAL)[values].format(
        edges=list(form.edges),
        count=len(form.edges),
        wide=torch.float64 if dtype == torch.float64 else torch.float32,
        x=x,
        n=shape,
        last="..., -1" if shape else "...",
        most=f"..., :{shape[-1] * 7 // 8}" if shape else "...",
        # Far apart, so that most rows stay finite.
        few=sorted({(count // 3 + place) % max(count, 1), count - 1}),
        power=2.0 ** (1 - place % 4),
    )
    lines = text.split("\n")
    if dtype in (torch.float64, torch.complex128) and values in ("normal", "uniform", "offset"):
        lines.append(f"{x} = {x} * (1 - 1e-7 * torch.rand({shape}, dtype=torch.float64))")
    if dtype.is_complex:
        lines.append(f"{x} = torch.complex({x}, {x}.flatten().roll(1).flip(0).view({shape}))")
    return lines


def _integers(x: str, rules: Integers, shape: Shape, values: str, slots: Values) -> list[str]:
    high = rules.high + (slots.get(rules.bound, rules.bound.example) if rules.bound else 0)
    low = min(rules.low, high - 1) if high > 0 else rules.low
    count, first, last = torch.Size(shape).numel(), low, high - 1
    if rules.distinct:
        return [f"{x} = {low} + torch.randperm({high - low})[:{count}].view({shape})"]
    if values == "ties":
        high = min(high, low + 3)
    elif values == "constant":
        low = high - 1
    lines = [f"{x} = torch.randint({low}, {high}, {shape})"]
    if rules.plain and values in ("negative", "sparse"):
        lines.append(f"{x} = {x} * (2 * torch.randint(0, 2, {shape}) - 1)")
    if rules.ascending:
        lines.append(f"{x} = {x}.sort().values")
    if rules.ends and count:
        lines += [*[f"{x}[..., 0] = {first}"] * rules.starts, f"{x}[..., -1] = {last}"]
    elif values == "spike" and count:
        lines.append(f"{x}.view(-1)[-1] = {high - 1}")
    if rules.marker is not None:
        lines.append(f"{x}.view(-1)[2::5] = {rules.marker}")
    return lines


def _sparse(x: str, shape: Shape, indices: torch.dtype) -> list[str]:
    """Rows of all lengths, from empty to nearly full."""
    density = f"torch.rand({(*shape[:-1], 1)}) ** 3"
    parts = f"{x}.crow_indices().to({indices}), {x}.col_indices().to({indices}), {x}.values()"
    return [
        f"{x} = torch.where(torch.rand({shape}) < {density}, {x}, 0).to_sparse_csr()",
        f"{x} = torch.sparse_csr_tensor({parts}, {shape})",
    ]
