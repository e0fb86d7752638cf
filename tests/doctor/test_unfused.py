import pytest
from made_traces import POINTWISE, examined, looped, rules

from tritonize.doctor.problem_files import with_problem_files
from tritonize.records.diagnosis import Diagnosis

X, ROW = ("float", [8, 32]), ("float", [8, 1])
HALF, MASK = ("c10::BFloat16", [8, 32]), ("bool", [1, 32])
NUMBER = ("double", [])

GELU = [
    ("mul", X, NUMBER),
    ("pow", X, "3"),
    ("mul", X, NUMBER),
    ("add", X, X, "1"),
    ("mul", X, NUMBER),
    ("tanh", X),
    ("add", X, NUMBER, "1"),
    ("mul", X, X),
]
RMS_NORM = [
    ("add", HALF, HALF, "1"),
    ("copy_", X, HALF, "False"),
    ("pow", X, "2"),
    ("mean", X, "[-1]", "True"),
    ("add", ROW, NUMBER, "1"),
    ("rsqrt", ROW),
    ("mul", X, ROW),
    ("mul", ("float", [32]), X),
]
# As autocast runs it, with a cast before exp.
SOFTMAX = [
    ("masked_fill_", HALF, MASK, "-inf"),
    ("max", HALF, "-1", "True"),
    ("sub", HALF, ("c10::BFloat16", [8, 1]), "1"),
    ("copy_", X, HALF, "False"),
    ("exp", X),
    ("sum", X, "[-1]", "True"),
    ("div", X, ROW),
]
NO_IDIOM = [("sin", X), ("mul", X, NUMBER), ("abs", X), ("sum", X, "[1]", "True"), ("div", X, ROW)]


def between_matmuls(ops, line=12):
    def step(program):
        program.kernel("gemm", 500)
        with program.inside(f"/home/me/secret/model.py({line}): forward", "python_function"):
            for op in ops:
                program.op(*op)

    return step


def top(tmp_path, step):
    finding = examined(looped(step, 3).trace(tmp_path)).findings[0]
    assert finding.rule == "unfused"
    return finding


@pytest.mark.parametrize("ops", [GELU, RMS_NORM, SOFTMAX, NO_IDIOM])
def test_the_problem_file_computes_what_the_user_wrote(tmp_path, ops):
    import torch
    from torch.nn import functional

    originals = {
        id(GELU): lambda x: functional.gelu(x, approximate="tanh"),
        id(RMS_NORM): lambda a, b, w: (a + b, functional.rms_norm((a + b).float(), [32], w, 1e-6)),
        id(SOFTMAX): lambda x, mask: x.masked_fill(mask, -torch.inf).float().softmax(-1),
        id(NO_IDIOM): lambda x, c: (y := (x.sin() * c).abs()) / y.sum(1, keepdim=True),
    }
    finding, module = top(tmp_path, between_matmuls(ops)), {}
    exec(finding.problem, module)
    torch.manual_seed(0)
    inputs = module["get_inputs"]()
    close = {"rtol": 0.02, "atol": 0} if ops is SOFTMAX else {}
    torch.testing.assert_close(module["chain"](*inputs), originals[id(ops)](*inputs), **close)
    assert "guess" in module["__doc__"]
    assert finding.location == "model.py:12"
    assert "float32[8, 32]" in finding.evidence


def test_a_bare_loop_is_cut_into_its_rounds(tmp_path):
    program = looped(lambda program: [program.op(*op) for op in GELU], 5)
    program.op("sum", X, "[]", "False")
    finding = examined(program.trace(tmp_path)).findings[0]
    assert "8 kernels" in finding.evidence
    assert "5 times" in finding.evidence


def test_a_backward_pass_counts_for_its_forward_chain(tmp_path):
    def step(program):
        for number, op in enumerate(GELU):
            program.op(*op, **{"Sequence number": number})
        program.kernel("gemm", 500)
        for number in reversed(range(len(GELU))):
            node = "autograd::engine::evaluate_function: MulBackward0"
            with program.inside(node, **{"Sequence number": number}):
                program.op("mul", X, X)

    (finding,) = examined(looped(step, 3).trace(tmp_path)).findings
    assert "backward pass took 4.8 ms more in 24 kernels" in finding.evidence
    assert command_for(finding, tmp_path).endswith(".py --backward")
    assert command_for(top(tmp_path, between_matmuls(GELU)), tmp_path).endswith(".py")


def command_for(finding, folder):
    (advised,) = with_problem_files(Diagnosis(findings=[finding]), folder).findings
    return advised.advice.splitlines()[-1]


def findings_of(folder, *steps):
    program = looped(lambda program: [step(program) for step in steps], 3)
    return examined(program.trace(folder)).findings


def resized(ops):
    return [[("float", [8, 64]) if part == X else part for part in op] for op in ops]


@pytest.mark.parametrize(("ops", "twin"), [(RMS_NORM, RMS_NORM[1:]), (GELU, resized(GELU))])
def test_one_piece_of_code_is_one_finding(tmp_path, ops, twin):
    steps = between_matmuls(ops), between_matmuls(twin)
    first, second = (top(tmp_path, step) for step in steps)
    (finding,) = findings_of(tmp_path, *steps)
    assert finding.saving_us == pytest.approx(first.saving_us + second.saving_us)
    assert finding.problem == first.problem and "ran 3 more times" in finding.evidence


@pytest.mark.parametrize(("ops", "line"), [(NO_IDIOM, 12), (resized(GELU), 40)])
def test_other_ops_or_another_line_are_another_finding(tmp_path, ops, line):
    assert len(findings_of(tmp_path, between_matmuls(GELU), between_matmuls(ops, line))) == 2


def test_an_optimizer_is_told_to_fuse_itself(tmp_path):
    def step(program):
        with program.inside("Optimizer.step#AdamW.step", "user_annotation"):
            for name in ("lerp", "sqrt", "addcdiv"):
                program.kernel(f"multi_tensor_apply_kernel<{name}>", 400)

    assert "fused=True" in top(tmp_path, step).advice


def test_ops_that_do_not_feed_each_other_are_no_chain(tmp_path):
    apart = [("tanh", ("float", [size, 8])) for size in (3, 4, 5, 6)]
    assert rules(examined(looped(between_matmuls(apart)).trace(tmp_path))) == []


def test_without_ops_the_kernels_name_the_chain(tmp_path):
    def step(program):
        for name in ("exp", "neg", "tanh"):
            program.kernel(POINTWISE.format(name), 300)

    finding = top(tmp_path, step)
    assert (finding.subject, finding.problem) == ("exp, neg, tanh", None)


@pytest.mark.parametrize(
    "op",
    [
        ("pow", X, "print('planted')"),
        ("tanh(print('planted'))", X),
        ("tanh", ("print('planted')", [8, 32])),
        ("tanh", ("float", ["print('planted')"])),
        ("sum", X, "[print('planted')]", "True"),
    ],
)
def test_no_text_of_a_trace_reaches_a_problem_file(tmp_path, op):
    step = between_matmuls([*GELU, op, *NO_IDIOM])
    findings = examined(looped(step, 3).trace(tmp_path)).findings
    assert any(finding.problem for finding in findings)
    assert not any("planted" in (finding.problem or "") for finding in findings)
