"""What a task makes of an outcome of `optimize`."""

import contextlib
from types import SimpleNamespace

import pytest
from report.invented import run

from tritonize.report.summary import summarize
from tritonize.suite import attempts, folder
from tritonize.suite.isolation import Hooks
from tritonize.suite.sources import Sources
from tritonize.suite.task import Task


def test_a_file_without_a_kernel_is_no_success(tmp_path, monkeypatch):
    method = SimpleNamespace(notes=[])
    record = SimpleNamespace(verdict="correct", kernels=[], timed=True, tuned=[], method=method)
    record.rivals, record.route = [], ""
    records = run(candidate={"source": "import torch\n", "torch_ops": ["aten::sort"]})
    outcome = SimpleNamespace(record=record, measurements=records)
    monkeypatch.setattr(attempts, "optimize", lambda spec, **options: outcome)
    task = Task("p", "p", Sources("p.py", {"p.py": b""}))

    result = attempts.generated(Hooks(tmp_path, contextlib.nullcontext, print), task, {})
    assert result.failure == "Nothing became a kernel. All was left to PyTorch: aten::sort."
    assert folder.keep_kernel(tmp_path, result, pytest.fail) is None
    (standing,) = summarize(result.run).standings
    assert (standing.correct, standing.against[0].fast_1) == (0, 0)

    record.rivals, record.route = ["another route"], "matmul in PyTorch"  # It has won a race.
    hooks = Hooks(tmp_path, contextlib.nullcontext, print, lambda: 7.0)
    result = attempts.generated(hooks, task, {})
    assert (result.failure, result.entrant.route, result.entrant.seconds) == (None, record.route, 7)
