"""Find out whether workers can be confined here, and ask that they are."""

import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tritonize.worker.bubblewrap import Cell, Policy
from tritonize.worker.gpu import gpu_is_likely
from tritonize.worker.limits import without_secrets

_PROBE_SECONDS = 60.0
_START_CUDA = (
    "import ctypes, sys; status = ctypes.CDLL('libcuda.so.1').cuInit(0); "
    "sys.exit(status and f'cuInit gave error {status}')"
)
NOT_INSTALLED = "bubblewrap (bwrap) is not on the PATH"


@dataclass(frozen=True)
class Sandbox:
    env: Mapping[str, str]
    """For a Worker, or whatever starts one. Its children then start confined."""
    active: bool
    note: str
    """A sentence for the output: what is confined, or that nothing is, and why."""
    obstacle: str = ""
    """Why it is not active."""


def sandboxed(writable: Sequence[Path] = (), readable: Sequence[Path] = ()) -> Sandbox:
    """Each worker has its own scratch folder and compiler caches, so most need nothing `writable`.

    Trust no file in a `writable` folder afterwards, and write none there: it may be a link.
    What is `readable` stays in sight even inside a folder that is hidden for its secrets.
    """
    program = shutil.which("bwrap")
    found = _probed(os.path.abspath(program)) if program else NOT_INSTALLED
    if isinstance(found, str):
        note = (
            f"The model's code runs WITHOUT a sandbox, since {found}. It is not given your keys, "
            "but can reach the network and whatever you can."
        )
        return Sandbox({}, False, note, found)
    policy = replace(found, readable=tuple(map(os.path.realpath, readable))).writing(*writable)
    note = "The model's code runs in a sandbox: no network, a read-only file system and no keys."
    return Sandbox(policy.env(), True, note)


def also_writing(env: Mapping[str, str], *paths: Path | str) -> dict[str, str]:
    """`env`, with these added to what its sandbox may write, if it has one."""
    policy = Policy.asked_by(env)
    return {**env, **(policy.writing(*paths).env() if policy else {})}


def unconfined(env: Mapping[str, str]) -> dict[str, str]:
    """`env`, for a worker that runs only the user's own code."""
    return {name: value for name, value in env.items() if name != Policy.VARIABLE}


@functools.cache
def _probed(program: str) -> Policy | str:
    """A policy that works here, or why none does."""
    # Root needs no user namespace, and inside one may be unable to mount /proc.
    policies = [Policy(program), *[Policy(program, own_users=False)] * (os.geteuid() == 0)]
    obstacles = []
    for policy in policies:
        if failure := _failure("", policy):
            obstacles.append(f"bubblewrap does not work here ({failure})")
        elif gpu_is_likely() and (failure := _cuda_failure(policy)):
            obstacles.insert(0, f"CUDA does not start under bubblewrap here ({failure})")
        else:
            return policy
    return obstacles[0]


def _cuda_failure(policy: Policy) -> str | None:
    if not _failure(_START_CUDA, policy) or _failure(_START_CUDA, None):
        return None  # A GPU that does not work outside is no reason to go without.
    # The first use of CUDA makes device nodes, which only a process outside can do.
    return _failure(_START_CUDA, policy)


def _failure(code: str, policy: Policy | None) -> str | None:
    command = [sys.executable, "-I", "-S", "-c", code]
    cell = None
    try:
        cell = policy and Cell(policy)
        ran = subprocess.run(
            cell.around(command) if cell else command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=without_secrets(os.environ),
            pass_fds=cell.descriptors if cell else (),
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"no answer within {_PROBE_SECONDS:g} s"
    except OSError as error:
        return error.strerror or str(error)
    finally:
        if cell:
            cell.close()
    if not ran.returncode:
        return None
    said = ran.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return said[:200].rstrip(".") or f"exit status {ran.returncode}"
