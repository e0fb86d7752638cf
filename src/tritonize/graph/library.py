"""Record ops as single calls: those that the kernel library takes, and a few that stay whole.

Their sizes are worked out here. PyTorch's own would follow the example's choice between cutting
and padding, and it cannot trace a sparse matrix at all.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import sympy
import torch

from tritonize.compat import fake
from tritonize.compat.torch_schemas import named_arguments
from tritonize.graph.convolutions import CONVOLUTIONS, convolved
from tritonize.graph.nodes import Value, leaves
from tritonize.graph.plain import with_shape
from tritonize.graph.recurrent import RECURRENT, recurred
from tritonize.graph.refusals import SparseGradientError, SparseUseError
from tritonize.graph.sizes import Mod
from tritonize.problem.tensors import HALVES

if TYPE_CHECKING:
    from tritonize.graph.recorder import Recorder

aten = torch.ops.aten


class _Transform(NamedTuple):
    inverse: bool
    halves: bool = False
    """A real signal goes in, and half of its spectrum comes out."""
    hermitian: bool = False
    """Half of a spectrum goes in, and a real signal comes out."""


_TRANSFORMS = {
    "fft": _Transform(inverse=False),
    "ifft": _Transform(inverse=True),
    "rfft": _Transform(inverse=False, halves=True),
    "ihfft": _Transform(inverse=True, halves=True),
    "irfft": _Transform(inverse=True, hermitian=True),
    "hfft": _Transform(inverse=False, hermitian=True),
}
# The power of n that a forward transform divides by. The inverse divides by the rest.
_NORMS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}


def library_result(recorder: "Recorder", op: fake.Op, args: tuple, kwargs: dict) -> Any:
    """The op's result, with its nodes recorded; or None if the library does not take it."""
    rule = _RULES.get(op.__name__.removesuffix(".default")) if op.namespace == "aten" else None
    result = rule(recorder, op, named_arguments(op, args, kwargs)) if rule else None
    if result is None and any(map(recorder.is_sparse, leaves([args, kwargs]))):
        raise SparseGradientError if recorder.world.has_autograd else SparseUseError
    return result


def _fourier(recorder: "Recorder", op: fake.Op, args: dict[str, Any]) -> torch.Tensor | None:
    x, symbols = args["self"], recorder.symbols
    kind = _TRANSFORMS[op.__name__.partition(".")[0].removeprefix("fft_").rstrip("2n")]
    if x.dtype not in (torch.float32, torch.complex64) or recorder.is_sparse(x):
        return None
    lengths, dims = args.get("s") if "s" in args else [args["n"]], args["dim"]
    if dims is None:
        dims = range(-len(lengths) if lengths else -x.ndim, 0)
    dims = [dims] if isinstance(dims, int) else list(dims)
    with recorder.world.unguarded(keep_ints=False):
        op(*args.values())  # for its errors
    if not dims:
        return None

    # The last dimension is the one that is halved: first on the way in, last on the way out.
    dims = [dim % x.ndim for dim in dims]
    steps = list(zip(dims, lengths or [None] * len(dims), strict=True))
    power = 1 - _NORMS[args["norm"]] if kind.inverse else _NORMS[args["norm"]]
    for dim, n in steps if kind.hermitian else reversed(steps):
        hermitian, shape = kind.hermitian and dim == dims[-1], list(x.shape)
        if n is None or ("s" in args and symbols.decide(sympy.Eq(symbols.of(n), -1))):
            n = 2 * (shape[dim] - 1) if hermitian else shape[dim]
            if hermitian and dim == x.ndim - 1:
                _require_even_signal(recorder, x)
        symbols.require(symbols.of(n).as_content_primitive()[1] >= 1)
        shape[dim] = n // 2 + 1 if kind.halves and dim == dims[-1] else n
        call = {"x": x, "n": n, "dim": dim, "count": shape[dim], "inverse": kind.inverse}
        call |= {"power": power, "hermitian": hermitian}
        dtype = torch.float32 if hermitian else torch.complex64
        x = recorder.library_call("fft_dft", call, shape, dtype)
    return x


def _require_even_signal(recorder: "Recorder", spectrum: torch.Tensor) -> None:
    """Without n, `irfft(rfft(x) * gain)` is a convolution only if the length of x is even."""
    makers = {result: node for node in recorder.nodes for result in node.results}
    product = makers.get(recorder.memory.read(recorder.slot(spectrum)))
    if product is None or product.name != "mul.Tensor":
        return
    for operand in product.args.values():
        node = makers.get(operand) if isinstance(operand, Value) else None
        if node and node.name == "fft_dft" and node.args["count"] != node.args["n"]:
            odd = Mod(sympy.sympify(node.args["n"]), 2)
            if not recorder.symbols.traced(odd):
                recorder.symbols.require_equal(odd, sympy.S.Zero)


def _sparse_product(recorder: "Recorder", op: fake.Op, args: dict[str, Any]) -> torch.Tensor | None:
    matrix, x = list(args.values())[:2]
    if not recorder.is_sparse(matrix) or recorder.is_sparse(x):
        return None
    is_column = x.ndim == 2 and recorder.symbols.of(x.shape[1]) == 1
    if x.ndim != 1 and not is_column:
        return None
    if x.dtype != matrix.dtype:
        raise TypeError(f"the matrix is {matrix.dtype}, and the vector {x.dtype}")
    _require_equal(recorder, "the vector's length", x.shape[0], matrix.shape[1])
    vector = recorder.handle(aten.select.int, (x, 1, 0), {}) if is_column else x
    call = {"matrix": matrix, "x": vector}
    y = recorder.library_call("spmv_csr", call, matrix.shape[:1], x.dtype, op)
    return recorder.handle(aten.unsqueeze.default, (y, 1), {}) if is_column else y


def _sparse_sum(recorder: "Recorder", op: fake.Op, args: dict[str, Any]) -> torch.Tensor | None:
    addend, matrix, x, beta, alpha = args.values()
    y = _sparse_product(recorder, op, {"matrix": matrix, "x": x})
    if y is None:
        return None
    addend = recorder.handle(aten.expand.default, (addend, y.shape), {})
    y = recorder.handle(aten.mul.Tensor, (y, alpha), {})
    if recorder.symbols.decide(sympy.Eq(recorder.symbols.of(beta * 1.0), 0.0)):
        return y  # and NaN in the addend does not count
    return recorder.handle(aten.add.Tensor, (y, addend), {"alpha": beta})


def _ragged(recorder: "Recorder", op: fake.Op, args: dict[str, Any]) -> torch.Tensor | None:
    a, b, offs = args["self"], args["mat2"], args["offs"]
    if not (
        a.dtype == b.dtype == (args["out_dtype"] or a.dtype) in HALVES
        and (a.ndim, b.ndim) in ((2, 2), (2, 3))
        and args["bias"] is None
        and offs is not None
        and (offs.dtype, offs.ndim) == (torch.int32, 1)
    ):
        return None
    _require_equal(recorder, "the rows of the second factor", b.shape[-2], a.shape[1])
    shape = [a.shape[0], b.shape[-1]]
    if b.ndim == 3:
        _require_equal(recorder, "the length of offs", offs.shape[0], b.shape[0])
    else:
        shape.insert(0, offs.shape[0])
    return recorder.library_call("grouped_ragged", {"a": a, "b": b, "offs": offs}, shape, a.dtype)


def _attention(recorder: "Recorder", op: fake.Op, args: dict[str, Any]) -> torch.Tensor:
    """PyTorch's own rule would also assume whatever the example's back end needs of the sizes."""
    q, k, v, symbols = args["query"], args["key"], args["value"], recorder.symbols
    batch = []
    for dim in range(-max(q.ndim, k.ndim, v.ndim), -2):
        sizes = [x.shape[dim] for x in (q, k, v) if x.ndim >= -dim]
        batch.append(max(sizes, key=lambda size: symbols.traced(symbols.of(size)) != 1))
    result = with_shape(symbols, op, args, [*batch, q.shape[-2], v.shape[-1]])
    recorder.record("scaled_dot_product_attention", args, [result], op)
    return result


def _require_equal(recorder: "Recorder", what: str, size: Any, wanted: Any) -> None:
    symbols = recorder.symbols
    size, wanted = symbols.of(size, is_size=True), symbols.of(wanted, is_size=True)
    is_known = not symbols.unknown_in(size - wanted)
    if is_known and symbols.traced(size) != symbols.traced(wanted):
        raise ValueError(f"{what} must be {symbols.traced(wanted)}, not {symbols.traced(size)}")
    symbols.require_equal(size, wanted)


def _ctc_loss(recorder: "Recorder", op: fake.Op, args: dict[str, Any]) -> torch.Tensor:
    """It stays whole: the sizes of its parts depend on the lengths."""
    x = args["log_probs"]
    shape = () if args["reduction"] else x.shape[1:-1]
    return recorder.library_call("ctc_loss", args, shape, x.dtype, op)


_RULES: dict[str, Callable[["Recorder", fake.Op, dict[str, Any]], Any]] = {
    **{f"fft_{name}{rank}": _fourier for name in _TRANSFORMS for rank in ("", "2", "n")},
    **dict.fromkeys(["mv", "mm", "matmul", "_sparse_mm"], _sparse_product),
    **dict.fromkeys(["addmv", "addmm", "_sparse_addmm"], _sparse_sum),
    "_grouped_mm": _ragged,
    **dict.fromkeys(["ctc_loss.IntList", "ctc_loss.Tensor"], _ctc_loss),
    "scaled_dot_product_attention": _attention,
    **dict.fromkeys(CONVOLUTIONS, convolved),
    **dict.fromkeys(RECURRENT, recurred),
}
