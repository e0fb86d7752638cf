"""The command, `tritonize.check` and `assert_correct`."""

import json
import subprocess
import sys
import threading

import pytest
import torch
import triton
import triton.language as tl
from verify.faults import ZOO

import tritonize
from tritonize.api import CHECK_KEYWORDS
from tritonize.testing import assert_correct

GELU = ZOO / "gelu.py"


def command(*args):
    line = [sys.executable, "-m", "tritonize", "check", *args]
    return subprocess.run(line, capture_output=True, text=True)


def test_json_and_exit_status():
    ran = command(f"{GELU}:reference", f"{GELU}:candidate", "--input", "f16[5000]", "--json")
    result = json.loads(ran.stdout)
    assert (ran.returncode, result["schema"], result["verdict"]) == (0, 1, "correct")
    assert result["failures"] == result["limits"] == []


@pytest.mark.parametrize("args", [["absent.py"], [f"{GELU}:candidate", "--rtol", "-1"]])
def test_bad_input_is_one_message(args):
    ran = command(f"{GELU}:reference", *args)
    assert (ran.returncode, ran.stdout) == (2, "")
    assert ran.stderr.splitlines()[-1].startswith("Error: ") and "Traceback" not in ran.stderr


def bench_checking(*args, **options):
    return tritonize.bench(*args, check=options)


@pytest.mark.parametrize(
    "call, name, says",
    [
        (tritonize.check, "rtoll", "tritonize.check has no option 'rtoll'. Did you mean 'rtol'?"),
        (tritonize.check, "backwards", "Did you mean 'backward'?"),
        (tritonize.check, "shrinks", "has no option 'shrinks'. It takes atol, autocast, backward,"),
        (assert_correct, "stric", "assert_correct has no option 'stric'. Did you mean 'strict'?"),
        (bench_checking, "atoll", "tritonize.bench has no option 'atoll'. Did you mean 'atol'?"),
        (bench_checking, "tf32", "has no option 'tf32'. It takes atol, exact_shapes,"),
    ],
)
def test_a_misspelt_option_names_the_call_and_the_closest(call, name, says):
    with pytest.raises(tritonize.InputError) as raised:
        call(torch.relu, torch.relu, [torch.ones(3)], **{name: 1})
    assert says in str(raised.value)


def test_every_keyword_of_check_passes_through_assert_correct():
    assert set(CHECK_KEYWORDS) == set(tritonize.check.__kwdefaults__)


def test_a_failing_assertion_reads_as_a_report():
    @triton.jit
    def double(x_ptr, out_ptr, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out_ptr + i, 2 * tl.load(x_ptr + i))

    def candidate(x):
        out = torch.empty_like(x)
        double[(len(x) // 64,)](x, out, 64)
        return out

    with pytest.raises(AssertionError) as caught:
        tritonize.testing.assert_correct(lambda x: 2 * x, candidate, [torch.randn(4096)])
    first, second, *rest = str(caught.value).splitlines()
    assert first == "Wrong." and second.startswith("unwritten: ")
    assert all(part in "".join(rest) for part in ("seed 0", "partial block", "replay("))


def test_live_callables_and_one_that_cannot_be_pickled():
    @triton.autotune([triton.Config({"BLOCK": 1024}), triton.Config({"BLOCK": 2048})], key=[])
    @triton.jit
    def scale(x_ptr, weight_ptr, out_ptr, n, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out_ptr + i, tl.load(x_ptr + i, i < n) * tl.load(weight_ptr), i < n)

    class Reference(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def forward(self, x):
            return x * self.weight

    class Candidate(Reference):
        def forward(self, x):
            out = x.new_empty(x.shape)
            grid = lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)  # noqa: E731
            scale[grid](x.contiguous(), self.weight, out, len(x))
            return out

    reference = Reference()
    reference.lock = threading.Lock()
    verdict = assert_correct(reference, Candidate(), [torch.randn(3000)], isolate=False)
    assert verdict.kernels == ["scale"]
    assert reference.weight == 1 and reference.weight.requires_grad

    # Where the candidate cannot be pickled either, all of it happens in this process.
    candidate = Candidate()
    candidate.lock = threading.Lock()
    with pytest.raises(tritonize.InputError, match="isolate=False"):
        tritonize.check(Reference(), candidate, [torch.randn(3000)])
    assert tritonize.check(reference, candidate, [torch.randn(3000)], isolate=False).correct
