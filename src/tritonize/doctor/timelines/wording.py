"""What a rule says: its figures as a person would write them, and advice that rules share."""

from dataclasses import dataclass

GRAPH_IT = (
    "Replay the step as a CUDA graph: `step = tritonize.graphed(fn_or_module, example_inputs)`; in "
    "CUDA C++, capture it once with cudaStreamBeginCapture. If shapes keep changing, use larger "
    "batches or fuse the small ops."
)
KEEP_ON_GPU = (
    "Keep values on the GPU: accumulate in a tensor (`total += loss.detach()`), choose with "
    "`torch.where` instead of `if`, and read the result once, after the loop or every few steps."
)
PREFETCH_PAGES = (
    "Call cudaMemPrefetchAsync on each managed buffer before the kernel that uses it, and back to "
    "the CPU before the host reads it; or initialise it on the GPU. Mark data that both sides only "
    "read with cudaMemAdviseSetReadMostly."
)
WARM_UP = (
    "Launch every kernel once before the part that matters, or set CUDA_MODULE_LOADING=EAGER to "
    "pay at start-up instead. Ship cubins for this GPU, so that the driver compiles no PTX, and "
    "load each module once. If Triton keeps compiling, a constexpr or an autotune key is changing."
)


@dataclass(frozen=True)
class Found:
    subject: str
    evidence: str
    advice: str
    saving_us: float | None
    location: str | None = None
    problem: str | None = None


def duration(us: float) -> str:
    value, unit = (us / 1e6, "s") if us >= 1e6 else (us / 1e3, "ms") if us >= 1e3 else (us, "us")
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def size(count: float) -> str:
    for scale, unit in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count:.0f} bytes"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
