"""The checker and the timer, with the candidate in a sandbox."""

import dataclasses
import os

import pytest
import torch

from tritonize.measure.bench import bench
from tritonize.measure.options import BenchOptions
from tritonize.problem.pickling import dumps
from tritonize.problem.spec import CandidateSpec, ProblemSpec
from tritonize.verify import transfer
from tritonize.verify.calls import Observation
from tritonize.verify.checker import Checker
from tritonize.worker.distrust import RefusedError
from tritonize.worker.sandbox import sandboxed

REFERENCE = """
import torch
def double(x): return x * 2
def get_inputs(): return [torch.randn({size})]
"""
CANDIDATE = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(x, out, n, stride, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i * stride, i < n) * {factor}, i < n)

def double(x):
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    kernel[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), x.stride(0), BLOCK=1024)
    return out
"""


@pytest.fixture
def env():
    sandbox = sandboxed()
    if not sandbox.active:
        pytest.skip(sandbox.obstacle)
    return sandbox.env


def written(folder, name, text):
    (folder / name).write_text(text)
    return folder / name


@pytest.mark.parametrize("large", [False, True])
def test_the_judge_opens_an_honest_result(tmp_path, large):
    values = {"result": torch.arange(6.0).bfloat16().view(2, 3).T, "x": torch.empty(0)}
    seen = Observation({"result": "bf16"}, values, {("result", "x")}, {"x"}, {"s": torch.ones(2)})
    data = transfer.packed(seen, large, str(tmp_path), False, [])
    opened = transfer.unpacked_warily(data, str(tmp_path))
    torch.testing.assert_close((opened.values, opened.samples), (values, seen.samples))
    assert (opened.kinds, opened.aliases, opened.counted) == (seen.kinds, seen.aliases, {"x"})
    assert not list(tmp_path.iterdir())


def test_the_judge_touches_no_file_outside_its_folder(tmp_path):
    (folder := tmp_path / "results").mkdir()
    outside = written(tmp_path, "outside", "12345678")
    (folder / "link").symlink_to(outside)
    os.mkfifo(folder / "pipe")
    filed = transfer._Filed(str(outside), torch.uint8, (8,))
    values = [
        filed,
        *(dataclasses.replace(filed, path=name) for name in ("../outside", "link", "pipe")),
        transfer._Shared(os.unlink, (str(outside),)),
        "no tensor",
    ]
    for value in values:
        with pytest.raises(RefusedError):
            transfer.unpacked_warily(dumps(Observation(values={"result": value})), str(folder))
    assert outside.exists()


@pytest.mark.slow
def test_verdicts_are_the_same_in_a_sandbox(env, tmp_path):
    spec = ProblemSpec(written(tmp_path, "ref.py", REFERENCE.format(size=100)))
    texts = {
        "right.py": CANDIDATE.format(factor=2),
        "wrong.py": CANDIDATE.format(factor=3),
        "writes.py": f"open('{tmp_path}/made', 'w')\n" + CANDIDATE.format(factor=2),
    }
    with Checker(spec, torch.cuda.is_available(), env=env) as checker:
        right, wrong, writes = (
            checker.check(CandidateSpec(written(tmp_path, *item))) for item in texts.items()
        )
    assert right.correct, right.failures
    assert wrong.failures[0].check == "values"
    assert "Read-only file system" in writes.failures[0].detail
    assert not (tmp_path / "made").exists()


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.alone
def test_a_confined_candidate_is_timed(env, tmp_path, device):
    on_gpu = device == "cuda"
    reference = REFERENCE.format(size=2**25 if on_gpu else 100)
    candidate = CANDIDATE.format(factor=2) if on_gpu else "def double(x): return x + x"
    run = bench(
        ProblemSpec(written(tmp_path, "ref.py", reference)),
        {"candidate": CandidateSpec(written(tmp_path, "candidate.py", candidate))},
        BenchOptions(device=device, compile=on_gpu, seconds=0.2),
        env=env,
    )
    assert [(m.contender, m.gap) for m in run if not m.trusted] == []
    assert run[-1].checked == "correct"
