"""Seeded random programs, compiled once and run on awkward shapes and strides.

Set TRITONIZE_PROGRAMS=first:last for a longer search.
"""

import os
import random

import pytest
from compiler.random_programs import arguments, random_program
from compiling_programs import DEVICE, assert_matches, compiled, imported

SEEDS = range(*map(int, os.environ.get("TRITONIZE_PROGRAMS", "0:40").split(":")))
EXAMPLE = (4, 6, 8)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_program(seed):
    rng = random.Random(seed)
    awkward = [tuple(rng.sample([5, 7, 9, 13, 17, 33], 3)), (5, 6, rng.choice([67, 129, 257]))]
    source = random_program(seed, [EXAMPLE, *awkward])
    program = imported(f"import torch\nimport torch.nn.functional as F\n{source}").program
    result = compiled(program, *(x.to(DEVICE) for x in arguments(EXAMPLE, seed)))
    assert set(result.torch_ops) <= {"aten::cumsum"}, source
    for sizes in [EXAMPLE, *awkward]:
        try:
            assert_matches(result.call, program, *arguments(sizes, seed), tolerance=1e-3)
        except Exception as error:
            # Whether such a write reaches the input depends on its strides, so the file says so.
            if "the reference depends on its strides" not in str(error):
                error.add_note(f"at {sizes}:\n{source}")
                raise
