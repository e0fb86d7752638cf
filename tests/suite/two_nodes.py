"""Run by test_cluster.py, in namespaces of its own: a real Ray, one of whose nodes is killed.

It writes what it saw to seen.json. Ray's processes end with it, since it is process 1.
"""

import fcntl
import json
import math
import os
import secrets
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

ADDRESS = "127.0.0.1:6379"
PROBLEM = """\
import os, pathlib, time
import torch
from helper import GAIN

if os.environ["NODE"] == "doomed":
    pathlib.Path(os.environ["HOME"], "reached").touch()
    time.sleep(600)

def scale(x):
    return x * GAIN

def get_inputs():
    return [torch.randn(8)]
"""


def keep_to_loopback(home):
    assert os.getpid() == 1 and not Path("/proc/net/route").read_text().splitlines()[1:]
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, 0x8914, struct.pack("16sH22x", b"lo", 1))  # ip link set lo up
    # Even with statistics off, Ray's head reports that they are off, and asks the clouds'
    # metadata services where it is unless it finds this file.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.update(
        HOME=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Else it looks for its address on the internet.
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_TMPDIR=str(home),
        RAY_health_check_initial_delay_ms="0",
        RAY_health_check_period_ms="500",
        RAY_enable_worker_prestart="0",
        RAY_worker_niceness="0",  # At the default of 15, other tests would starve this one.
    )
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)


def start_node(cluster, name, **options):
    """Returns once the node has joined. All of its processes have its name in their environment."""
    os.environ["NODE"] = name
    cluster.add_node(node_ip_address="127.0.0.1", object_store_memory=80_000_000, **options)
    del os.environ["NODE"]


def kill_node(name):
    """As a power cut would. This /proc shows only the processes that were started here."""
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if f"NODE={name}".encode() in (process / "environ").read_bytes().split(b"\0"):
                os.kill(int(process.name), signal.SIGKILL)
        except OSError:
            continue


def suite_that_loses_a_node(home):
    files = {"p/first.py": PROBLEM, "p/second.py": PROBLEM, "p/helper.py": "GAIN = 3\n"}
    files |= {"c/first.py": "from own import scale\n", "c/own.py": "scale = lambda x: 3 * x\n"}
    for name, text in files.items():
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).write_text(text)
    command = [sys.executable, "-m", "tritonize", "suite", "p", "--candidates", "c", "-o", "out"]
    suite = subprocess.Popen(
        [*command, "--ray", ADDRESS, "--json"],
        cwd=home,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    while suite.poll() is None and not (home / "reached").exists():
        time.sleep(0.1)
    for folder in "pc":  # No node may count on the driver's files.
        shutil.rmtree(home / folder)
    kill_node("doomed")
    stdout, stderr = suite.communicate()
    return {"status": suite.returncode, "stdout": stdout, "stderr": stderr}


def tasks_on_gpus():
    """When each task ran, and on which of the GPUs that a node only claims to have."""
    from tritonize.suite.cluster import connected, run_on_cluster
    from tritonize.suite.discover import discover
    from tritonize.suite.task import Method

    def perform(task, lane, watch):
        start = time.time()
        time.sleep(0.2)
        return SimpleNamespace(run=[os.environ["CUDA_VISIBLE_DEVICES"], start, time.time()])

    tasks = discover([], Method()).tasks
    with connected(ADDRESS, "cuda") as cluster:
        results = run_on_cluster(tasks, cluster, perform, None, 60, math.inf)
        return {"seats": cluster.seats, "spans": [result.run for result in results]}


def main(home):
    keep_to_loopback(home)
    from ray.cluster_utils import Cluster  # Ray reads the environment as it is imported.

    cluster = Cluster(shutdown_at_exit=False)
    head = {"gcs_server_port": 6379, "include_dashboard": False, "no_monitor": True}
    start_node(cluster, "head", num_cpus=1, num_gpus=0, **head)
    start_node(cluster, "doomed", num_cpus=1, num_gpus=0)
    seen = {"suite": suite_that_loses_a_node(home)}
    start_node(cluster, "late", num_cpus=0, num_gpus=2)
    seen["gpus"] = tasks_on_gpus()
    (home / "seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
