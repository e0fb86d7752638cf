"""`spmv` and `spmv_plan`: their arguments, their gradients, and their face to torch.compile."""

from typing import Any

import torch

from tritonize.ops.arguments import require_tensor
from tritonize.ops.kernels.spmv import spmv_run
from tritonize.ops.kernels.spmv_sliced import Sliced, sliced, spmv_sliced
from tritonize.runtime.tracing import is_plain

_DTYPES = (torch.float32, torch.float64)


def spmv(csr: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """As `torch.mv` for a CSR matrix of float32 or float64. The result repeats bit for bit."""
    require_tensor("spmv", "csr", csr, _DTYPES, (2,), layout=torch.sparse_csr)
    starts, columns, values = _parts(csr)
    _require_vector(x, values, csr.shape[1])
    return _product(starts, columns, values, x, [], 0)


class SpmvPlan:
    """`plan(x)` is `spmv(csr, x)`, from a form of the matrix that is quicker to read."""

    def __init__(self, csr: torch.Tensor) -> None:
        require_tensor("spmv_plan", "csr", csr, _DTYPES, (2,), layout=torch.sparse_csr)
        if csr.requires_grad:
            raise RuntimeError("spmv_plan: csr must not require a gradient. Use spmv, or detach it")
        self.shape = csr.shape
        starts, columns, values = _parts(csr)
        if starts[0] != 0 or starts[-1] != len(values) or (starts.diff() < 0).any():
            raise RuntimeError("spmv_plan: the row offsets of csr must rise from 0 to its entries")
        if ((columns < 0) | (columns >= csr.shape[1])).any():
            raise RuntimeError(f"spmv_plan: the columns of csr must lie below {csr.shape[1]}")
        form = sliced(starts, columns, values)
        self.format = f"sliced, with {8 * form.steps.itemsize}-bit columns" if form else "CSR"
        self._sliced, self._width = (list(form[:4]), form.width) if form else ([], 0)
        if not form and max(*csr.shape, len(values)) < 2**31:
            starts, columns = starts.int(), columns.int()
        self._csr = starts, columns, values

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        _require_vector(x, self._csr[2], self.shape[1])
        return _product(*self._csr, x, self._sliced, self._width)

    def __repr__(self) -> str:
        return f"SpmvPlan({self.shape[0]} x {self.shape[1]}, {self.format})"


def spmv_plan(csr: torch.Tensor) -> SpmvPlan:
    """A callable for many products with one matrix, which must not change while it is in use."""
    return SpmvPlan(csr)


def _parts(csr: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """None is a view, since torch.compile fails on a view of a sparse tensor."""
    values = csr.values().clone() if csr.requires_grad else csr.values().detach()
    return csr.crow_indices().detach(), csr.col_indices().detach(), values


def _require_vector(x: torch.Tensor, values: torch.Tensor, length: int) -> None:
    require_tensor("spmv", "x", x, (values.dtype,), (1,), beside=values)
    if x.shape[0] != length:
        raise RuntimeError(f"spmv: x must have the {length} elements of a row, not {x.shape[0]}")


def _product(*args: Any) -> torch.Tensor:
    return _run(*args) if is_plain(args[2], args[3]) else _traced(*args)


def _run(
    starts: torch.Tensor,
    columns: torch.Tensor,
    values: torch.Tensor,
    x: torch.Tensor,
    form: list[torch.Tensor],
    width: int,
) -> torch.Tensor:
    if form:
        return spmv_sliced(Sliced._make([*form, starts.shape[0] - 1, width]), x)
    return spmv_run(starts, columns, values, x)


_traced = torch.library.custom_op("tritonize::spmv", _run, mutates_args=())


@_traced.register_fake
def _(starts: torch.Tensor, columns: Any, values: Any, x: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.new_empty(starts.shape[0] - 1)


def _remember(ctx: Any, inputs: tuple, output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.parts = len(inputs[4])


def _backward(ctx: Any, grad: torch.Tensor) -> tuple:
    """By the transposed matrix, which takes a sort, and no atomics."""
    starts, columns, values, x = ctx.saved_tensors

    def counting(count: int) -> torch.Tensor:
        return torch.arange(count, dtype=starts.dtype, device=starts.device)

    rows = torch.searchsorted(starts.contiguous(), counting(columns.shape[0]), right=True) - 1
    for_values = grad[rows] * x[columns] if ctx.needs_input_grad[2] else None
    for_x = None
    if ctx.needs_input_grad[3]:
        ordered, order = columns.sort(stable=True)
        turned = torch.searchsorted(ordered, counting(x.shape[0] + 1))
        for_x = _product(turned, rows[order], values[order], grad, [], 0)
    return None, None, for_values, for_x, [None] * ctx.parts, None


_traced.register_autograd(_backward, setup_context=_remember)
