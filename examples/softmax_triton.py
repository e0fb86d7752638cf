"""softmax: the reference in softmax.py as Triton kernels. Forward only.

It takes any sizes that obey these rules:
- x: bfloat16, 2 dimensions, any strides.
- x.shape[1] must be at least 1.
- Autocast must be off.

Checked against PyTorch on 62 inputs on an NVIDIA H100 80GB HBM3, the example's sizes among
them.

Measured at the example's size on an NVIDIA H100 80GB HBM3, with torch 2.11.0+cu130 and Triton
3.6.0, from a cold L2 cache:
- eager: 1,202.4 us, 15% of copy bandwidth
- torch.compile: 204.0 us, 87% of copy bandwidth
- triton: 179.3 us, 99% of copy bandwidth
The file is 6.70x as fast as eager. The file is 1.14x as fast as torch.compile.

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
def softmax_rows(
    x_ptr, out_ptr, rows, cols, x_stride0, x_stride1, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    """Holds ROWS whole rows in registers. Reads x, writes out."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.arange(0, BLOCK).to(tl.int64)[None, :]
    in_cols = col < cols
    inside = (row < rows) & in_cols
    x = tl.load(x_ptr + row * x_stride0 + col * x_stride1, mask=inside).to(tl.float32)

    # shifted = x - x.max(dim=1, keepdim=True)[0]
    peak = tl.reduce(tl.where(in_cols, x, -float("inf")), 1, nan_maximum, keep_dims=True)
    shifted = x - peak
    # weights = shifted.exp()
    weights = tl.exp(shifted)
    # return weights / weights.sum(dim=1, keepdim=True)
    total = tl.sum(tl.where(in_cols, weights, 0.0), axis=1, keep_dims=True)
    scale = 1.0 / total
    tl.store(out_ptr + row * cols + col, weights * scale, mask=inside)


@triton.jit
def softmax_long_rows(
    x_ptr, out_ptr,
    rows, cols, x_stride0, x_stride1, CONTIGUOUS: tl.constexpr,
    BLOCK: tl.constexpr, ALIGN: tl.constexpr, PEEL: tl.constexpr,
):  # fmt: skip
    """One program a row, in 2 passes. Reads x, writes out.

    - `rows` only sizes the launch.
    """
    cols = cols // ALIGN * ALIGN  # unchanged, but now known to be a multiple
    row = tl.program_id(0).to(tl.int64)
    first = row * cols
    blocks = (cols - 1) // BLOCK + 1

    peak = tl.full([], -float("inf"), tl.float32)
    total = tl.full([], 0.0, tl.float32)
    for ends in tl.static_range(1 + PEEL):
        for block in range(1 if ends else blocks):
            at, inside = row_block(first, cols, block, BLOCK, PEEL, ends)
            col = at - first
            x_at = at if CONTIGUOUS else row * x_stride0 + col * x_stride1
            x = tl.load(x_ptr + x_at, mask=inside, eviction_policy="evict_last").to(tl.float32)

            # shifted = x - x.max(dim=1, keepdim=True)[0]
            peak, total = add_exponentials(peak, total, tl.where(inside, x, -float("inf")))
    total = tl.where(peak == -float("inf"), float("nan"), total)

    # return weights / weights.sum(dim=1, keepdim=True)
    scale = 1.0 / total

    for ends in tl.static_range(1 + PEEL):
        for block in range(1 if ends else blocks):
            block = blocks - 1 - block
            at, inside = row_block(first, cols, block, BLOCK, PEEL, ends)
            col = at - first
            x_at = at if CONTIGUOUS else row * x_stride0 + col * x_stride1
            x = tl.load(x_ptr + x_at, mask=inside, eviction_policy="evict_first").to(tl.float32)

            # shifted = x - x.max(dim=1, keepdim=True)[0]
            shifted = x - peak
            # weights = shifted.exp()
            weights = tl.exp(shifted)
            # return weights / weights.sum(dim=1, keepdim=True)
            tl.store(out_ptr + at, weights * scale, mask=inside, eviction_policy="evict_first")


@triton.jit
def nan_maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def block_start(first, block, BLOCK: tl.constexpr, PEEL: tl.constexpr):
    return ((first + 63) // 64 * 64 if PEEL else first) + tl.cast(block, tl.int64) * BLOCK


@triton.jit
def row_block(first, cols, block, BLOCK: tl.constexpr, PEEL: tl.constexpr, ENDS: tl.constexpr):
    """The positions and mask of one block of the row that starts at position `first`.

    Wide loads need aligned addresses. With PEEL, the blocks cover only the aligned middle of the
    row, and one call with ENDS covers the few elements before and after it.
    """
    end = first + cols
    if ENDS:
        lane = tl.arange(0, 128)
        middle = tl.minimum((first + 63) // 64 * 64, end)
        at = tl.where(lane < 64, first + lane, tl.maximum(end // 64 * 64, middle) + lane - 64)
        inside = at < tl.where(lane < 64, middle, end)
    else:
        lane = tl.arange(0, BLOCK)
        start = block_start(first, block, BLOCK, PEEL)
        left = tl.minimum(end - start, BLOCK).to(tl.int32)
        at = start + lane
        inside = lane < (left // 64 * 64 if PEEL else left)
    return at, inside


@triton.jit
def add_exponentials(peak, total, x):
    """Take block `x` into a running maximum, and a running sum of `exp(x - maximum)`."""
    new_peak = nan_maximum(peak, tl.reduce(x, 0, nan_maximum))
    shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
    # exp2 is quicker, since it drops the results below 1e-38, which this sum would lose anyway.
    terms = tl.exp2((x - shift) * 1.4426950408889634)
    return new_peak, total * tl.exp(peak - shift) + tl.sum(terms, 0)


def softmax(x):
    check_tensor("x", x, torch.bfloat16, 2)
    if x.shape[1] < 1:
        raise ValueError(f"x.shape[1] must be at least 1; got {x.shape[1]}")
    check_autocast(x.device, None)
    run = run_softmax if is_plain(x) else traced_softmax
    (out,) = run(x)
    return out


def get_inputs():
    return [torch.randn(16384, 8192, dtype=torch.bfloat16)]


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


def run_softmax(x, launch=launch):
    x_dim0, x_dim1 = x.shape
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    if fits_registers(x_dim1, 16384):
        launch(softmax_rows, plan_rows, (x, out), (x_dim0, x_dim1), x.stride())
    else:
        launch(
            softmax_long_rows, plan_long_rows,
            (x, out),
            (x_dim0, x_dim1),
            (*x.stride(), x.is_contiguous()),
        )  # fmt: skip
    return (out,)


# ---- Configurations, and a kernel's first launch ----


def covering(size, most):
    """The smallest block that covers `size`, up to `most`."""
    return max(1, min(triton.next_power_of_2(size), most))


def fits_registers(cols, most):
    """Whether to hold a whole row at once. A long one must fill its block, in wide loads."""
    block = 4096 if cols <= 4096 else 8192 if cols <= 8192 else 16384
    return cols <= 2048 or (0.7 * block < cols <= block <= most and cols % 16 == 0)


def plan_rows(width, rows, cols, **tuned):
    block = covering(cols, 2**15)
    config = {"ROWS": covering(rows, 2048 // block), "num_warps": max(4, min(block // 1024, 16))}
    config |= tuned | {"BLOCK": block}
    return triton.cdiv(rows, config["ROWS"]), config


def row_alignment(cols):
    return {"ALIGN": math.gcd(cols, 16), "PEEL": cols % 4 != 0}


def plan_long_rows(width, rows, cols, **tuned):
    # Longer rows get larger blocks, so that fewer are in flight and L2 holds them between passes.
    block = 2048 if cols < 6144 else 4096 if cols < 2**14 else 16384 if cols < 2**16 else 32768
    warps = min(block // 1024, 16 if torch.version.hip else 32)
    return rows, {"BLOCK": block, "num_warps": warps} | tuned | row_alignment(cols)


# Configurations by kernel, GPU and size class. Anything else gets its plan's default. One for a
# model of GPU was measured; one for an architecture, such as "sm_89", was only compiled.
# The size class () stands for all others.
TUNED = {
    ("softmax_rows", "NVIDIA H100 80GB HBM3", (16384, 8192, True)): {
        "ROWS": 1,
        "num_warps": 8,
        "BLOCK": 8192,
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


def check_autocast(device, dtype):
    if device.type != "meta":
        enabled = torch.is_autocast_enabled(device.type)
        if (torch.get_autocast_dtype(device.type) if enabled else None) != dtype:
            raise ValueError(f"autocast must be {dtype or 'off'}, as when this file was generated")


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


traced_softmax = traceable(run_softmax, "run_softmax_89b4b44c", "(Tensor x) -> Tensor[]")

# Written by tritonize 0.1.0, format 1, checksum de0c4e72ae3b58cc
