"""Whether the driver, the GPU, torch and Triton fit together, from what the probes learned."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from packaging.requirements import Requirement
from packaging.version import Version

from tritonize.environment.probes import Facts
from tritonize.records.environment import Finding, Gpu

OLDEST = {"torch": "2.11", "triton": "3.6"}
_OLDEST_GPU = 80
_FIRST_DRIVER = {11: 450, 12: 525, 13: 580}  # by CUDA's major version
_GET_TORCH = "https://pytorch.org/get-started/locally/"


@dataclass(frozen=True)
class Stack:
    driver: Facts
    torch: Facts
    triton: Facts
    launch: Facts
    pin: Requirement | None = None
    """The Triton that torch's package asks for."""
    hidden: bool = False
    """Whether CUDA_VISIBLE_DEVICES is set."""

    @property
    def gpus(self) -> list[Gpu]:
        """Those that torch sees, or else those that the driver does."""
        return [Gpu(**gpu) for gpu in self.torch.get("gpus") or self.driver.get("gpus", [])]

    @property
    def capabilities(self) -> list[int]:
        names = {gpu.architecture or "" for gpu in self.gpus}
        return sorted(int(name[3:]) for name in names if name.startswith("sm_"))

    @property
    def driver_cuda(self) -> str | None:
        return self.driver.get("cuda") or self.driver.get("nvml_cuda")


Answer = tuple[Literal["ok", "gap", "skipped"], str, str | None]


def _ok(detail: str) -> Answer:
    return "ok", detail, None


def _gap(detail: str, advice: str) -> Answer:
    return "gap", detail, advice


def _needs(what: str) -> Answer:
    return "skipped", f"needs {what}", None


def _driver(stack: Stack) -> Answer:
    error = stack.driver.get("error", "")
    if version := stack.driver.get("version"):
        return _ok(f"{version}, for CUDA up to {stack.driver_cuda}")
    if stack.torch.get("gpus"):
        return _ok("torch reaches the GPU, though NVML does not answer")
    if "VersionMismatch" in error:
        return _gap(
            "the driver's library and its kernel module differ in version",
            "Reboot, or reload the nvidia module: the driver was updated while it was loaded.",
        )
    return _gap(
        "no NVIDIA driver" if "LibraryNotFound" in error else f"NVML does not answer: {error}",
        "If there is a GPU, install its driver, or start the container with --gpus all.",
    )


def _gpu(stack: Stack) -> Answer:
    if not stack.gpus:
        return _gap(
            "none found",
            "Kernels are still generated, checked and compiled; tune and time them on a GPU.",
        )
    if old := [number for number in stack.capabilities if number < _OLDEST_GPU]:
        return _gap(
            f"sm_{old[0]} is older than Triton supports",
            f"Use a GPU of sm_{_OLDEST_GPU} (Ampere) or later.",
        )
    return _ok(", ".join(dict.fromkeys(gpu.name for gpu in stack.gpus)))


def _package(name: str, facts: Facts) -> Answer:
    wanted = f"'{name}>={OLDEST[name]}'"
    if facts.get("missing"):
        return _gap("not installed", f"Install it: pip install {wanted}")
    if "version" not in facts:
        return _gap(
            f"cannot be imported: {facts.get('error')}",
            f"See the whole error with python -c 'import {name}', and install it again.",
        )
    if _release(facts["version"]) < _release(OLDEST[name]):
        return _gap(f"{facts['version']} is too old", f"Upgrade it: pip install {wanted}")
    return _ok(facts["version"])


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _newer_driver(cuda: str) -> str:
    first = _FIRST_DRIVER.get(_release(cuda)[0])
    return f"Update the driver to {f'{first} or later' if first else f'one for CUDA {cuda}'}"


def _torch_and_driver(stack: Stack) -> Answer:
    """Within a major version of CUDA, compiled code runs on an older driver too."""
    cuda, most = stack.torch.get("cuda"), stack.driver_cuda
    if "version" not in stack.torch or not stack.gpus:
        return _needs("torch and a GPU")
    if not (cuda or stack.torch.get("hip")):
        return _gap("this torch is built for the CPU only", f"Install a CUDA build: {_GET_TORCH}")
    if not (cuda and most):
        return _needs("an NVIDIA driver")
    if _release(cuda)[0] > _release(most)[0]:
        return _gap(
            f"torch is built for CUDA {cuda}, and the driver goes up to {most}",
            f"{_newer_driver(cuda)}, or install a torch for CUDA {_release(most)[0]}.",
        )
    older = ", by minor-version compatibility" * (_release(cuda) > _release(most))
    return _ok(f"CUDA {cuda} runs on a driver for {most}{older}")


def _serves(code: str, capability: int) -> bool:
    """A cubin serves later GPUs of its major version, and plain PTX all later ones."""
    built = re.fullmatch(r"(sm|compute)_(\d+)([af]?)", code)
    if not built or int(built[2]) > capability:
        return False
    if built[3] == "a":
        return int(built[2]) == capability
    return (built[1] == "compute" and not built[3]) or int(built[2]) // 10 == capability // 10


def _torch_and_gpu(stack: Stack) -> Answer:
    torch, built = stack.torch, stack.torch.get("architectures", [])
    if not stack.gpus or not (torch.get("cuda") or torch.get("hip")):
        return _needs("a GPU, and a torch that is built for one")
    lacking = [n for n in stack.capabilities if not any(_serves(code, n) for code in built)]
    if built and lacking:
        return _gap(
            f"torch has no code for sm_{lacking[0]}, only for {' '.join(built)}",
            f"Install a build that has: {_GET_TORCH}",
        )
    if not torch.get("ran"):
        hidden = stack.hidden and not torch.get("gpus")
        return _gap(
            f"torch cannot use the GPU: {torch.get('error', 'a sum came out wrong')}",
            "Unset CUDA_VISIBLE_DEVICES, or name a GPU that exists."
            if hidden
            else "Mend any gap above; then see whether nvidia-smi shows the GPU free and healthy.",
        )
    return _ok(f"a kernel ran; built for {' '.join(built)}")


def _torch_and_triton(stack: Stack) -> Answer:
    if not ("version" in stack.torch and "version" in stack.triton):
        return _needs("both")
    if stack.pin is None:
        return "skipped", "this torch asks for no particular Triton", None
    wanted, found = f"{stack.pin.name}{stack.pin.specifier}", stack.triton["version"]
    # Nightly pins end in a commit, which triton.__version__ leaves out.
    pinned = {Version(s.version).base_version for s in stack.pin.specifier if "+" in s.version}
    if found in pinned or stack.pin.specifier.contains(found, prereleases=True):
        return _ok(f"torch asks for {wanted}")
    return _gap(
        f"torch asks for {wanted}, not {found}",
        f"torch.compile may fail until you run: pip install '{wanted}'",
    )


def _ptxas(stack: Stack) -> Answer:
    """Triton loads cubins, so the driver need not know the PTX version, only the major one."""
    if "version" not in stack.triton:
        return _needs("Triton")
    most, versions = stack.driver_cuda, []
    for capability in stack.capabilities or [_OLDEST_GPU]:
        name = "ptxas_blackwell" if capability >= 100 else "ptxas"
        target, ptxas = f"sm_{capability}{'a' * (capability >= 90)}", stack.triton.get(name)
        choose = f"set TRITON_{name.upper()}_PATH to a ptxas"
        if not ptxas:
            return _gap("Triton's ptxas does not run", f"Install Triton again, or {choose}.")
        version = ptxas["version"]
        if ptxas["targets"] and target not in ptxas["targets"]:
            return _gap(
                f"ptxas {version} does not know {target}", f"Upgrade Triton, or {choose} that does."
            )
        if most and _release(version)[0] > _release(most)[0]:
            return _gap(
                f"ptxas {version} writes code that a driver for CUDA {most} cannot load",
                f"{_newer_driver(version)}, or {choose} of CUDA {_release(most)[0]}.",
            )
        versions.append(f"{version}, for {target}" if stack.capabilities else version)
    return _ok("; ".join(versions))


def _triton_and_gpu(stack: Stack) -> Answer:
    if not (stack.torch.get("ran") and "version" in stack.triton and stack.launch):
        return _needs("Triton, and a GPU that torch can use")
    if stack.launch.get("ran"):
        return _ok("a kernel compiled and ran")
    error = stack.launch.get("error", "its result is wrong")
    advice = "Mend the other gaps first; then see whether TRITON_CACHE_DIR is writable."
    if "libcuda" in error:
        advice = "Run ldconfig, or set TRITON_LIBCUDA_PATH to the folder that holds libcuda.so.1."
    return _gap(f"a kernel failed: {error}", advice)


def _lazy_loading(stack: Stack) -> Answer:
    if "lazy" not in stack.torch:
        return _needs("an NVIDIA GPU that torch can use")
    if stack.torch["lazy"]:
        return _ok("on, so a kernel's first launch includes loading it")
    return _gap(
        "off, so every process loads all of torch's kernels",
        "Set CUDA_MODULE_LOADING=LAZY, to start sooner and take less GPU memory.",
    )


_CHECKS: dict[str, Callable[[Stack], Answer]] = {
    "driver": _driver,
    "gpu": _gpu,
    "torch": lambda stack: _package("torch", stack.torch),
    "triton": lambda stack: _package("triton", stack.triton),
    "torch-driver": _torch_and_driver,
    "torch-gpu": _torch_and_gpu,
    "torch-triton": _torch_and_triton,
    "ptxas": _ptxas,
    "triton-gpu": _triton_and_gpu,
    "lazy-loading": _lazy_loading,
}


def compatibility(stack: Stack) -> list[Finding]:
    answers = {name: check(stack) for name, check in _CHECKS.items()}
    return [
        Finding(name=name, state=state, detail=detail, advice=advice)
        for name, (state, detail, advice) in answers.items()
    ]
