"""Counting the CPUs that a process may use."""

import pytest

from tritonize import cores


@pytest.mark.parametrize(
    ("quota", "count"),
    [("max 100000", 64), ("400000 100000", 4), ("50000 100000", 1), (None, 64)],
)
def test_a_containers_quota_counts(monkeypatch, tmp_path, quota, count):
    monkeypatch.setattr(cores, "usable_cpus", lambda: list(range(64)))
    monkeypatch.setattr(cores, "_QUOTA", tmp_path / "cpu.max")
    if quota:
        (tmp_path / "cpu.max").write_text(quota + "\n")
    assert cores.core_count() == count
    assert cores.has_spare_cores() == (count == 64)
