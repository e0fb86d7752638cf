"""Running sums and products along one axis."""

from typing import Any

import torch

from tritonize.compiler.arrays import Array, Index, Reader, UnsupportedError
from tritonize.compiler.expr import Expr, cast, rounded
from tritonize.compiler.lower.call import Body, Call, Lowering


def _running(kind: str) -> Lowering:
    def lowering(call: Call, x: Array, dim: int, **_: Any) -> Body:
        is_float = call.dtype.is_floating_point
        if call.dtype == torch.bool or (kind == "logsumexp" and not is_float):
            raise UnsupportedError
        # Triton widens the sum of a narrow integer type, so do it outright. It wraps alike.
        wide = call.working if is_float else torch.int64

        def term(read: Reader, index: Index) -> Expr:
            value = read(x, index) if x.dtype == call.dtype else rounded(read(x, index), call.dtype)
            return cast(value, wide)

        if not x.shape or x.shape[dim] == 1:
            return term
        terms = Array(x.shape, wide, term, op="view")
        return lambda read, index: read.running(kind, terms, index, dim % len(index))

    return lowering


LOWERINGS: dict[str, Lowering] = {
    "cumsum": _running("sum"),
    "cumprod": _running("prod"),
    "logcumsumexp": _running("logsumexp"),
}
