"""A module whose parameters start as ones and zeros, and whose width is a constructor argument."""

import torch
import triton
import triton.language as tl


class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = torch.nn.LayerNorm(width)

    def forward(self, x):
        return self.norm(x)


def get_init_inputs():
    return [1024]


def get_inputs():
    return [torch.rand(1024, 1024)]


@triton.jit
def layer_norm(x_ptr, weight_ptr, bias_ptr, out_ptr, cols, eps, BLOCK: tl.constexpr):
    row, col = tl.program_id(0), tl.arange(0, BLOCK)
    inside = col < cols
    x = tl.load(x_ptr + row * cols + col, mask=inside, other=0.0)
    mean = tl.sum(x) / cols
    centred = tl.where(inside, x - mean, 0.0)
    variance = tl.sum(centred * centred) / cols
    weight = tl.load(weight_ptr + col, mask=inside)
    bias = tl.load(bias_ptr + col, mask=inside)
    tl.store(out_ptr + row * cols + col, centred * tl.rsqrt(variance + eps) * weight + bias, inside)


class ModelNew(Model):
    def forward(self, x):
        x, norm = x.contiguous(), self.norm
        rows, cols = x.shape
        assert cols <= 8192, "a row must fit in registers"
        out = torch.empty_like(x)
        block = triton.next_power_of_2(cols)
        layer_norm[(rows,)](x, norm.weight, norm.bias, out, cols, norm.eps, BLOCK=block)
        return out
