"""Adding a tile to global memory with the copy engine, which Gluon 3.6 can build but not name."""

from typing import Any

from triton._C.libtriton import ir
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import tma


@builtin
def _async_add(descriptor: Any, where: Any, tile: Any, _semantic: Any = None) -> None:
    where = _semantic._convert_to_ir_values(where, require_i64=False)
    add = ir.DESCRIPTOR_REDUCE_KIND.ADD
    _semantic.builder.create_async_tma_reduce(add, descriptor.handle, where, tile.handle)


async_add = getattr(tma, "async_atomic_add", _async_add)
