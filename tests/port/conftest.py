from pathlib import Path

import pytest

from tritonize.port.driver import Porter
from tritonize.problem.spec import ProblemSpec
from tritonize.targets import targets_named

FILES = Path(__file__).parent / "files"


@pytest.fixture(scope="session")
def ported():
    """`ported("file.py:name", "h100,a100")`, with one worker for all tests."""
    with Porter() as porter:

        def run(file, targets, inputs=(), settings=None, **options):
            spec = ProblemSpec.parse(FILES / file, inputs, settings)
            return porter.port(spec, targets_named([targets]), **options)

        yield run
