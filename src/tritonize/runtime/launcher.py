"""Launch a kernel with less overhead than `kernel[grid](...)`."""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton

# Configurations by kernel, GPU and size class. Anything else gets its plan's default. One for a
# model of GPU was measured; one for an architecture, such as "sm_89", was only compiled.
# The size class () stands for all others.
TUNED: dict[tuple, dict[str, int]] = {}

LAUNCHES: dict[tuple, tuple] = {}

# Calling a compiled kernel directly is not a public interface, so other versions do not.
DIRECT_LAUNCH = triton.__version__.startswith(("3.6.", "3.7.", "3.8."))


def launch(
    kernel: Any,
    plan: Callable,
    tensors: tuple,
    extents: tuple,
    ints: tuple = (),
    floats: tuple = (),
    dtypes: Any = None,
) -> None:
    """Run `kernel` on the current stream of its tensors' device. Give any `dtypes` that vary."""
    pointers = [tensor.data_ptr() for tensor in tensors]
    device = tensors[0].get_device()
    alignment = math.gcd(16, *pointers) == 16 or tuple(pointer % 16 for pointer in pointers)
    key = (kernel.fn, device, extents, ints, alignment, dtypes)
    known = LAUNCHES.get(key)
    if known is None or (known[0] and device != torch._C._cuda_getDevice()):
        first_launch(key, kernel, plan, tensors, extents, ints, floats)
        return
    _, run, programs, stream_of, handles, constants = known
    run(
        programs, 1, 1, stream_of(device), *handles, *pointers, *extents, *ints, *floats, *constants
    )


def can_relaunch(compiled: Any) -> bool:
    """Whether a launch gave a kernel that can be launched again without Triton's lookup."""
    return DIRECT_LAUNCH and hasattr(compiled, "packed_metadata")


def first_launch(
    key: tuple,
    kernel: Any,
    plan: Callable,
    tensors: tuple,
    extents: tuple,
    ints: tuple,
    floats: tuple,
) -> None:
    device = tensors[0].device
    on_gpu = device.type == "cuda"
    classes = (size_class(extents), ())
    entries = [(kernel.__name__, gpu, size) for size in classes for gpu in gpu_names(device)]
    tuned = next((TUNED[entry] for entry in entries if entry in TUNED), {})
    programs, config = plan(tensors[0].element_size(), *extents, **tuned)
    if programs == 0:
        return
    grid = (0 if device.type == "meta" else programs,)
    with torch.cuda.device(device.index if on_gpu else -1):
        compiled = kernel[grid](*tensors, *extents, *ints, *floats, **config)
    if on_gpu and DIRECT_LAUNCH and hasattr(compiled, "packed_metadata"):
        if len(LAUNCHES) >= 4096:
            LAUNCHES.clear()
        run, handles = compiled.run, [compiled.packed_metadata, None, None, None]
        if triton.__version__.startswith("3.6.") and not (
            torch.version.hip or run.profile_scratch_size
        ):
            run, handles = run.launch, [False, False, None, None, *handles]  # one wrapper fewer
        constants = [config[name] for name in kernel.arg_names if name in config]
        several_gpus, stream_of = torch.cuda.device_count() > 1, torch._C._cuda_getCurrentRawStream
        handles = [compiled.function, *handles]
        LAUNCHES[key] = (several_gpus, run, programs, stream_of, handles, constants)


def gpu_names(device: torch.device) -> tuple:
    """The model, then the architecture."""
    if device.type != "cuda":
        return ()
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return gpu.name, gpu.gcnArchName.split(":")[0]
    return gpu.name, f"sm_{gpu.major}{gpu.minor}"


def size_class(extents: tuple) -> tuple:
    """Each extent, up to the next power of two; and whether the last one allows wide loads."""
    return (*map(triton.next_power_of_2, extents), extents[-1] % 16 == 0)
