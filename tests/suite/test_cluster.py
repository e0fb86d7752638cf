"""`--ray`, on a real Ray that can reach nothing but its own loopback."""

import itertools
import json
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tritonize.errors import InputError

cluster = pytest.importorskip("tritonize.suite.cluster", reason="needs the extra ray")

UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]


@pytest.fixture(scope="module")
def seen():
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("Ray is started only in a network namespace, and none can be made here")
    # Not tmp_path: the path of a socket may be only 107 bytes long.
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        script = Path(__file__).with_name("two_nodes.py")
        subprocess.run([*UNSHARE, sys.executable, script, home], check=True, timeout=500)
        yield json.loads(Path(home, "seen.json").read_text())


@pytest.mark.slow
def test_a_lost_nodes_task_is_run_on_another_from_the_content_of_its_files(seen):
    suite = seen["suite"]
    assert "will be tried again" in suite["stderr"], suite["stderr"]
    assert "2 at a time. There is no GPU" in suite["stderr"]
    assert suite["stdout"].startswith("{"), suite["stdout"] + suite["stderr"]
    outcome = json.loads(suite["stdout"])
    first, second = outcome["problems"]
    assert (first["checked"], first["failure"]) == ("correct", None)
    assert second["failure"].startswith("There is no candidate")
    assert (suite["status"], outcome["left"]) == (1, [])


@pytest.mark.slow
def test_a_gpu_has_one_task_at_a_time(seen):
    spans = sorted(seen["gpus"]["spans"])
    assert (seen["gpus"]["seats"], len(spans)) == (2, 20)
    assert {gpu for gpu, _, _ in spans} == {"0", "1"}
    assert all(a[0] != b[0] or a[2] <= b[1] for a, b in itertools.pairwise(spans))


def test_a_bad_address_fails_before_ray_starts(monkeypatch):
    monkeypatch.delattr("ray.init")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{silent.getsockname()[1]}"
        for address in (closed, f"ray://{closed}"):
            with pytest.raises(InputError, match="No Ray cluster answers"):
                cluster.connected(address, "cuda").__enter__()
    for address in ("local", "", "127.0.0.1:port"):
        with pytest.raises(InputError, match="takes HOST:PORT"):
            cluster.connected(address, "cuda").__enter__()
