"""Seeded random programs, compiled once and run on awkward shapes and strides.

Set TRITONIZE_PROGRAMS=first:last for a longer search.
"""

import os
import random

import pytest
import torch
from compiler.random_programs import arguments, defined, random_program
from compiling_programs import DEVICE, assert_matches, compiled, rivals

SEEDS = range(*map(int, os.environ.get("TRITONIZE_PROGRAMS", "0:40").split(":")))
EXAMPLE = (4, 6, 8)


def assert_agrees(call, source, all_sizes, seed):
    for sizes in all_sizes:
        try:
            assert_matches(call, defined(source), *arguments(sizes, seed), tolerance=1e-3)
        except Exception as error:
            # Whether such a write reaches the input depends on its strides, so the file says so.
            if "the reference depends on its strides" not in str(error):
                error.add_note(f"at {sizes}:\n{source}")
                raise


@pytest.mark.parametrize("seed", SEEDS)
def test_random_program(seed):
    rng = random.Random(seed)
    awkward = [tuple(rng.sample([5, 7, 9, 13, 17, 33], 3)), (5, 6, rng.choice([67, 129, 257]))]
    source = random_program(seed, [EXAMPLE, *awkward])
    result = compiled(defined(source), *(x.to(DEVICE) for x in arguments(EXAMPLE, seed)))
    assert set(result.torch_ops) <= {"aten::cumsum"}, source
    assert_agrees(result.call, source, [EXAMPLE, *awkward], seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_random_layers_by_every_route(seed, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    all_sizes = [EXAMPLE, tuple(random.Random(seed).sample([5, 7, 9, 11], 3))]
    source = random_program(seed, all_sizes, with_layers=True)
    for result in rivals(defined(source), *(x.to(DEVICE) for x in arguments(EXAMPLE, seed))):
        assert_agrees(result.call, source, all_sizes, seed)
