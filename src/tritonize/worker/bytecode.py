"""Spare workers from compiling PyTorch's Python source again at every start.

Container images often ship without bytecode and forbid writing it. Each worker then spends more
time compiling torch and SymPy than doing its job, so they get a cache of their own.
"""

import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from tritonize.cache import cache_folder
from tritonize.cores import has_spare_cores
from tritonize.worker.limits import without_secrets


@functools.cache
def bytecode_environment() -> dict[str, str]:
    torch, sympy = _folder("torch"), _folder("sympy")
    if torch is None or sympy is None or sys.pycache_prefix:
        return {}
    can_write = not sys.dont_write_bytecode and os.access(sympy, os.W_OK)
    if can_write or os.path.exists(importlib.util.cache_from_source(sympy / "__init__.py")):
        return {}
    cache = cache_folder("bytecode")
    try:
        is_new = not cache.exists()
        cache.mkdir(parents=True, exist_ok=True)
    except OSError:
        return {}
    environment = {"PYTHONPYCACHEPREFIX": str(cache), "PYTHONDONTWRITEBYTECODE": ""}
    if is_new and has_spare_cores():
        # While the workers import torch itself, idle cores compile what they import next.
        later = [sympy, *(torch / part for part in ("fx", "_dynamo", "_functorch", "_inductor"))]
        subprocess.Popen(
            [sys.executable, "-m", "compileall", "-qq", "-j0", "-x", "/tests/", *later],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=without_secrets(os.environ) | environment,
        )
    return environment


def _folder(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None
