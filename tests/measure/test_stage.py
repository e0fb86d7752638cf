"""How contenders are made ready, and given fresh inputs."""

import functools
import textwrap

import pytest
import torch

from tritonize.compat.torch_timing import placing_backend
from tritonize.errors import InputError
from tritonize.measure import OUT_OF_MEMORY
from tritonize.measure.audit import Audit
from tritonize.measure.fresh import Fresh
from tritonize.measure.stage import Gap, Stage
from tritonize.problem.load import load_problem
from tritonize.problem.spec import CandidateSpec, ProblemSpec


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


def test_compiled_code_makes_its_tensors_on_the_default_device():
    backend = placing_backend(torch.device("meta"), "aot_eager")
    compiled = torch.compile(
        lambda n: (torch.rand(n) + 1, torch.ones(n, device="cpu")), backend=backend
    )
    with torch.device("meta"):
        assert [x.device.type for x in compiled(5)] == ["meta", "cpu"]


def values_of(stage, fresh, *numbers):
    return [fresh.write(number) or stage.inputs[0].clone() for number in numbers]


def test_each_call_has_values_of_its_own_in_the_examples_range(write):
    stage = staged(write("def f(x, i):\n    return x[i]"), "f32[999]:0..1", "i64[9]:0..999")
    example = [x.clone() for x in stage.inputs]
    fresh = Fresh(stage)
    first, second, again = values_of(stage, fresh, 1, 2, 1)
    assert torch.equal(first, again) and not torch.equal(first.argsort(), second.argsort())
    assert first.min() >= 0 and first.max() < 1
    assert torch.equal(stage.inputs[1], example[1])
    fresh.reset()
    assert torch.equal(stage.inputs[0], example[0])


@pytest.mark.parametrize(
    ("function", "example"),
    [
        ("torch.linalg.cholesky(x)", "torch.rand(9, 9) / 99 + torch.eye(9)"),
        ("x.exp()", "torch.rand(9, 9).triu()"),
    ],
)
def test_a_matrix_with_a_structure_keeps_it(write, function, example):
    stage = staged(write(f"def f(x):\n    return {function}\nget_inputs = lambda: [{example}]"))
    first, second = values_of(stage, Fresh(stage), 1, 2)
    assert not torch.equal(first, second)
    torch.testing.assert_close(first / first[0, 0], second / second[0, 0])


def test_inputs_with_rules_come_from_the_file(write):
    source = "def f(p):\n    return p.log()\nmake_inputs = lambda seed: [torch.rand(9).softmax(0)]"
    stage = staged(write(source))
    first, second = values_of(stage, Fresh(stage), 1, 2)
    assert not torch.equal(first, second)
    assert [float(first.sum()), float(second.sum())] == pytest.approx([1, 1])


def test_on_the_cpu_few_calls_leave_anything_on_the_heap(write):
    stage = staged(write("def f(x):\n    return x + 1"), "f32[8]")
    audit = Audit(stage)
    for _ in range(500):
        audit.refresh()
        audit.note("eager", stage.eager.thunk())
    assert 4 <= len(audit._digests["eager"]) < 60 and audit.repeatable


SEEDED = "torch.rand(9, generator=torch.Generator().manual_seed(seed))"


def test_rules_are_given_other_seeds(write):
    stage = staged(write(f"f = lambda x: x + 1\nmake_inputs = lambda seed: [{SEEDED}]"))
    fresh = Fresh(stage)
    assert fresh.varies and not torch.equal(*values_of(stage, fresh, 1, 2))


def test_values_never_part_from_an_integer_that_describes_them(write):
    stage = staged(write(f"f = lambda x, n: x[n]\nmake_inputs = lambda seed: [{SEEDED}, seed]"))
    assert not Fresh(stage).varies


@pytest.mark.parametrize("layout", ["", "_csr", "_csc"])
def test_a_sparse_input_gets_new_values(write, layout):
    example = f"torch.rand(9, 9).triu().to_sparse{layout}()"
    stage = staged(write(f"f = lambda a: a.to_dense()\nget_inputs = lambda: [{example}]"))
    first, second = (x.to_dense() for x in values_of(stage, Fresh(stage), 1, 2))
    assert not torch.equal(first, second) and torch.equal(first != 0, second != 0)


def test_a_reference_that_names_cuda_stays_on_the_cpu(write):
    stage = staged(write("def f(n):\n    return torch.ones(n, device='cuda')"), "9")
    with stage.running():
        assert stage.eager.thunk().is_cpu
    assert stage.compiled() == Gap("the reference names CUDA")


@pytest.mark.gpu
def test_work_on_the_gpu_is_not_timed_as_the_cpus(write):
    stage = staged(write("def f(x):\n    return x + 1"), "f32[8]")
    candidate = CandidateSpec(write("def f(x):\n    return (x.cuda() + 1).cpu()", "new.py"))
    assert "works on the GPU" in stage.candidate(candidate).reason
    assert staged(write("def f(n):\n    return torch.ones(n).cuda()", "on.py"), "9").redirected
