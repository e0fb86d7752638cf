"""What spoils a time on the CPU: threads that wait for a core, and page faults."""

import platform
import resource
import shutil
from pathlib import Path

import pytest

from tritonize.measure import contest as contests
from tritonize.measure.bench import bench, bench_each
from tritonize.measure.crowding import watching_cores
from tritonize.measure.options import BenchOptions
from tritonize.problem.spec import CandidateSpec, ProblemSpec

NOISY = Path(__file__).with_name("noisy.py")
QUICK = BenchOptions(device="cpu", check=False, compile=False, seconds=0.1)
SCHEDSTAT = Path("/proc/self/schedstat")
COUNTS_WAITING = SCHEDSTAT.exists() and SCHEDSTAT.read_text().split()[0] != "0"
counts_faults = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or not resource.getrusage(resource.RUSAGE_SELF).ru_minflt,
    reason="needs glibc, and a kernel that counts page faults",
)

pytestmark = pytest.mark.usefixtures("cache_of_its_own")


def contest(name, isolate=True, **env):
    entrants = {name: CandidateSpec(NOISY, name)}
    return bench(ProblemSpec(NOISY, "reference"), entrants, QUICK, env=env, isolate=isolate)


def count(folder, **threads):
    for thread, text in threads.items():
        (folder / thread).mkdir(exist_ok=True)
        (folder / thread / "schedstat").write_text(text)


@pytest.mark.parametrize(
    ("after", "share"),
    [
        ({"a": "2000 9010 7", "b": "2000 9010 7"}, None),
        ({"a": "1000 9000 5"}, None),
        ({"a": "2000 9000 7", "b": "1001 9009 7"}, None),
        ({"a": "2000 9000 7", "b": "1750 9250 7"}, "25%"),
        ({"a": "1500 9500 7"} | {f"spins{n}": "1000 0 1" for n in range(15)}, "50%"),
        ({"a": "1100 9000 7", "new": "100 400 1"}, "80%"),
        ({"a": "1100 9300 7", "b": ""}, "75%"),
    ],
)
def test_only_waiting_during_the_block_counts(tmp_path, after, share):
    count(tmp_path, a="1000 9000 5", b="1000 9000 5", ends="1 99999 1")
    with watching_cores(tmp_path) as notes:
        shutil.rmtree(tmp_path / "ends")
        count(tmp_path, **after)
    assert [note.split()[7] for note in notes] == ([share] if share else [])


def test_without_the_counts_there_is_no_note(tmp_path):
    with watching_cores(tmp_path / "missing") as notes:
        pass
    assert notes == []


@pytest.mark.skipif(not COUNTS_WAITING, reason="needs Linux's schedstat")
def test_crowded_cores_are_noted_on_every_row():
    rows = contest("shares_one_core", OMP_NUM_THREADS="2")
    if rows[0].machine.threads < 2:
        pytest.skip("needs two cores")
    assert [row.contender for row in rows] == ["eager", "shares_one_core"]
    assert all(any("free core" in note for note in row.notes) for row in rows)


@counts_faults
@pytest.mark.parametrize(
    ("env", "gap"),
    [
        ({}, None),
        ({"MALLOC_TRIM_THRESHOLD_": "4096"}, "MemoryError: new pages"),
        ({"GLIBC_TUNABLES": "glibc.malloc.trim_threshold=4096"}, "MemoryError: new pages"),
    ],
)
def test_freed_memory_is_kept_unless_the_user_says_otherwise(env, gap):
    eager, probe = contest("wants_old_pages", OMP_NUM_THREADS="1", **env)
    assert probe.gap == gap
    assert any("Page faults" in note for note in eager.notes) == bool(env)


@counts_faults
def test_a_greedy_candidate_leaves_no_room_to_keep_memory():
    rows = contest("takes_a_quarter", OMP_NUM_THREADS="1")
    assert all(row.device_us and any("no room" in note for note in row.notes) for row in rows)


@counts_faults
def test_memory_is_kept_only_while_there_is_room():
    specs = [ProblemSpec(NOISY, name) for name in ("reference", "on_a_small_machine")]
    entrants = {"probe": CandidateSpec(NOISY, "wants_old_pages")}
    roomy, cramped = bench_each(specs, entrants, QUICK, env={"OMP_NUM_THREADS": "1"})
    assert [row.gap for row in roomy] == [None, None]
    assert not any("Page faults" in note for row in roomy for note in row.notes)
    assert [row.gap for row in cramped] == [None, "MemoryError: new pages"]
    assert any("Page faults" in note for note in cramped[0].notes)


def test_the_callers_own_heap_is_left_alone(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(contests, "keep_freed_memory", lambda _: pytest.fail("It was changed."))
    assert contest("reference", isolate=False)[-1].device_us
