"""What spoils a time on the CPU: threads that wait for a core, and page faults."""

import os
import platform
import shutil
from pathlib import Path

import pytest

from tritonize.measure.bench import bench
from tritonize.measure.crowding import watching_cores
from tritonize.measure.options import BenchOptions
from tritonize.problem.spec import CandidateSpec, ProblemSpec

NOISY = Path(__file__).with_name("noisy.py")

pytestmark = pytest.mark.usefixtures("cache_of_its_own")


def contest(name, isolate=True, **env):
    options = BenchOptions(device="cpu", check=False, compile=False, seconds=0.1)
    entrants = {name: CandidateSpec(NOISY, name)}
    return bench(ProblemSpec(NOISY, "reference"), entrants, options, env=env, isolate=isolate)


def count(folder, **threads):
    for thread, text in threads.items():
        (folder / thread).mkdir(exist_ok=True)
        (folder / thread / "schedstat").write_text(text)


@pytest.mark.parametrize(
    ("after", "share"),
    [
        ({"a": "2000 9010 7", "b": "2000 9010 7"}, None),
        ({"a": "1000 9000 5"}, None),
        ({"a": "2000 9000 7", "b": "1500 9500 7"}, "25%"),
        ({"a": "1100 9000 7", "new": "100 200 1"}, "50%"),
        ({"a": "1100 9300 7", "b": ""}, "75%"),
    ],
)
def test_only_waiting_during_the_block_counts(tmp_path, after, share):
    count(tmp_path, a="1000 9000 5", b="1000 9000 5", ends="1 99999 1")
    with watching_cores(tmp_path) as notes:
        shutil.rmtree(tmp_path / "ends")
        count(tmp_path, **after)
    assert [note.split()[6] for note in notes] == ([share] if share else [])


def test_without_the_counts_there_is_no_note(tmp_path):
    with watching_cores(tmp_path / "missing") as notes:
        pass
    assert notes == []


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs Linux's schedstat")
def test_crowded_cores_are_noted_on_every_row():
    rows = contest("shares_one_core", OMP_NUM_THREADS="2")
    assert [row.contender for row in rows] == ["eager", "shares_one_core"]
    assert all(any("free core" in note for note in row.notes) for row in rows)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(
    ("env", "gap"),
    [
        ({}, None),
        ({"MALLOC_TRIM_THRESHOLD_": "4096"}, "MemoryError: new pages"),
        ({"GLIBC_TUNABLES": "glibc.malloc.trim_threshold=4096"}, "MemoryError: new pages"),
    ],
)
def test_freed_memory_is_kept_unless_the_user_says_otherwise(env, gap):
    assert contest("wants_old_pages", OMP_NUM_THREADS="1", **env)[-1].gap == gap


def test_the_callers_own_heap_is_left_alone(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr("tritonize.measure.contest.keep_freed_memory", pytest.fail)
    assert contest("reference", isolate=False)[-1].device_us
