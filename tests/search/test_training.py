"""The tuner, the prompt and port all see the backward pass."""

import subprocess
import sys
from pathlib import Path

import pytest
from compiling_programs import DEVICE

from tritonize.compiler.generate import generate
from tritonize.launches import interpreter
from tritonize.llm.prompt import Task, prompt_for
from tritonize.port import driver
from tritonize.problem.load import load_problem
from tritonize.problem.spec import ProblemSpec, Settings
from tritonize.search import track, trying, tuning
from tritonize.search.briefing import brief
from tritonize.search.writing import stored_by_content
from tritonize.targets import target_named

EXAMPLES = Path(__file__).parents[2] / "examples"
INPUTS = ["f32[8,40]:grad", "f32[8,40]"]
BACKWARD = Settings(backward=True)
SPEC = ProblemSpec.parse(EXAMPLES / "swiglu.py", INPUTS, BACKWARD)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    if interpreter.interpreting():
        interpreter.mend()
    generated = generate(load_problem(SPEC))
    return stored_by_content(tmp_path_factory.mktemp("training"), generated.source), generated


def has_both(names):
    return {"backward" in name for name in names} == {True, False}


def test_the_race_finds_the_backward_kernels(file, monkeypatch):
    monkeypatch.setattr(track, "DEVICE", DEVICE)
    monkeypatch.setattr(tuning, "compile_ahead", lambda trials: None)
    monkeypatch.setattr(tuning, "candidates", lambda *args: [])
    course = track.Track(SPEC, [file])
    assert has_both(launch.name for launch in course._dry_run(0))
    course.build_inputs()
    course.warm_up(0)
    assert has_both(kernel.__name__ for kernel, _ in course._files[0].configs)


def test_tune_finds_the_backward_kernels(file, monkeypatch):
    monkeypatch.setattr(tuning, "compile_ahead", lambda trials: None)
    monkeypatch.setattr(tuning, "median_times", lambda trial: {0: 1.0})
    spec = ProblemSpec.parse(f"{file[0]}:swiglu", (), BACKWARD)
    samples = trying.time_size(spec, file[1].runtime_names, "GPU", DEVICE)
    assert has_both(sample.key[0] for sample in samples)
    assert trying.disagreeing(spec, file[1].runtime_names, {}, DEVICE) == []


def test_the_prompt_asks_for_a_function():
    text = prompt_for(Task(brief(SPEC), target_named("sm_90"))).messages[0].text
    assert "torch.autograd.Function" in text and "Gradients must reach gate." in text
    assert "Only the forward pass" not in text


@pytest.mark.slow
def test_port_compiles_the_backward_kernels(file):
    spec = ProblemSpec.parse(f"{file[0]}:swiglu", (), BACKWARD)
    (found,) = driver.port([spec], [target_named("sm_90")]).targets
    assert found.fits and {kernel.phase for kernel in found.kernels} == {"forward", "backward"}


@pytest.mark.slow
def test_the_examples_own_check_passes():
    command = [sys.executable, "-m", "pytest", "-q", str(EXAMPLES / "test_residual_norm.py")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
