"""What `tune ops` is asked to tune for. Nothing here imports torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from tritonize.errors import InputError
from tritonize.problem.grammar import TensorInput, parse_input
from tritonize.problem.sweep import swept_inputs
from tritonize.targets import LARGEST_HEAD

_DTYPES = ("float16", "bfloat16", "float32")
_FORMS = (
    "Give q, and k and v where they differ from it, as bf16[batch,heads,length,size]; or for "
    "paged_attention, q as bf16[batch,heads,size] and k_cache as bf16[pages,page,kv_heads,size]."
)


@dataclass(frozen=True)
class Workload:
    dtype: str
    head_size: int
    shapes: tuple[tuple[int, ...], ...] = ()
    """Of q, k and v. Without them, every kernel is timed at usual sizes."""

    def __str__(self) -> str:
        shape = list(self.shapes[0]) if self.shapes else f"heads of {self.head_size}"
        return f"{self.dtype} {shape}"


# One for each row of the built-in tables.
_USUAL = [*(Workload("bfloat16", size) for size in (64, 128, 256)), Workload("float32", 128)]


def workloads(
    head_sizes: Sequence[int] = (), inputs: Sequence[str] = (), sweeps: Sequence[str] = ()
) -> list[Workload]:
    for size in head_sizes:
        if not 1 <= size <= LARGEST_HEAD:
            raise InputError(f"--head-size must be 1 to {LARGEST_HEAD}, not {size}.")
    asked = [Workload("bfloat16", size) for size in head_sizes]
    asked += [_of_inputs(texts) for texts in swept_inputs(inputs, sweeps) if texts]
    return list(dict.fromkeys(asked or _USUAL))


def _of_inputs(texts: Sequence[str]) -> Workload:
    tensors = [x for x in map(parse_input, texts) if isinstance(x, TensorInput)]
    fault = _fault(tensors) if len(tensors) == len(texts) <= 3 else "takes one to three tensors"
    if fault:
        raise InputError(f"--input {' '.join(texts)}: tune ops {fault}. {_FORMS}")
    return Workload(tensors[0].dtype, tensors[0].shape[-1], _three_shapes(tensors))


def _three_shapes(tensors: Sequence[TensorInput]) -> tuple[tuple[int, ...], ...]:
    return tuple(x.shape for x in [*tensors, tensors[-1], tensors[-1]][:3])


def _fault(tensors: Sequence[TensorInput]) -> str | None:
    q, k, v = _three_shapes(tensors)
    if tensors[0].dtype not in _DTYPES or len({x.dtype for x in tensors}) > 1:
        return "needs one dtype: f16, bf16 or f32"
    if len(q) not in (3, 4) or not len(k) == len(v) == 4 or 0 in (*q, *k, *v):
        return "needs other dimensions, none of them 0"
    if max(q[-1], v[-1]) > LARGEST_HEAD:
        return f"takes head sizes up to {LARGEST_HEAD}"
    key_heads, fits = (k[2], k == v) if len(q) == 3 else (k[1], k[0] == q[0] and k[:3] == v[:3])
    if not fits or k[-1] != q[-1] or q[1] % key_heads:
        return "needs shapes that fit together"
    return None
