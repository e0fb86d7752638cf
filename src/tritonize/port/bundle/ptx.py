"""Read a kernel's PTX, and make it fit for the driver of a GPU that comes later."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

from tritonize.compat.triton_binaries import ptxas

_LATER_GPU = 120
# A driver refuses PTX of a version that it does not know, and Triton stamps the newest even on
# code that needs none of it. 8.0 is that of CUDA 12.0, which the cubins need anyway.
_OLDER_VERSIONS = ("8.0", "8.4")
_PARAMETER = re.compile(r"\.param\s+(?:\.align\s+\d+\s+)?\.[a-z]+(\d+)[^,\[]*(?:\[(\d+)\])?")


def target_of(ptx: str) -> str:
    return _directive("target", ptx)


def parameter_sizes(ptx: str) -> list[int]:
    """In bytes, for the kernel's entry."""
    declarations = ptx.partition(".entry")[2].partition("(")[2].partition(")")[0]
    found = _PARAMETER.findall(declarations)
    return [max(1, int(bits) // 8) * int(count or 1) for bits, count in found]


def driver_for(ptx: str) -> int:
    """The first CUDA version that knows this PTX's version."""
    major, minor = map(int, _directive("version", ptx).split("."))
    return 1000 * (major + 4) + 10 * (minor + (major == 8 and minor >= 6))


def portable(ptx: str) -> str | None:
    """With a plain target and an old version; None if it needs its own architecture."""
    code = re.split(r"^\s*\.section\s+\.debug", ptx, maxsplit=1, flags=re.MULTILINE)[0]
    code = re.sub(r"^[ \t]*\.(loc|file)\s.*\n", "", code, flags=re.MULTILINE)
    code = re.sub(r"^(\.target sm_\d+)[af]", r"\1", code, flags=re.MULTILINE) + "\n"
    for version in (*_OLDER_VERSIONS, _directive("version", ptx)):
        stamped = re.sub(r"^\.version \S+", f".version {version}", code, flags=re.MULTILINE)
        if assembles(stamped, _LATER_GPU):
            return stamped
    return None


def assembles(ptx: str, arch: int) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernel.ptx")
        source.write_text(ptx)
        command = [ptxas(arch)[0], "-O0", f"--gpu-name=sm_{arch}", str(source), "-o", os.devnull]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0


def _directive(name: str, ptx: str) -> str:
    return re.findall(rf"^\.{name} ([\w.]+)", ptx, flags=re.MULTILINE)[0]
