"""SpMV against a dense product in float64."""

from pathlib import Path

import pytest
import scipy.io
import torch
from ops.comparing import DEVICE, error, exact, gradient_errors, randn, replayed

from tritonize import ops
from tritonize.launches.record import record_launches

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
MATRICES = sorted((Path(__file__).parents[3] / "shared" / "matrices").glob("*.mtx"))


def matrix(lengths, width=50, dtype=torch.float32, index=torch.int32):
    starts = torch.tensor([0, *lengths], device=DEVICE).cumsum(0).to(index)
    columns = torch.randint(width, (sum(lengths),), device=DEVICE, dtype=index)
    values = randn(sum(lengths), dtype=dtype)
    return torch.sparse_csr_tensor(starts, columns, values, (len(lengths), width))


def product(csr, x):
    rows = torch.repeat_interleave(csr.crow_indices().diff().cpu())
    terms = exact(csr.values()) * x[csr.col_indices().cpu()]
    return x.new_zeros(csr.shape[0]).index_add(0, rows, terms)


ROWS = {
    "none": [],
    "no entries": [0, 0],
    "even": [27] * 90,
    "ends on blocks": [512, 512, 0, 1024, 32],
    "one huge row among empty ones": [0] * 700 + [5000] + [0] * 900 + [1, 2] * 60,
}


@pytest.mark.parametrize("lengths", ROWS.values(), ids=ROWS)
@pytest.mark.parametrize(
    ("dtype", "index", "bound"),
    [(torch.float32, torch.int32, 2e-6), (torch.float64, torch.int64, 1e-14)],
)
def test_rows(lengths, dtype, index, bound):
    csr, x = matrix(lengths, dtype=dtype, index=index), randn(100, dtype=dtype)[::2]
    assert error(ops.spmv(csr, x), product(csr, exact(x))) < bound


def test_a_row_that_spans_more_shares_than_one_program_mends(monkeypatch):
    monkeypatch.setattr("tritonize.ops.kernels.spmv.SPMV_LEAST_SHARE", 4)
    csr, x = matrix([3, 600, 0, 5]), randn(50)
    assert error(ops.spmv(csr, x), product(csr, exact(x))) < 2e-6


def test_work_is_shared_by_entries_and_rows_whatever_their_order():
    grids = {
        tuple(launch.grid for launch in record_launches(lambda m=m: ops.spmv(m, randn(50))))
        for m in (matrix([9000] + [0] * 2999), matrix([3] * 3000))
    }
    assert len(grids) == 1 and grids.pop()[0][0] > 10


@pytest.mark.parametrize(
    ("lengths", "width", "form"),
    [
        ([27, 28, 26] * 50, 100, "8-bit"),
        ([250] * 16, 9000, "16-bit"),
        ([28] * 128, 10**6, "CSR"),
        ([900] + [1] * 200, 100, "CSR"),
    ],
)
def test_plans_and_the_rows_that_an_infinity_reaches(lengths, width, form):
    csr, x = matrix(lengths, width, index=torch.int64), randn(width)
    plan = ops.spmv_plan(csr)
    assert form in plan.format
    assert error(plan(x), product(csr, exact(x))) < 2e-6
    x[csr.col_indices()[lengths[0] - 1]] = torch.inf
    expected = product(csr, exact(x)).float().to(DEVICE)
    torch.testing.assert_close(plan(x), expected, equal_nan=True, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("path", MATRICES, ids=lambda path: path.stem)
def test_public_matrices(path):
    found = scipy.io.mmread(path).tocsr().astype(float)
    if DEVICE == "cpu":
        found = found[:300]
    parts = (torch.from_numpy(x).to(DEVICE) for x in (found.indptr, found.indices, found.data))
    csr, x = torch.sparse_csr_tensor(*parts, found.shape), randn(found.shape[1]).double()
    expected = torch.from_numpy(found @ x.cpu().numpy())
    assert max(error(ops.spmv(csr, x), expected), error(ops.spmv_plan(csr)(x), expected)) < 1e-14


def test_gradients_and_torch_compile():
    csr, x = matrix([3, 0, 40, 2]), randn(50, grad=True)
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    plan = ops.spmv_plan(matrix([8] * 128))
    pairs = [
        (lambda x: ops.spmv(csr, x), csr),
        (torch.compile(lambda x: ops.spmv(csr, x + 0), backend=backend), csr),
        (torch.compile(lambda x: plan(x + 0), fullgraph=True, backend=backend), None),
    ]
    for ours, same in pairs:
        same = torch.sparse_csr_tensor(*plan._csr, plan.shape) if same is None else same
        assert max(gradient_errors(ours, lambda x, m=same: product(m, x), x)) < 2e-6


def test_the_matrix_gets_its_gradient_too():
    dense, x, seed = randn(4, 6).relu(), randn(6), randn(4)
    csr = dense.to_sparse_csr().requires_grad_()
    ops.spmv(csr, x).backward(seed)
    torch.testing.assert_close(csr.grad.to_dense(), torch.outer(seed, x) * (dense != 0))


def test_a_broken_matrix_neither_hangs_nor_strays():
    starts, columns = torch.tensor([0, 9000, -5, 2, 4]), torch.tensor([0, 7, -1, 10**9])
    parts = starts.to(DEVICE), columns.to(DEVICE), randn(4)
    csr = torch.sparse_csr_tensor(*parts, (4, 8), check_invariants=False)
    assert ops.spmv(csr, randn(8)).shape == (4,)
    with pytest.raises(RuntimeError, match="row offsets of csr"):
        ops.spmv_plan(csr)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (lambda: (randn(2, 50), randn(50)), "csr must have the layout"),
        (lambda: (matrix([1], dtype=torch.float16), randn(50)), "csr must be of"),
        (lambda: (matrix([1]), randn(50).double()), "x must be of torch.float32"),
        (lambda: (matrix([1]), randn(49)), "x must have the 50"),
        (lambda: (matrix([1]), randn(50, 1)), "x must have rank 1"),
        (lambda: (matrix([1]), randn(50).to("meta")), "x must be on"),
    ],
)
def test_bad_arguments(arguments, says):
    with pytest.raises(RuntimeError, match=says):
        ops.spmv(*arguments())


@pytest.mark.gpu
def test_results_repeat_bit_for_bit_and_in_a_cuda_graph():
    csr, x = matrix([0] * 10**6 + [3 * 10**6] + [5] * 10**5, 10**5), randn(10**5)
    result = replayed(lambda x: ops.spmv(csr, x), x)
    assert error(result, product(csr, exact(x))) < 2e-5
    assert all(torch.equal(result, ops.spmv(csr, x)) for _ in range(20))
