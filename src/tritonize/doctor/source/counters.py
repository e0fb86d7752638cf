"""Add what a GPU can measure. Both functions run in workers."""

import os
import pickle
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tritonize.doctor.kernels.record import Kernel
from tritonize.doctor.readers import read_profile
from tritonize.doctor.recording.ncu import record_counters
from tritonize.doctor.source.study import Study
from tritonize.problem.spec import ProblemSpec


def gpu_at_hand() -> tuple[str, int, int] | None:
    """Its architecture, its SMs and the bytes of its L2."""
    import torch

    if not torch.cuda.is_available() or torch.version.hip:
        return None
    gpu = torch.cuda.get_device_properties(0)
    return f"sm_{gpu.major}{gpu.minor}", gpu.multi_processor_count, gpu.L2_cache_size


def measure(spec: ProblemSpec, studies: Sequence[Study]) -> list[Kernel | None]:
    """The counters of each launch. Raises TritonizeError, with advice, where ncu cannot run."""
    choices = {s.compiled.name: s.choice for s in reversed(studies) if s.choice is not None}
    names = list(dict.fromkeys(study.compiled.name for study in studies))
    with tempfile.TemporaryDirectory(prefix="tritonize-doctor-") as folder:
        request = Path(folder) / "request.pickle"
        request.write_bytes(pickle.dumps((spec, choices, {s.compiled.phase for s in studies})))
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
        command = [sys.executable, "-P", "-m", "tritonize.doctor.source.runner", str(request)]
        kernels = read_profile(record_counters(command, Path(folder), names)).kernels
    return [counters_of(study, kernels) for study in studies]


def counters_of(study: Study, kernels: Sequence[Kernel]) -> Kernel | None:
    """The last that fits, which comes after the warm-up."""
    compiled = study.compiled
    blocks = study.programs * int(compiled.config.get("num_ctas") or 1)
    wanted = compiled.name, blocks, compiled.threads
    return next((k for k in kernels[::-1] if (k.name, k.blocks, k.block_threads) == wanted), None)
