"""Calls of the attention kernels, on which configurations are timed and compared."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch
import triton

from tritonize.ops.kernels import attention, paged
from tritonize.ops.tuned import load_tuned
from tritonize.runtime import launcher

FORWARD, BACKWARD, PAGED = "attention_forward", "attention_backward", "paged_parts"
_FAR = 1 << 30

Call = Callable[[], Sequence[torch.Tensor]]


@dataclass(frozen=True)
class Home:
    """Where the kernels and their table are: in `ops`, or in a generated file."""

    table: dict[tuple, dict[str, int]]
    launches: dict[tuple, tuple]
    attention_launch: Callable[..., None]
    names: Mapping[str, str]
    """Of the kernels, where a file has numbered them."""


def home_of_ops() -> Home:
    load_tuned()
    return Home(launcher.TUNED, launcher.LAUNCHES, attention.attention_launch, {})


def home_of_file(module: ModuleType, names: Mapping[str, str]) -> Home:
    table, launches, launch = (
        getattr(module, names[name]) for name in ("TUNED", "LAUNCHES", "attention_launch")
    )
    return Home(table, launches, launch, names)


@dataclass(frozen=True)
class Case:
    """It holds no tensors, so that many can wait for their turn."""

    kernel: str
    dtype: torch.dtype
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    size: int
    value_size: int
    high: int = _FAR
    """Query i sees the keys before i + high."""
    padded: bool = False
    page: int = 16

    @property
    def head_class(self) -> tuple[int, int]:
        return max(triton.next_power_of_2(max(self.size, self.value_size)), 16), self.dtype.itemsize

    @property
    def extents(self) -> tuple[int, ...]:
        return self.batch, self.heads, self.queries, self.keys, self.size

    @property
    def label(self) -> str:
        return str(self.dtype).removeprefix("torch.") + " causal" * (self.high < _FAR)

    def build(self, home: Home, device: str) -> Call:
        generator = torch.Generator(device).manual_seed(0)
        randn = functools.partial(torch.randn, generator=generator, device=device)
        q = randn(self.batch, self.heads, self.queries, self.size, dtype=self.dtype)
        return _paged(self, q, randn) if self.kernel == PAGED else _dense(self, q, randn, home)


def _dense(case: Case, q: torch.Tensor, randn: Any, home: Home) -> Call:
    k, v = (
        randn(case.batch, case.key_heads, case.keys, size, dtype=case.dtype)
        for size in (case.size, case.value_size)
    )
    numbers, spans = (1 - _FAR, case.high, case.size**-0.5), None
    if case.padded:
        spans = q.new_full((case.batch, 2, case.queries), case.keys - 3, dtype=torch.int32)
        spans[:, 0] = 2

    def forward() -> list[torch.Tensor]:
        out, log_sums = attention.attention_results(q, v)
        home.attention_launch([q, k, v, out], log_sums, spans, numbers)
        return [out, log_sums[:, : case.queries]]

    if case.kernel == FORWARD:
        return forward
    out, log_sums = attention.attention_results(q, v)
    home.attention_launch([q, k, v, out], log_sums, spans, numbers)
    grad = randn(out.shape, dtype=case.dtype)
    return lambda: attention.attention_gradients(grad, q, k, v, out, log_sums, spans, *numbers)


def _paged(case: Case, q: torch.Tensor, randn: Any) -> Call:
    pages = case.batch * triton.cdiv(case.keys, case.page)
    k, v = (randn(pages, case.page, case.key_heads, case.size, dtype=case.dtype) for _ in "kv")
    table = randn(pages).argsort().int().view(case.batch, -1)
    lengths = table.new_full((case.batch,), case.keys - 3 * case.padded)
    return lambda: [paged.paged_decode(q[:, :, 0], k, v, table, lengths, case.size**-0.5)]


def usual_cases(dtype: torch.dtype, size: int) -> list[Case]:
    """Training at a hidden size of about 2,048, and decoding for a large and a small batch."""
    heads, length = min(2048 // size, 32), 4096 if dtype.itemsize == 2 else 2048
    full = Case(FORWARD, dtype, 2, heads, heads, length, length, size, size)
    keys = min(2**19 // (size * dtype.itemsize), 4096)
    many = Case(PAGED, dtype, 64, 32, 8, 1, keys, size, size)
    return [*with_masks_and_gradients(full), many, replace(many, batch=4, keys=8 * keys)]


def with_masks_and_gradients(full: Case) -> list[Case]:
    return [replace(full, kernel=k, high=high) for k in (FORWARD, BACKWARD) for high in (_FAR, 1)]


def awkward_cases(case: Case) -> list[Case]:
    """Small calls that share the case's entry, but compile to other code with other needs.

    The first has a table of spans, or many queries to a head. The second takes no descriptor.
    """
    dim, _ = case.head_class
    small = Case(case.kernel, case.dtype, 1, 2, 1, 150, 170, dim, dim)
    odd = replace(small, size=dim - 1, value_size=dim - 1, high=1)
    if case.kernel == PAGED:
        return [replace(small, heads=64, queries=1, padded=True), replace(odd, queries=1, page=5)]
    return [replace(small, padded=True), odd]


def case_of_launch(tensors: Sequence[torch.Tensor], high: int) -> Case:
    q, k, v, _ = tensors
    (batch, heads, queries, size), (_, key_heads, keys, _) = q.shape, k.shape
    return Case(FORWARD, q.dtype, batch, heads, key_heads, queries, keys, size, v.shape[3], high)
