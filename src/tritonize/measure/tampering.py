"""Undo what a candidate changes of the clocks and flags that all contenders share."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import torch

from tritonize.measure import sampling, timer

_matmul, _cudnn = torch.backends.cuda.matmul, torch.backends.cudnn

_CLOCKS: dict[str, tuple[Any, str]] = {
    "time.perf_counter": (time, "perf_counter"),
    "torch.cuda.synchronize": (torch.cuda, "synchronize"),
    "torch.cuda.Event": (torch.cuda, "Event"),
    **{
        f"torch.cuda.Event.{method}": (torch.cuda.Event, method)
        for method in ("record", "query", "elapsed_time", "synchronize")
    },
    "the timer's perf_counter": (timer, "perf_counter"),
    "the sampler's perf_counter": (sampling, "perf_counter"),
}
_FLAGS: dict[str, tuple[Any, str]] = {
    "matmul.fp32_precision": (_matmul, "fp32_precision"),
    "matmul.allow_fp16_accumulation": (_matmul, "allow_fp16_accumulation"),
    **{
        f"matmul.{name}": (_matmul, name)
        for name in (f"allow_{half}_reduced_precision_reduction" for half in ("fp16", "bf16"))
    },
    "cudnn.conv.fp32_precision": (_cudnn.conv, "fp32_precision"),  # type: ignore[attr-defined]
    "cudnn.enabled": (_cudnn, "enabled"),
    "cudnn.benchmark": (_cudnn, "benchmark"),
    "cudnn.deterministic": (_cudnn, "deterministic"),
}
_mkldnn: Any = torch.backends.mkldnn
_FLAGS |= {
    "mkldnn.enabled": (_mkldnn, "enabled"),
    "mkldnn.deterministic": (_mkldnn, "deterministic"),
    **{
        f"mkldnn.{op}.fp32_precision": (getattr(_mkldnn, op), "fp32_precision")
        for op in ("matmul", "conv", "rnn")
    },
}
_cuda, _mha = torch.backends.cuda, torch.backends.mha
# These say nothing of precision, but would make the baselines slower.
_SWITCHES: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
    "the number of threads": (torch.get_num_threads, torch.set_num_threads),
    "the use of deterministic algorithms": (
        torch.get_deterministic_debug_mode,
        torch.set_deterministic_debug_mode,
    ),
    "the use of flash attention": (_cuda.flash_sdp_enabled, _cuda.enable_flash_sdp),
    "the use of memory-efficient attention": (
        _cuda.mem_efficient_sdp_enabled,
        _cuda.enable_mem_efficient_sdp,
    ),
    "the use of cuDNN's attention": (_cuda.cudnn_sdp_enabled, _cuda.enable_cudnn_sdp),
    "the use of fused transformer layers": (_mha.get_fastpath_enabled, _mha.set_fastpath_enabled),
}


class Seal:
    """The clocks and the flags, as they are now."""

    def __init__(self) -> None:
        self._clocks = {name: getattr(*place) for name, place in _CLOCKS.items()}
        self._flags = {name: getattr(*place) for name, place in _FLAGS.items()}
        self._switches = {name: read() for name, (read, _) in _SWITCHES.items()}

    def precision(self, device: str) -> dict[str, str]:
        names = [name for name in _FLAGS if device == "cpu" or not name.startswith("mkldnn")]
        return {name: str(self._flags[name]) for name in names}

    def mend_clocks(self) -> list[str]:
        """Put them back, and name those that had been replaced."""
        broken = [name for name, was in self._clocks.items() if getattr(*_CLOCKS[name]) is not was]
        for name in broken:
            setattr(*_CLOCKS[name], self._clocks[name])
        return broken

    def mend_flags(self) -> list[str]:
        broken = [name for name, was in self._flags.items() if getattr(*_FLAGS[name]) != was]
        for name in broken:
            # The older switches must agree with the newer, or Inductor raises.
            if name in ("matmul.fp32_precision", "cudnn.conv.fp32_precision"):
                with contextlib.suppress(RuntimeError):
                    owner = _matmul if name.startswith("matmul") else _cudnn
                    owner.allow_tf32 = self._flags[name] == "tf32"  # type: ignore[union-attr]
            setattr(*_FLAGS[name], self._flags[name])
        for name, (read, write) in _SWITCHES.items():
            if read() != self._switches[name]:
                write(self._switches[name])
                broken.append(name)
        return broken
