"""Forward and backward, as an autograd function."""

import torch
import triton
import triton.language as tl


def reference(gate, up):
    return torch.nn.functional.silu(gate) * up


def get_inputs():
    return [torch.randn(1 << 20), torch.randn(1 << 20)]


@triton.jit
def forward(gate_ptr, up_ptr, out_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gate, up = tl.load(gate_ptr + i, mask=i < n), tl.load(up_ptr + i, mask=i < n)
    tl.store(out_ptr + i, gate * tl.sigmoid(gate) * up, mask=i < n)


@triton.jit
def backward(grad_ptr, gate_ptr, up_ptr, dgate_ptr, dup_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gate, up = tl.load(gate_ptr + i, mask=i < n), tl.load(up_ptr + i, mask=i < n)
    grad, share = tl.load(grad_ptr + i, mask=i < n), tl.sigmoid(gate)
    tl.store(dgate_ptr + i, grad * up * share * (1 + gate * (1 - share)), mask=i < n)
    tl.store(dup_ptr + i, grad * gate * share, mask=i < n)


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        out = torch.empty_like(gate)
        forward[(triton.cdiv(len(up), 4096),)](gate, up, out, len(up), BLOCK=4096)
        return out

    @staticmethod
    def backward(ctx, grad):
        gate, up = ctx.saved_tensors
        dgate, dup = torch.empty_like(gate), torch.empty_like(up)
        grid = (triton.cdiv(len(up), 4096),)
        backward[grid](grad.contiguous(), gate, up, dgate, dup, len(up), BLOCK=4096)
        return dgate, dup


def candidate(gate, up):
    return SwiGLU.apply(gate.contiguous(), up.contiguous())
