"""Options, limits, and the verdicts that are neither plainly right nor plainly wrong."""

import os
import subprocess
import sys

import pytest
import torch
from verify.faults import AXPY_OUT, AXPY_START, WRONG, ZOO, Fault, specs

from tritonize.errors import InputError
from tritonize.problem.spec import CandidateSpec
from tritonize.records.generated import DATA_DECIDES
from tritonize.verify import sanitizer
from tritonize.verify.judge import Judge
from tritonize.verify.survey import Survey, TooManyStepsError
from tritonize.verify.trial import Recipe, Trial

interpreter_only = pytest.mark.skipif(torch.cuda.is_available(), reason="tests the lack of a GPU")

MAP = """
@triton.jit
def kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    i = {first} * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i, mask=i < n)
    tl.store(out_ptr + i, {kernel}, mask=i < n)

def reference(x):
    return {reference}

def candidate(x):
    x = x.contiguous()
    out = torch.empty_like(x)
    kernel[(triton.cdiv(x.numel(), 4096),)](x, out, x.numel(), {block})
    return out

def get_inputs():
    return [torch.randn({size}, dtype=torch.{dtype})]
"""


def mapping(reference="x + 1", kernel="x + 1", first="tl.program_id(0)", **others):
    others = {"size": 10**6, "block": 4096, "dtype": "float32"} | others
    return MAP.format(reference=reference, kernel=kernel, first=first, **others)


@pytest.fixture
def check_axpy(checker_for, tmp_path):
    """Checks the zoo's axpy with a line put first."""

    def check(line, before=AXPY_START, **options):
        fault = Fault(
            "axpy", str(len(list(tmp_path.iterdir()))), {before: f"    {line}\n{before}"}, ""
        )
        return checker_for(specs("axpy")[0]).check(fault.written(tmp_path), **options)

    return check


def test_importing_the_checker_does_not_import_torch():
    code = "import sys, tritonize.verify.checker; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_refusal_is_a_limit_unless_strict(check_axpy):
    line = "assert x.is_contiguous(), 'no views'"
    verdict = check_axpy(line)
    (limit,) = verdict.limits
    assert verdict.correct and limit.kind == "refusal" and "no views" in limit.detail
    assert check_axpy(line, strict=True).failures[0].check == "refusal"


def test_an_accident_is_told_from_a_refusal(check_axpy):
    assert [limit.kind for limit in check_axpy("1 / len(x)").limits] == ["exception"]


@pytest.mark.parametrize(
    ("line", "checks"),
    [
        ("if len(x) < 2: raise ValueError('too short')", []),
        ("if x.stride(0) > 1: raise ValueError('strided')", ["refusal"]),
        ("if len(x) == 10**6: raise ValueError('the example')", ["refusal"]),
        ("assert len(x)", ["refusal"]),
        ("1 / len(x)", ["exception"]),
    ],
)
def test_our_own_files_may_refuse_sizes_and_nothing_else(line, checks, check_source):
    source = mapping(first="tl.program_id(0).to(tl.int64)")
    verdict = check_source(source.replace("    x = x.con", f"    {line}\n    x = x.con"), own=True)
    assert [failure.check for failure in verdict.failures] == checks
    assert checks or verdict.limits[0].kind == "refusal"


@pytest.mark.parametrize(
    ("condition", "checks"), [("len(x) and not x.any()", []), ("x.any()", ["refusal"])]
)
def test_a_size_that_data_decides_excuses_only_unusual_values(condition, checks, check_source):
    line = f"if not x.is_meta and {condition}: raise ValueError('{DATA_DECIDES} count != 1')"
    source = mapping(first="tl.program_id(0).to(tl.int64)")
    verdict = check_source(source.replace("    x = x.con", f"    {line}\n    x = x.con"), own=True)
    assert [failure.check for failure in verdict.failures] == checks
    assert checks or DATA_DECIDES in verdict.limits[0].detail


@interpreter_only
def test_only_our_own_files_answer_for_sizes_past_32_bits(check_source):
    assert check_source(mapping(), own=True).failures[0].check == "overflow"
    verdict = check_source(mapping())
    assert verdict.correct and "wraps beyond 2^31" in verdict.method.notes[0]


def test_a_baked_size_is_kept_while_the_others_shrink(checker_for, tmp_path):
    fault = Fault("softmax_rows", "baked", {"cols > 8192": "cols != 2048"}, "")
    verdict = checker_for(specs("softmax_rows")[0]).check(fault.written(tmp_path))
    assert verdict.correct and verdict.method.trials > 20 and verdict.limits


def test_exact_shapes(check_source):
    source = mapping(size=5000).replace("x.numel(), 4096)\n", "5000, 4096)\n")
    assert check_source(source).verdict == "wrong"
    verdict = check_source(source, exact_shapes=True)
    assert verdict.correct and verdict.method.real_size


def test_given_tolerances_are_stated(check_axpy):
    verdict = check_axpy("alpha *= 1.001", atol=0.5)
    assert verdict.correct and verdict.method.tolerance == "given: rtol=0, atol=0.5"
    with pytest.raises(InputError, match="negative"):
        check_axpy("pass", rtol=-1)


def test_a_result_that_hardly_depends_on_the_input_is_unverifiable(check_source):
    verdict = check_source(mapping("torch.zeros_like(x) + 5", "5.0"))
    assert (verdict.verdict, verdict.failures[0].check) == ("unverifiable", "insensitive")
    assert "a constant" in verdict.failures[0].detail


@pytest.mark.slow
@pytest.mark.parametrize("signal", [8, 11])
def test_a_reference_that_dies_on_an_empty_input_is_checked_without(check_source, signal):
    dies = f"__import__('signal').raise_signal({signal})"
    verdict = check_source(mapping(f"x + 1 if x.numel() or x.is_meta else {dies}"))
    assert verdict.verdict == "correct"
    assert "No input was empty" in " ".join(verdict.method.notes)


RECURRENCE = """
def reference(x):
    total, steps = 0, []
    for row in x:
        steps.append(total := total + row)
    return torch.stack(steps)

def candidate(x):
    return x.cumsum(0) if len(x) < {right_below} else x

def get_inputs():
    return [torch.randn(20, 8)]
"""


@pytest.mark.parametrize("right_below, expected", [(10**9, "correct"), (200, "wrong")])
def test_a_reference_that_loops_gets_long_loops_but_no_endless_one(
    right_below, expected, check_source
):
    verdict = check_source(RECURRENCE.format(right_below=right_below), needs_kernel=False)
    assert verdict.verdict == expected
    assert "loops in Python" in " ".join(verdict.method.notes)


@pytest.mark.parametrize(
    "logs, undefined",
    [
        ([-60, 50, 50], True),
        ([60, -50, -50], True),
        ([-torch.inf, 50, 50], True),
        ([50, -torch.inf, 50], False),
        ([torch.inf, -50, -50], False),
        ([3, -60, -60], False),
        ([60, 60], False),
    ],
)
def test_a_product_is_undefined_only_if_it_returns_from_beyond_the_range(logs, undefined):
    factors = torch.tensor([0.0, *logs]).exp()
    with Survey() as survey:
        factors.cumprod(0)
    assert survey.undefined == undefined


@pytest.mark.parametrize(
    "reference, candidate, expected",
    [
        ("x - x.median(1, True)[0]", "x - x.contiguous().median(1, True)[0]", "correct"),
        ("x.cumprod(1)", "x.cumprod(1).where(x[:, :1].isfinite() | (x.size(1) < 9), 0)", "wrong"),
    ],
    ids=["an expanded median is left out", "a product's infinite rows are not"],
)
def test_what_pytorch_leaves_undefined(reference, candidate, expected, check_source):
    source = f"reference = lambda x: {reference}\ncandidate = lambda x: {candidate}\n"
    source += "def get_inputs():\n    return [torch.randn(20, 8)]\n"
    assert check_source(source, needs_kernel=False).verdict == expected


def test_a_loop_inside_an_op_counts_as_steps():
    x, weight = torch.empty(2, 3, device="meta"), torch.empty(10**9, 3, 3, device="meta")
    with pytest.raises(TooManyStepsError), Survey(most_steps=100):
        torch.nn.functional.bilinear(x, x, weight)
    labels = torch.empty(10**9, dtype=torch.int64, device="meta")
    with pytest.raises(TooManyStepsError), Survey(most_steps=100):
        torch.nn.functional.multilabel_margin_loss(labels.float(), labels)


@pytest.mark.parametrize(
    "loss, labels", [("multi_margin_loss", [0]), ("multilabel_margin_loss", [0, 3])]
)
def test_a_margin_loss_of_no_samples_is_undefined(loss, labels):
    with Survey() as survey:
        getattr(torch.nn.functional, loss)(torch.ones(0, 3), torch.ones(labels, dtype=torch.int64))
    assert survey.undefined


def test_a_plain_copy_is_verifiable(check_source):
    assert check_source(mapping("x.clone()", "x")).correct


def test_work_left_to_pytorch_is_listed(check_axpy):
    verdict = check_axpy("y, alpha = y * alpha, 1.0", before=AXPY_OUT)
    assert verdict.correct and verdict.torch_ops == ["mul"] and verdict.kernels == ["axpy"]


def test_a_write_between_the_elements_of_a_view(checker_for, tmp_path):
    stray = "tl.store(x_ptr + i * stride + 1, 0.0, (i < n) & (stride == 2))"
    edits = {"    tl.store(": f"    {stray}\n    tl.store("}
    verdict = checker_for(specs("scale_in_place")[0]).check(
        Fault("scale_in_place", "gaps", edits, "").written(tmp_path)
    )
    assert "between the elements" in verdict.failures[0].detail


def test_offsets_that_wrap_at_the_real_size(check_source):
    huge = {"size": 2**31 + 5000, "dtype": "float16"}
    assert check_source(mapping(first="tl.program_id(0).to(tl.int64)", **huge)).correct
    verdict = check_source(mapping(**huge))
    assert verdict.failures[0].check in ("overflow", "out-of-bounds", "unwritten", "values")
    assert verdict.method.interpreted == (verdict.failures[0].check == "overflow")


ROW_BY_ROW = """
def reference(x):
    return x + 1

def candidate(x):
    out = torch.empty_like(x)
    for row in range(len(x)):
        out[row] = x[row] + 1
    return out

def get_inputs():
    return [torch.randn(16, 16)]
"""


@pytest.mark.slow
@interpreter_only
def test_a_loop_over_a_size_does_not_hang_where_offsets_are_tried(check_source):
    assert check_source(ROW_BY_ROW, needs_kernel=False).correct


@interpreter_only
def test_what_only_the_compiler_refuses(check_source):
    thin = "tl.zeros([2, 2], tl.float32)"
    (failure,) = check_source(mapping(kernel=f"x + 1 + tl.sum(tl.dot({thin}, {thin}))")).failures
    assert failure.check == "compile" and "sm_90" in failure.detail


@interpreter_only
def test_a_tile_that_does_not_fit_the_target(checker_for, tmp_path):
    candidate = Fault("matmul", "deep", {"STEP=32": "STEP=32, num_stages=9"}, "").written(tmp_path)
    checker = checker_for(specs("matmul")[0])
    (failure,) = checker.check(candidate, target="sm_89", exact_shapes=True).failures
    assert (
        failure.check == "compile" and "131,072 bytes of shared memory, and sm_89" in failure.detail
    )


@interpreter_only
def test_what_the_interpreter_cannot_run_needs_a_gpu(check_source):
    asm = 'tl.inline_asm_elementwise("abs.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)'
    verdict = check_source(mapping("x.abs()", asm))
    assert (verdict.verdict, verdict.failures[0].check) == ("unverifiable", "no-gpu")


@interpreter_only
def test_without_a_gpu_the_verdict_says_so(check_axpy):
    verdict = check_axpy("pass")
    assert "never run on a GPU" in verdict.summary() and "real size" in verdict.method.needs_gpu[0]
    for option in ("require_gpu", "sanitize"):
        assert check_axpy("pass", **{option: True}).verdict == "unverifiable"


def test_the_script_of_a_failure_reproduces_it(checker_for, tmp_path):
    fault = next(fault for fault in WRONG if fault.name == "transposed input")
    candidate = fault.written(tmp_path)
    (failure,) = checker_for(specs(fault.kernel)[0]).check(candidate, seed=5).failures
    assert "x float16[2, 2]" in failure.trial and "seed 5" in failure.trial
    assert len(failure.repro.splitlines()) < 25
    mended = failure.repro.replace(str(candidate.path), str(ZOO / f"{fault.kernel}.py"))
    script = tmp_path / "repro.py"
    script.write_text(f"{mended}print('mended')\n{failure.repro}")
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True, env=env)
    assert ran.stdout == "mended\n" and f"AssertionError: {failure.detail[:60]}" in ran.stderr


MEMCHECK = """\
tritonize trial: x float32[7]
========= Invalid __global__ read of size 4 bytes
=========     at axpy+0x130 in axpy.py:20
=========     by thread (7,0,0) in block (0,0,0)
=========     Saved host backtrace up to driver entry point at kernel launch time
========= ERROR SUMMARY: 1 error"""


@pytest.mark.parametrize(
    ("output", "check"), [(MEMCHECK, "sanitizer"), ("Error: no device", "untested")]
)
def test_the_sanitizers_report_is_read(output, check, tmp_path):
    tool = tmp_path / "compute-sanitizer"
    tool.write_text(f"#!/bin/sh\ncat <<'END'\n{output}\nEND\n")
    tool.chmod(0o755)
    recipe = Recipe(Trial(()), "", "", {}, {}, None, "", 0)
    failure = sanitizer.sanitize(str(tool), *specs("axpy"), [recipe], "cpu")
    assert failure.check == check
    if check == "sanitizer":
        assert failure.detail.endswith("axpy.py:20 by thread (7,0,0) in block (0,0,0).")
        assert failure.trial == "x float32[7]"


@interpreter_only
def test_the_trials_run_under_the_sanitizers_command(tmp_path):
    tool = tmp_path / "compute-sanitizer"
    tool.write_text('#!/bin/sh\nshift 8\n"$@" && echo "========= ERROR SUMMARY: 0 errors"\n')
    tool.chmod(0o755)
    problem, candidate = specs("swiglu")
    judge = Judge(problem, gpu=False)
    sizes = judge.plan().starts[0]
    recipes = [judge.recipe(Trial(sizes, gradients=wanted)) for wanted in (False, True)]
    assert sanitizer.sanitize(str(tool), problem, candidate, recipes, "cpu") is None


@pytest.mark.gpu
def test_the_sanitizer_sees_a_stray_read(checker_for, tmp_path):
    try:
        sanitizer.find_sanitizer()
    except InputError:
        pytest.skip("needs compute-sanitizer")
    stray = Fault("axpy", "stray", {"x_ptr + i, mask=inside": "x_ptr + i"}, "")
    verdict = checker_for(specs("axpy")[0]).check(stray.written(tmp_path), sanitize=True)
    assert [failure.check for failure in verdict.failures] == ["sanitizer"], str(verdict)
    verdict = checker_for(specs("axpy")[0]).check(specs("axpy")[1], sanitize=True)
    assert "compute-sanitizer found nothing" in str(verdict) and verdict.correct


RECURRENT = """
class reference(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = torch.ones(8)

    def forward(self, x):
        self.hidden = (self.hidden + x.sum(0)).tanh()
        return self.hidden

class candidate(reference):
    def forward(self, x):
        hidden = torch.tanh(x.sum(0) + self.hidden)
        {keep}
        return hidden

def get_inputs():
    return [torch.randn(4, 8)]
"""


@pytest.mark.parametrize(
    ("keep", "fails"),
    [("self.hidden = hidden", []), ("", ["mutation"]), ("self.hidden = -hidden", ["values"])],
)
def test_a_tensor_attribute_that_the_reference_replaces_is_state(check_source, keep, fails):
    verdict = check_source(RECURRENT.format(keep=keep), needs_kernel=False)
    assert [failure.check for failure in verdict.failures] == fails


@pytest.mark.parametrize("foreseen", ["axpy.py", "absent.py"])
def test_compiling_ahead_changes_no_verdict(checker_for, foreseen):
    problem, candidate = specs("axpy")
    checker = checker_for(problem)
    checker.foresee(CandidateSpec(ZOO / foreseen, candidate.name), seed=0)
    checker.settle()
    assert checker.check(candidate).correct
