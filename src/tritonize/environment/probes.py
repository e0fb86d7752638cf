"""Ask the driver, torch and Triton about themselves, each in a process that may crash or hang."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tritonize.environment import bare_kernel
from tritonize.environment.commands import one_line, run
from tritonize.worker.bytecode import bytecode_environment

Facts = dict[str, Any]
"""What a probe learned. If it did not get to its end, "error" says why."""

SECONDS = 120.0
_MARK = "tritonize fact: "


def probe(name: str, seconds: float = SECONDS) -> Facts:
    env = {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "0"}
    command = (sys.executable, "-P", "-u", "-m", __name__, name)
    ran = run(*command, seconds=seconds, env=bytecode_environment() | env)
    facts: Facts = {}
    for line in ran.output.splitlines():
        with contextlib.suppress(ValueError):
            facts |= json.loads(line.partition(_MARK)[2])
    if not facts.pop("done", False):
        facts.setdefault("error", ran.failure or "it ended the process")
    return facts


def _driver() -> Iterator[Facts]:
    # A forward-compatibility package makes this newer than what NVML reports.
    with contextlib.suppress(OSError):
        yield {"cuda": _cuda_version(bare_kernel.ask("cuDriverGetVersion"))}
    import pynvml

    pynvml.nvmlInit()
    yield {"version": pynvml.nvmlSystemGetDriverVersion()}
    yield {"nvml_cuda": _cuda_version(pynvml.nvmlSystemGetCudaDriverVersion())}
    gpus = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        gpus.append(
            {"name": pynvml.nvmlDeviceGetName(handle), "architecture": f"sm_{major}{minor}"}
        )
        with contextlib.suppress(pynvml.NVMLError):  # MIG and unified memory do not tell.
            gpus[-1]["memory_bytes"] = pynvml.nvmlDeviceGetMemoryInfo(handle).total
        yield {"gpus": gpus}


def _cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def _torch() -> Iterator[Facts]:
    import torch

    yield {"version": str(torch.__version__), "cuda": torch.version.cuda, "hip": torch.version.hip}
    if not (torch.version.cuda or torch.version.hip):
        return
    torch.cuda.init()  # Unlike is_available(), it says why not.
    gpus = []
    for gpu in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
        kind = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
        gpus.append({"name": gpu.name, "architecture": kind, "memory_bytes": gpu.total_memory})
    yield {"gpus": gpus, "architectures": torch.cuda.get_arch_list()}
    yield {"ran": (torch.ones(1, device="cuda") + 1).item() == 2}
    if torch.version.cuda:
        yield {"lazy": bare_kernel.ask("cuModuleGetLoadingMode") == 2}  # CU_MODULE_LAZY_LOADING


def _triton() -> Iterator[Facts]:
    import triton

    yield {"version": triton.__version__}
    for name in ("ptxas", "ptxas_blackwell"):
        with contextlib.suppress(RuntimeError, AttributeError, OSError):
            tool = getattr(triton.knobs.nvidia, name)
            targets = run(tool.path, "--help", seconds=10).output.split("'")
            known = sorted({word for word in targets if word.startswith("sm_")})
            yield {name: {"version": tool.version, "targets": known}}


def _launch() -> Iterator[Facts]:
    from tritonize.environment.triton_kernel import runs

    yield {"ran": runs("cuda")}


# Each tells what it knows as soon as it does, so a crash loses only what would have come later.
_PROBES: dict[str, Callable[[], Iterator[Facts]]] = {
    "driver": _driver,
    "torch": _torch,
    "triton": _triton,
    "launch": _launch,
}


def _main(name: str) -> None:
    def tell(facts: Facts) -> None:
        print(f"\n{_MARK}{json.dumps(facts)}")

    try:
        for facts in _PROBES[name]():
            tell(facts)
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == name
        tell({"error": one_line(f"{type(error).__name__}: {error}"), "missing": missing})
    tell({"done": True})


if __name__ == "__main__":
    _main(sys.argv[1])
