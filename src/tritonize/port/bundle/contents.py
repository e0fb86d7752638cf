"""What a worker hands back for one target. Nothing here imports torch."""

from dataclasses import dataclass

from tritonize.runtime.bundle.manifest import Json


@dataclass(frozen=True)
class Variant:
    """The kernels of one target in one form."""

    kind: str
    """ "cubin" or "ptx"."""
    target: str
    """As ptxas spells it: "sm_80", "sm_90a"."""
    driver: int
    """The oldest driver that loads them, as CUDA spells its versions."""
    images: list[bytes]
    """One for each kernel."""


@dataclass(frozen=True)
class Built:
    name: str
    parameters: list[str]
    calls: list[Json]
    """For each shape, what the call takes. That includes all of a module's state, used or not."""
    used: set[str]
    """The tensors of `calls` that some program touches."""
    programs: list[Json]
    kernels: list[Json]
    variants: list[Variant]
    autotuned: list[str]
    versions: dict[str, str]
