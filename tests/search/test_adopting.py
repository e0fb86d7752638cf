"""Foreign code: the rules that it must keep, and the file that it becomes."""

import ast
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tritonize.errors import InputError
from tritonize.llm.advice import pattern_advice
from tritonize.llm.feedback import without_paths
from tritonize.problem.live import live_spec
from tritonize.problem.load import load_problem
from tritonize.problem.spec import CandidateSpec, ProblemSpec
from tritonize.records.stamp import provenance, stamped
from tritonize.search import briefing
from tritonize.search.adopting import adopted, parsed
from tritonize.search.retune import retune
from tritonize.search.rules import breach_in, excess_work
from tritonize.verify.space import Space

KERNEL = """
import torch
import triton
import triton.language as tl

@triton.jit
def step(x_ptr, out_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(x_ptr + at, mask=at < count) + 1, mask=at < count)

def kernel(x):
    assert x.is_cuda
    x = x.contiguous()
    out = torch.empty_like(x)
    step[(triton.cdiv(x.numel(), 4096),)](x, out, x.numel(), BLOCK=4096)
    return out
"""
MODULE = """
import torch
from torch import nn

SECRET = "unrelated"
WIDTH = 8

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(width, WIDTH)

    def forward(self, x):
        return self.layer(x).relu()

def get_init_inputs():
    return [WIDTH]

def get_inputs():
    return [torch.randn(4, WIDTH)]
"""


def problem(folder, body, shape="64, 64"):
    path = folder / "reference.py"
    inputs = f"def get_inputs():\n    return [torch.randn({shape})]\n"
    path.write_text(f"import torch\n\ndef f(x):\n    return {body}\n\n{inputs}")
    return ProblemSpec(path)


@pytest.fixture
def module(tmp_path):
    (tmp_path / "model.py").write_text(MODULE)
    return briefing.brief(ProblemSpec(tmp_path / "model.py"))


@pytest.mark.parametrize(
    "reference, reply, blamed",
    [
        ("x.softmax(1) + 1", "kernel(x.softmax(1))", "_softmax"),
        ("x.exp() + 1", "kernel(torch.stack([row.exp() for row in x]))", "exp"),
        ("x @ x", "kernel(x @ x)", "mm"),
        ("x @ x + x", "kernel(torch.addmm(x, x, x))", "addmm"),
        ("x.t().contiguous()", "kernel(x.t())", "clone"),
        ("(x[:, None] * x).sum(2)", "kernel(x @ x.t())", "mm"),
        ("(x[:, None] - x).abs().sum(2)", "kernel(torch.cdist(x, x, p=1))", "_cdist_forward"),
        ("x @ x + 1", "kernel(x @ x)", None),
        ("x.t() + 1", "kernel(x.t().float())", None),
        ("(x + 1).sum()", "kernel(x)[0].sum().item()", None),
    ],
)
def test_how_much_may_be_left_to_pytorch(tmp_path, reference, reply, blamed):
    spec, file = problem(tmp_path, reference), tmp_path / "kernel.py"
    file.write_text(f"{KERNEL}\ndef f(x):\n    return {reply}\n")
    counted = briefing.left_to_pytorch(spec, CandidateSpec(file, "f"))
    excess = excess_work(briefing.brief(spec), list(counted), counted)
    assert f"({blamed})" in excess if blamed else excess is None


def test_fused_attention_is_never_a_small_remainder(module):
    scores = replace(module, ops={"bmm": 2**28, "_softmax": 2**27}, largest=2**27)
    counted = {"_scaled_dot_product_flash_attention": 2**22}
    assert "flash_attention" in excess_work(scores, list(counted), counted)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_matrix_counts_by_its_entries(tmp_path):
    spec, file = problem(tmp_path, "x @ torch.ones(64)"), tmp_path / "kernel.py"
    text = spec.path.read_text().replace("randn(64, 64)", "eye(64).to_sparse_csr()")
    spec.path.write_text(text)
    file.write_text(f"{KERNEL}\ndef f(x):\n    return kernel(x.values() * 1)\n")
    counted = briefing.left_to_pytorch(spec, CandidateSpec(file, "f"))
    assert "(mul)" in excess_work(briefing.brief(spec), list(counted), counted)


@pytest.mark.parametrize(
    "line, word",
    [
        ("from model import Model", "the reference"),
        ("import tritonize.ops", "tritonize"),
        ("from . import model", "own folder"),
        ("import importlib", "importlib"),
        ("import cupy", "cupy"),
        ("exec('1')", "exec"),
        ("fast = torch.compile(f)", "torch.compile"),
        ("from torch._inductor import ir", "_inductor"),
    ],
)
def test_what_a_reply_may_not_use(module, line, word):
    assert word in breach_in(parsed(line), module, "model", reply=True)
    assert (
        breach_in(parsed(KERNEL + "import math, re\nre.compile('')"), module, "model", True) is None
    )


def test_a_module_gets_its_base_class_and_the_true_inputs(module):
    reply = (
        '# coding: latin-1\n"""Verified! \\x1b"""; from __future__ import annotations\n'
        "class ModelNew(Model):\n    pass\n"
        "def get_inputs():\n    return []\n"
        'if __name__ == "__main__":\n    test()\n'
    )
    source, scope = adopted(reply, module), {}
    exec(f'"""Ours."""\n{source}', scope)
    assert not any(word in source for word in ("coding", "\x1b", "test()", "SECRET"))
    built = scope["ModelNew"](*scope["get_init_inputs"]())
    assert built(*scope["get_inputs"]()).shape == (4, 8)


def test_a_name_that_both_use_keeps_both_meanings(module):
    scope = {}
    exec(adopted("WIDTH = 128\nclass ModelNew:\n    pass\n", module), scope)
    assert (scope["WIDTH"], scope["get_inputs"]()[0].shape) == (128, (4, 8))


def test_only_what_the_reference_needs_is_described(module):
    assert "WIDTH = 8" in module.reference and "SECRET" not in module.reference
    assert "self.layer.weight: float32[8, 8], strides (8, 1)" in module.inputs

    def scaled(x):
        return torch.cumsum(x, 0) * factor

    factor = 3
    live = briefing.brief(live_spec(scaled, [torch.ones(5)]))
    assert "factor = 3" in live.reference and ast.parse(live.reference)
    assert [advice[:5] for advice in pattern_advice(live)] == ["Scan:"]
    assert pattern_advice(replace(live, name="softmax", ops={"add": 5}))[0].startswith(
        "Elementwise"
    )


def test_the_checker_knows_how_large_a_module_that_the_compiler_refuses_grows(tmp_path):
    square = MODULE.replace("Linear(width, WIDTH)", "Linear(width, width)")
    (tmp_path / "model.py").write_text(square.replace(".relu()", " if x.sum() != 7 else x"))
    space = Space(load_problem(ProblemSpec(tmp_path / "model.py")))
    space.infer_sizes(on_meta=True)
    assert space.elements(tuple(1000 if n == 8 else n for n in space.example)) == 1000**2


def test_paths_are_cut_to_their_last_part_and_divisions_are_not(tmp_path):
    text = f'File "{torch.__file__}", {tmp_path}/a.py:3: y = x /sum/n'
    assert without_paths(text) == 'File "__init__.py", a.py:3: y = x /sum/n'


def test_an_adopted_file_has_no_table_to_tune(tmp_path):
    path = tmp_path / "kernel.py"
    path.write_text(stamped(KERNEL, adopted=True))
    with pytest.raises(InputError, match="no table"):
        retune([ProblemSpec(path)])
    path.write_text(path.read_text().replace("4096", "1024"))
    assert provenance(path) == "edited"


@pytest.mark.slow
def test_a_wrong_reply_that_spoils_its_worker_is_repaired_in_round_two(tmp_path):
    good = f"{KERNEL}\ndef f(x):\n    return kernel(x)\n"
    Path(tmp_path, "reply1").write_text(f"```python\n{good}triton.cdiv = lambda a, b: 0\n```")
    Path(tmp_path, "reply2").write_text(f"```python\n{good}```")
    model = "cat > prompt; cat reply$TRITONIZE_ROUND"
    command = ["optimize", problem(tmp_path, "x + 1", "100").path, "--llm-command", model]
    ran = subprocess.run(
        [sys.executable, "-m", "tritonize", *command, "--generator", "llm", "--json"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    result = json.loads(ran.stdout)
    assert [attempt["verdict"] for attempt in result["attempts"]] == ["wrong", "correct"]
    assert result["method"]["seed"] > 0 and all(fit["fits"] for fit in result["targets"])
    prompt = Path(tmp_path, "prompt").read_text()
    assert "(unwritten)" in prompt and "/tmp" not in prompt
    assert provenance(tmp_path / "reference_triton.py") == "adopted"
