"""The judge's ways with large trials and with convolutions, at sizes that stand in for large."""

import pickle
from dataclasses import replace

import pytest
import torch

from tritonize.errors import InputError
from tritonize.problem.spec import ProblemSpec
from tritonize.problem.tensors import pieces, piecewise
from tritonize.verify import calls, memory, slices
from tritonize.verify.judge import Judge
from tritonize.verify.oracle import Oracle
from tritonize.verify.precision import Coarse
from tritonize.verify.trial import Options, Trial
from tritonize.worker.turns import SPARE_BYTES

MODULE = """
import torch
from torch import nn
class Model(nn.Module):
    def __init__(self, channels, kernel_size, padding):
        super().__init__()
        self.layer = {layer}
    def forward(self, x):
        return self.layer(x)
def get_inputs():
    return [torch.randn(24, 6, 200)]
def get_init_inputs():
    return [6, 8, 4]
"""
CONVOLUTION = "nn.ConvTranspose1d(channels, 5, kernel_size, padding=padding)"


def judge_of(tmp_path, source):
    (tmp_path / "problem.py").write_text(source)
    judge = Judge(ProblemSpec.parse(tmp_path / "problem.py"), gpu=False)
    judge.begin(Options(own=True))
    return judge


def ruling(judge, recipe, change=lambda x: x, function=None):
    call = calls.build(judge.problem, recipe, "cpu")
    with torch.no_grad(), Coarse(None, False, nearest=True):
        result = change((function or call.function)(*call.args))
    return judge.rule(recipe, pickle.dumps(calls.observe(result, {}, recipe.large)))


def at_real_size(tmp_path, monkeypatch, layer):
    monkeypatch.setattr(slices, "SLICED_FROM", 1000)
    monkeypatch.setattr(slices, "_SLICE", 6500)
    judge = judge_of(tmp_path, MODULE.format(layer=layer))
    for sizes in judge.plan().starts[:2]:
        assert not ruling(judge, judge.recipe(Trial(sizes))).failure
    return judge, replace(judge.example(), large=True)


def spoiled(result, by=0.05):
    result[11, 2, 77] += by
    return result


def test_few_slices_go_into_float64_and_a_fault_in_any_is_found(tmp_path, monkeypatch):
    judge, real = at_real_size(tmp_path, monkeypatch, CONVOLUTION)
    rows, whole_rule = [], slices._whole_rule

    def counted(values, *rest):
        rows.append(len(values["result"]))
        return whole_rule(values, *rest)

    monkeypatch.setattr(slices, "_whole_rule", counted)
    assert not ruling(judge, real).failure
    assert rows == [5, 5]
    assert "rows 10 to 14" in ruling(judge, real, spoiled).failure.pattern


def test_a_result_beside_the_references_own_needs_no_float64(tmp_path, monkeypatch):
    judge, real = at_real_size(tmp_path, monkeypatch, "nn.Softplus()")
    assert ruling(judge, real, lambda x: spoiled(x, 1e-3)).failure
    monkeypatch.setattr(Oracle, "evidence", None)
    assert not ruling(judge, real, lambda x: x * (1 + 1e-6)).failure


def test_rows_that_depend_on_each_other_are_compared_whole(tmp_path, monkeypatch):
    judge, real = at_real_size(tmp_path, monkeypatch, "nn.Softmax(0)")
    assert judge._row_arguments == ()
    judge, real = at_real_size(tmp_path, monkeypatch, "lambda x: x - x.mean(0)")
    assert judge._row_arguments == ()
    monkeypatch.setenv(SPARE_BYTES, "1000")
    found = ruling(judge, real, lambda x: x + 1e-7)
    assert not found.failure and "more coarsely" in found.note
    assert all(ruling(judge, real, lambda x, by=by: spoiled(x, by)).failure for by in (5e-4, 1))


def test_a_sparse_input_takes_the_memory_of_its_entries(tmp_path, monkeypatch):
    source = (
        "import torch\n"
        "def spmv(matrix, x): return torch.mv(matrix, x).cumsum(0)\n"
        "def get_inputs():\n"
        "    parts = torch.arange(1001), torch.arange(1000), torch.randn(1000)\n"
        "    return [torch.sparse_csr_tensor(*parts, (1000, 1000)), torch.randn(1000)]\n"
    )
    judge = judge_of(tmp_path, source)
    real = replace(judge.example(), large=True)
    monkeypatch.setenv(SPARE_BYTES, str(10**6))
    found = ruling(judge, real, lambda x: x + 1e-6)
    assert not found.failure and not found.note
    monkeypatch.setenv(SPARE_BYTES, str(10**4))
    assert "more coarsely" in ruling(judge, real, lambda x: x + 1e-6).note


@pytest.mark.parametrize("text", ["CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED"])
def test_a_lack_of_memory_is_said_and_is_no_failure(tmp_path, monkeypatch, text):
    judge, real = at_real_size(tmp_path, monkeypatch, "nn.ReLU()")

    def build(*args):
        raise InputError("get_inputs() failed") from RuntimeError(text)

    monkeypatch.setattr(calls, "build", build)
    found = judge.rule(real, pickle.dumps(calls.Observation()))
    assert not (found.failure or found.compared) and "too little memory" in found.note
    assert not memory.ran_out(RuntimeError("CUDA error: an illegal memory access"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_a_convolution_keeps_its_geometry_and_varies_the_rest(tmp_path):
    judge = judge_of(tmp_path, MODULE.format(layer=CONVOLUTION))
    assert judge.plan().names == ("x.shape[0]", "x.shape[1]", "x.shape[2]")
    recipes = judge.recipes(Trial(judge.plan().starts[0]))
    assert {recipe.init_args[1:] for recipe in recipes if recipe.init_args} == {(8, 4)}
    assert len({recipe.init_args for recipe in recipes}) > 5


def test_padding_times_an_infinite_weight_may_be_either(tmp_path):
    source = """
import torch
def conv(x, w):
    return torch.nn.functional.conv1d(x, w, padding=2)
def get_inputs():
    return [torch.randn(2, 3, 40), torch.randn(4, 3, 5)]
"""
    judge = judge_of(tmp_path, source)
    recipe = judge.recipe(Trial(judge.plan().example, "infinite", only=1))

    def direct(x, w):
        taps = torch.nn.functional.pad(x, (2, 2)).unfold(2, 5, 1)[:, None]
        return torch.where(taps == 0, 0, taps * w[:, :, None]).sum((2, 4))

    def implicit(x, w):
        return torch.nn.functional.conv1d(torch.nn.functional.pad(x, (2, 2)), w)

    assert not any(ruling(judge, recipe, function=f).failure for f in (direct, implicit))
    assert ruling(judge, recipe, lambda x: x.nan_to_num(0, 0, 0), direct).failure


def test_pieces_cover_any_layout():
    x = torch.arange(3 * 50 * 7.0).view(7, 50, 3).permute(2, 1, 0)
    parts = pieces(x, 40)
    assert max(part.numel() for part in parts) <= 40
    assert torch.equal(torch.cat([part.flatten() for part in parts]), x.flatten())
    assert torch.equal(piecewise(torch.neg, x), -x)
