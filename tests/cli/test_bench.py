"""`tritonize bench`, as a user runs it."""

import csv
import json
import subprocess
import sys

import pytest
import torch
from report.commands import exit_status

from tritonize.errors import InputError
from tritonize.problem.load import load_problem
from tritonize.problem.spec import ProblemSpec
from tritonize.problem.sweep import swept

SOURCE = """\
import torch
rows, WIDTH = 8, (4 *
    4)
LONG = 2 * WIDTH
def double(x):
    return x + x
def get_inputs():
    return [torch.randn(rows, LONG)]
"""


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "double.py").write_text(SOURCE)
    return ProblemSpec(tmp_path / "double.py")


def run(spec, *arguments):
    command = [sys.executable, "-m", "tritonize", "bench", "double.py", *arguments]
    return subprocess.run(command, cwd=spec.path.parent, capture_output=True, text=True)


def test_a_sweep_on_the_cpu_is_stored_and_exported(spec):
    options = "--device cpu --no-compile --no-check --seconds 0.1 --sweep WIDTH=16,4096 --json"
    done = run(spec, "double.py", *options.split(), "-o", "r.jsonl", "--csv", "r.csv")
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads(done.stdout)
    assert (found["schema"], found["timed"], len(found["matches"])) == (1, True, 2)
    assert (found["output"], found["csv"]) == ("r.jsonl", "r.csv")
    assert [(r["case"]["inputs"], r["contender"], r["checked"]) for r in found["records"]] == [
        (inputs, *row)
        for inputs in (["f32[8,32]", "WIDTH=16"], ["f32[8,8192]", "WIDTH=4096"])
        for row in (("eager", "baseline"), ("double", "unchecked"))
    ]
    assert len(spec.path.with_name("r.jsonl").read_text().splitlines()) == 4
    assert len(list(csv.DictReader(spec.path.with_name("r.csv").read_text().splitlines()))) == 4


def test_a_sweep_that_fails_midway_keeps_its_table(spec):
    spec.path.write_text(SOURCE.replace("x + x", "x.view(8, 32)"))
    options = "--device cpu --no-compile --seconds 0.1 --sweep WIDTH=16,17 --csv r.csv"
    assert run(spec, *options.split()).returncode == 2
    assert len(list(csv.DictReader(spec.path.with_name("r.csv").read_text().splitlines()))) == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="tests the lack of a GPU")
def test_without_a_gpu_nothing_is_timed_and_the_output_says_so(spec):
    done = run(spec)
    assert done.returncode == 0
    assert "nothing was timed" in done.stdout and "--device cpu" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["missing.py"], "no such file"),
        (["--device", "cuda:1"], "CUDA_VISIBLE_DEVICES"),
        (["--seconds", "nan"], "Sampling takes"),
        (["--seed", str(2**64)], "64 bits"),
        (["-o", "double.py"], "double.py"),
        (["--csv", "double.py"], "is an input"),
    ],
)
def test_bad_usage_is_refused_before_any_work(spec, capsys, arguments, says):
    assert exit_status("bench", "double.py", *arguments, cwd=spec.path.parent) == 2
    printed = capsys.readouterr()
    assert says in printed.err and not printed.out
    assert spec.path.read_text() == SOURCE


def test_a_sweep_fills_inputs_and_constants(spec):
    specs = swept(spec, ["f32[B,N]"], ["B=1,3", "N = 1_000..4500"])
    assert [each.inputs[0] for each in specs] == [
        f"f32[{b},{n}]" for b in (1, 3) for n in (1000, 2000, 4000, 4500)
    ]
    (changed,) = swept(spec, [], ["rows=3", "WIDTH=5"])
    problem = load_problem(changed)
    assert problem.example[0].shape == (3, 10)
    assert problem.target.__code__.co_firstlineno == 5


@pytest.mark.parametrize(
    ("sweeps", "says"),
    [
        (["N=1,2"], "assigns no N"),
        (["1024"], "does not begin with a name"),
        (["rows=8..2"], "whole numbers above 0"),
        (["rows="], "whole numbers above 0"),
        (["rows=1", "rows=2"], "twice"),
        (["rows=1..1000000", "WIDTH=1..1000000"], "more than 256"),
    ],
)
def test_a_bad_sweep(spec, sweeps, says):
    with pytest.raises(InputError, match=says):
        swept(spec, [], sweeps)
