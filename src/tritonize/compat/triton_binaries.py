"""What Triton's own launcher would hand the CUDA driver, for a loader that does without it."""

import ctypes
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from triton.backends.nvidia.compiler import get_ptxas
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import TensorWrapper

_TMA_TF32 = 11


class DoesNotFit(OutOfResources):
    """Of the class on which an autotuner goes on to its next configuration."""

    def __init__(self, reason: str) -> None:
        super().__init__(0, 0, reason)
        self.reason = reason

    def __str__(self) -> str:
        return self.reason


@dataclass(frozen=True, eq=False)
class Parameter:
    """One `.param` of a kernel: a constant, a tensor's address, or a tensor map."""

    name: str
    constant: bytes | None = None
    tensor: Any = None
    tensor_map: dict[str, Any] | None = None

    @property
    def size(self) -> int:
        return 128 if self.tensor_map else 8 if self.constant is None else len(self.constant)


def ptxas(arch: int) -> tuple[str, int]:
    """The assembler that Triton uses for `arch`, and the major CUDA version that it is from."""
    tool = get_ptxas(arch)
    return tool.path, int(tool.version.split(".")[0])


def is_descriptor(value: Any) -> bool:
    """Triton and Gluon each have classes of their own for host-side tensor descriptors."""
    return all(hasattr(value, field) for field in ("base", "shape", "strides", "block_shape"))


def unwrapped(value: Any) -> Any:
    """The tensor behind `triton.reinterpret`."""
    return value.base if isinstance(value, TensorWrapper) else value


def launch_needs(compiled: Any) -> dict[str, Any]:
    metadata = compiled.metadata
    return {
        "name": metadata.name,
        "threads": 32 * metadata.num_warps,  # warp specialisation has added its own
        "shared_bytes": metadata.shared,
        "cluster": metadata.num_ctas,
        "cooperative": bool(metadata.launch_cooperative_grid),
        "dependent": bool(metadata.launch_pdl),
    }


def scratch_bytes(compiled: Any) -> int:
    """The global memory that each program needs, for descriptors that it makes itself."""
    metadata = compiled.metadata
    if metadata.profile_scratch_size or metadata.instrumentation_mode:
        raise NotImplementedError("is compiled with instrumentation")
    return metadata.num_ctas * metadata.global_scratch_size


def parameters(compiled: Any, arguments: dict[str, Any]) -> list[Parameter]:
    """In order, without the two scratch pointers that Triton appends."""
    maps = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())
    return [
        parameter
        for name, kind in compiled.src.signature.items()
        for parameter in _expanded(name, kind, arguments[name], maps)
    ]


def _expanded(name: str, kind: Any, value: Any, maps: Iterator[dict]) -> Iterator[Parameter]:
    if isinstance(kind, tuple):
        for k, (part, item) in enumerate(zip(kind, value, strict=True)):
            yield from _expanded(f"{name}[{k}]", part, item, maps)
    elif kind.startswith("tensordesc"):
        yield from _descriptor(name, value, next(maps, None))
    elif kind.startswith("*"):
        if value is None or isinstance(value, int):
            yield Parameter(name, _packed("u64", value or 0))
        else:
            yield Parameter(name, tensor=unwrapped(value))
    elif kind != "constexpr":
        yield Parameter(name, _packed(kind, value))


def _descriptor(name: str, descriptor: Any, meta: dict | None) -> Iterator[Parameter]:
    def numbers(field: str, kind: str) -> Iterator[Parameter]:
        for k, number in enumerate(getattr(descriptor, field)):
            yield Parameter(f"{name}.{field}[{k}]", _packed(kind, number))

    base, nan = unwrapped(descriptor.base), descriptor.padding == "nan"
    tf32 = getattr(descriptor, "round_f32_to_tf32", None)  # Triton 3.6 has no such flag
    if meta is None:  # the GPU has no TMA
        yield Parameter(name, tensor=base)
        yield from numbers("shape", "i64")
        yield from numbers("strides", "i64")
        yield Parameter(f"{name}.padding", _packed("i1", nan))
        if tf32 is not None:
            yield Parameter(f"{name}.round_f32_to_tf32", _packed("i1", tf32))
    elif meta.get("is_im2col"):
        raise NotImplementedError(f"takes an im2col descriptor, {name}")
    else:
        shape = [int(size) for size in reversed(descriptor.shape)]  # the driver's order
        shape[0] *= 2 if meta["fp4_padded"] else 1
        layout = {
            "element_type": _TMA_TF32 if tf32 else TMA_DTYPE_DEVICE_TO_HOST[meta["elem_type"]],
            "shape": shape,
            "byte_strides": [meta["elem_size"] * int(n) for n in reversed(descriptor.strides)],
            "box": list(reversed(meta["block_size"])),
            "swizzle": meta["swizzle"],
            "nan_padding": nan,
        }
        yield Parameter(name, tensor=base, tensor_map=layout)
    yield from numbers("shape", "i32")
    yield from numbers("strides", "i64")


def _packed(kind: str, value: Any) -> bytes:
    if kind[0] in "iu":
        size = max(1, int(kind[1:]) // 8)
        return (int(value) % 2 ** (8 * size)).to_bytes(size, "little")
    if kind in ("fp16", "fp64"):
        return struct.pack("<e" if kind == "fp16" else "<d", value)
    single = bytes(ctypes.c_float(value))
    return single[2:] if kind == "bf16" else single  # Triton truncates too
