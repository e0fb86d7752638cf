"""The contest's preparation and record, on the CPU, with the clocks replaced."""

import functools
import textwrap

import pytest
import torch

from tritonize.compat.torch_timing import placing_backend
from tritonize.errors import InputError, TritonizeError
from tritonize.measure import contest
from tritonize.measure.stage import OUT_OF_MEMORY, Gap, Stage
from tritonize.problem.load import load_problem
from tritonize.problem.spec import CandidateSpec, ProblemSpec
from tritonize.records.timing import Timing


@pytest.fixture
def write(tmp_path):
    def write(source, name="reference.py"):
        (tmp_path / name).write_text("import torch\n" + textwrap.dedent(source))
        return tmp_path / name

    return write


def staged(path, *inputs, device="cpu"):
    return Stage(load_problem(ProblemSpec.parse(path, inputs)), device)


def test_changed_inputs_are_restored_and_others_are_not_copied(write):
    stage = staged(write("def f(a, b):\n    a[1:].mul_(2).add_(b[1:])"), "f32[8]", "f32[8]")
    original = stage.problem.inputs("cpu", 0)
    stage.eager.thunk()
    assert not torch.equal(stage.inputs[0], original[0])
    stage.inputs[1].zero_()
    stage.restore()
    assert torch.equal(stage.inputs[0], original[0])
    assert not stage.inputs[1].any()


def test_a_module_and_its_candidate_run_without_gradients_on_the_same_state(write):
    source = """
        class {}(torch.nn.Linear):
            def __init__(self):
                super().__init__(4, 3)
    """
    stage = staged(write(source.format("Model")), "f32[2,4]")
    stage.reference.bias.data += 1
    entry = stage.candidate(CandidateSpec(write(source.format("ModelNew"), "new.py")))
    with stage.running():
        expected, actual = stage.eager.thunk(), entry.thunk()
    assert torch.equal(expected, actual)
    assert not expected.requires_grad


@pytest.mark.parametrize(
    ("device", "needs_mode"),
    [("'meta'", False), ("None", True), ("torch.get_default_device()", True)],
)
def test_a_default_device_is_kept_only_where_the_reference_needs_it(write, device, needs_mode):
    path = write(f"def f(n):\n    return torch.rand(n, device={device}).sum()")
    stage = staged(path, "100", device="meta")
    assert stage.default_device == needs_mode
    with stage.running():
        assert stage.eager.thunk().is_meta
        assert torch.empty(1).is_meta == needs_mode


def test_a_candidate_gets_the_default_device_that_it_was_checked_under(write):
    stage = staged(write("def f(n):\n    return torch.ones(n, device='meta')"), "9", device="meta")
    entry = stage.candidate(CandidateSpec(write("def f(n):\n    return torch.ones(n)", "new.py")))
    with stage.running():
        assert entry.thunk().is_meta


def test_running_out_of_memory_is_a_gap(write):
    path = write("def f(x):\n    raise torch.OutOfMemoryError('Tried to allocate 99 GiB')")
    stage = staged(path, "f32[8]")
    assert stage.eager == stage.candidate(CandidateSpec(path)) == Gap(OUT_OF_MEMORY)


def test_a_reference_that_raises_is_bad_input(write):
    with pytest.raises(InputError, match=r"reference.py:3: running the reference on cpu failed"):
        staged(write("def f(x):\n    return x.view(3)"), "f32[8]")


def test_a_failure_of_torch_compile_is_a_gap_with_its_cause(write, monkeypatch):
    def backend(graph, inputs):
        raise ValueError("no C compiler\nand much more")

    failing = functools.partial(torch.compile, backend=backend)
    monkeypatch.setattr(torch, "compile", lambda function, **options: failing(function))
    stage = staged(write("def f(n):\n    return torch.ones(n) + 1"), "8")
    assert stage.compiled() == Gap("ValueError: no C compiler")


def test_run_reuses_what_was_prepared_and_fills_the_record(write, monkeypatch):
    def clock(thunks, budget, restore):
        assert len({float(thunk().sum()) for thunk in thunks.values()}) == 1
        return {name: [{"eager": 800.0, "triton": 200.0}[name]] * 9 for name in thunks}

    monkeypatch.setattr(contest, "_prepared", None)
    monkeypatch.setattr(contest, "_require_gpu", lambda: None)
    monkeypatch.setattr(contest, "Stage", functools.partial(Stage, device="cpu"))
    monkeypatch.setattr(contest, "device_times", clock)
    monkeypatch.setattr(contest, "wall_times", clock)
    monkeypatch.setattr(contest, "peak_bytes", lambda thunk: thunk().nbytes)
    monkeypatch.setattr(contest, "copy_bandwidth", lambda budget: 3000.0)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "H100")
    path = write("def f(x):\n    return x + 1")
    contest.prepare(ProblemSpec.parse(path, ["f32[8]"]), compile_gap="it crashed")
    timing = contest.run(ProblemSpec.parse(path, ["f32[8]"]), CandidateSpec(path), 540_000_000)

    assert [contender.gap for contender in timing.contenders] == [None, "it crashed", None]
    assert timing.contender("triton").share_of_copy == pytest.approx(0.9)
    assert timing.contender("eager").peak_bytes == 32
    assert timing.recommendation == "use"
    assert Timing.model_validate_json(timing.model_dump_json()) == timing


def test_the_interpreter_is_never_timed(write, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(TritonizeError, match="Unset TRITON_INTERPRET"):
        contest.prepare(ProblemSpec.parse(write("def f(x):\n    return x"), ["f32[8]"]))


def test_compiled_code_makes_its_tensors_on_the_default_device():
    backend = placing_backend(torch.device("meta"), "aot_eager")
    compiled = torch.compile(
        lambda n: (torch.rand(n) + 1, torch.ones(n, device="cpu")), backend=backend
    )
    with torch.device("meta"):
        assert [x.device.type for x in compiled(5)] == ["meta", "cpu"]
