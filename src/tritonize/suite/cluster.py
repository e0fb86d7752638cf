"""Run tasks on a Ray cluster. Files go out as content, and records come back as values."""

import contextlib
import logging
import math
import os
import signal
import socket
import sys
import time
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tritonize.errors import InputError
from tritonize.records.measurement import Machine, Measurement
from tritonize.suite.isolation import Watch
from tritonize.suite.lanes import Lane, local_lanes, machine_with, visible_gpus, without_gpu
from tritonize.suite.local import Listener, Perform
from tritonize.suite.perform import failed
from tritonize.suite.task import Result, Task

_TRIES = 3
_CONNECT_SECONDS = 5.0
_PROBE_SECONDS = 120.0
_GRACE_SECONDS = 60.0
"""How long the last node that can run a task may be gone."""
_CLIENT_PORT = 10001


@dataclass(frozen=True)
class Cluster:
    needs: dict[str, float]
    """The resources that a task takes."""
    machines: list[Machine]
    seats: int
    """How many tasks run at once."""


@contextlib.contextmanager
def connected(address: str, device: str) -> Iterator[Cluster]:
    """Join a running cluster, never start one. The nodes get this very copy of tritonize."""
    _require_listening(address)
    package = {"py_modules": [str(Path(__file__).parents[1])], "excludes": ["__pycache__"]}
    on_terminate = signal.getsignal(signal.SIGTERM)
    # Ray prints the death of a node on stdout, and again as it shuts down.
    with contextlib.redirect_stdout(sys.stderr):
        try:
            ray.init(address, runtime_env=package, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, RuntimeError, ValueError, ImportError, RayError) as error:
            raise InputError(f"Could not join Ray at {address}: {_gist(error)}") from None
        try:
            signal.signal(signal.SIGTERM, on_terminate)  # Ray's own would exit without the page.
            yield _surveyed(device)
        finally:
            ray.shutdown()


def _require_listening(address: str) -> None:
    """Ray itself tries a dead address again and again, for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port or (_CLIENT_PORT if parts.scheme else None)
    except ValueError:
        host = port = None
    if not host or not port:
        raise InputError(f"--ray takes HOST:PORT, ray://HOST:PORT or auto, not {address!r}.")
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"No Ray cluster answers at {address} ({getattr(error, 'strerror', None) or error}). "
            "Give the address that `ray start --head` printed."
        ) from None


def _nodes(needs: dict[str, float]) -> list[dict[str, Any]]:
    return [
        node
        for node in ray.nodes()
        if node["Alive"] and all(node["Resources"].get(x, 0) >= n for x, n in needs.items())
    ]


def _surveyed(device: str) -> Cluster:
    cores = [node["Resources"]["CPU"] for node in _nodes({"CPU": 1})]
    if device == "cuda" and _nodes({"GPU": 1}):
        needs = {"GPU": 1.0}
    elif not cores:
        raise InputError("The Ray cluster has no node with a CPU or a GPU for this. Start one.")
    else:
        # A time on a CPU needs the whole node. Checking without a GPU needs about two cores.
        needs = {"CPU": max(cores) if device == "cpu" else min(*cores, 2.0)}
    nodes = _nodes(needs)
    probe = ray.remote(num_cpus=0, max_retries=0)(_machines)
    answers = [
        probe.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote(device, "GPU" in needs)
        for node in nodes
    ]
    machines: list[Machine] = []
    for node, answer in zip(nodes, answers, strict=True):
        try:
            found = ray.get(answer, timeout=_PROBE_SECONDS)
            if "torch" not in found[0].versions:
                raise ImportError("torch is not installed")
        except (RayError, ImportError) as error:
            if not isinstance(error, RayTaskError | ImportError) and len(nodes) > 1:
                continue  # It has just died, and the others can do the work.
            raise InputError(
                f"The Ray node {node['NodeManagerAddress']} cannot run tritonize: {_gist(error)}. "
                "Install tritonize[ray] on every node."
            ) from None
        machines += [machine for machine in found if machine not in machines]
    if not machines:
        raise InputError("No node of the Ray cluster answers. See `ray status`.")
    ((resource, amount),) = needs.items()
    seats = sum(math.floor(node["Resources"][resource] / amount) for node in nodes)
    return Cluster(needs, machines, seats)


def run_on_cluster(
    tasks: Sequence[Task],
    cluster: Cluster,
    perform: Perform,
    listener: Listener,
    timeout: float,
    deadline: float,
) -> Generator[Result, None, None]:
    """Results as they come, until `deadline` on the monotonic clock. Closing it ends all tasks."""
    # Ray would retry by itself, but in silence. By default it also starts a new worker for
    # each task that has a GPU, which is needless, since CUDA starts only in our own workers.
    remote = ray.remote(
        num_gpus=cluster.needs.get("GPU", 0),
        num_cpus=cluster.needs.get("CPU", 0),
        max_retries=0,
        max_calls=0,
    )(_on_node)
    pending: dict[Any, Task] = {}
    tries: Counter[str] = Counter()

    def submit(task: Task) -> None:
        tries[task.name] += 1
        pending[remote.remote(perform, _portable(task), "GPU" in cluster.needs, timeout)] = task

    try:
        for task in tasks:
            submit(task)
        staffed = time.monotonic()
        while pending and (left := deadline - time.monotonic()) > 0:
            ready, _ = ray.wait(list(pending), timeout=min(left, 1.0))
            if ready or _nodes(cluster.needs):
                staffed = time.monotonic()
            elif time.monotonic() - staffed > _GRACE_SECONDS:
                listener.note("The cluster has no node left that can run a task.")
                return
            for answer in ready:
                task = pending.pop(answer)
                try:
                    run = ray.get(answer)
                except RayError as error:
                    cause = f"Ray lost the task ({type(error).__name__}): {_gist(error)}"
                    if tries[task.name] < _TRIES:
                        listener.note(f"{task.name} will be tried again. {cause}")
                        submit(task)
                        continue
                    run = failed(task, cluster.machines[0], cause, cluster.machines[0]).run
                yield Result(task, run)
    finally:
        for answer in pending:
            ray.cancel(answer, force=True)


def _portable(task: Task) -> Task:
    return replace(
        task,
        reference=replace(task.reference, origin=None),
        candidate=task.candidate and replace(task.candidate, origin=None),
    )


def _gist(error: Exception) -> str:
    cause = error.cause if isinstance(error, RayTaskError) else error
    lines = str(cause).strip().splitlines() or [type(cause).__name__]
    return lines[-1 if "Traceback" in str(cause) else 0].partition(". ")[0][:300]


def _machines(device: str, gpu: bool) -> list[Machine]:
    """On a node: every machine that a task there could report."""
    gpus = visible_gpus(None) if gpu else []
    return [machine_with(one) for one in gpus] or [without_gpu(device)]


def _on_node(perform: Perform, task: Task, gpu: bool, timeout: float) -> list[Measurement]:
    # Ray sets this to the cores that a task asked for, which for a GPU's task is none.
    os.environ.pop("OMP_NUM_THREADS", None)
    device = task.method.device
    # Ray names the task's GPU in CUDA_VISIBLE_DEVICES. A task without one must not take one.
    lane = (
        local_lanes(device)[0] if gpu else Lane(without_gpu(device), {"CUDA_VISIBLE_DEVICES": ""})
    )
    return perform(task, lane, Watch(timeout)).run
