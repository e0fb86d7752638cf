"""What a rule says, and advice that rules share."""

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
