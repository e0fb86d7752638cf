"""Step between `kernel[grid](...)` and the GPU: see launches, and compile them for any target."""

import contextlib
import dataclasses
import hashlib
import importlib
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
import triton.language as tl
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime import autotuner, driver, interpreter, jit
from triton.runtime.cache import get_cache_key, triton_key

Listener = Callable[[Any, Any, tuple, dict[str, Any]], None]
"""Takes a kernel, its grid, and the positional and keyword arguments of a launch."""

_STUB_LOCKS: dict[str, threading.Lock] = {}


def interpreting() -> bool:
    """Whether Triton was imported with TRITON_INTERPRET=1. Such a process cannot compile."""
    return isinstance(tl.standard.sum, interpreter.InterpretedFunction)


@contextlib.contextmanager
def intercepted(listener: Listener, run: bool) -> Iterator[None]:
    """Tell `listener` of each `kernel[grid](...)`, which then runs only if `run` is set."""

    def replacement(original: Callable) -> Callable:
        def launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            if not warmup:
                listener(kernel, grid, args, kwargs)
            return original(kernel, *args, grid=grid, warmup=warmup, **kwargs) if run else None

        return launch

    with contextlib.ExitStack() as stack:
        for kind in (jit.JITFunction, interpreter.InterpretedFunction):
            stack.enter_context(mock.patch.object(kind, "run", replacement(kind.run)))
        if not run:
            stack.enter_context(mock.patch.object(autotuner.Autotuner, "run", _every_config))
        yield


def _every_config(tuner: Any, *args: Any, **kwargs: Any) -> None:
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    for config in tuner.prune_configs(kwargs):
        tuner.best_config = config
        if config.pre_hook is not None:
            config.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()})
        tuner.fn.run(*args, **kwargs, **config.all_kwargs())
    tuner.nargs = None


@dataclasses.dataclass(frozen=True)
class _AbsentDriver:
    """As much of a driver as specialising a launch needs."""

    target: Any

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> Any:
        # Kernels keep one cache for each device, so each target passes for a device of its own.
        return self.target

    def get_current_stream(self, device: Any) -> None:
        return None


class _AskedDriver(_AbsentDriver):
    """Answers what launchers ask about their GPU, as an H100 would."""

    utils = SimpleNamespace(
        get_device_properties=lambda device: {
            "max_shared_mem": 232_448,
            "max_num_regs": 65_536,
            "multiprocessor_count": 132,
            "warpSize": 32,
        }
    )

    def get_current_device(self) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda")  # Redirected, like any other mention of CUDA.


@dataclasses.dataclass(frozen=True)
class _PretendedDriver(_AskedDriver):
    """Answers as a chosen GPU would."""

    utils: Any = None

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", 0)

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_device_capability(self, device: object = None) -> tuple[int, int]:
        return torch.cuda.get_device_capability()

    def set_current_device(self, device: object) -> None:
        pass


def pretended_driver(
    backend: str, arch: int | str, warp_size: int, properties: dict[str, Any]
) -> contextlib.AbstractContextManager:
    """Let code ask Triton's driver about this GPU, whichever is present."""
    utils = SimpleNamespace(get_device_properties=lambda device: dict(properties))
    pretended = _PretendedDriver(GPUTarget(backend, arch, warp_size), utils)
    return mock.patch.object(driver, "_active", pretended)


def stand_in_driver() -> contextlib.AbstractContextManager:
    """Where there is no GPU, let code ask Triton's driver about one."""
    if torch.cuda.is_available() or isinstance(driver._active, _PretendedDriver):
        return contextlib.nullcontext()
    return mock.patch.object(driver, "_active", _AskedDriver(GPUTarget("cuda", 90, 32)))


def targeting(backend: str, arch: int | str, warp_size: int) -> contextlib.AbstractContextManager:
    """Make Triton believe in this GPU, whichever is present."""
    return mock.patch.object(driver, "_active", _AbsentDriver(GPUTarget(backend, arch, warp_size)))


def is_kernel(value: object) -> bool:
    """Whether this is a `@triton.jit` function, perhaps under `autotune` or `heuristics`."""
    return isinstance(value, jit.KernelInterface)


@dataclasses.dataclass(frozen=True)
class Specialization:
    """One compilation. Launches that would share a binary have equal specialisations."""

    key: tuple[int, str]
    source: Any = dataclasses.field(compare=False)
    target: Any = dataclasses.field(compare=False)
    options: dict[str, Any] = dataclasses.field(compare=False)

    def compile(self) -> Any:
        """The `CompiledKernel`, which is also left in the disk cache. Threads may call this."""
        return triton.compile(self.source, target=self.target, options=self.options)

    def digest(self) -> str:
        """Names the binary in any process: it covers the source, the options and the compiler."""
        backend = make_backend(self.target)
        options = backend.parse_options(dict(self.options))
        key = get_cache_key(self.source, backend, options, get_cache_invalidating_env_vars())
        return hashlib.sha256(key.encode()).hexdigest()


def specialize(kernel: Any, arguments: dict[str, Any], args: tuple = ()) -> Specialization | None:
    """What launching `kernel` on the active driver would compile; None if it has launched so."""
    found = []

    def capture(
        key: str, signature: Any, device: Any, constants: Any, options: Any, attrs: Any, warmup: Any
    ) -> None:
        source = kernel.ASTSource(kernel, signature, constants, attrs)
        source.hash()  # Hashing walks the kernel's callees under locks: better done on one thread.
        target = driver.active.get_current_target()
        found.append(Specialization((id(kernel), key), source, target, options.__dict__))

    # The real launch path does the specialising, so the two cannot differ.
    with mock.patch.object(kernel, "_do_compile", capture):
        kernel.run(*args, grid=None, warmup=True, **arguments)
    return found[0] if found else None


def warm_up_compiler() -> None:
    """Do what a first compilation would, so that processes forked from this one need not."""
    triton_key()
    for arch in (90, 100):  # Each has a ptxas of its own, which is asked for its version.
        make_backend(GPUTarget("cuda", arch, 32)).hash()
    for module in ("compiler.code_generator", "language.extra.cuda", "language.extra.hip"):
        importlib.import_module(f"triton.{module}")


def build_launcher(compiled: Any) -> None:
    """Fill the disk cache with the C stub that Triton 3.6 builds for each kernel signature."""
    # One thread runs the C compiler, and the others then find its result.
    with _STUB_LOCKS.setdefault(str(list(compiled.src.signature.values())), threading.Lock()):
        driver.active.launcher_cls(compiled.src, compiled.metadata)


def nvidia_tool(name: str) -> str:
    """The path of the `cuobjdump` or `nvdisasm` that comes with Triton."""
    return getattr(triton.knobs.nvidia, name).path
