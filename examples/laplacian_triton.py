"""laplacian: the reference in laplacian.py as Triton kernels. Forward only.

It takes any sizes that obey these rules:
- u: float32, 3 dimensions, any strides.
- u.shape[1] must be at least 2.
- u.shape[2] must be at least 2.

Checked against PyTorch on 67 inputs on an NVIDIA H100 80GB HBM3, the example's sizes among
them.

Measured at the example's size on an NVIDIA H100 80GB HBM3, with torch 2.11.0+cu130 and Triton
3.6.0, from a cold L2 cache:
- eager: 1,323.9 us, 13% of copy bandwidth
- torch.compile: 199.8 us, 89% of copy bandwidth
- triton: 188.4 us, 95% of copy bandwidth
The file is 7.03x as fast as eager. The file is 1.06x as fast as torch.compile.

Compiled only, at the example's size: fits sm_80, sm_86, sm_89, sm_100, sm_120, gfx942,
gfx950.
"""

import math

import torch
import triton
import triton.language as tl
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling


@triton.jit
def laplacian_tiles(
    u_ptr, out_ptr,
    batches, rows, cols, u_stride0, u_stride1, u_stride2, out_batch_stride,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    """One program a tile, and VECTOR neighbours a thread. Reads u, writes out.

    - `batches` only sizes the launch.
    """
    tile = tl.program_id(0)
    across = (cols - 1) // BLOCK + 1
    down = (rows - 1) // ROWS + 1
    batch = (tile // across // down).to(tl.int64)
    row = (tile // across % down).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    col = (tile % across).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    col = tl.multiple_of(col, [1, VECTOR])
    inside = (row < rows) & (col < cols)
    u_here = u_ptr + batch * u_stride0 + (row + 1) * u_stride1 + (col + 1) * u_stride2
    north = tl.load(u_here - u_stride1, mask=inside)
    south = tl.load(u_here + u_stride1, mask=inside)

    # return north + south + west + east - 4 * centre
    summed = north + south
    west = tl.load(u_here - u_stride2, mask=inside)
    summed = summed + west
    east = tl.load(u_here + u_stride2, mask=inside)
    summed = summed + east
    centre = tl.load(u_here, mask=inside)
    scaled = centre * 4.0
    tl.store(out_ptr + batch * out_batch_stride + row * cols + col, summed - scaled, mask=inside)


def laplacian(u):
    check_tensor("u", u, torch.float32, 3)
    if u.shape[1] < 2:
        raise ValueError(f"u.shape[1] must be at least 2; got {u.shape[1]}")
    if u.shape[2] < 2:
        raise ValueError(f"u.shape[2] must be at least 2; got {u.shape[2]}")
    run = run_laplacian if is_plain(u) else traced_laplacian
    (out,) = run(u)
    return out


def get_inputs():
    return [torch.randn(4, 4096, 4096)]


def launch(kernel, plan, tensors, extents, ints=(), floats=(), dtypes=None):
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


def run_laplacian(u, launch=launch):
    u_dim0, u_dim1, u_dim2 = u.shape
    out = u.new_empty((u_dim0, u_dim1 - 2, u_dim2 - 2))
    launch(
        laplacian_tiles, plan_tiles,
        (u, out),
        (u_dim0, u_dim1 - 2, u_dim2 - 2),
        (*u.stride(), (u_dim1 - 2) * (u_dim2 - 2)),
    )  # fmt: skip
    return (out,)


# ---- Configurations, and a kernel's first launch ----


def covering(size, most):
    """The smallest block that covers `size`, up to `most`."""
    return max(1, min(triton.next_power_of_2(size), most))


def plan_tiles(width, batches, rows, cols, **tuned):
    block = covering(cols, 256)
    config = {"ROWS": covering(rows, 1024 // block), "BLOCK": block, "num_warps": 4}
    config |= {"VECTOR": 1 if cols % 16 else 16} | tuned
    return batches * triton.cdiv(rows, config["ROWS"]) * triton.cdiv(cols, config["BLOCK"]), config


# Configurations by kernel, GPU and size class. Anything else gets its plan's default. One for a
# model of GPU was measured; one for an architecture, such as "sm_89", was only compiled.
# The size class () stands for all others.
TUNED = {
    ("laplacian_tiles", "NVIDIA H100 80GB HBM3", (4, 4096, 4096, False)): {
        "ROWS": 4,
        "BLOCK": 256,
        "num_warps": 4,
        "VECTOR": 1,
    }
}


LAUNCHES = {}


# Calling a compiled kernel directly is not a public interface, so other versions do not.
DIRECT_LAUNCH = triton.__version__.startswith(("3.6.", "3.7.", "3.8."))


def first_launch(key, kernel, plan, tensors, extents, ints, floats):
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


def gpu_names(device):
    """The model, then the architecture."""
    if device.type != "cuda":
        return ()
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return gpu.name, gpu.gcnArchName.split(":")[0]
    return gpu.name, f"sm_{gpu.major}{gpu.minor}"


def size_class(extents):
    """Each extent, up to the next power of two; and whether the last one allows wide loads."""
    return (*map(triton.next_power_of_2, extents), extents[-1] % 16 == 0)


# ---- Checks, autograd and torch.compile ----


INTERPRETED = triton.knobs.runtime.interpret


def check_tensor(name, tensor, dtype, ndim, beside=None):
    if not isinstance(tensor, torch.Tensor) or tensor.dtype != dtype:
        found = getattr(tensor, "dtype", type(tensor).__name__)
        raise TypeError(f"{name} must be a tensor of {dtype}, not {found}")
    if tensor.ndim != ndim:
        raise ValueError(f"{name} must have rank {ndim}, not {tensor.ndim}")
    if beside is not None and tensor.device != beside.device:
        raise ValueError(f"{name} must be on {beside.device}, not {tensor.device}")
    if not (tensor.is_cuda or INTERPRETED or tensor.is_meta):
        raise ValueError(f"{name} must be on a GPU, or else set TRITON_INTERPRET=1")


NO_BACKWARD = "These kernels have no backward pass: tritonize wrote them without --backward."


PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_plain(*tensors):
    """Whether neither a tracer nor autograd needs to see this call."""
    if is_dynamo_compiling() or forward_ad._current_level >= 0:
        return False
    for x in tensors:
        if (
            type(x) not in PLAIN_TYPES
            or (x.requires_grad and torch.is_grad_enabled())
            or x.is_neg()
        ):
            return False
    return not torch._C._len_torch_dispatch_stack() or not is_traced(tensors)


def is_traced(args):
    return (
        torch.compiler.is_compiling()
        or torch.fx.experimental.proxy_tensor.get_proxy_mode() is not None
        or any(torch.is_tensor(x) and type(x) not in PLAIN_TYPES for x in args)
    )


class ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, run, detached, *args):
        results = run(*args)
        ctx.mark_non_differentiable(*[results[k] for k in detached])
        return tuple(results)

    @staticmethod
    def backward(ctx, *grads):
        raise RuntimeError(NO_BACKWARD)


def traceable(run, name, schema, written=(), detached=()):
    """`run` as an operator. It updates copies of the `written` arguments, and returns them last."""

    def functional(*args, **options):
        args = tuple(x.resolve_neg() if torch.is_tensor(x) else x for x in args)
        args = tuple(x.clone() if k in written else x for k, x in enumerate(args))
        return [*run(*args, **options), *(args[k] for k in written)]

    def refuse(*args):
        raise RuntimeError(NO_BACKWARD)

    def remember(ctx, inputs, output):
        ctx.wanted = [torch.is_tensor(x) and x.requires_grad and (x.shape, x.dtype) for x in inputs]
        ctx.mark_non_differentiable(*[output[k] for k in detached])

    def backward(ctx, grads):
        return tuple(refusal(grads, *wanted) if wanted else None for wanted in ctx.wanted)

    while hasattr(torch.ops.tritonize, name):  # this file may be imported twice
        name += "_again"
    define = torch.library.custom_op
    op = define(f"tritonize::{name}", functional, mutates_args=(), schema=schema)
    op.register_fake(lambda *args: functional(*args, launch=lambda *_: None))
    op.register_autograd(backward, setup_context=remember)
    # torch.compile traces the backward pass at once, so the error has to wait inside an operator.
    schema = "(Tensor[] grads, SymInt[] shape, ScalarType dtype) -> Tensor"
    refusal = define(f"tritonize::{name}_backward", refuse, mutates_args=(), schema=schema)
    refusal.register_fake(lambda grads, shape, dtype: grads[0].new_empty(shape, dtype=dtype))

    def call(*args):
        results = op(*args) if is_traced(args) else ForwardOnly.apply(functional, detached, *args)
        count = len(results) - len(written)
        for position, k in enumerate(written, count):
            with torch.set_grad_enabled(torch.is_grad_enabled() and position not in detached):
                args[k].copy_(results[position])
        return results[:count]

    return call


traced_laplacian = traceable(run_laplacian, "run_laplacian_af381378", "(Tensor u) -> Tensor[]")

# Written by tritonize 0.1.0, format 1, checksum 241553167f88043e
