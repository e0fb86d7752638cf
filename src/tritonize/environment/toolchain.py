"""Whether Triton can build the C module through which it reaches the driver."""

import os
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from tritonize.environment.commands import Ran, run
from tritonize.records.environment import Finding

_SECONDS = 30.0


def toolchain() -> list[Finding]:
    """The compiler and the headers, looked for where `triton.runtime.build` does."""
    compiler = os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))
    ran = _build(compiler, "stdlib.h") if compiler else None
    if not compiler or not ran or ran.failure:
        detail = f"{compiler} cannot build a library: {ran.cause()}" if ran else "no gcc or clang"
        advice = "Install gcc (Debian: build-essential), or set CC to a compiler, with no options."
        return [
            Finding(name="c-compiler", state="gap", detail=detail, advice=advice),
            Finding(name="python-headers", state="skipped", detail="needs a C compiler"),
        ]
    headers = Finding(name="python-headers", state="ok", detail="Python.h compiles")
    if (ran := _build(compiler, "Python.h")).failure:
        package = f"python{sys.version_info.major}.{sys.version_info.minor}-dev"
        headers.state, headers.detail = "gap", f"Python.h does not compile: {ran.cause()}"
        headers.advice = f"Install this Python's headers (Debian: {package})."
    return [Finding(name="c-compiler", state="ok", detail=compiler), headers]


def _build(compiler: str, header: str) -> Ran:
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's
    options = ("-shared", "-fPIC", f"-I{sysconfig.get_path('include', scheme)}")
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "trial.c")
        source.write_text(f"#include <{header}>\nint trial(void) {{ return 0; }}\n")
        return run(compiler, str(source), *options, "-o", f"{folder}/trial.so", seconds=_SECONDS)
