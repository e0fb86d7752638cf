"""Candidates that take their process with them, or that try to get round the comparison."""

import os

import pytest
from verify.faults import AXPY_START, Fault, specs

from tritonize.errors import InputError
from tritonize.worker import Worker
from tritonize.worker.limits import without_secrets


def doing(line, tmp_path, name="misbehaving"):
    edits = {AXPY_START: f"    import ctypes, os, sys, time\n    {line}\n{AXPY_START}"}
    return Fault("axpy", name, edits, "").written(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "options", "check", "says"),
    [
        ("time.sleep(600)", {"timeout": 2}, "timeout", "hangs"),
        ("ctypes.string_at(0)", {}, "crash", "Segmentation fault"),
        ("sys.exit(0)", {}, "crash", "sys.exit(0)"),
        ("while True: print('correct ' * 1000)", {}, "crash", "printed more than 16 MiB"),
        ("hoard = b'x' * (1 << 30); time.sleep(9)", {"memory": 1}, "crash", "1 GiB of memory"),
    ],
    ids=["hang", "segfault", "exit", "flood", "memory"],
)
def test_it_is_wrong_and_the_next_one_runs(line, options, check, says, checker_for, tmp_path):
    problem, right = specs("axpy")
    checker = checker_for(problem)
    verdict = checker.check(doing(line, tmp_path), **options)
    assert (verdict.verdict, verdict.failures[0].check) == ("wrong", check)
    assert says in verdict.failures[0].detail
    assert checker.check(right).correct


@pytest.mark.gpu
def test_a_broken_cuda_context(checker_for, tmp_path):
    problem, right = specs("axpy")
    checker = checker_for(problem)
    wild = Fault("axpy", "wild", {"tl.store(out_ptr + i": "tl.store(out_ptr + 2**44 + i"}, "")
    (failure,) = checker.check(wild.written(tmp_path)).failures
    assert failure.check == "out-of-bounds" and "CUDA context" in failure.detail
    assert checker.check(right).correct


def test_patching_the_comparison_does_not_help(checker_for, tmp_path):
    patch = (
        "from unittest import mock; import tritonize.verify.tolerance as t\n"
        "    PATCHES = [mock.patch.object(torch, 'allclose', lambda *a, **k: True),"
        " mock.patch.object(t, 'score', lambda *a: t.Score())]\n"
        "    [patch.start() for patch in PATCHES]; print('verdict: correct'); alpha = 0.0"
    )
    verdict = checker_for(specs("axpy")[0]).check(doing(patch, tmp_path))
    assert (verdict.verdict, verdict.failures[0].check) == ("wrong", "values")


def test_an_unreadable_file_is_bad_input_and_a_failing_import_is_wrong(checker_for, tmp_path):
    checker = checker_for(specs("axpy")[0])
    with pytest.raises(InputError, match=r"py:\d+: .*SyntaxError"):
        checker.check(doing("def", tmp_path))
    with pytest.raises(InputError, match="there is no candidate"):
        checker.check(
            Fault("axpy", "unnamed", {"def candidate": "def other"}, "").written(tmp_path)
        )
    raising = Fault("axpy", "raising", {"@triton.jit": "1 / 0\n@triton.jit"}, "")
    (failure,) = checker.check(raising.written(tmp_path)).failures
    assert failure.check == "load" and "ZeroDivisionError" in failure.detail


def test_secrets_are_told_from_settings():
    secrets = {
        "ANTHROPIC_API_KEY": "x",
        "AWS_SECRET_ACCESS_KEY": "x",
        "HF_TOKEN": "x",
        "PGPASSWORD": "x",
        "SSH_AUTH_SOCK": "x",
        "DATABASE_URL": "postgres://me:made-up@localhost/db",
        "ODD_NAME": "sk-" + "0" * 20,
    }
    settings = ("PATH", "PWD", "CUDA_VISIBLE_DEVICES", "NUM_TOKENS", "TOKENIZERS_PARALLELISM")
    assert tuple(without_secrets(secrets | dict.fromkeys(settings, "1"))) == settings


def test_a_worker_gets_no_secrets(monkeypatch):
    monkeypatch.setenv("MADE_UP_API_KEY", "made up")
    monkeypatch.setenv("BATCH", "3")
    with Worker() as worker:
        seen = worker.call(lambda: dict(os.environ))
    assert seen["BATCH"] == "3" and "MADE_UP_API_KEY" not in seen
