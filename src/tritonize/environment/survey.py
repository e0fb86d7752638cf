"""All that `tritonize env` reports, found side by side."""

import os
import platform
import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

from packaging.requirements import Requirement

from tritonize.environment.compatibility import Stack, compatibility
from tritonize.environment.probes import probe
from tritonize.environment.toolchain import toolchain
from tritonize.environment.tools import try_tools
from tritonize.records.environment import Environment, Finding, Tool
from tritonize.version import __version__
from tritonize.worker.gpu import gpu_is_likely
from tritonize.worker.sandbox import NOT_INSTALLED, sandboxed

EXTRAS = {
    "bundle": (("cuda-bindings",), "load bundles"),
    "llm": (("anthropic", "openai"), "ask a language model through its SDK"),
    "ncu": (("ncu-report",), "read .ncu-rep files without ncu"),
    "ray": (("ray",), "run a suite on a cluster"),
}
"""For each extra: its packages, and what it lets one do."""


def survey() -> Environment:
    with ThreadPoolExecutor(7) as pool:
        names = ["driver", "torch", "triton", *["launch"] * gpu_is_likely()]
        probes = {name: pool.submit(probe, name) for name in names}
        building, tools = pool.submit(toolchain), pool.submit(try_tools)
        bubblewrap = pool.submit(_bubblewrap)
        facts = {name: future.result() for name, future in probes.items()}
        if "launch" not in facts:
            facts["launch"] = probe("launch") if facts["torch"].get("ran") else {}
    stack = Stack(**facts, pin=_pinned_triton(), hidden="CUDA_VISIBLE_DEVICES" in os.environ)
    return Environment(
        versions={
            "tritonize": __version__,
            "python": platform.python_version(),
            "system": f"{platform.system()} {platform.machine()}",
            "torch": stack.torch.get("version") or _installed("torch"),
            "triton": stack.triton.get("version") or _installed("triton"),
            "cuda_runtime": stack.torch.get("cuda"),
            "hip_runtime": stack.torch.get("hip"),
            "driver": stack.driver.get("version"),
            "driver_cuda": stack.driver_cuda,
        },
        gpus=stack.gpus,
        checks=[*compatibility(stack), *building.result()],
        tools=[*tools.result().values(), bubblewrap.result()],
        extras=[_extra(name) for name in EXTRAS],
    )


def _bubblewrap() -> Tool:
    sandbox, path = sandboxed(), shutil.which("bwrap")
    if sandbox.active:
        return Tool(name="bubblewrap", state="ok", detail="can confine a model's code", path=path)
    detail, advice = sandbox.obstacle, "allow user namespaces, or use a disposable container"
    if detail == NOT_INSTALLED:
        detail, advice = "not found", "install bubblewrap (Debian, Fedora and conda-forge have it)"
    advice = f"To confine the code of --llm, {advice}."
    return Tool(name="bubblewrap", state="gap", detail=detail, advice=advice, path=path)


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _pinned_triton() -> Requirement | None:
    """Builds for ROCm and nightly ones name it otherwise, as `pytorch-triton`."""
    texts = metadata.requires("torch") if _installed("torch") else None
    for needed in (Requirement(text) for text in texts or () if "triton" in text):
        if "triton" in needed.name and (not needed.marker or needed.marker.evaluate({"extra": ""})):
            return needed
    return None


def _extra(name: str) -> Finding:
    packages, purpose = EXTRAS[name]
    versions = {package: _installed(package) for package in packages}
    if missing := [package for package, version in versions.items() if not version]:
        advice = f"To {purpose}: pip install 'tritonize[{name}]'"
        return Finding(name=name, state="gap", detail=f"no {' or '.join(missing)}", advice=advice)
    return Finding(name=name, state="ok", detail=", ".join(f"{p} {v}" for p, v in versions.items()))
