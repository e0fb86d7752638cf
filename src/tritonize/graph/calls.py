"""One ATen call that has run, and the geometry that both its reads and its FLOPs follow from."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy
import torch

_PIECE = 1 << 22  # counting widens flags to int64, so it goes a piece at a time


@dataclass
class Call:
    name: str
    """Without its overload, and without the underscore of an in-place op."""
    arguments: dict[str, Any]
    results: list[torch.Tensor]
    in_place: bool
    pointwise: bool

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @functools.cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {key: item for key, item in self.arguments.items() if isinstance(item, torch.Tensor)}

    @property
    def first(self) -> torch.Tensor:
        return next(iter(self.tensors.values()))

    @functools.cached_property
    def windows(self) -> tuple[float, int]:
        """Of a convolution or pooling: the share of the input under some window, and the taps of
        one channel that miss the padding."""
        weight = self.arguments.get("weight")
        rank = int(self.name.partition("pool")[2][0]) if weight is None else weight.dim() - 2

        def setting(name: str, default: Any) -> list[int]:
            return numpy.broadcast_to(self.arguments.get(name) or default, rank).tolist()

        kernel = setting("kernel_size", 1) if weight is None else weight.shape[2:]
        strides, pads = setting("stride", kernel), setting("padding", 0)
        transposed = self.arguments.get("transposed", False)
        sides = [self.first.shape[-rank:], self.results[0].shape[-rank:]]
        wide, narrow = reversed(sides) if transposed else sides
        share, taps = 1.0, 1
        for axis, dilation in enumerate(setting("dilation", 1)):
            covered, stride, inside = numpy.zeros(wide[axis], bool), strides[axis], 0
            used = numpy.zeros(narrow[axis], bool)
            for tap in range(kernel[axis]):
                offset = tap * dilation - pads[axis]
                first = max(-(offset // stride), 0)
                places = covered[offset + first * stride :: stride][: max(narrow[axis] - first, 0)]
                places[:] = used[first : first + len(places)] = True
                inside += len(places)
            share *= float((used if transposed else covered).mean())
            taps *= inside
        return share, taps

    @functools.cached_property
    def attended(self) -> float:
        """Of attention: the share of the pairs of a query and a key that are not masked."""
        queries, keys = self["query"].shape[-2], self["key"].shape[-2]
        share = triangle_share(queries, keys, 0) if self.arguments.get("is_causal") else 1.0
        bias = self.tensors.get("attn_mask", self.tensors.get("attn_bias"))
        if bias is not None:  # masks are written with -inf, the dtype's least value, -1e9 or -1e4
            share -= 1 - true_share(bias, above=-9e3 if bias.is_floating_point() else None)
        return max(share, 0.0)


def triangle_share(rows: int, columns: int, diagonal: int) -> float:
    """The share of a matrix that `tril` keeps."""
    return float(numpy.clip(numpy.arange(rows) + diagonal + 1, 0, columns).mean()) / columns


def true_share(flags: torch.Tensor, above: float | None = None) -> float:
    """The share of the elements that are not zero, or that exceed `above`."""
    flags = flags[tuple(slice(None) if stride else slice(1) for stride in flags.stride())]
    pieces = flags.reshape(-1).split(_PIECE)
    count = sum((piece if above is None else piece > above).count_nonzero() for piece in pieces)
    return int(count) / max(flags.numel(), 1)


def picked_share(indices: list[torch.Tensor], sizes: list[int]) -> float:
    """The share of a grid of these sizes that the coordinates name, each place once."""
    places = math.prod(sizes)
    picks = math.prod(torch.broadcast_tensors(*indices)[0].shape)
    if not picks or not places:
        return 0.0
    device = next((index.device for index in indices if index.device.type != "cpu"), "cpu")
    indices = [index.to(device) for index in indices]
    if places <= 16 * picks:  # then a flag for each place is smaller than a sorted copy
        flags = torch.zeros(sizes, dtype=torch.bool, device=device)
        flags[tuple(index if index.itemsize >= 4 else index.long() for index in indices)] = True
        return true_share(flags)
    flat = torch.zeros((), dtype=torch.int64, device=device)
    for index, size in zip(indices, sizes, strict=True):
        flat = flat * size + index.long() % size
    return flat.unique().numel() / places
