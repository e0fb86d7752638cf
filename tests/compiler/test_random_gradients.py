"""Seeded random programs again: their gradients, against PyTorch's in float64.

Half of the runs draw from a few whole numbers, so that maxima tie and kinks are hit.
Set TRITONIZE_GRADIENTS=first:last for a longer search.
"""

import os
import random

import pytest
import torch
from compiler.random_programs import arguments, defined, random_program
from compiling_programs import DEVICE, compiled, sliced, tensor, transposed

from tritonize.problem.spec import Settings

SEEDS = range(*map(int, os.environ.get("TRITONIZE_GRADIENTS", "0:12").split(":")))
EXAMPLE = (4, 6, 8)


def leaves_for(sizes, seed, dtype, has_ties=False, layout=lambda x: x):
    x, y, z = (each.to(DEVICE) for each in arguments(sizes, seed))
    floats = [layout((each.round() if has_ties else each).to(dtype)) for each in (x, y)]
    return [*(each.detach().requires_grad_() for each in floats), layout(z)]


def gradients(program, args):
    outputs = [x for x in program(*args) if x.requires_grad]
    cotangents = [tensor(*x.shape, seed=k).to(x.dtype) for k, x in enumerate(outputs)]
    found = torch.autograd.grad(outputs, args[:2], cotangents, materialize_grads=True)
    return [each.double() for each in found]


def agree(ours, theirs, tolerance):
    pairs = zip(ours, theirs, strict=True)
    return all(torch.allclose(a, b, tolerance, tolerance, equal_nan=True) for a, b in pairs)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("with_layers", [False, True])
def test_random_gradients(seed, with_layers, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    awkward = tuple(random.Random(seed).sample([5, 7, 9, 13, 17, 33], 3))
    source = random_program(seed, [EXAMPLE, awkward], with_layers)
    # Copies, so that the program may write to them.
    source = source.replace(":\n", ":\n    x, y, z = x.clone(), y.clone(), z.clone()\n", 1)
    program = defined(source)
    try:
        gradients(program, leaves_for(EXAMPLE, seed, torch.float32))
    except RuntimeError:
        pytest.skip("PyTorch has no gradient for this program")
    example = leaves_for(EXAMPLE, seed, torch.float32)
    call = compiled(program, *example, settings=Settings(backward=True)).call
    for sizes, has_ties, layout in [
        (EXAMPLE, True, lambda x: x),
        (awkward, False, transposed),
        (awkward, True, sliced),
    ]:
        wide = gradients(program, leaves_for(sizes, seed, torch.float64, has_ties))
        narrow = gradients(program, leaves_for(sizes, seed, torch.float32, has_ties))
        if not agree(narrow, wide, 1e-4) or not all(x.isfinite().all() for x in wide):
            continue  # a difference would not be our fault
        try:
            ours = gradients(call, leaves_for(sizes, seed, torch.float32, has_ties, layout))
        except ValueError as error:
            if "the reference depends on its strides" in str(error):
                continue
            error.add_note(source)
            raise
        assert agree(ours, wide, 2e-3), f"at {sizes}, with ties: {has_ties}\n{source}"
