"""How a contest is run. Nothing here imports torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tritonize.errors import InputError
from tritonize.records.measurement import AUTOTUNED
from tritonize.records.timing import COMPILED, EAGER


@dataclass(frozen=True)
class BenchOptions:
    device: str = "cuda"
    check: bool = True
    compile: bool = True
    max_autotune: bool = False
    seed: int = 0
    seconds: float = 3.0
    """The most time that sampling takes. It ends sooner once every interval is tight."""
    timeout: float = 60.0
    """Seconds for one call of a candidate, compilation included."""
    checking: Mapping[str, Any] = field(default_factory=dict)
    """More options for the checker."""
    brief: bool = False
    """For our own files, where many wait for the device: calls that are long get few samples."""

    def __post_init__(self) -> None:
        if self.device not in ("cuda", "cpu"):
            raise InputError(
                f"The device is cuda or cpu, not {self.device!r}. "
                "Choose among several GPUs with CUDA_VISIBLE_DEVICES."
            )
        if not (0 < self.seconds <= 3600 and 0 < self.timeout <= 86_400):
            raise InputError("Sampling takes above 0 and up to 3,600 s, and a call up to a day.")

    @property
    def baselines(self) -> list[str]:
        return [EAGER, *[COMPILED] * self.compile, *[AUTOTUNED] * self.max_autotune]
