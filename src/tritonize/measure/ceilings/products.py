"""Matrix products as probes, each at the precision that its unit names."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tritonize.compat.torch_integers import int8_matmul

DTYPES = {
    "matmul fp64": torch.float64,
    "matmul fp32": torch.float32,
    "matmul tf32": torch.float32,
    "matmul fp16": torch.float16,
    "matmul bf16": torch.bfloat16,
    "matmul int8": torch.int8,
}


def product(unit: str, size: int, device: torch.device) -> Callable[[], object]:
    """A call that does 2 size^3 operations. Its data is random, since zeros draw less power."""
    dtype, generator = DTYPES[unit], torch.Generator(device)
    operands = torch.empty(2, size, size, dtype=dtype, device=device)
    left, right = operands[0], operands[1].T  # the layout that tensor cores take best
    if dtype == torch.int8:
        operands.random_(-127, 128, generator=generator)
        return lambda: int8_matmul(left, right)
    operands.uniform_(-1, 1, generator=generator)
    out = torch.empty_like(left)
    return lambda: torch.mm(left, right, out=out)


@contextlib.contextmanager
def precision(tf32: bool) -> Iterator[None]:
    """Let fp32 products use TF32 or not, and nothing else lose precision."""
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv]
    settings = [switch.fp32_precision for switch in switches]
    narrow_sums = backends.cuda.matmul.allow_fp16_accumulation
    try:
        overall = torch.get_float32_matmul_precision()
    except RuntimeError:  # the newer switches were set without this older one
        overall = "highest"
    try:
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        backends.mkldnn.conv.fp32_precision = "ieee"
        backends.cuda.matmul.allow_fp16_accumulation = False
        yield
    finally:
        backends.cuda.matmul.allow_fp16_accumulation = narrow_sums
        torch.set_float32_matmul_precision(overall)
        for switch, setting in zip(switches, settings, strict=True):
            switch.fp32_precision = "none"  # if it followed its backend's switch, it does so again
            if switch.fp32_precision != setting:
                switch.fp32_precision = setting
