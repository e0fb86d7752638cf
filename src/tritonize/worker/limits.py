"""What a child may use, and what it is not told. These guard against accidents, not attacks."""

import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

_SECRET_NAME = re.compile(
    r"(KEY|KEY_ID|TOKEN|_PASS|_PWD|_PAT|_DSN|_JWT)(_?\d+)?$"
    r"|SECRET|PASSW|PASSPHRASE|CREDENTIAL|COOKIE|WEBHOOK|API_?KEY|ACCESS_KEY|PRIVATE"
    r"|(^|_)(AUTH|AUTHORIZATION|TOKEN|BEARER)(_|$)|CONNECTION_STRING"
    r"|^(ANTHROPIC|OPENAI|AZURE_OPENAI)_",  # their headers and addresses may hold a key too
    re.IGNORECASE,
)
_SECRET_VALUE = re.compile(
    r"://[^/\s]+@|PRIVATE KEY-----|^(sk-|gh[pousr]_|hf_|xox.-|AKIA)[\w-]{16,}"
)
_PROVIDER_KEY = re.compile(r"(ANTHROPIC|OPENAI|AZURE_OPENAI|AWS_BEARER)_(.*(KEY|TOKEN)|TOKEN.*)")
_SHORTEST_KEY = 12
"""Local servers take a word such as "none" for a key, which other variables hold by chance."""


@dataclass(frozen=True)
class Limits:
    """A child that passes one of these is stopped."""

    memory_bytes: int | None = None
    """Resident memory. Address space says nothing: CUDA alone reserves terabytes."""
    output_bytes: int | None = None
    """What one call prints."""


def without_secrets(env: Mapping[str, str]) -> dict[str, str]:
    """All but the variables whose name or value looks like a key, a token or a password."""
    keys = [
        x for name, x in env.items() if _PROVIDER_KEY.fullmatch(name) and len(x) >= _SHORTEST_KEY
    ]
    return {
        name: value
        for name, value in env.items()
        if not (_SECRET_NAME.search(name) or _SECRET_VALUE.search(value))
        and not any(key in value for key in keys)
    }


def machine_memory() -> int:
    """The bytes that this machine has, or that this container may use."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def parents_now(guards: bool = True) -> dict[int, int]:
    """Each process's parent. A guard is the shell that leads a worker's process group, and the
    worker counts as its sibling even if the nursery forked it."""
    parents, groups, leaders = {}, {}, set()
    with contextlib.suppress(FileNotFoundError):
        for name in filter(str.isdecimal, os.listdir("/proc")):
            with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as stat:
                command, _, rest = stat.read().rpartition(b")")
                _, parent, group, *_ = rest.split(maxsplit=3)
                parents[int(name)], groups[int(name)] = int(parent), int(group)
                if command.endswith(b"(sh") and int(group) == int(name):
                    leaders.add(int(name))
    for pid, group_id in groups.items():
        if group_id in leaders and groups.get(parents[pid]) != group_id:
            parents[pid] = parents[group_id]
    return {pid: parent for pid, parent in parents.items() if guards or pid not in leaders}


def family_of(pid: int, parents: Mapping[int, int] | None = None) -> set[int]:
    """A process with all its descendants."""
    parents = parents_now() if parents is None else parents
    family = {pid}
    while children := {child for child, parent in parents.items() if parent in family} - family:
        family |= children
    return family


def resident_bytes(pid: int) -> int:
    """0 where the system does not say."""
    try:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except (OSError, IndexError):
        return 0
