"""`tritonize optimize`, as a user runs it."""

import json
import subprocess
import sys

import pytest
import torch

from tritonize.compiler.generate import generate
from tritonize.errors import InputError
from tritonize.problem.load import load_problem
from tritonize.problem.spec import ProblemSpec, Settings

REFERENCE = """\
import torch
from helpers import GAIN

print("loading")

def gated(x, bias):
    hidden = (x.cuda() + bias).relu()
    return (hidden * GAIN).sort(0).values, hidden.sum(1)

def get_inputs():
    return [torch.randn(512, 1024).cuda(), torch.randn(1024).cuda()]
"""


def tritonize(*args, cwd):
    command = [sys.executable, "-m", "tritonize", *args]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


def test_from_a_reference_to_a_file(tmp_path):
    folder = tmp_path / "with space"
    folder.mkdir()
    (folder / "layer.py").write_text(REFERENCE)
    (folder / "helpers.py").write_text("GAIN = 3\n")
    done = tritonize("optimize", "layer.py", "--json", cwd=folder)
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(done.stdout)
    on_gpu = torch.cuda.is_available()
    expected = {"schema": 1, "verdict": "correct", "failures": [], "limits": []}
    expected |= {"output": "layer_triton.py", "generator": "compiler", "timed": on_gpu}
    assert {key: result[key] for key in expected} == expected
    assert result["torch_ops"] == ["aten::sort"]
    assert (result["recommendation"] == "untimed") != on_gpu
    assert bool(result["tuned"]) == on_gpu
    assert [fit["fits"] for fit in result["targets"]] == [True] * 8, result["targets"]
    assert [fit["evidence"] for fit in result["targets"]].count("measured") == on_gpu

    text = (folder / "layer_triton.py").read_text()
    assert ("never run on a GPU" in " ".join(text.split())) != on_gpu
    assert ('TUNED = {\n    ("gated_rows", ' in text) == on_gpu
    assert "Compiled only, at the example's size: fits " in text
    assert "def get_inputs" in text
    assert not list(folder.glob(".tritonize*"))


@pytest.mark.parametrize(
    "args, message",
    [
        (["missing.py"], "missing.py: no such file"),
        (["branch.py"], "branch.py:3: Python reads a tensor's value"),
        (["branch.py", "-o", "mine.py"], "mine.py was not written by tritonize"),
        (["branch.py", "-o", "branch.py", "--force"], "is the reference itself"),
        (["branch.py", "-o", "nowhere/out.py"], "does not exist"),
        (["branch.py", "--target", "voodoo2"], "Unknown target"),
        (["branch.py", "--autocast", "int8"], "Autocast takes"),
        (["branch.py", "--input", "f32[3"], "f32[3"),
    ],
)
def test_bad_input_exits_2_and_loses_nothing(tmp_path, args, message):
    files = {
        "branch.py": "import torch\ndef f(x):\n    return x if x.sum() > 0 else -x\n"
        "def get_inputs():\n    return [torch.randn(4)]\n",
        "mine.py": "precious = True\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    done = tritonize("optimize", *args, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert {path.name: path.read_text() for path in tmp_path.glob("*.py")} == files


@pytest.mark.parametrize(
    "body, message",
    [
        ("return x if x.max().item() > 0 else -x", "reads a tensor's value.*torch.where"),
        ("return x * len(x[: int(x[0])].tolist())", "reads a tensor's value"),
        ("return x + x[:3]", "running the reference failed"),
        ("raise KeyError('oops')", "KeyError: 'oops'"),
        ("return x * 2 if x.requires_grad else x", "reads the state of autograd"),
        ("return torch.autograd.grad(x.sum(), x)", "runs autograd inside the reference"),
        ("x.data = x * 2", r"assigns to a tensor's \.data"),
        ("x.unsqueeze_(0)", "changes the shape of an argument"),
        ("torch.manual_seed(0)", "seeds PyTorch"),
        ("return x.cpu()", "moves a tensor to the CPU"),
        ('return x.to("meta") + 1', 'moves a tensor to the device "meta"'),
        ('return (x + 1).to(torch.device("meta"), torch.half)', 'to the device "meta"'),
        ('return torch.ones_like(x, device="meta")', 'to the device "meta"'),
        ('return torch.zeros(4, device="meta")', 'to the device "meta"'),
        pytest.param('return (x + 1).to("cpu")', "to the CPU", marks=pytest.mark.gpu),
        ("return x + TABLE[:4]", r"a tensor of shape \[5000\].*Pass it as an argument"),
        ("x.expand(2, 4).add_(1)", "expanded|single memory location"),
    ],
)
def test_what_capture_refuses_names_the_line(tmp_path, body, message):
    path = tmp_path / "model.py"
    path.write_text(f"import torch\nTABLE = torch.ones(5000)\ndef f(x):\n    {body}\n")
    with pytest.raises(InputError, match=f"(?s)model.py:4: .*({message})"):
        generate(load_problem(ProblemSpec.parse(path, ["f32[4]"])))


@pytest.mark.parametrize("layer", ["LazyLinear(8)", "LazyConv1d(2, 3)"])
def test_a_lazy_layer_is_refused_as_one(tmp_path, layer):
    path = tmp_path / "model.py"
    path.write_text(
        "from torch import nn\n"
        "class Model(nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        f"        self.layer = nn.{layer}\n"
        "    def forward(self, x):\n"
        "        return self.layer(x)\n"
    )
    with pytest.raises(InputError, match=r"model.py:7: self.layer is a lazy layer"):
        generate(load_problem(ProblemSpec.parse(path, ["f32[2,4,9]"])))


def test_a_write_that_only_the_gradient_makes_is_not_blamed_on_the_reference(tmp_path):
    path = tmp_path / "model.py"
    path.write_text("def f(x, n):\n    return x[: n.item()].sum(0)\n")
    spec = ProblemSpec.parse(path, ["f32[9,4]", "i64[]"], Settings(backward=True))
    with pytest.raises(InputError, match=r"The gradient writes to a view.*Multiply by a mask"):
        generate(load_problem(spec))


def test_help_does_not_import_torch():
    code = "import sys, tritonize.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert "optimize" in tritonize("--help", cwd=".").stdout


def test_check_holds_our_own_file_to_its_stated_domain(tmp_path):
    (tmp_path / "edge.py").write_text("def edge(x):\n    return x[1:] * x.stride(0) - x[:-1]\n")
    problem = ["edge.py", "--input", "f32[100]"]
    done = tritonize("optimize", *problem, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    done = tritonize("check", *problem, "edge_triton.py", "--strict", "--json", cwd=tmp_path)
    result = json.loads(done.stdout)
    assert (done.returncode, result["verdict"]) == (0, "correct")
    assert any("must be contiguous" in limit["detail"] for limit in result["limits"])
