"""What the name of a kernel, a copy, a call or a range says about it."""

import re
from functools import lru_cache

FAULT = "Page fault"
MIGRATION = "Migration"
"""Of managed memory, on demand. A prefetch is an ordinary copy."""

# In each table the first match counts.
_WORK = {
    "fault": rf"^({FAULT}|{MIGRATION})\b",
    "pageable": r"^Memcpy .*Pageable",
    "upload": r"^Memcpy HtoD",
    "download": r"^Memcpy DtoH",
    "pointwise": r"^Memcpy DtoD",
    "copy": r"^Memcpy",
    "memset": r"^Memset",
    "communication": r"(?i)^(void )?([nr]ccl|msccl)|cross_device_reduce|_shot_all_reduce",
    "kernel": r"index_elementwise|distribution_|scatter_gather|elementwise_kernel_with_index",
}
_POINTWISE = re.compile(r"elementwise_kernel|native::reduce_kernel|softmax_warp_|cunn_SoftMax")
_CALLS = {
    "load": r"^(cu|cuda|hip)(ModuleLoad|LibraryLoad|Link(Add|Complete))"
    r"|(Module|Function) Loading|^JIT",
    "allocate": r"^(cuda|hip)(Malloc|Free|Host(Alloc|Malloc|Register))"
    r"|^cuMem(Alloc|Free|Create|Map|SetAccess|HostAlloc)",
    "sync": r"^(cu|cuda|hip)(Device|Stream|Event|Ctx|Thread)Synchronize",
    "copy": r"^(cu|cuda|hip)Memcpy",
    "graph": r"GraphLaunch",
    "launch": r"Launch(Cooperative)?Kernel",
    "prefetch": r"MemPrefetch",
}
_RANGES = {
    "step": r"^ProfilerStep",
    "optimizer": r"^Optimizer\.step",
    "loader": r"(?i)data[ _]?load|\b(load|next|get|fetch)[ _]?(data|batch)",
}
_FUNCTOR = re.compile(
    r"CUDAFunctor(?:OnSelf|OnOther)?_([a-z]+)|::([A-Z][a-z]+)(?:Functor|Ops|CUDAKernelImpl)"
    r"|::([a-z0-9_]{1,40}?)(?:_tensor_scalar)?_(?:kernel_cuda|kernel_impl|functor|kernel\()"
    r"|(softmax)"
)


def _first(table: dict[str, str], name: str) -> str:
    return next((kind for kind, pattern in table.items() if re.search(pattern, name)), "")


@lru_cache(1 << 16)
def work_kind(name: str) -> str:
    return _first(_WORK, name) or ("pointwise" if _POINTWISE.search(name) else "kernel")


@lru_cache(1 << 12)
def call_kind(name: str) -> str:
    return _first(_CALLS, name)


@lru_cache(1 << 12)
def range_kind(name: str) -> str:
    return _first(_RANGES, name)


@lru_cache(1 << 12)
def operation(kernel: str) -> str:
    """What one of PyTorch's elementwise kernels computes, for a trace that has no ops."""
    if "copy" in kernel or kernel.startswith("Memcpy"):
        return "copy"
    words = (word.lower() for groups in _FUNCTOR.findall(kernel) for word in groups if word)
    generic = ("gpu", "binary", "unary", "elementwise", "reduce")
    return next((word for word in words if not word.endswith(generic)), "elementwise")


def short(name: str) -> str:
    """Without a kernel's parameters and template arguments."""
    name = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    if not name.startswith("Memcpy"):
        name = re.split(r"[(<]", name)[0] or name
    return name[:80]


def copy_name(direction: str, source: str = "", target: str = "") -> str:
    return f"Memcpy {direction}" + (f" ({source} -> {target})" if source and target else "")
