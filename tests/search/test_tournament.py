"""The loop's logic, with real model commands and with fakes for the workers.

A reply's comments tell the fakes what to find: `# us: 200`, `# wrong`, `# flagged`.
"""

import json
import re
import shlex
import sys
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from llm.scripted import KEY, Fail, Say, serving

import tritonize
from tritonize.cli import main
from tritonize.errors import InputError, TritonizeError
from tritonize.problem.spec import ProblemSpec
from tritonize.records.diagnosis import Finding
from tritonize.records.measurement import Case, Flag, Machine, Measurement
from tritonize.records.optimization import Optimization
from tritonize.records.roofline import Ceilings, Costs, MemoryLevel, Roofline
from tritonize.records.stamp import provenance, stamped
from tritonize.records.timing import COMPILED, EAGER, TRITON, Estimate
from tritonize.records.verdict import Failure, Verdict
from tritonize.search import arena, briefing, tournament
from tritonize.search import optimize as search
from tritonize.search.generators import Generators
from tritonize.search.outcome import Outcome
from tritonize.worker.sandbox import Sandbox

REFERENCE = Path(__file__).parents[2] / "examples" / "softmax.py"
FLOOR = 100.0
ROOFLINE = Roofline(
    costs=Costs(bytes_read=10**8, bytes_written=10**8, flops={}),
    ceilings=Ceilings(
        memory=[MemoryLevel(name="memory", bytes=None, gb_per_s=2000)], flops_per_s={}, launch_us=1
    ),
    level="memory",
    memory_us=FLOOR,
    compute_us=0,
    launch_us=1,
    bound="memory",
)
OURS = "import triton\n@triton.jit\ndef our_kernel(x): pass\ndef our_launcher(): pass\n"


def code(*marks):
    lines = "".join(f"# {mark}\n" for mark in marks)
    return f"import triton\n{lines}\n@triton.jit\ndef rows(x): pass\ndef softmax(x): pass\n"


def reply(*marks):
    return f"Here it is.\n```python\n{code(*marks)}```\n"


def row(contender, us, **fields):
    time = Estimate(median=us, low=us - 0.1, high=us + 0.1, count=9)
    return Measurement(
        **{"checked": "baseline"} | fields,
        run="r",
        run_size=3,
        date="",
        case=Case(problem="softmax"),
        machine=Machine(device="H100", kind="cuda", versions={"torch": "2", "triton": "3"}),
        contender=contender,
        device_us=time,
        wall_us=time,
        roofline=ROOFLINE,
        share_of_bound=FLOOR / us,
    )


class Fake:
    def __init__(self, *args, **keywords):
        self.args, self.files = args, []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    close = release = settle = require_reference = __exit__


class Checker(Fake):
    def check(self, file, seed, **options):
        text = file.path.read_text()
        assert not self.files, "a process that ran one file got another"
        self.files.append(text)
        if "# interrupts" in text:
            raise KeyboardInterrupt
        if "# breaks" in text and seed:
            raise TritonizeError("The judge did not start.")
        if "# wrong" in text or ("# lucky" in text and seed):
            failure = Failure(check="values", detail=f"{file.path}:3: off.", trial="x[2, 3]")
            return Verdict(verdict="wrong", failures=[failure])
        return Verdict(verdict="correct", kernels=["rows"], torch_ops=["exp"] * ("# exp" in text))

    def renew(self):
        self.files.clear()

    def in_runner(self, job, spec, file, timeout):
        return {}


class Referee(Fake):
    def __init__(self, spec, options, *args):
        self.options, self.files = options, []

    def measure(self, candidates, known, alone):
        assert not self.files, "a process that timed one file got another"
        rows = [row(EAGER, 1000), *[row(COMPILED, 300)] * self.options.compile]
        for file in candidates.values():
            self.files.append(text := file.path.read_text())
            times = re.search(r"# us: (.*)", text)[1].split()
            flags = [Flag(kind="cached", detail="It is remembered.")] * ("# flagged" in text)
            us = float(times[-self.options.compile])
            rows.append(row(TRITON, us, checked="correct", flags=flags))
        return rows


class Doctor(Fake):
    def diagnose(self, spec, counters):
        assert not counters
        finding = Finding(rule="uncoalesced", subject="rows", evidence="6%.", advice="Turn it.")
        return SimpleNamespace(findings=[finding.model_copy(update={"location": str(spec.path)})])


class Porter(Fake):
    def port(self, spec, targets, search):
        raise InputError("no port")


@pytest.fixture(scope="module")
def brief():
    return briefing.brief(ProblemSpec.parse(REFERENCE))


@pytest.fixture
def world(monkeypatch, tmp_path, brief, capsys):
    """`gpu` and `ours`, our own file's time or an error, may be changed before `run`."""
    monkeypatch.chdir(tmp_path)

    class Worker(Fake):
        def submit(self, *args, timeout):
            future = Future()
            future.set_result(replace(brief, architecture="sm_90" if world.gpu else None))
            return future

        def call(self, job):
            pass

    def compiled(*args):
        if isinstance(world.ours, Exception):
            raise world.ours
        rows = [row(EAGER, 1000), row(COMPILED, 300), row(TRITON, world.ours, checked="correct")]
        empty = {key: [] for key in ("failures", "limits", "torch_ops", "domain", "tuned")}
        record = Optimization(
            **empty,
            **{"name": "softmax", "verdict": "correct", "method": {}, "kernels": ["our_kernel"]},
            **{"timed": False, "timing": None, "recommendation": "use", "reason": "", "seconds": 0},
        )
        return Outcome(stamped(OURS), record, rows * world.gpu)

    def run(replies, *flags, as_json=True):
        for number, text in enumerate(replies, 1):
            Path(f"reply{number}").write_text(text)
        command = "cat > prompt$TRITONIZE_ROUND; echo $TRITONIZE_MAX_TOKENS >> asked; "
        model = ["--llm-command", command + "cat reply$TRITONIZE_ROUND"] * bool(replies)
        arguments = ["optimize", str(REFERENCE), *model, *flags, *["--json"] * as_json]
        monkeypatch.setattr(sys, "argv", ["tritonize", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        world.status, (out, world.errors) = ended.value.code, capsys.readouterr()
        return json.loads(out) if as_json and out else out

    world = SimpleNamespace(gpu=True, ours=400.0, run=run)
    fakes = {"Checker": Checker, "Referee": Referee, "Doctor": Doctor, "Porter": Porter}
    for name, fake in fakes.items():
        monkeypatch.setattr(arena, name, fake)
    monkeypatch.setattr(arena, "sandboxed", lambda **_: Sandbox({}, False, "No sandbox."))
    monkeypatch.setattr(tournament, "Worker", Worker)
    monkeypatch.setattr(search, "_compiled", compiled)
    return world


def verdicts(result):
    return [attempt["verdict"] for attempt in result["attempts"]]


def chosen(result):
    return [attempt["label"] for attempt in result["attempts"] if attempt["chosen"]]


def prompt(number):
    return Path(f"prompt{number}").read_text()


def test_wrong_then_slow_then_good(world):
    replies = [reply("wrong"), reply("us: 700"), reply("us: 101 102"), "never asked"]
    result = world.run(replies, "--generator", "llm", "--rounds", "4")
    assert verdicts(result) == ["wrong", "correct", "correct"]
    assert (world.status, result["generator"], result["llm"]["stopped"]) == (0, "llm", "roofline")
    times = {x["name"]: x["device_us"]["median"] for x in result["timing"]["contenders"]}
    assert times == {EAGER: 1000, COMPILED: 300, TRITON: 102}
    assert all(part in prompt(1) for part in ("shifted.exp()", "bfloat16[16384, 8192]", "100.0 us"))
    assert "kernel.py:3: off." in prompt(2) and "x[2, 3]" in prompt(2)
    assert "700.0 us" in prompt(3) and "uncoalesced (rows, kernel.py)" in prompt(3)
    assert not re.search(r"/tmp|/examples|our_kernel", prompt(1) + prompt(2) + prompt(3))
    written = Path("softmax_triton.py")
    assert provenance(written) == "adopted"
    assert all(x in written.read_text() for x in ("command:cat", "us: 101", "def get_inputs"))


def test_a_second_run_asks_nothing_and_replaces_the_file(world):
    replies = [reply("wrong"), reply("us: 101")]
    first, second = world.run(replies), world.run(replies)
    assert len(Path("asked").read_text().splitlines()) == second["llm"]["resumed"] == 2
    assert (world.status, verdicts(second)) == (0, verdicts(first))
    assert Path("softmax_triton.llm.jsonl").is_file()
    world.run(replies, "--generator", "llm")  # Those replies had seen our kernel.
    assert len(Path("asked").read_text().splitlines()) == 4


@pytest.mark.parametrize(
    "marks, winner",
    [
        (["us: 396"], "compiler"),
        (["us: 300"], "round 1"),
        (["us: 300 399"], "compiler"),
        (["us: 50", "flagged"], "compiler"),
        (["us: 200", "lucky"], "compiler"),
        (["us: 200", "exp"], "compiler"),
    ],
)
def test_ours_wins_unless_a_reply_is_surely_faster(world, marks, winner):
    assert chosen(world.run([reply(*marks)], "--rounds", "1")) == [winner]
    assert ("our_kernel" in Path("softmax_triton.py").read_text()) == (winner == "compiler")
    assert "our_kernel" in prompt(1) and "our_launcher" not in prompt(1)


def test_the_next_best_follows_one_that_fails_on_fresh_seeds(world):
    result = world.run([reply("us: 300"), reply("us: 200", "lucky")], "--rounds", "2")
    assert (verdicts(result), chosen(result)) == (["correct", "correct", "wrong"], ["round 1"])
    assert "us: 300" in Path("softmax_triton.py").read_text()


def test_a_second_check_that_cannot_run_loses_only_that_reply(world):
    result = world.run([reply("us: 200", "breaks")], "--rounds", "1")
    assert (verdicts(result), chosen(result)) == (["correct", "unverifiable"], ["compiler"])
    assert "The judge did not start." in result["attempts"][1]["detail"]
    assert "our_kernel" in Path("softmax_triton.py").read_text()


def test_a_self_test_and_what_only_it_imports_break_no_rule(world):
    test = "if __name__ == '__main__':\n    np.allclose(torch.compile(slow)().numpy(), 0)\n"
    text = f"import numpy as np\nfrom softmax import softmax as slow\n{code('us: 200')}{test}"
    Path("mine.py").write_text(text.replace("us: 200", "us: 300"))
    result = world.run([f"```python\n{text}```"], "--candidate", "mine.py", "--rounds", "1")
    assert (verdicts(result), chosen(result)) == (["correct"] * 3, ["round 1"])
    assert not re.search("numpy|slow", Path("softmax_triton.py").read_text())
    used = f"```python\nimport numpy as np\n{code('us: 200')}PI = np.pi\n```"
    result = world.run([used], "--generator", "llm", "--rounds", "1")
    assert verdicts(result) == ["rejected"]


def test_an_endless_expression_is_an_attempt_like_any_other(world):
    endless = reply().replace("softmax(x): pass", "softmax(x): return x" + " + x" * 600)
    result = world.run([endless, reply("us: 101")], "--generator", "llm")
    assert verdicts(result) == ["wrong", "correct"] and "too long" in prompt(2)


def test_a_users_file_is_never_replaced_by_its_rival(world):
    Path("softmax_triton.py").write_text(mine := code("us: 500"))
    world.run([], "--candidate", "softmax_triton.py", "--force")
    assert world.status == 2 and "is a candidate" in world.errors
    assert Path("softmax_triton.py").read_text() == mine


@pytest.mark.parametrize("gpu", [True, False])
def test_the_rounds_go_on_after_an_early_success_that_does_not_hold(world, gpu):
    world.gpu = gpu
    result = world.run([reply("us: 101", "lucky"), reply("us: 101")], "--generator", "llm")
    assert (verdicts(result), chosen(result)) == (["wrong", "correct"], ["round 2"])
    assert (result["timed"], result["llm"]["rounds"]) == (gpu, 2)


def test_nothing_is_asked_at_the_roofline_unless_one_insists(world):
    world.ours = 101
    assert "--generator compiler,llm" in world.run([reply("us: 101")])["llm"]["detail"]
    assert not Path("asked").exists()
    assert chosen(world.run([reply("us: 101")], "--generator", "compiler,llm")) == ["compiler"]
    assert Path("asked").exists()


def test_without_a_gpu_the_output_says_how_it_chose(world):
    world.gpu = False
    shown = world.run([reply(), "never asked"], as_json=False)
    assert re.search(r"\* compiler +correct +not timed\n  round 1 +correct .*tokens\)\n", shown)
    assert all(x in shown for x in ("Nothing was timed, so compiler", "1 round,", "No sandbox."))


def test_what_our_compiler_refuses_reaches_the_model(world):
    world.ours = InputError("It branches on a value.")
    result = world.run([reply("us: 101")])
    assert (verdicts(result), result["generator"]) == (["refused", "correct"], "llm")


def test_nothing_passes(world):
    replies = ["I would use a kernel.", reply().replace("import triton", "import softmax")]
    shown = world.run([*replies, reply("wrong")], "--generator", "llm", as_json=False)
    assert re.search(r"no-code.*\n.*rejected +It imports the reference.*\n.*wrong", shown)
    assert "Nothing passed" in shown and "holds no code" in prompt(2)
    assert world.status == 1 and not Path("softmax_triton.py").exists()


@pytest.mark.parametrize("later, why", [([], "provider"), ([reply("interrupts")], "interrupted")])
def test_the_best_so_far_outlives_a_failure_and_ctrl_c(world, later, why):
    result = world.run([reply("us: 200"), *later], "--generator", "llm")
    assert (world.status, chosen(result), result["llm"]["stopped"]) == (0, ["round 1"], why)
    assert "us: 200" in Path("softmax_triton.py").read_text()


def test_the_cap_holds_with_parallel_samples_that_use_all_they_may(world, monkeypatch):
    def greedy(request):
        return Say("So", "cut", tokens=(len(request.text) // 3, request.body["max_tokens"]))

    with serving(monkeypatch, greedy) as server:
        flags = ["--llm", "anthropic:any", "--samples", "8", "--generator", "llm"]
        run = world.run([], *flags, "--max-tokens", "7000")["llm"]
        assert 1 < len(server.requests) < 8 and run["stopped"] == "tokens"
        assert 5000 < run["input_tokens"] + run["output_tokens"] <= 7000
        server.requests.clear()
        world.run([], *flags, "--max-tokens", "500", "--transcript", "other.jsonl")
        assert (server.requests, world.status) == ([], 1)


def test_the_cap_holds_when_more_samples_join_stored_ones(world, monkeypatch):
    def greedy(request):
        return Say("So", tokens=(len(request.text) // 3, request.body["max_tokens"]))

    with serving(monkeypatch, greedy) as server:
        flags = ["--llm", "anthropic:any", "--generator", "llm", "--max-tokens", "7000"]
        first, second = (world.run([], *flags, "--samples", n)["llm"] for n in "12")
    assert len(server.requests) == second["resumed"] == 1
    assert second["output_tokens"] == first["output_tokens"]


def test_a_cut_reply_a_refusal_and_an_overflow_from_a_server(world, monkeypatch):
    overflow = Fail(400, "prompt is too long: 9000 tokens > 8000 maximum")
    steps = Say(reply()[:60], "cut"), Say("", "refused"), overflow, reply("us: 101")
    with serving(monkeypatch, *steps) as server:
        result = world.run([], "--llm", "anthropic:any")
    assert verdicts(result) == ["correct", "cut", "refused", "correct"]
    assert "cut at the token limit" in server.requests[1].text
    assert len(server.requests[3].text) < len(server.requests[2].text)
    assert (result["llm"]["input_tokens"], result["llm"]["output_tokens"]) == (300, 60)
    assert KEY not in Path("softmax_triton.llm.jsonl").read_text()


def test_a_users_files_compete_without_a_model(world):
    Path("slow.py").write_text(code("us: 500"))
    Path("fast.py").write_text(code("us: 200").replace("softmax", "mine"))
    result = world.run([], "--candidate", "slow.py", "--candidate", "fast.py:mine")
    assert (result["generator"], chosen(result), result["llm"]) == ("user", ["fast.py:mine"], None)
    assert "softmax = mine" in Path("softmax_triton.py").read_text()


@pytest.mark.parametrize(
    "flags, complaint",
    [
        ("--generator llm", "needs --llm"),
        ("--generator user", "needs --candidate"),
        ("--generator gpt", "compiler, llm or user"),
        ("--generator compiler --llm-command cat", "leaves out"),
        ("--rounds 2", "about a model"),
        ("--llm-command cat --samples 0", "from 1 up"),
        ("--llm-command cat --llm openai:x", "one of them"),
        ("--llm-command cat --transcript softmax_triton.py", "both the output"),
        ("--llm-command cat --transcript broken.py", "not from a transcript"),
        ("--llm-command cat -o .", "is a folder"),
        ("--candidate broken.py", "not valid Python"),
        ("--candidate other.py", "does not define softmax"),
    ],
)
def test_bad_usage_is_refused_before_any_work(world, flags, complaint):
    world.ours = AssertionError("work began")
    Path("broken.py").write_text("def (")
    Path("other.py").write_text("x = 1")
    world.run([], *shlex.split(flags))
    assert world.status == 2 and complaint in world.errors


def test_a_suite_gets_records_of_the_winner(world):
    Path("reply").write_text(reply("us: 101"))
    generators = Generators(command="cat reply", ours=False)
    outcome = search.optimize(ProblemSpec.parse(REFERENCE), generators=generators)
    assert [x.contender for x in outcome.measurements] == [EAGER, COMPILED, TRITON]
    assert outcome.measurements[-1].source == outcome.source
    assert outcome.record.attempts[0].eager_us.median == 1000


def test_python_imports_a_reply_only_when_it_is_used(world):
    Path("reply").write_text(reply("us: 101").replace("# us", "open('ran', 'w').close()\n# us"))
    example = [torch.ones(2, 3)]
    fast = tritonize.optimize(torch.relu, example, llm_command="cat reply", generator="llm")
    assert fast.generator == "llm" and "round 1" in repr(fast) and not Path("ran").exists()
    assert fast(*example) is None and Path("ran").exists()
    with pytest.raises(InputError, match="only in workers"):
        tritonize.optimize(torch.relu, example, llm_command="cat reply", isolate=False)
