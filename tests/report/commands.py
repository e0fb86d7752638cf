"""Run the command line on stored results."""

import subprocess
import sys

import pytest

from tritonize.cli import main

_WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["triton"] = None
from tritonize.cli import main
main()
"""


def without_torch(*args, cwd):
    """In a process where importing torch or Triton fails."""
    command = [sys.executable, "-c", _WITHOUT_TORCH, *args]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


def exit_status(*args, cwd):
    """In this process, which is quicker."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stopped:
        patch.chdir(cwd)
        patch.setattr(sys, "argv", ["tritonize", *args])
        main()
    return stopped.value.code
