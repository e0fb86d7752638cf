"""The tuning cache on the disk."""

import subprocess
import sys

import pytest

from tritonize.backend import store

WRITER = """
import sys, time
from tritonize.backend import store

me, other = map(int, sys.argv[1:])
deadline = time.monotonic() + 120
store.write(("own", me), me)
changes, last = 0, me
# Each goes on until both have seen the entry change hands often, so their writes do overlap.
while changes < 20 or not store.read(("done", other)):
    assert time.monotonic() < deadline
    store.write(("shared",), [me] * 9999)
    found = store.read(("shared",))
    assert found in ([me] * 9999, [other] * 9999)
    changes, last = changes + (found[0] != last), found[0]
    if changes >= 20:
        store.write(("done", me), True)
assert store.read(("own", other)) == other
"""


@pytest.mark.parametrize("damage", [b"", b"\xff", b"[]", b'{"value": {"BLOCK": 3}, "digest": ""}'])
def test_a_damaged_entry_counts_as_missing_and_is_written_again(tmp_path, damage):
    store.write(("kernel",), {"BLOCK": 64})
    assert store.read(("kernel",)) == {"BLOCK": 64}
    (path,) = (tmp_path / "cache/tuning").iterdir()
    path.write_bytes(damage)
    assert store.read(("kernel",)) is None
    store.write(("kernel",), {"BLOCK": 32})
    assert store.read(("kernel",)) == {"BLOCK": 32}


@pytest.mark.slow
def test_two_processes_write_one_entry_at_once_and_always_read_a_whole_one(tmp_path):
    store.write(("shared",), [])
    (path,) = (tmp_path / "cache/tuning").iterdir()
    path.write_text("{")
    both = [subprocess.Popen([sys.executable, "-c", WRITER, *pair]) for pair in ("12", "21")]
    assert [process.wait() for process in both] == [0, 0]
    assert store.read(("shared",)) in ([1] * 9999, [2] * 9999)
    assert {entry.suffix for entry in path.parent.iterdir()} == {".json"}
