"""Make code that asks about its GPU hear the answers of another."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

from tritonize.compat.torch_cuda import without_device_calls
from tritonize.compat.triton_jit import pretended_driver
from tritonize.problem.devices import answering, is_foreign, pretended_gpu
from tritonize.targets import Target


@contextlib.contextmanager
def pretending(target: Target) -> Iterator[None]:
    """`torch.cuda`, `torch.version`, Triton's driver and every tensor answer as on `target`.

    A tensor that is asked for on CUDA goes to the CPU, or to the device of an inner
    `Problem.running`, yet says that it is on `cuda:0`. PyTorch and tritonize themselves hear the
    truth. Nothing can be launched, so record or intercept the launches. It changes the whole
    process: use it in a worker, and import the user's file inside it.
    """
    properties = _triton_properties(target)
    with contextlib.ExitStack() as stack:
        for name, stand_in in _cuda_functions(target).items():
            stack.enter_context(mock.patch.object(torch.cuda, name, stand_in))
        for owner, stand_ins in _other_functions().items():
            stack.enter_context(mock.patch.multiple(owner, **stand_ins))
        stack.enter_context(mock.patch.object(torch, "Generator", _host_generator(torch.Generator)))
        stack.enter_context(without_device_calls(_Idle))
        stack.enter_context(_versions(target))
        stack.enter_context(
            pretended_driver(target.backend, target.arch, target.warp_size, properties)
        )
        stack.enter_context(pretended_gpu())
        yield


class _Idle(contextlib.nullcontext[None]):
    """A stream, an event or a device guard of a GPU on which nothing runs."""

    cuda_stream = 0

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()

    def _nothing(self, *args: object, **kwargs: object) -> "_Idle":
        return self

    synchronize = record = wait = wait_stream = wait_event = record_event = _nothing


def _cuda_functions(target: Target) -> dict[str, Any]:
    memory = target.card.memory_gib << 30
    answers = {
        "synchronize": None,
        "set_device": None,
        "empty_cache": None,
        "reset_peak_memory_stats": None,
        "current_device": 0,
        "current_stream": _Idle(),
        "default_stream": _Idle(),
        "is_current_stream_capturing": False,
        "is_bf16_supported": True,
        "mem_get_info": (memory, memory),
        "get_device_name": target.card.name,
        "get_device_capability": target.capability,
        "get_device_properties": _torch_properties(target),
    }
    return {
        **{name: answering(answer) for name, answer in answers.items()},
        **dict.fromkeys(("device", "device_of", "stream"), _Idle),
        # PyTorch would go on to start CUDA if it were told these.
        "is_available": _for_foreign_code(lambda: True, torch.cuda.is_available),
        "device_count": _for_foreign_code(lambda: 1, torch.cuda.device_count),
        "Stream": _class_for_foreign_code(torch.cuda.Stream),
        "Event": _class_for_foreign_code(torch.cuda.Event),
    }


def _other_functions() -> dict[ModuleType, dict[str, Any]]:
    """What launchers use beside `torch.cuda` itself, and that raises where there is no GPU."""
    generic = {
        "is_available": True,
        "device_count": 1,
        "current_accelerator": torch.device("cuda"),
        "current_device_index": 0,
        "set_device_index": None,
        "current_stream": _Idle(),
        "device_index": _Idle(),
        "synchronize": None,
    }
    marks = ("range_push", "range_pop", "range_start", "range_end", "mark")
    return {
        torch.cuda.nvtx: {name: answering(0) for name in marks},
        torch.accelerator: {
            name: _for_foreign_code(answering(answer), getattr(torch.accelerator, name))
            for name, answer in generic.items()
        },
    }


def _host_generator(true: type) -> type:
    """Gives a CPU's generator whatever the device, and stays a class for `isinstance`."""

    class OnHost(type):
        def __call__(cls, device: object = None) -> object:
            return true()

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, true)

        def __getattr__(cls, name: str) -> Any:
            return getattr(true, name)

    return OnHost(true.__name__, (), {})


def _for_foreign_code(pretended: Callable[..., Any], true: Callable[..., Any]) -> Any:
    def answer(*args: object, **kwargs: object) -> object:
        return (pretended if is_foreign(sys._getframe(1)) else true)(*args, **kwargs)

    return answer


def _class_for_foreign_code(true: type) -> type:
    """Still a subclass, since parts of PyTorch check that when they are imported."""
    new = _for_foreign_code(_Idle, lambda cls, *args, **kwargs: true(*args, **kwargs))
    return type(true.__name__, (true,), {"__new__": new})


@contextlib.contextmanager
def _versions(target: Target) -> Iterator[None]:
    def version(name: str, pretended: str | None) -> property:
        return property(_for_foreign_code(answering(pretended), lambda module: vars(module)[name]))

    on_amd = target.backend == "hip"
    versions = {
        "hip": version("hip", "7.0.0" if on_amd else None),
        "cuda": version("cuda", None if on_amd else vars(torch.version)["cuda"] or "13.0"),
    }
    before = type(torch.version)
    torch.version.__class__ = type("Versions", (ModuleType,), versions)
    try:
        yield
    finally:
        torch.version.__class__ = before


def _architecture(target: Target) -> str:
    return f"{target.name}:sramecc+:xnack-" if target.backend == "hip" else target.card.name


def _torch_properties(target: Target) -> SimpleNamespace:
    major, minor = target.capability
    default_shared = target.shared_per_block if target.backend == "hip" else 48 << 10
    return SimpleNamespace(
        name=target.card.name,
        gcnArchName=_architecture(target),
        major=major,
        minor=minor,
        is_integrated=0,
        is_multi_gpu_board=0,
        multi_processor_count=target.card.sms,
        max_threads_per_block=target.threads_per_block,
        max_threads_per_multi_processor=target.warps_per_sm * target.warp_size,
        regs_per_multiprocessor=target.registers_per_sm,
        shared_memory_per_block=default_shared,
        shared_memory_per_block_optin=target.shared_per_block,
        shared_memory_per_multiprocessor=target.shared_per_sm,
        warp_size=target.warp_size,
        total_memory=target.card.memory_gib << 30,
        L2_cache_size=target.card.l2_mib << 20,
    )


def _triton_properties(target: Target) -> dict[str, Any]:
    properties: dict[str, Any] = {
        "max_shared_mem": target.shared_per_block,
        "max_num_regs": 65_536,
        "multiprocessor_count": target.card.sms,
        "warpSize": target.warp_size,
        # Performance models divide by these three. They are an H100's.
        "sm_clock_rate": 1_980_000,
        "mem_clock_rate": 2_619_000,
        "mem_bus_width": 5120,
    }
    if target.backend == "hip":
        threads = target.warps_per_sm * target.warp_size
        properties |= {"arch": _architecture(target), "max_threads_per_sm": threads}
    return properties
