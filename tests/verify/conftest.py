import os

import pytest
import torch
from verify.faults import specs

from tritonize.problem.spec import CandidateSpec, ProblemSpec
from tritonize.verify.checker import Checker

GPU = torch.cuda.is_available() and os.environ.get("TRITONIZE_TEST_INTERPRETER") != "1"


@pytest.fixture(scope="session")
def shared_checker():
    """One set of processes for all tests, since starting them is most of the time."""
    with Checker(specs("axpy")[0], GPU) as checker:
        yield checker


@pytest.fixture
def checker_for(shared_checker):
    def turned_to(spec):
        if shared_checker.spec != spec:
            shared_checker.turn_to(spec)
        return shared_checker

    return turned_to


@pytest.fixture
def check_source(checker_for, tmp_path):
    """Checks `candidate` against `reference`, both defined by one text."""

    def check(source, **options):
        path = tmp_path / f"problem{len(list(tmp_path.iterdir()))}.py"
        path.write_text(f"import torch\nimport triton\nimport triton.language as tl\n{source}")
        checker = checker_for(ProblemSpec(path, "reference"))
        return checker.check(CandidateSpec(path, "candidate"), **options)

    return check
