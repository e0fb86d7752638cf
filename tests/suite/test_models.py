"""Models in a suite. Their replies are prepared, and none is a real model's."""

import json
import os
import subprocess
import sys
import uuid

import pytest

from tritonize.errors import InputError, TritonizeError
from tritonize.records.measurement import Case, Judged, Machine, Measurement
from tritonize.records.stamp import stamped
from tritonize.suite.discover import discover
from tritonize.suite.lanes import Lane
from tritonize.suite.models import with_writers, writers_from
from tritonize.suite.patterns import pattern_of
from tritonize.suite.progress import Progress
from tritonize.suite.run import Plan, run_suite
from tritonize.suite.sources import Sources
from tritonize.suite.task import Method, Result, Task

NO_GPU = Machine(device="", kind="none")
VERDICTS = {"right": ["wrong", "correct"], "wrong": ["wrong", "no-code"], "down": []}


class Pretence:
    """Two models, each of which behaves as `ways` says."""

    def __init__(self, output):
        self.output, self.ways = output, ["right", "wrong"]

    def isolated(self, function, args, watch):
        if function.endswith("described"):
            return NO_GPU
        task = args[0]
        self.ran.append(task.label)
        fields = {"checked": "correct", "source": stamped("kernel = 1\n")}
        if writer := task.writer:
            way = self.ways[self.writers.index(writer)]
            if way == "crashes":
                raise TritonizeError("The task's process died of signal 9.")
            effort = writer.effort(
                replies=[
                    Judged(round=n, sample=1, verdict=x) for n, x in enumerate(VERDICTS[way], 1)
                ],
                stopped="provider" if way == "down" else "rounds",
                unanswered="It is overloaded." if way == "down" else None,
            )
            failing = {"checked": "wrong" if way == "wrong" else "unchecked", "gap": "It is not."}
            fields = (fields if way == "right" else failing) | {"llm": effort}
        record = Measurement(
            run=uuid.uuid4().hex,
            run_size=1,
            date="2030-01-01",
            case=Case(problem="stem", inputs=[task.name]),
            machine=NO_GPU,
            contender=task.contender,
            **fields,
        )
        return Result(task, [record])

    def run(self, **limits):
        self.ran, self.writers = [], writers_from([], ["cat", "tac"], self.output, **limits)
        tasks = with_writers(discover([], Method(), ["fft", "spmv"]).tasks, self.writers)
        return run_suite(tasks, Plan(self.output), Progress())


@pytest.fixture
def pretence(tmp_path, monkeypatch):
    pretence = Pretence(tmp_path)
    monkeypatch.setattr("tritonize.suite.perform.isolated", pretence.isolated)
    monkeypatch.setattr("tritonize.suite.run.local_lanes", lambda *_: [Lane(NO_GPU)])
    monkeypatch.setattr("tritonize.report.page.render_page", repr)
    return pretence


def scores(outcome):
    return [(s.first_try, s.correct, s.problems, s.unanswered) for s in outcome.models[0].scores]


def test_a_wrong_kernel_is_a_result_and_more_rounds_are_another_run(pretence, tmp_path):
    outcome = pretence.run()
    assert outcome.passed
    assert scores(outcome) == [(0, 4, 4, 0), (0, 0, 4, 0), (None, 4, 4, 0)]
    assert len(list(tmp_path.glob("models/command-cat-*/*_triton.py"))) == 4
    assert len(list(tmp_path.rglob("*_triton.py"))) == 8
    assert (pretence.run().resumed, pretence.ran) == (12, [])
    assert pretence.run(rounds=5).resumed == 4


@pytest.mark.parametrize(("way", "tries"), [("down", 3), ("crashes", 4)])
def test_what_is_not_the_models_doing_is_not_counted_and_is_tried_again(pretence, way, tries):
    pretence.ways = ["right", way]
    outcome = pretence.run()
    assert not outcome.passed
    assert scores(outcome)[1] == (0, 0, 0, 4)
    assert len(outcome.standings) == 2
    assert sum("tac" in label for label in pretence.ran) == tries

    pretence.ways = ["right", "right"]
    outcome = pretence.run()
    assert (outcome.passed, outcome.resumed, scores(outcome)[1]) == (True, 8, (0, 4, 4, 0))


def test_an_ordinary_task_keeps_its_key(monkeypatch):
    monkeypatch.setattr("tritonize.suite.task.__version__", "0")
    assert Task("p", "p", Sources("p.py", {"p.py": b""})).key(NO_GPU) == "p@0caa94a475cee5d7"


def test_commands_of_one_program_are_told_apart_without_being_shown(tmp_path):
    first, second = writers_from([], ["cat private-a", "cat private-b"], tmp_path)
    assert first.name != second.name
    assert first.folder != second.folder
    assert "private" not in first.name + str(first.folder)
    with pytest.raises(InputError, match="named twice"):
        writers_from([], ["cat", "cat"], tmp_path)


@pytest.mark.parametrize(
    ("ops", "pattern"),
    [
        (["add"], "elementwise"),
        (["clone"], "data movement"),
        (["amax", "exp", "sum"], "reduction"),
        (["native_layer_norm"], "normalization"),
        (["addmm", "relu"], "matmul"),
        (["bmm", "_softmax"], "attention"),
        ([], "other"),
    ],
)
def test_patterns(ops, pattern):
    assert pattern_of(ops) == pattern


def tritonize(folder, *words, **env):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("OPENAI", "ANTHROPIC"))}
    return subprocess.run(
        [sys.executable, "-m", "tritonize", *words],
        cwd=folder,
        env=inherited | env,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--llm", "anthropic:any"], "ANTHROPIC_API_KEY|tritonize[llm]"),
        (["--llm-command", "cat", "--ray", "127.0.0.1:1"], "no key is ever sent"),
        (["--rounds", "2"], "--rounds is about a model"),
    ],
)
def test_bad_usage_is_refused_before_any_work(tmp_path, words, message):
    ran = tritonize(tmp_path, "suite", "-o", "out", *words, HOME=str(tmp_path))
    assert ran.returncode == 2
    assert any(part in ran.stderr for part in message.split("|"))
    assert not (tmp_path / "out").exists()


REFERENCE = """
import os, torch
assert "OPENAI_API_KEY" not in os.environ
def double(x): return x * 2
def get_inputs(): return [torch.randn(100)]
"""
# It gives no code in round 1, and fails in round 2 until there is a file named `up`.
REPLIES = """
cat >> prompts; echo $TRITONIZE_ROUND $OPENAI_API_KEY >> asked
[ $TRITONIZE_ROUND = 1 ] && exec echo 'Let me think.'
[ -e up ] || exit 1
cat <<END
\\`\\`\\`python
import torch, triton, triton.language as tl

@triton.jit
def kernel(x, out, n, stride, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i * stride, i < n) * 2, i < n)

def double(x):
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    kernel[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), x.stride(0), BLOCK=1024)
    return out
\\`\\`\\`
END
"""


@pytest.mark.slow
def test_a_whole_comparison_resumes_without_asking_again(tmp_path):
    (tmp_path / "double.py").write_text(REFERENCE)
    (tmp_path / "replies.sh").write_text(REPLIES)
    words = "suite", "double.py", "-o", "out", "--llm-command", "sh replies.sh", "--rounds", "2"
    key = "made-up-for-this-test"

    ran = tritonize(tmp_path, *words, OPENAI_API_KEY=key)
    assert ran.returncode == 1, ran.stderr
    assert "No answer (the same command tries again)" in ran.stdout
    (tmp_path / "up").touch()
    ran = tritonize(tmp_path, *words, "--json", OPENAI_API_KEY=key)
    assert ran.returncode == 0, ran.stderr

    assert (tmp_path / "asked").read_text().splitlines() == [f"{n} {key}" for n in (1, 2, 2)]
    (comparison,) = json.loads(ran.stdout)["models"]
    model, ours = comparison["scores"]
    assert (model["first_try"], model["correct"], ours["correct"]) == (0, 1, 1)
    assert model["replies"] == {"no-code": 1, "correct": 1}
    assert comparison["patterns"][0]["name"] == "elementwise"
    kept = sorted(path.name for path in tmp_path.glob("out/models/*/*"))
    assert kept == ["double.transcript.jsonl", "double_triton.py"]
    assert not any(key in x.read_text() for x in (tmp_path / "out").rglob("*") if x.is_file())
    own = (tmp_path / "out/kernels/double_triton.py").read_text()
    kernel = own.partition("@triton.jit")[2].partition("def ")[2].partition("\n")[0]
    assert kernel not in (tmp_path / "prompts").read_text()
    assert json.loads(tritonize(tmp_path, "report", "out", "--json").stdout)["models"] == [
        comparison
    ]
