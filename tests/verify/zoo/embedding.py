"""Indices whose bound is a constructor argument."""

import torch
import triton
import triton.language as tl


class Model(torch.nn.Module):
    def __init__(self, vocabulary, width):
        super().__init__()
        self.table = torch.nn.Embedding(vocabulary, width)

    def forward(self, tokens):
        return self.table(tokens)


def get_init_inputs():
    return [50_257, 256]


def get_inputs():
    return [torch.randint(0, 50_257, (4096,))]


@triton.jit
def gather(tokens_ptr, table_ptr, out_ptr, count, width, ROWS: tl.constexpr, COLS: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.program_id(1) * COLS + tl.arange(0, COLS)[None, :]
    token = tl.load(tokens_ptr + row, mask=row < count)
    inside = (row < count) & (col < width)
    tl.store(out_ptr + row * width + col, tl.load(table_ptr + token * width + col, inside), inside)


class ModelNew(Model):
    def forward(self, tokens):
        table, count = self.table.weight, len(tokens)
        width = table.shape[1]
        out = table.new_empty(count, width)
        grid = (triton.cdiv(count, 32), triton.cdiv(width, 128))
        gather[grid](tokens.contiguous(), table, out, count, width, ROWS=32, COLS=128)
        return out
