"""How much of each argument one ATen call must read, and how much of a target it changes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from tritonize.graph import flops
from tritonize.graph.calls import Call, picked_share, triangle_share, true_share
from tritonize.graph.flops import names


@dataclass(frozen=True)
class Usage:
    reads: dict[str, float] = field(default_factory=dict)
    """The share of each argument that is read, where that is not all of it."""
    changes: float = 1.0
    """The share of its target that an in-place op changes."""
    lines: tuple[int, float] | None = None
    """A dimension of `self`, and the share of the lines along it from which something is read."""


# These look at the shape of `self`, or overwrite it, and not at its values.
_BLIND = names(
    "copy fill zero uniform normal random exponential geometric cauchy log_normal "
    "new_zeros new_ones new_full"
)
# These read all of an operand that may be larger than their result.
_WHOLE = {
    *flops.PER_ELEMENT,
    *names(
        "sort topk kthvalue median mode _unique2 unique_dim unique_consecutive histc bincount "
        "nonzero count_nonzero glu _fft_c2c _fft_r2c _cdist_forward segment_reduce "
        "_local_scalar_dense multinomial _fft_c2r"
    ),
}


def usage_of(call: Call) -> Usage:
    if call.name in _BLIND or call.name.endswith("_like"):
        return Usage({"self": 0.0})
    if call.name in _RULES:
        return _RULES[call.name](call)
    if call.pointwise or call.name in _WHOLE or call.name.startswith("_foreach"):
        return Usage()
    # Any other op may skip elements, as resampling does. It is trusted to read one for each result.
    most = max((result.numel() for result in call.results), default=0)
    reads = {key: min(most / (item.numel() or 1), 1.0) for key, item in call.tensors.items()}
    return Usage(reads, changes=0.0)


def _along(call: Call) -> float:
    """The share of `self` that a list of positions along one dimension names."""
    return picked_share([call["index"]], [torch.atleast_1d(call["self"]).shape[call["dim"]]])


def _elementwise(call: Call) -> float:
    """The share of `self` that the index of a gather or a scatter names."""
    source, index = torch.atleast_1d(call["self"], call["index"])
    lines = index.movedim(call["dim"], -1)
    count, size = math.prod(lines.shape[:-1]), source.shape[call["dim"]]
    if lines.shape[-1] == 1:
        return count / source.numel()
    # An index that is expanded along other dimensions picks the same places in each copy.
    lines = lines[tuple(slice(None) if stride else slice(1) for stride in lines.stride())]
    distinct = math.prod(lines.shape[:-1])
    line = torch.arange(distinct, device=index.device).view(*lines.shape[:-1], 1)
    return picked_share([line, lines], [distinct, size]) * count * size / source.numel()


def _indexed(call: Call) -> float:
    """The share of `self` that advanced indexing names."""
    indices, sizes, dim = [], [], 0
    given = [index for index in call["indices"] if index is not None]
    for index in call["indices"]:
        if index is None:
            dim += 1
            continue
        is_mask = index.dtype in (torch.bool, torch.uint8)
        if is_mask and len(given) == 1:
            return true_share(index)
        for coordinate in index.nonzero(as_tuple=True) if is_mask else [index]:
            indices.append(coordinate)
            sizes.append(call["self"].shape[dim])
            dim += 1
    return picked_share(indices, sizes)


def _masked(call: Call) -> float:
    return true_share(call["mask"])


def _flat(call: Call) -> float:
    return picked_share([call["index"]], [call["self"].numel()])


def _off_triangle(call: Call) -> float:
    rows, columns = call["self"].shape[-2:]
    if call.name == "tril":
        return 1 - triangle_share(rows, columns, call["diagonal"])
    return triangle_share(rows, columns, call["diagonal"] - 1)


def _picking(share_of: Callable[[Call], float]) -> Callable[[Call], Usage]:
    return lambda call: Usage({"self": share_of(call)})


def _placing(share_of: Callable[[Call], float]) -> Callable[[Call], Usage]:
    """For an op that changes a share of `self`, in place or in a copy."""

    def usage(call: Call) -> Usage:
        share, given = share_of(call), call.arguments
        adds = call.name.endswith("_add") or given.get("accumulate") or given.get("reduce")
        reads_old = adds and given.get("include_self", True)
        kept = 0.0 if call.in_place else 1 - share
        reads = {"self": 1.0 if reads_old and not call.in_place else share if reads_old else kept}
        for name in call.tensors.keys() & {"src", "source", "values"}:
            # Of several values for one place, only the last counts.
            used = share * call["self"].numel() if not adds else math.inf
            if name == "src" and "index" in call.tensors:
                used = min(used, call["index"].numel())
            reads[name] = min(round(used / (call[name].numel() or 1), 12), 1.0)
        return Usage(reads, changes=share)

    return usage


def _gather(call: Call) -> Usage:
    source, index = torch.atleast_1d(call["self"], call["index"])
    lines = [item.numel() / item.shape[call["dim"]] for item in (index, source)]
    return Usage({"self": _elementwise(call)}, lines=(call["dim"], lines[0] / lines[1]))


def _embedding(call: Call) -> Usage:
    return Usage({"weight": picked_share([call["indices"]], [call["weight"].shape[0]])})


def _likelihood(call: Call) -> Usage:
    dim = min(call["self"].dim() - 1, 1)
    counted = true_share(call["target"] != call["ignore_index"])
    picked = 1 / call["self"].shape[dim]
    return Usage({"self": counted * picked, "weight": picked}, lines=(dim, counted))


def _where(call: Call) -> Usage:
    chosen = true_share(call["condition"])
    shares = {"self": chosen, "other": 1 - chosen}
    tensors = {key for key, item in call.tensors.items() if item.numel() > 1}
    return Usage({key: shares[key] for key in tensors & shares.keys()})


def _searched(call: Call) -> float:
    """The share of the searches that found nothing. Any other could stop at once."""
    found = true_share(call.results[0])
    return 1 - found if call.name == "any" else found


def _product(call: Call) -> Usage:
    left, right = flops.FACTORS[call.name]
    reads = {"self": 0.0} if call.arguments.get("beta") == 0 else {}
    if call[left].layout == torch.sparse_csr and call[right].layout == torch.strided:
        reads[right] = picked_share([call[left].col_indices()], [call[left].shape[-1]])
    elif call[left].layout != torch.strided or call[right].layout != torch.strided:
        reads |= {name: 0.0 for name in (left, right) if call[name].layout == torch.strided}
    elif call.arguments.get("offs") is not None:
        divided, groups = flops.grouped_share(call)
        reads |= {name: groups if call[name].dim() == 3 else divided for name in (left, right)}
    return Usage(reads)


def _windowed(call: Call) -> Usage:
    reads = {next(iter(call.tensors)): call.windows[0]}
    if "weight" in call.tensors:  # on a tiny image, some taps only ever meet the padding
        reads["weight"] = min(call.windows[1] / math.prod(call["weight"].shape[2:]), 1.0)
    return Usage(reads)


def _attention(call: Call) -> Usage:
    """A key that no query may see is not read."""
    seen, masks = 1.0, call.tensors.keys() & {"attn_mask", "attn_bias"}
    if masks and call.attended < 1:
        seen = call.attended
    elif call.arguments.get("is_causal"):
        seen = min(call["query"].shape[-2] / call["key"].shape[-2], 1.0)
    return Usage({"key": seen, "value": seen})


_RULES: dict[str, Callable[[Call], Usage]] = {
    **dict.fromkeys(flops.FACTORS, _product),
    **dict.fromkeys([*flops.CONVOLUTIONS, *flops.POOLS], _windowed),
    **dict.fromkeys(flops.ATTENTIONS, _attention),
    **dict.fromkeys(names("embedding _embedding_bag _embedding_bag_forward_only"), _embedding),
    **dict.fromkeys(names("nll_loss_forward nll_loss2d_forward"), _likelihood),
    **dict.fromkeys(names("index_put _index_put_impl"), _placing(_indexed)),
    **dict.fromkeys(names("index_copy index_fill index_add index_reduce"), _placing(_along)),
    **dict.fromkeys(names("scatter scatter_add scatter_reduce"), _placing(_elementwise)),
    **dict.fromkeys(names("masked_fill masked_scatter"), _placing(_masked)),
    **dict.fromkeys(names("tril triu"), _placing(_off_triangle)),
    **dict.fromkeys(
        names("slice_scatter select_scatter diagonal_scatter"),
        _placing(lambda call: call["src"].numel() / call["self"].numel()),
    ),
    "put": _placing(_flat),
    "take": _picking(_flat),
    "index": _picking(_indexed),
    "index_select": _picking(_along),
    "masked_select": _picking(_masked),
    **dict.fromkeys(names("any all"), _picking(_searched)),
    # cuDNN's buffer holds the weights a second time.
    **dict.fromkeys(flops.RECURRENCES, lambda call: Usage({"weight_buf": 0.0})),
    "gather": _gather,
    "where": _where,
    "bernoulli": lambda call: Usage({"self": 0.0} if "p" in call.arguments else {}),
}
