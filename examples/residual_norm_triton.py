"""ModelNew: the reference in residual_norm.py as Triton kernels. Forward and backward.

It takes any sizes that obey these rules:
- x: bfloat16, 2 dimensions, any strides.
- residual: bfloat16, 2 dimensions, any strides.
- self.bias: bfloat16, 1 dimension, any strides.
- self.weight: bfloat16, 1 dimension, any strides.
- self.bias.shape[0] must be x.shape[1].
- residual.shape[1] must be x.shape[1].
- residual.shape[0] must be x.shape[0].
- self.weight.shape[0] must be x.shape[1].
- Gradients reach x, residual, self.bias, self.weight.
- Any other gradient, and a second derivative, raises.

Checked against PyTorch on 112 inputs, with gradients, on an NVIDIA H100 80GB HBM3, the
example's sizes among them.

Measured at the example's size on an NVIDIA H100 80GB HBM3, with torch 2.11.0+cu130 and Triton
3.6.0, from a cold L2 cache, both passes:
- eager: 5,118.0 us, 7% of copy bandwidth
- torch.compile: 682.2 us, 52% of copy bandwidth
- triton: 473.8 us, 75% of copy bandwidth
The file is 11x as fast as eager. The file is 1.55x as fast as torch.compile in wall time.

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
def forward_rows(
    x_ptr, bias_ptr, residual_ptr, weight_ptr, out_ptr, scale_ptr, total_out_ptr,
    rows, cols, x_stride0, x_stride1, bias_stride0, residual_stride0, residual_stride1,
    weight_stride0,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Holds ROWS whole rows in registers. Reads x, bias, residual and weight, writes out, scale
    and total_out.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.arange(0, BLOCK).to(tl.int64)[None, :]
    in_cols = col < cols
    inside = (row < rows) & in_cols
    x = tl.load(x_ptr + row * x_stride0 + col * x_stride1, mask=inside).to(tl.float32)
    bias = tl.load(bias_ptr + col * bias_stride0, mask=in_cols).to(tl.float32)
    residual = tl.load(residual_ptr + row * residual_stride0 + col * residual_stride1, mask=inside)
    residual = residual.to(tl.float32)
    weight = tl.load(weight_ptr + col * weight_stride0, mask=in_cols).to(tl.float32)

    # total = x.float() + self.bias + residual
    total = x + bias + residual
    # scale = torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6)
    squares = tl.sum(tl.where(in_cols, total * total, 0.0), axis=1, keep_dims=True)
    scale = tl.rsqrt(squares / cols + 1e-06)
    # return (total * scale * self.weight).to(x.dtype), total.to(x.dtype)
    tl.store(out_ptr + row * cols + col, total * scale * weight, mask=inside)
    tl.store(scale_ptr + row, scale, mask=row < rows)
    tl.store(total_out_ptr + row * cols + col, total, mask=inside)


@triton.jit
def forward_long_rows(
    x_ptr, bias_ptr, residual_ptr, weight_ptr, out_ptr, scale_ptr, total_out_ptr,
    rows, cols, x_stride0, x_stride1, bias_stride0, residual_stride0, residual_stride1,
    weight_stride0, CONTIGUOUS: tl.constexpr,
    BLOCK: tl.constexpr, ALIGN: tl.constexpr, PEEL: tl.constexpr,
):  # fmt: skip
    """One program a row, in 2 passes. Reads x, bias, residual and weight, writes out, scale and
    total_out.

    - `rows` only sizes the launch.
    """
    cols = cols // ALIGN * ALIGN  # unchanged, but now known to be a multiple
    row = tl.program_id(0).to(tl.int64)
    first = row * cols
    blocks = (cols - 1) // BLOCK + 1

    squares = tl.full([], 0.0, tl.float32)
    for ends in tl.static_range(1 + PEEL):
        for block in range(1 if ends else blocks):
            at, inside = row_block(first, cols, block, BLOCK, PEEL, ends)
            col = at - first
            x_at = at if CONTIGUOUS else row * x_stride0 + col * x_stride1
            x = tl.load(x_ptr + x_at, mask=inside, eviction_policy="evict_last").to(tl.float32)
            bias = tl.load(bias_ptr + col * bias_stride0, mask=inside).to(tl.float32)
            residual_at = at if CONTIGUOUS else row * residual_stride0 + col * residual_stride1
            residual = tl.load(
                residual_ptr + residual_at, mask=inside, eviction_policy="evict_last"
            ).to(tl.float32)

            # total = x.float() + self.bias + residual
            total = x + bias + residual
            # scale = torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6)
            squares += tl.sum(tl.where(inside, total * total, 0.0), axis=0)

    # scale = torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6)
    scale = tl.rsqrt(squares / cols + 1e-06)

    for ends in tl.static_range(1 + PEEL):
        for block in range(1 if ends else blocks):
            block = blocks - 1 - block
            at, inside = row_block(first, cols, block, BLOCK, PEEL, ends)
            col = at - first
            x_at = at if CONTIGUOUS else row * x_stride0 + col * x_stride1
            x = tl.load(x_ptr + x_at, mask=inside, eviction_policy="evict_first").to(tl.float32)
            bias = tl.load(bias_ptr + col * bias_stride0, mask=inside).to(tl.float32)
            residual_at = at if CONTIGUOUS else row * residual_stride0 + col * residual_stride1
            residual = tl.load(
                residual_ptr + residual_at, mask=inside, eviction_policy="evict_first"
            ).to(tl.float32)
            weight = tl.load(weight_ptr + col * weight_stride0, mask=inside).to(tl.float32)

            # total = x.float() + self.bias + residual
            total = x + bias + residual
            # return (total * scale * self.weight).to(x.dtype), total.to(x.dtype)
            tl.store(
                out_ptr + at, total * scale * weight, mask=inside, eviction_policy="evict_first"
            )
            tl.store(total_out_ptr + at, total, mask=inside, eviction_policy="evict_first")
    tl.store(scale_ptr + row, scale)


@triton.jit
def backward_sweep(
    grad_total_out_ptr, grad_out_ptr, weight_ptr, scale_ptr, x_ptr, bias_ptr, residual_ptr,
    grad_residual_ptr, grad_x_ptr, partial_grad_weight_ptr, partial_grad_bias_ptr,
    shares, rows, cols, weight_stride0, bias_stride0, grad_total_out_stride0,
    grad_total_out_stride1, grad_out_stride0, grad_out_stride1, scale_stride0, x_stride0, x_stride1,
    residual_stride0, residual_stride1,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Programs take turns at ROWS whole rows, and each sums down the columns of its own. Reads
    grad_total_out, grad_out, weight, scale, x, bias and residual, writes grad_residual,
    grad_x, partial_grad_weight and partial_grad_bias.
    """
    share = tl.program_id(0).to(tl.int64)
    # As a whole tile, what is loaded once is dealt out to the threads as the rows are.
    col = tl.arange(0, BLOCK).to(tl.int64)[None, :].broadcast_to(ROWS, BLOCK)
    in_cols = col < cols
    weight = tl.load(weight_ptr + col * weight_stride0, mask=in_cols).to(tl.float32)
    bias = tl.load(bias_ptr + col * bias_stride0, mask=in_cols).to(tl.float32)
    partial_grad_weight = tl.zeros([ROWS, BLOCK], tl.float32)
    partial_grad_bias = tl.zeros([ROWS, BLOCK], tl.float32)

    # The next rows load while these are worked on, as far as 64 KiB of shared memory allow.
    stages: tl.constexpr = min(STAGES, 1 + 8192 // (ROWS * BLOCK))
    for block in tl.range(share, tl.cdiv(rows, ROWS), shares, num_stages=stages):
        row = tl.cast(block, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        inside = (row < rows) & in_cols
        grad_total_out = tl.load(
            grad_total_out_ptr + row * grad_total_out_stride0 + col * grad_total_out_stride1,
            mask=inside,
        ).to(tl.float32)
        grad_out = tl.load(
            grad_out_ptr + row * grad_out_stride0 + col * grad_out_stride1, mask=inside
        ).to(tl.float32)
        scale = tl.load(scale_ptr + row * scale_stride0, mask=row < rows)
        x = tl.load(x_ptr + row * x_stride0 + col * x_stride1, mask=inside).to(tl.float32)
        residual = tl.load(
            residual_ptr + row * residual_stride0 + col * residual_stride1, mask=inside
        ).to(tl.float32)

        # total = x.float() + self.bias + residual
        total = x + bias + residual
        # Gradient of: return (total * scale * self.weight).to(x.dtype), total.to(x.dtype)
        scaled = grad_out * weight
        grad_scale = tl.sum(tl.where(in_cols, scaled * total, 0.0), axis=1, keep_dims=True)
        # Gradient of: scale = torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6)
        ratio = grad_scale * -0.5 * (scale * scale * scale) / cols
        grad_total = grad_total_out + scaled * scale + ratio * (total * 2.0)
        # Gradient of: return (total * scale * self.weight).to(x.dtype), total.to(x.dtype)
        partial_grad_weight += tl.where(inside, grad_out * (total * scale), 0)
        # Gradient of: total = x.float() + self.bias + residual
        partial_grad_bias += tl.where(inside, grad_total, 0)
        tl.store(grad_residual_ptr + row * cols + col, grad_total, mask=inside)
        tl.store(grad_x_ptr + row * cols + col, grad_total, mask=inside)
    col = tl.arange(0, BLOCK).to(tl.int64)[None, :]
    tl.store(
        partial_grad_weight_ptr + share * cols + col,
        tl.sum(partial_grad_weight, axis=0, keep_dims=True),
        mask=col < cols,
    )
    tl.store(
        partial_grad_bias_ptr + share * cols + col,
        tl.sum(partial_grad_bias, axis=0, keep_dims=True),
        mask=col < cols,
    )


@triton.jit
def backward_long_sweep(
    grad_total_out_ptr, grad_out_ptr, weight_ptr, scale_ptr, x_ptr, bias_ptr, residual_ptr,
    partial_grad_weight_ptr, partial_grad_bias_ptr, grad_residual_ptr, grad_x_ptr,
    shares, rows, cols, grad_out_stride0, grad_out_stride1, weight_stride0, x_stride0, x_stride1,
    bias_stride0, residual_stride0, residual_stride1, scale_stride0, grad_total_out_stride0,
    grad_total_out_stride1, CONTIGUOUS: tl.constexpr,
    BLOCK: tl.constexpr, ALIGN: tl.constexpr, PEEL: tl.constexpr,
):  # fmt: skip
    """Programs take turns at the rows, each in 2 passes. Reads grad_total_out, grad_out, weight,
    scale, x, bias, residual, partial_grad_weight and partial_grad_bias, writes
    partial_grad_weight, partial_grad_bias, grad_residual and grad_x.
    """
    cols = cols // ALIGN * ALIGN  # unchanged, but now known to be a multiple
    share = tl.program_id(0).to(tl.int64)
    for turn in range(share, rows, shares):
        row = tl.cast(turn, tl.int64)
        first = row * cols
        blocks = (cols - 1) // BLOCK + 1

        grad_scale = tl.full([], 0.0, tl.float32)
        for ends in tl.static_range(1 + PEEL):
            for block in range(1 if ends else blocks):
                at, inside = row_block(first, cols, block, BLOCK, PEEL, ends)
                col = at - first
                grad_out_at = at if CONTIGUOUS else row * grad_out_stride0 + col * grad_out_stride1
                grad_out = tl.load(grad_out_ptr + grad_out_at, mask=inside).to(tl.float32)
                weight = tl.load(weight_ptr + col * weight_stride0, mask=inside).to(tl.float32)
                x_at = at if CONTIGUOUS else row * x_stride0 + col * x_stride1
                x = tl.load(x_ptr + x_at, mask=inside).to(tl.float32)
                bias = tl.load(bias_ptr + col * bias_stride0, mask=inside).to(tl.float32)
                residual_at = at if CONTIGUOUS else row * residual_stride0 + col * residual_stride1
                residual = tl.load(residual_ptr + residual_at, mask=inside).to(tl.float32)

                # total = x.float() + self.bias + residual
                total = x + bias + residual
                # Gradient of: return (total * scale * self.weight).to(x.dtype), total.to(x.dtype)
                scaled = grad_out * weight
                grad_scale += tl.sum(tl.where(inside, scaled * total, 0.0), axis=0)
        scale = tl.load(scale_ptr + row * scale_stride0)
        has_stored_sums = row >= shares

        # Gradient of: scale = torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6)
        ratio = grad_scale * -0.5 * (scale * scale * scale) / cols

        for ends in tl.static_range(1 + PEEL):
            for block in range(1 if ends else blocks):
                block = blocks - 1 - block
                at, inside = row_block(first, cols, block, BLOCK, PEEL, ends)
                col = at - first
                grad_total_out_at = (
                    at
                    if CONTIGUOUS
                    else row * grad_total_out_stride0 + col * grad_total_out_stride1
                )
                grad_total_out = tl.load(grad_total_out_ptr + grad_total_out_at, mask=inside)
                grad_total_out = grad_total_out.to(tl.float32)
                grad_out_at = at if CONTIGUOUS else row * grad_out_stride0 + col * grad_out_stride1
                grad_out = tl.load(grad_out_ptr + grad_out_at, mask=inside).to(tl.float32)
                weight = tl.load(weight_ptr + col * weight_stride0, mask=inside).to(tl.float32)
                x_at = at if CONTIGUOUS else row * x_stride0 + col * x_stride1
                x = tl.load(x_ptr + x_at, mask=inside).to(tl.float32)
                bias = tl.load(bias_ptr + col * bias_stride0, mask=inside).to(tl.float32)
                residual_at = at if CONTIGUOUS else row * residual_stride0 + col * residual_stride1
                residual = tl.load(residual_ptr + residual_at, mask=inside).to(tl.float32)
                partial_grad_weight = tl.load(
                    partial_grad_weight_ptr + share * cols + col,
                    mask=inside & has_stored_sums,
                    other=0.0,
                )
                partial_grad_bias = tl.load(
                    partial_grad_bias_ptr + share * cols + col,
                    mask=inside & has_stored_sums,
                    other=0.0,
                )

                # total = x.float() + self.bias + residual
                total = x + bias + residual
                # Gradient of: return (total * scale * self.weight).to(x.dtype), total.to(x.dtype)
                scaled = grad_out * weight
                # Gradient of: scale = torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6)
                grad_total = grad_total_out + scaled * scale + ratio * (total * 2.0)
                # Gradient of: total = x.float() + self.bias + residual
                tl.store(
                    grad_residual_ptr + at, grad_total, mask=inside, eviction_policy="evict_first"
                )
                tl.store(grad_x_ptr + at, grad_total, mask=inside, eviction_policy="evict_first")
                # Gradient of: return (total * scale * self.weight).to(x.dtype), total.to(x.dtype)
                tl.store(
                    partial_grad_weight_ptr + share * cols + col,
                    partial_grad_weight + grad_out * (total * scale),
                    mask=inside,
                    eviction_policy="evict_first",
                )
                # Gradient of: total = x.float() + self.bias + residual
                tl.store(
                    partial_grad_bias_ptr + share * cols + col,
                    partial_grad_bias + grad_total,
                    mask=inside,
                    eviction_policy="evict_first",
                )
        tl.debug_barrier()  # other threads may read these sums for the next row


@triton.jit
def backward_long_columns(
    partial_grad_bias_ptr, partial_grad_weight_ptr, grad_bias_ptr, grad_weight_ptr,
    cols, rows,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Reduces ROWS columns, in one pass. It works on the transpose, so each `row` here is a
    column in memory. Reads partial_grad_bias and partial_grad_weight, writes grad_bias and
    grad_weight.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :]
    blocks = (cols - 1) // BLOCK + 1

    grad_bias = tl.full([BLOCK, ROWS], 0.0, tl.float32)
    grad_weight = tl.full([BLOCK, ROWS], 0.0, tl.float32)
    for block in range(blocks):
        col = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
        in_cols = col < cols
        inside = (row < rows) & in_cols
        partial_grad_bias = tl.load(partial_grad_bias_ptr + col * rows + row, mask=inside)
        partial_grad_weight = tl.load(partial_grad_weight_ptr + col * rows + row, mask=inside)

        # Gradient of: total = x.float() + self.bias + residual
        grad_bias += tl.where(in_cols, partial_grad_bias, 0.0)
        # Gradient of: return (total * scale * self.weight).to(x.dtype), total.to(x.dtype)
        grad_weight += tl.where(in_cols, partial_grad_weight, 0.0)
    grad_bias = tl.sum(grad_bias, axis=0, keep_dims=True)
    grad_weight = tl.sum(grad_weight, axis=0, keep_dims=True)
    tl.store(grad_bias_ptr + row, grad_bias, mask=row < rows)
    tl.store(grad_weight_ptr + row, grad_weight, mask=row < rows)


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


class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.zeros(width, dtype=torch.bfloat16))
        self.weight = torch.nn.Parameter(torch.ones(width, dtype=torch.bfloat16))

    def forward(self, x, residual):
        total = x.float() + self.bias + residual
        scale = torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6)
        return (total * scale * self.weight).to(x.dtype), total.to(x.dtype)


class ForwardFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, residual, bias, weight):
        run = run_forward if is_plain(x, residual, bias, weight) else traced_forward
        out, total_out, scale = run(x, residual, bias, weight)
        ctx.save_for_backward(x, residual, bias, weight, scale)
        return out, total_out

    @staticmethod
    def backward(ctx, grad_out, grad_total_out):
        check_backward(ctx)
        grad_out = in_memory(grad_out)
        grad_total_out = in_memory(grad_total_out)
        x, residual, bias, weight, scale = ctx.saved_tensors
        run = (
            run_backward
            if is_plain(x, residual, bias, weight, scale, grad_out, grad_total_out)
            else traced_backward
        )
        grad_x, grad_residual, grad_bias, grad_weight = run(
            x, residual, bias, weight, scale, grad_out, grad_total_out
        )
        return grad_x, grad_residual, grad_bias, grad_weight


class ModelNew(Model):
    def forward(self, x, residual):
        bias = self.bias
        weight = self.weight
        check_tensor("x", x, torch.bfloat16, 2)
        check_tensor("residual", residual, torch.bfloat16, 2, beside=x)
        check_tensor("self.bias", bias, torch.bfloat16, 1, beside=x)
        check_tensor("self.weight", weight, torch.bfloat16, 1, beside=x)
        if bias.shape[0] != x.shape[1]:
            raise ValueError(
                f"self.bias.shape[0] must be x.shape[1]; got {bias.shape[0]} and {x.shape[1]}"
            )
        if residual.shape[1] != x.shape[1]:
            raise ValueError(
                f"residual.shape[1] must be x.shape[1]; got {residual.shape[1]} and {x.shape[1]}"
            )
        if residual.shape[0] != x.shape[0]:
            raise ValueError(
                f"residual.shape[0] must be x.shape[0]; got {residual.shape[0]} and {x.shape[0]}"
            )
        if weight.shape[0] != x.shape[1]:
            raise ValueError(
                f"self.weight.shape[0] must be x.shape[1]; got {weight.shape[0]} and {x.shape[1]}"
            )
        out, total_out = ForwardFunction.apply(x, residual, bias, weight)
        return out, total_out


def get_inputs():
    return [torch.randn(16384, 4096, dtype=torch.bfloat16) for _ in range(2)]


def get_init_inputs():
    return [4096]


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


def run_forward(x, residual, bias, weight, launch=launch):
    x_dim0, x_dim1 = x.shape
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    scale = x.new_empty((x_dim0, 1), dtype=torch.float32)
    total_out = torch.empty_like(x, memory_format=torch.contiguous_format)
    if fits_registers(x_dim1, 16384):
        launch(
            forward_rows, plan_rows,
            (x, bias, residual, weight, out, scale, total_out),
            (x_dim0, x_dim1),
            (*x.stride(), *bias.stride(), *residual.stride(), *weight.stride()),
        )  # fmt: skip
    else:
        launch(
            forward_long_rows, plan_long_rows,
            (x, bias, residual, weight, out, scale, total_out),
            (x_dim0, x_dim1),
            (*x.stride(), *bias.stride(), *residual.stride(), *weight.stride(),
             x.is_contiguous() and residual.is_contiguous()),
        )  # fmt: skip
    return out, total_out, scale


def run_backward(x, residual, bias, weight, scale, grad_out, grad_total_out, launch=launch):
    x_dim0, x_dim1 = x.shape
    splits = min(264, (x_dim0 + 3) // 4)
    grad_residual = torch.empty_like(x, memory_format=torch.contiguous_format)
    grad_x = torch.empty_like(x, memory_format=torch.contiguous_format)
    partial_grad_weight = scale.new_empty((splits, x_dim1))
    partial_grad_bias = scale.new_empty((splits, x_dim1))
    if x_dim1 <= 8192:
        launch(
            backward_sweep, plan_sweep,
            (grad_total_out, grad_out, weight, scale, x, bias, residual, grad_residual, grad_x,
             partial_grad_weight, partial_grad_bias),
            (splits, x_dim0, x_dim1),
            (*weight.stride(), *bias.stride(), *grad_total_out.stride(), *grad_out.stride(),
             scale.stride(0), *x.stride(), *residual.stride()),
        )  # fmt: skip
    else:
        launch(
            backward_long_sweep, plan_long_sweep,
            (grad_total_out, grad_out, weight, scale, x, bias, residual, partial_grad_weight,
             partial_grad_bias, grad_residual, grad_x),
            (splits, x_dim0, x_dim1),
            (*grad_out.stride(), *weight.stride(), *x.stride(), *bias.stride(),
             *residual.stride(), scale.stride(0), *grad_total_out.stride(),
             grad_out.is_contiguous() and x.is_contiguous() and residual.is_contiguous() and
             grad_total_out.is_contiguous()),
        )  # fmt: skip
    grad_bias = torch.empty_like(bias)
    grad_weight = torch.empty_like(bias)
    launch(
        backward_long_columns, plan_long_columns,
        (partial_grad_bias, partial_grad_weight, grad_bias, grad_weight),
        (splits, x_dim1),
    )  # fmt: skip
    return grad_x, grad_residual, grad_bias, grad_weight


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


def plan_sweep(width, shares, rows, cols, **tuned):
    # With 16 elements a thread, a multiprocessor has registers for 16 warps.
    block = covering(cols, 2**13)
    config = {"ROWS": covering(rows, 2048 // block), "STAGES": 3, "num_warps": max(block // 512, 4)}
    return shares, config | tuned | {"BLOCK": block}


def plan_long_sweep(width, shares, rows, cols, **tuned):
    return shares, {"BLOCK": 8192, "num_warps": 16} | tuned | row_alignment(cols)


def plan_long_columns(width, cols, rows, **tuned):
    across = covering(rows, 128 if rows > 2**16 else 32)
    config = {"ROWS": across, "BLOCK": 2048 // across, "num_warps": 8} | tuned
    return triton.cdiv(rows, config["ROWS"]), config


# Configurations by kernel, GPU and size class. Anything else gets its plan's default. One for a
# model of GPU was measured; one for an architecture, such as "sm_89", was only compiled.
# The size class () stands for all others.
TUNED = {
    ("forward_rows", "NVIDIA H100 80GB HBM3", (16384, 4096, True)): {
        "ROWS": 1,
        "num_warps": 8,
        "BLOCK": 4096,
    },
    ("backward_sweep", "NVIDIA H100 80GB HBM3", (512, 16384, 4096, True)): {
        "ROWS": 1,
        "STAGES": 3,
        "num_warps": 4,
        "BLOCK": 4096,
    },
    ("backward_long_columns", "NVIDIA H100 80GB HBM3", (512, 4096, True)): {
        "ROWS": 32,
        "BLOCK": 256,
        "num_warps": 8,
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


def check_backward(ctx, frozen=None):
    """A gradient that the kernels do not compute must not pass for zero."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "These kernels have no second derivative, so create_graph must be False."
        )
    for position, name in (frozen or {}).items():
        if ctx.needs_input_grad[position]:
            raise RuntimeError(
                f"{name} gets no gradient: it required none when this was generated."
            )


def in_memory(grad):
    """Autograd may pass a gradient that is only marked as negated, or as zero."""
    if not is_dynamo_compiling() and grad._is_zerotensor():
        return torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
    return grad.resolve_neg()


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


traced_forward = traceable(
    run_forward,
    "run_forward_3918e881",
    "(Tensor x, Tensor residual, Tensor bias, Tensor weight) -> Tensor[]",
    detached=(2,),
)


traced_backward = traceable(
    run_backward,
    "run_backward_3918e881",
    "(Tensor x, Tensor residual, Tensor bias, Tensor weight, Tensor scale, Tensor "
    "grad_out, Tensor grad_total_out) -> Tensor[]",
    detached=(0, 1, 2, 3),
)

# Written by tritonize 0.1.0, format 1, checksum 5214d51d0cd9f824
