"""monte_carlo_pi: the reference in monte_carlo_pi.py as Triton kernels. Forward only.

It takes any sizes that obey these rules:
- n must be at least 0.

Checked against PyTorch, statistically, on 15 inputs on an NVIDIA H100 80GB HBM3, the
example's sizes among them.

Measured at the example's size on an NVIDIA H100 80GB HBM3, with torch 2.11.0+cu130 and Triton
3.6.0, from a cold L2 cache:
- eager: 2,042.1 us
- torch.compile: 886.3 us
- triton: 193.2 us
The file is 11x as fast as eager. The file is 4.59x as fast as torch.compile.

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
def monte_carlo_pi_split_rows(
    seeds_ptr, partial_hits_ptr,
    splits, rows, cols,
    BLOCK: tl.constexpr, ALIGN: tl.constexpr, PEEL: tl.constexpr,
):  # fmt: skip
    """Programs take turns at each row's blocks. Reads seeds, writes partial_hits."""
    cols = cols // ALIGN * ALIGN  # unchanged, but now known to be a multiple
    split = tl.program_id(0) % splits
    row = tl.program_id(0).to(tl.int64) // splits
    first = row * cols
    blocks = (cols - 1) // BLOCK + 1
    x_seed = tl.load(seeds_ptr)
    y_seed = tl.load(seeds_ptr + 1)

    hits = tl.full([], 0, tl.int64)
    for ends in tl.static_range(1 + PEEL):
        for block in range(split, 1 if ends else blocks, splits):
            at, inside = row_block(first, cols, block, BLOCK, PEEL, ends)
            length = block_length(first, cols, block, BLOCK, PEEL, ends)
            start = block_start(first, block, BLOCK, PEEL)
            if not ends:
                at, inside = leg_order(start, length, BLOCK)
            x_bits = random_bits(x_seed, at) if ends else random_legs(x_seed, start, BLOCK)
            y_bits = random_bits(y_seed, at) if ends else random_legs(y_seed, start, BLOCK)

            # x = torch.rand(n, device="cuda")
            x = (x_bits >> 8).to(tl.float32) * 2.0 ** (-24)
            # y = torch.rand(n, device="cuda")
            y = (y_bits >> 8).to(tl.float32) * 2.0 ** (-24)
            # hits = (x * x + y * y <= 1).sum()
            hits += tl.sum(((x * x + y * y <= 1.0) & inside).to(tl.int32), axis=0)
    tl.store(partial_hits_ptr + split, hits)


@triton.jit
def monte_carlo_pi_rows(
    partial_hits_ptr, out_ptr, hits_ptr, rows, cols, n, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    """Holds the row in registers. Reads partial_hits, writes out and hits."""
    col = tl.arange(0, BLOCK).to(tl.int64)
    inside = col < cols
    partial_hits = tl.load(partial_hits_ptr + col, mask=inside)

    # hits = (x * x + y * y <= 1).sum()
    hits = tl.sum(tl.where(inside, partial_hits, 0), axis=0)
    # return 4 * hits / n, hits
    tl.store(out_ptr, (hits * 4).to(tl.float32) / n)
    tl.store(hits_ptr, hits)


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
def block_length(first, cols, block, BLOCK: tl.constexpr, PEEL: tl.constexpr, ENDS: tl.constexpr):
    """How many lanes of `row_block`'s mask are set."""
    end = (first + cols) // 64 * 64 if PEEL else first + cols
    left = tl.maximum(end - block_start(first, 0 if ENDS else block, BLOCK, PEEL), 0)
    return cols - left if ENDS else tl.minimum(left, BLOCK)


@triton.jit
def philox(seed, counter):
    """Philox4x32-10. `tl.randint4x` gives the same bits, from twice as many multiplications."""
    key0, key1 = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    a, b = counter.to(tl.uint32), (counter >> 32).to(tl.uint32)
    c, d = tl.zeros_like(a), tl.zeros_like(a)
    for _ in tl.static_range(10):
        p, q = a.to(tl.uint64) * 0xD2511F53, c.to(tl.uint64) * 0xCD9E8D57
        a, c = (q >> 32).to(tl.uint32) ^ b ^ key0, (p >> 32).to(tl.uint32) ^ d ^ key1
        b, d = q.to(tl.uint32), p.to(tl.uint32)
        key0, key1 = key0 + 0x9E3779B9, key1 + 0xBB67AE85
    return a, b, c, d


@triton.jit
def random_bits(seed, at):
    """32 bits for each position. Each Philox counter serves four neighbours."""
    a, b, c, d = philox(seed, at >> 2)
    return tl.where(at & 2 == 0, tl.where(at & 1 == 0, a, b), tl.where(at & 1 == 0, c, d))


@triton.jit
def leg_order(start, length, BLOCK: tl.constexpr):
    """A block's positions and mask: first every fourth, then those after them, and so on."""
    lane = tl.arange(0, BLOCK)
    lane = lane % (BLOCK // 4) * 4 + lane // (BLOCK // 4)
    return start + lane, lane < length.to(tl.int32)


@triton.jit
def random_legs(seed, start, BLOCK: tl.constexpr):
    """`random_bits` of the positions from `leg_order`. No value has to change threads."""
    a, b, c, d = philox(seed, start // 4 + tl.arange(0, BLOCK // 4))
    leg = tl.arange(0, 4)[:, None]
    bits = tl.where(leg < 2, tl.where(leg == 0, a, b), tl.where(leg == 2, c, d))
    return tl.reshape(bits, [BLOCK])


def monte_carlo_pi(n):
    if not isinstance(n, int):
        raise TypeError("n must be an int")
    if n < 0:
        raise ValueError(f"n must be at least 0; got {n}")
    seeds = torch.randint(2**62, (2,), device=default_device())
    run = run_monte_carlo_pi if is_plain(seeds) else traced_monte_carlo_pi
    out, hits = run(seeds, n)
    return out, hits


def get_inputs():
    return [100000000]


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


def run_monte_carlo_pi(seeds, n, launch=launch):
    splits = max(1, min(4096, n // 8192))
    partial_hits = seeds.new_empty((splits,))
    launch(monte_carlo_pi_split_rows, plan_split_rows, (seeds, partial_hits), (splits, 1, n))
    out = seeds.new_empty((), dtype=torch.float32)
    hits = seeds.new_empty(())
    launch(monte_carlo_pi_rows, plan_rows, (partial_hits, out, hits), (1, splits), (n,))
    return out, hits


# ---- Configurations, and a kernel's first launch ----


def covering(size, most):
    """The smallest block that covers `size`, up to `most`."""
    return max(1, min(triton.next_power_of_2(size), most))


def plan_rows(width, rows, cols, **tuned):
    block = covering(cols, 2**15)
    config = {"ROWS": covering(rows, 2048 // block), "num_warps": max(4, min(block // 1024, 16))}
    config |= tuned | {"BLOCK": block}
    return triton.cdiv(rows, config["ROWS"]), config


def row_alignment(cols):
    return {"ALIGN": math.gcd(cols, 16), "PEEL": cols % 4 != 0}


def plan_split_rows(width, splits, rows, cols, **tuned):
    return rows * splits, {"BLOCK": 2048, "num_warps": 4} | tuned | row_alignment(cols)


# Configurations by kernel, GPU and size class. Anything else gets its plan's default. One for a
# model of GPU was measured; one for an architecture, such as "sm_89", was only compiled.
# The size class () stands for all others.
TUNED = {
    ("monte_carlo_pi_split_rows", "NVIDIA H100 80GB HBM3", (4096, 1, 134217728, True)): {
        "BLOCK": 2048,
        "num_warps": 4,
    },
    ("monte_carlo_pi_rows", "NVIDIA H100 80GB HBM3", (1, 4096, True)): {
        "ROWS": 1,
        "num_warps": 16,
        "BLOCK": 4096,
    },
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


def default_device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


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


traced_monte_carlo_pi = traceable(
    run_monte_carlo_pi,
    "run_monte_carlo_pi_f3e4d7d2",
    "(Tensor seeds, SymInt n) -> Tensor[]",
    detached=(0, 1),
)

# Written by tritonize 0.1.0, format 1, checksum 20ec06c26a522173
