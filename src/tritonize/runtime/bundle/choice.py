"""Pick the binaries for a GPU, by CUDA's rules of compatibility."""

from dataclasses import dataclass, field

from .errors import BundleError
from .manifest import Json


@dataclass(frozen=True)
class Abilities:
    name: str
    arch: int
    """Ten times the major version, plus the minor: 86, 90, 120."""
    shared_bytes: int
    """What one block may have, when it opts in."""
    driver: int
    """The CUDA version of the driver, as CUDA spells it: 12080 for 12.8."""


@dataclass(frozen=True)
class Choice:
    gpu: Abilities
    kind: str
    """ "cubin" or "ptx"."""
    target: str
    """As ptxas spells it: "sm_80", "sm_90a"."""
    variant: Json = field(repr=False, compare=False)

    def __str__(self) -> str:
        what = "cubin" if self.kind == "cubin" else "PTX, compiled by the driver,"
        return f"{self.target} {what} on {self.gpu.name} (sm_{self.gpu.arch})"


def choose(variants: list[Json], gpu: Abilities, ptx: bool) -> Choice:
    """The newest cubin that runs here, or else the newest PTX."""
    reasons = []
    for variant in sorted(variants, key=lambda each: (each["kind"] != "cubin", -_arch(each))):
        if ptx and variant["kind"] != "ptx":
            continue
        obstacle = _obstacle(variant, gpu)
        if obstacle is None:
            return Choice(gpu, variant["kind"], variant["target"], variant)
        kind = "PTX" if variant["kind"] == "ptx" else "cubin"
        reasons.append(f"the {variant['target']} {kind} {obstacle}")
    raise BundleError(
        f"No {'PTX' if ptx else 'binary'} in this bundle runs on {gpu.name} (sm_{gpu.arch}): "
        f"{'; '.join(reasons) or 'it has none'}. Build it again with a --target for this GPU."
    )


def _obstacle(variant: Json, gpu: Abilities) -> str | None:
    arch = _arch(variant)
    if not variant["target"][-1].isdigit():
        if arch != gpu.arch:
            return f"is for sm_{arch} only"
    elif arch > gpu.arch:
        return f"needs sm_{arch} or later"
    elif variant["kind"] == "cubin" and arch // 10 != gpu.arch // 10:
        return f"is for compute capability {arch // 10}.x only"
    shared = max((kernel["shared_bytes"] for kernel in variant["kernels"]), default=0)
    if shared > gpu.shared_bytes:
        return f"needs {shared:,} bytes of shared memory, and the GPU has {gpu.shared_bytes:,}"
    if variant["driver"] > gpu.driver:
        return f"needs a driver for CUDA {_cuda(variant['driver'])}, not {_cuda(gpu.driver)}"
    return None


def _arch(variant: Json) -> int:
    return int("".join(filter(str.isdigit, variant["target"])))


def _cuda(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
