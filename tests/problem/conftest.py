import sys
import textwrap

import pytest

from tritonize.problem.load import load_problem
from tritonize.problem.spec import ProblemSpec


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file into the current folder. `import torch` is its line 1."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(source, name="ref.py"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text("import torch\n" + textwrap.dedent(source).lstrip("\n"))
        return path

    return write


@pytest.fixture
def load(write):
    def load(source, *inputs, ref="ref.py", settings=None):
        write(source)
        return load_problem(ProblemSpec.parse(ref, inputs, settings))

    return load
