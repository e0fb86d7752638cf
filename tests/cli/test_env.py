"""`tritonize env`, as a user runs it."""

import json
import os
import subprocess
import sys

import pytest

from tritonize.records.environment import Environment
from tritonize.report.environment import environment_report

NVML = """\
from types import SimpleNamespace
class NVMLError(Exception): pass
nvmlInit = lambda: None
nvmlSystemGetDriverVersion = lambda: "570.86.15"
nvmlSystemGetCudaDriverVersion = lambda: 12080
nvmlDeviceGetCount = lambda: 2
nvmlDeviceGetHandleByIndex = lambda index: index
nvmlDeviceGetName = lambda gpu: ["NVIDIA L4", "NVIDIA GB10"][gpu]
nvmlDeviceGetCudaComputeCapability = lambda gpu: [(8, 9), (12, 1)][gpu]
def nvmlDeviceGetMemoryInfo(gpu):
    if gpu:
        raise NVMLError
    return SimpleNamespace(total=24 << 30)
"""


def env(folder=None, **modules):
    """The command's JSON, with these modules in place of the installed ones."""
    for name, source in modules.items():
        (folder / f"{name}.py").write_text(source)
    path = os.pathsep.join(filter(None, [str(folder or ""), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-m", "tritonize", "env", "--json"],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": path, "SERVICE_TOKEN": "swordfish"},
    )
    assert done.returncode == 0, done.stderr
    assert "swordfish" not in done.stdout + done.stderr
    result = json.loads(done.stdout)
    found = {item["name"]: item for part in ("checks", "tools", "extras") for item in result[part]}
    assert all(bool(item["advice"]) == (item["state"] == "gap") for item in found.values())
    return result, found


def test_it_reports_when_torch_and_triton_crash(tmp_path):
    crash = "import os; os.kill(os.getpid(), 11)"
    leak = "import os; raise OSError(os.environ.get('SERVICE_TOKEN', 'no libtriton'))"
    result, found = env(tmp_path, torch=crash, triton=leak, pynvml=NVML)
    assert (result["schema"], result["versions"]["driver"]) == (1, "570.86.15")
    assert result["gpus"] == [
        {"name": "NVIDIA L4", "architecture": "sm_89", "memory_bytes": 24 << 30},
        {"name": "NVIDIA GB10", "architecture": "sm_121", "memory_bytes": None},
    ]
    assert "signal 11" in found["torch"]["detail"]
    assert "OSError: no libtriton" in found["triton"]["detail"]
    lines = [str(part) for part in environment_report(Environment(**result))]
    assert "GPU 0: NVIDIA L4, sm_89, 24 GiB" in lines
    assert f"- torch: {found['torch']['advice']}" in lines


def test_it_reports_without_torch_or_a_driver(tmp_path):
    missing = "raise ModuleNotFoundError(name='torch')"
    mismatch = "def nvmlInit(): raise type('NVMLError_LibRmVersionMismatch', (Exception,), {})"
    _, found = env(tmp_path, torch=missing, pynvml=mismatch)
    assert found["torch"]["detail"] == "not installed"
    assert "Reboot" in found["driver"]["advice"]
    assert (found["gpu"]["state"], found["torch-gpu"]["state"]) == ("gap", "skipped")


@pytest.mark.gpu
def test_on_a_gpu_kernels_run():
    result, found = env()
    assert result["gpus"]
    for name in ("driver", "torch-driver", "torch-gpu", "ptxas", "triton-gpu", "python-headers"):
        assert found[name]["state"] == "ok", found[name]
    assert found["lazy-loading"]["state"] != "skipped"
    for name in ("ncu-counters", "nsys", "compute-sanitizer"):
        assert "not tried" not in found[name]["detail"]
