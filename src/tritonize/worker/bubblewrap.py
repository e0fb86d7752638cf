"""The command line that confines one worker."""

import glob
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import ClassVar, Self

from tritonize.worker.hiding import secret_places
from tritonize.worker.seccomp import compiled_filter

_NAMESPACES = ("--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts")
_GPU_DEVICES = ("/dev/nvidia*", "/dev/dxg", "/dev/kfd", "/dev/dri")
# Root may write these without any capability. All of /proc cannot be read-only: CUDA writes the
# names of its threads there.
_KERNEL_SETTINGS = ("/proc/sys", "/proc/sysrq-trigger", "/proc/driver")
_IN_SCRATCH = {
    "TMPDIR": "",
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TORCH_EXTENSIONS_DIR": "extensions",
    "PYTORCH_KERNEL_CACHE_PATH": "",
    "CUDA_CACHE_PATH": "cuda",
    "RUFF_CACHE_DIR": "ruff",
}
# --die-with-parent follows the thread that started bubblewrap, which may end long before the
# worker should. So a shell is its parent.
_AS_PARENT = ("/bin/sh", "-c", '"$@"; exit $?', "sh")


@dataclass(frozen=True)
class Policy:
    """It travels in a worker's `env`, which everything that starts workers already passes on."""

    VARIABLE: ClassVar[str] = "TRITONIZE_SANDBOX"

    program: str
    own_users: bool = True
    writable: Sequence[str] = ()
    readable: Sequence[str] = ()

    @classmethod
    def asked_by(cls, env: Mapping[str, str]) -> Self | None:
        return cls(**json.loads(env[cls.VARIABLE])) if cls.VARIABLE in env else None

    def env(self) -> dict[str, str]:
        return {self.VARIABLE: json.dumps(asdict(self))}

    def writing(self, *paths: Path | str) -> Self:
        return replace(self, writable=(*self.writable, *map(os.path.realpath, paths)))


class Cell:
    """What one confined process has to itself. Nothing that it writes there outlives it."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._scratch = os.path.realpath(tempfile.mkdtemp(prefix="tritonize-sandbox-"))
        self.descriptors: list[int] = []
        """For the process to inherit."""
        if program := compiled_filter():
            reading, writing = os.pipe()
            os.write(writing, program)
            os.close(writing)
            self.descriptors.append(reading)

    def around(self, command: Sequence[str]) -> list[str]:
        options = [word for option in self._options() for word in option]
        return [*_AS_PARENT, self._policy.program, *options, "--", *command]

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _options(self) -> Iterator[Sequence[str]]:
        """Later mounts cover earlier ones."""
        policy = self._policy
        yield (*_NAMESPACES, *["--unshare-user"] * policy.own_users)
        yield "--new-session", "--die-with-parent", "--cap-drop", "ALL"
        yield from (("--seccomp", str(descriptor)) for descriptor in self.descriptors)
        yield "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"
        yield from (("--ro-bind", path, path) for path in filter(os.path.exists, _KERNEL_SETTINGS))
        for path in (path for pattern in _GPU_DEVICES for path in sorted(glob.glob(pattern))):
            yield "--dev-bind", path, path
        needed = self._needed()
        hidden = [place for place in secret_places() if place not in needed]
        covered = tuple(f"{place}/" for place in (*hidden, "/dev/shm"))
        shown = [x for x in needed if f"{x}/".startswith(covered) and os.path.exists(x)]
        for path in sorted(hidden + shown):  # A folder comes before all that it holds.
            if path in shown:
                yield "--ro-bind", path, path
            else:
                yield ("--tmpfs", path) if os.path.isdir(path) else ("--ro-bind", os.devnull, path)
        yield from (("--bind", path, path) for path in (*policy.writable, self._scratch))
        for name, folder in _IN_SCRATCH.items():
            yield "--setenv", name, os.path.join(self._scratch, folder)

    def _needed(self) -> list[str]:
        """Python, the project and the candidates, wherever they are."""
        searched = (os.environ.get(name, "") for name in ("PATH", "LD_LIBRARY_PATH"))
        paths = [
            *(sys.prefix, sys.base_prefix, *sys.path, os.curdir, tempfile.gettempdir()),
            *(folder for folders in searched for folder in folders.split(os.pathsep)),
            *self._policy.readable,
        ]
        return sorted(set(map(os.path.realpath, paths)))
