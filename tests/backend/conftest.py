import pytest
import torch

from tritonize import backend


@pytest.fixture(autouse=True)
def fresh(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITONIZE_CACHE_DIR", str(tmp_path / "cache"))
    torch.compiler.reset()
    torch.manual_seed(0)
    backend.reports(clear=True)
