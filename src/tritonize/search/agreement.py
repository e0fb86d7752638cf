"""Whether two configurations give the same results."""

import contextlib
import math
from collections.abc import Iterator

import torch

from tritonize.compat.torch_schemas import arrays_of

# A configuration may change the order of a sum, and with it the last bits, but nothing more.
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-2}
_PIECE = 2**24


@contextlib.contextmanager
def poisoning() -> Iterator[None]:
    """In this mode `torch.empty` gives NaN, not the right answer that an earlier call left."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def same_results(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> bool:
    return len(ours) == len(theirs) and all(map(_same, ours, theirs))


def _same(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if ours.layout != torch.strided:  # It may be far too large to make dense.
        return same_results(list(arrays_of(ours)), list(arrays_of(theirs)))
    ours, theirs = (x.detach().resolve_conj() for x in (ours, theirs))
    if ours.is_complex():
        ours, theirs = torch.view_as_real(ours), torch.view_as_real(theirs)
    if not ours.is_floating_point() or not ours.numel():
        return torch.equal(ours, theirs)
    kind = torch.finfo(ours.dtype)
    tolerance = _TOLERANCES.get(ours.dtype, kind.eps)
    for one, other in zip(*(x.reshape(-1).split(_PIECE) for x in (ours, theirs)), strict=True):
        one, other = one.double(), other.double()
        # An element that cancels to nearly nothing keeps the error of a usual one.
        sizes = other.abs().where(other.isfinite() & (other != 0), math.nan)
        usual = max(sizes.nanmedian().nan_to_num().item(), kind.smallest_normal)
        if not torch.allclose(one, other, tolerance, tolerance * usual, equal_nan=True):
            return False
    return True


def same_rows(ours: torch.Tensor, theirs: torch.Tensor, dtype: torch.dtype) -> bool:
    """For attention computed in `dtype`, whose errors go with a row's size, not an element's."""
    errors, sizes = (ours.float() - theirs.float()).norm(dim=-1), theirs.float().norm(dim=-1)
    # Inputs are of size 1, so a gradient that cancels altogether keeps an error of about that.
    usual = sizes.median() if sizes.median() > 1e-4 else 1
    return bool((errors <= _TOLERANCES[dtype] * (sizes + usual)).all())
