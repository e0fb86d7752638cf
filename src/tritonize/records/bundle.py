"""What building a bundle gave."""

from pathlib import Path

from pydantic import BaseModel


class BundleSummary(BaseModel):
    folder: Path
    name: str
    """The function or class that the bundle replays."""
    shapes: int
    kernels: list[str]
    cubins: list[str]
    """The architectures that have machine code, such as "sm_80" and "sm_90a"."""
    ptx: list[str]
    """The architectures whose PTX any later GPU's driver can compile."""
    size_bytes: int
    passed_over: list[str] = []
    """The targets that are not NVIDIA's."""
    missing: dict[str, str] = {}
    """For each NVIDIA target that the file does not fit, why."""
    notes: list[str] = []

    @property
    def complete(self) -> bool:
        return not self.missing

    def __str__(self) -> str:
        kernels, shapes = _counted(len(self.kernels), "kernel"), _counted(self.shapes, "shape")
        ptx = f"PTX for {', '.join(self.ptx)} and later" if self.ptx else "no portable PTX"
        sentences = [
            f"Bundled {self.name} in {self.folder} ({self.size_bytes / 1024:,.0f} KiB): {kernels} "
            f"at {shapes}, with cubins for {', '.join(self.cubins)}, and {ptx}.",
            *(f"No cubin for {target}: {why}." for target, why in self.missing.items()),
        ]
        if self.passed_over:
            sentences.append(
                f"Passed over {', '.join(self.passed_over)}: bundles are for NVIDIA GPUs only."
            )
        return " ".join([*sentences, *self.notes])


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
