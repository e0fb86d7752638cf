"""Every right kernel passes, and every wrong one is caught for its own reason.

These run on the GPU where there is one. TRITONIZE_TEST_SEEDS=20 tries the right ones on 20 seeds.
"""

import os
import re

import pytest
from verify.faults import RIGHT, WRONG, specs

SEEDS = range(int(os.environ.get("TRITONIZE_TEST_SEEDS", "1")))
# By kernel, so that each reference is probed once.
CASES = [
    (name, fault) for name in RIGHT for fault in (None, *(f for f in WRONG if f.kernel == name))
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fault"), CASES, ids=[f"{n}: {f.name if f else 'right'}" for n, f in CASES]
)
def test_zoo(name, fault, checker_for, tmp_path):
    problem, right = specs(name)
    checker = checker_for(problem)
    if fault is None:
        for seed in SEEDS:
            verdict = checker.check(right, seed=seed)
            assert verdict.correct, verdict.failures
            assert verdict.method.trials >= 10 and verdict.kernels
            assert verdict.method.real_size if checker.gpu else verdict.method.compiled_for
            assert verdict.method.gradients == (name == "swiglu")
        return

    # Shrinking a sample takes many calls, and names no cause.
    verdict = checker.check(fault.written(tmp_path), shrink=fault.check != "statistics")
    assert verdict.verdict == "wrong"
    (failure,) = verdict.failures
    if checker.gpu and fault.on_gpu:
        assert re.fullmatch(fault.on_gpu, failure.check), failure
    else:
        assert re.fullmatch(fault.check, failure.check), failure
        assert re.search(fault.says, str(failure), re.DOTALL), failure


def test_the_zoo_is_large():
    assert len(RIGHT) >= 20 and len(WRONG) >= 40
    assert sum(fault is not None for _, fault in CASES) == len(WRONG)
