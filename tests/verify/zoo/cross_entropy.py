"""int64 targets that index the logits, some of them ignored."""

import torch
import triton
import triton.language as tl


def reference(logits, targets):
    return torch.nn.functional.cross_entropy(logits, targets, reduction="none")


def get_inputs():
    targets = torch.randint(0, 5003, (256,))
    targets[::7] = -100
    return [torch.randn(256, 5003), targets]


@triton.jit
def cross_entropy(logits_ptr, targets_ptr, out_ptr, classes, BLOCK: tl.constexpr):
    row, col = tl.program_id(0), tl.arange(0, BLOCK)
    logits_ptr += row * classes
    logits = tl.load(logits_ptr + col, mask=col < classes, other=-float("inf"))
    top = tl.max(logits)
    target = tl.load(targets_ptr + row)
    counted = target != -100
    chosen = tl.load(logits_ptr + target, mask=counted)
    loss = tl.log(tl.sum(tl.exp(logits - top))) + (top - chosen)
    tl.store(out_ptr + row, tl.where(counted, loss, 0.0))


def candidate(logits, targets):
    rows, classes = logits.shape
    assert classes <= 8192, "a row must fit in registers"
    out = logits.new_empty(rows)
    block = triton.next_power_of_2(classes)
    cross_entropy[(rows,)](logits.contiguous(), targets.contiguous(), out, classes, BLOCK=block)
    return out
