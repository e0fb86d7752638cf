"""`tritonize.optimize`, and the files that it has written before."""

import linecache
from pathlib import Path

import pytest
import torch
from compiling_programs import DEVICE, assert_same, imported, tensor

import tritonize
from tritonize.launches import interpreter
from tritonize.search.writing import require_writable

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def mended_interpreter():
    if interpreter.interpreting():
        interpreter.mend()


def test_a_function_typed_in_a_notebook(tmp_path):
    cell = "def swish(x):\n    gate = torch.sigmoid(BETA * x)\n    return x * gate\n"
    linecache.cache["<cell 3>"] = (len(cell), None, cell.splitlines(True), "<cell 3>")
    scope = {"torch": torch, "BETA": 1.7, "__name__": "__main__"}
    exec(compile(cell, "<cell 3>", "exec"), scope)

    fast = tritonize.optimize(scope["swish"], [tensor(64, 48)])
    x = tensor(5, 33)
    assert_same(fast(x), scope["swish"](x))
    assert (fast.verdict, fast.timed) == ("correct", DEVICE == "cuda")
    assert "# gate = torch.sigmoid(BETA * x)" in fast.source
    assert repr(fast).startswith("Correct.")
    assert fast.save(tmp_path / "swish.py").read_text() == fast.source
    fast.save(tmp_path / "swish.py")


def test_the_result_for_a_module_shares_its_parameters():
    norm = torch.nn.Sequential(torch.nn.RMSNorm(16, device=DEVICE))
    fast = tritonize.optimize(norm, [tensor(4, 16)], isolate=False)
    x = tensor(3, 16)
    assert [fit.fits for fit in fast.targets] == [True] * 8, fast.targets
    with torch.no_grad():
        norm[0].weight.mul_(3)
        assert_same(fast(x), norm(x))


@pytest.mark.parametrize(
    "name, shape",
    [
        ("add_one", (1001,)),
        ("softmax", (3, 2500)),
        ("laplacian", (2, 9, 40)),
        ("transpose", (33, 70)),
        ("layer_norm", (5, 96)),
    ],
)
def test_the_examples_generated_files_are_unedited_and_run(name, shape):
    path = EXAMPLES / f"{name}_triton.py"
    require_writable(path, force=False)
    ours, theirs = (imported(file.read_text()) for file in (path, EXAMPLES / f"{name}.py"))
    x = tensor(*shape, dtype=torch.bfloat16 if name in ("softmax", "layer_norm") else torch.float32)
    if name == "layer_norm":
        pair = ours.ModelNew(96).to(DEVICE), theirs.Model(96).to(DEVICE)
    else:
        pair = getattr(ours, name), getattr(theirs, name)
    with torch.no_grad():
        assert_same(pair[0](x), pair[1](x))


def test_the_monte_carlo_example_finds_pi():
    module = imported((EXAMPLES / "monte_carlo_pi_triton.py").read_text())
    estimate, hits = module.monte_carlo_pi(40_000)
    assert hits.dtype == torch.int64
    assert estimate.item() == pytest.approx(hits.item() / 10_000) == pytest.approx(3.14, abs=0.05)
