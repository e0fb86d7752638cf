"""Run the user's code on a chosen device, whichever device it names itself."""

import contextlib
import dis
import functools
import inspect
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FrameType, SimpleNamespace
from typing import Any

import numpy
import torch
from torch.overrides import TorchFunctionMode

from tritonize.problem.errors import is_user_file
from tritonize.problem.spec import Settings

Device = torch.device | str

# What code sees when it asks about a GPU that is not there.
_ABSENT_GPU = SimpleNamespace(
    name="NVIDIA H100 (absent)",
    major=9,
    minor=0,
    multi_processor_count=132,
    max_threads_per_multi_processor=2048,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
)
_ABSENT_STREAM = SimpleNamespace(cuda_stream=0, synchronize=lambda: None)


# What a tensor says of itself while a GPU is pretended.
_PRETENDED_ANSWERS: dict[object, object] = {
    torch.Tensor.device: torch.device("cuda", 0),
    torch.Tensor.is_meta: False,
    torch.Tensor.is_cpu: False,
    torch.Tensor.get_device: 0,
}
_pretences: list[object] = []


@contextlib.contextmanager
def pretended_gpu() -> Iterator[None]:
    """Every tensor tells foreign code that it is on a GPU. The caller answers for `torch.cuda`."""
    _pretences.append(None)
    try:
        with _Redirect(torch.device("cpu")):
            yield
    finally:
        _pretences.pop()


def is_foreign(frame: FrameType | None) -> bool:
    """Whether this is code to deceive. PyTorch and tritonize must know where a tensor is."""
    while frame and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    package, part, *_ = f"{frame and frame.f_globals.get('__name__')}.".split(".")
    return package not in ("torch", "tritonize") or (package, part) in _OUR_KERNELS


_OUR_KERNELS = (("tritonize", "ops"), ("tritonize", "runtime"))


class _Redirect(TorchFunctionMode):
    """Sends to `device` the tensors that code asks for on CUDA."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        # Building without storage must also cover code that says device="cpu".
        self.replaced = ("cuda", "cpu") if device.type == "meta" else ("cuda",)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.cuda:
            layout = kwargs.get("memory_format", torch.preserve_format)
            return args[0].to(self.device, memory_format=layout)
        if func is torch.Tensor.pin_memory:
            return args[0]
        if _pretences:
            is_getter = getattr(func, "__name__", "") == "__get__"
            asked = getattr(func, "__self__", None) if is_getter else func
            if asked in _PRETENDED_ANSWERS and is_foreign(inspect.currentframe()):
                return _PRETENDED_ANSWERS[asked]
            if func is torch.device:
                return func(*args, **kwargs)
        if getattr(func, "__self__", None) is torch.Tensor.is_cuda:
            return True  # so that `assert x.is_cuda` holds, as it will on the GPU
        if getattr(func, "__self__", None) is torch.Tensor.device and _asks_if_cuda():
            return torch.device("cuda")
        if func is torch.device:
            named = func(*args, **kwargs)
            return self.device if named.type == "cuda" and self.device.type == "cpu" else named
        if func is torch.Tensor.to and len(args) > 1:
            args = (args[0], self._moved(args[1]), *args[2:])
        if "device" in kwargs:
            kwargs["device"] = self._moved(kwargs["device"])
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        return func(*args, **kwargs)

    def _moved(self, value: object) -> object:
        named = isinstance(value, str | torch.device) and str(value).startswith(self.replaced)
        return self.device if named or type(value) is int else value


def _asks_if_cuda() -> bool:
    """Whether the user's code reads `x.device` only to compare its `type` with "cuda".

    Any other reader needs the true device, and `torch.device` cannot be subclassed to serve both.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name in ("_asks_if_cuda", "__torch_function__"):
        frame = frame.f_back
    return frame is not None and _compares_with_cuda(frame.f_code, frame.f_lasti)


@functools.lru_cache(4096)
def _compares_with_cuda(code: CodeType, offset: int) -> bool:
    if "cuda" not in code.co_consts or not is_user_file(code.co_filename):
        return False
    steps = [s for s in dis.get_instructions(code) if s.offset > offset]
    steps = [s for s in steps if s.opname != "EXTENDED_ARG"][:3]
    return [s.argval for s in steps[:2]] == ["type", "cuda"] and steps[2].opname == "COMPARE_OP"


@contextlib.contextmanager
def cuda_redirected(device: Device) -> Iterator[None]:
    """Let code that hard-codes CUDA run on the CPU or on meta tensors. It slows every call."""
    with _without_gpu(), _Redirect(torch.device(device)):
        yield


@contextlib.contextmanager
def _without_gpu() -> Iterator[None]:
    """Stand in for the `torch.cuda` functions that raise where there is no GPU."""
    if _pretences or torch.cuda.is_available():
        yield
        return
    answers = {
        "synchronize": None,
        "set_device": None,
        "current_device": 0,
        "current_stream": _ABSENT_STREAM,
        "default_stream": _ABSENT_STREAM,
        "get_device_name": _ABSENT_GPU.name,
        "get_device_capability": (_ABSENT_GPU.major, _ABSENT_GPU.minor),
        "get_device_properties": _ABSENT_GPU,
    }
    stand_ins: dict[str, Any] = {name: answering(answer) for name, answer in answers.items()}
    stand_ins["device"] = _AnyDevice
    originals = {name: getattr(torch.cuda, name) for name in stand_ins}
    vars(torch.cuda).update(stand_ins)
    try:
        yield
    finally:
        vars(torch.cuda).update(originals)


def answering(answer: object) -> Callable[..., object]:
    return lambda *args, **kwargs: answer


class _AnyDevice(contextlib.nullcontext[None]):
    def __init__(self, device: object) -> None:
        super().__init__()


@contextlib.contextmanager
def running(
    device: Device, settings: Settings, default_device: bool, timed: bool = False
) -> Iterator[None]:
    """The modes in which a reference or a candidate is called. `timed` redirects no CUDA call."""
    device = torch.device(device)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_tf32(settings.tf32))
        if settings.autocast and device.type != "meta":
            # Cached casts of parameters would outlive a call, and hide their cost and changes.
            dtype = getattr(torch, settings.autocast)
            stack.enter_context(torch.autocast(device.type, dtype, cache_enabled=False))
        if settings.autocast and _pretences:
            stack.enter_context(_claimed_autocast(getattr(torch, settings.autocast)))
        if default_device and device.type != "cpu":
            stack.enter_context(device)
        if not timed:
            stack.enter_context(
                _without_gpu() if device.type == "cuda" else cuda_redirected(device)
            )
        yield


@contextlib.contextmanager
def _claimed_autocast(dtype: torch.dtype) -> Iterator[None]:
    """`torch.autocast("cuda")` switches itself off where there is no GPU."""
    enabled, before = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", enabled)
        torch.set_autocast_dtype("cuda", before)


@contextlib.contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    """Set TF32 for matrix products. Convolutions keep PyTorch's default, which allows it."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    if (before == "tf32") == allowed:
        yield
        return
    # The older switch sets the newer one too. Inductor reads it, and raises if they disagree.
    matmul.allow_tf32 = allowed
    try:
        yield
    finally:
        matmul.allow_tf32 = not allowed
        matmul.fp32_precision = before


@contextlib.contextmanager
def building(device: Device, seed: int) -> Iterator[None]:
    """New tensors go to `device`, and every random generator is seeded, then put back."""
    device = torch.device(device)
    generators = [torch.default_generator]
    if device.type == "cuda":
        torch.cuda.init()
        index = torch.cuda.current_device() if device.index is None else device.index
        generators.append(torch.cuda.default_generators[index])
    with contextlib.ExitStack() as stack:
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        random.seed(seed)
        numpy.random.seed(seed % 2**32)
        if device.type != "cpu":
            stack.enter_context(device)
        if device.type != "cuda":
            stack.enter_context(cuda_redirected(device))
        yield
