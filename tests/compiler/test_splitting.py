"""Reductions in two steps, and two reductions in one pass.

A large example chooses the schedule, and small inputs then run it.
"""

import copy
import math
import re

import pytest
import torch
import torch.nn.functional as F
from compiling_programs import DEVICE, assert_matches, assert_same, compiled, tensor
from torch import nn

SLOW = pytest.mark.slow


def large(*shape, channels_last=False, dtype=torch.float32):
    if channels_last:
        return large(shape[0], *shape[2:], shape[1], dtype=dtype).movedim(-1, 1)
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def passes(result, name="x"):
    """How many launches read a tensor. Two variants of one kernel count once."""
    text = re.sub(r"else:\n\s+launch\(\s*\w+,\s*\w+,\s*\(", "", result.source)
    return len(re.findall(rf"launch\(\s*\w+,\s*\w+,\s*\([^)]*\b{name}\b", text))


def with_specials(x):
    """Along dimension 1: ties, NaN twice, each infinity, and nothing but -inf."""
    x = x.round()
    x[1, -2], x[1, x.shape[1] // 2] = math.nan, math.nan
    x[2, -1], x[3, : x.shape[1] * 3 // 4], x[4] = math.inf, -math.inf, -math.inf
    return x


PAIRS = {
    "moments": lambda x: torch.var_mean(x, 1),
    "exponentials": lambda x: x.logsumexp(1),
    "largest": lambda x: tuple(x.max(1)),
    "smallest": lambda x: x.argmin(1),
}
SHAPES = {
    "shared_columns": ((2, 4096, 33), (5, 301, 3)),
    "shared_rows": ((2, 2**17), (5, 16391)),
    "columns": ((2**12, 300, 9), (5, 301, 3)),
    "rows": ((2**10, 5000), (5, 4101)),
}


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize(
    "shapes", [name if k == 0 else pytest.param(name, marks=SLOW) for k, name in enumerate(SHAPES)]
)
def test_a_pair_takes_one_pass(pair, shapes):
    program, (example, other) = PAIRS[pair], SHAPES[shapes]
    result = compiled(program, large(*example))
    assert passes(result) == 1
    assert not re.search(r"in \d passes\.\s+Reads x", result.source)
    x = with_specials(tensor(*other, seed=0) * 3)
    ours, theirs = result.call(x), program(x)
    if pair == "moments":  # PyTorch's running mean of an infinity depends on where it stands.
        theirs = theirs[0], x.mean(1)
    assert_same(ours, theirs)


@SLOW
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.int64, torch.float64])
def test_the_first_place_in_other_types(dtype):
    result = compiled(PAIRS["largest"], large(2, 4096, 33, dtype=dtype))
    x = tensor(2, 270, 3, dtype=dtype)
    x[0] = -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min
    assert_same(result.call(x), PAIRS["largest"](x))


@SLOW
def test_a_flat_place_counts_in_the_order_of_the_dimensions():
    result = compiled(lambda x: x.argmax(), large(4, 64, 2048).permute(2, 1, 0)[:2000])
    assert_matches(result.call, lambda x: x.argmax(), tensor(7, 3, 2).round())


def test_moments_survive_a_large_mean():
    result = compiled(lambda x: x.var(0), large(4096, 64))
    x = tensor(600, 3, seed=0) + 1e4
    assert_same(result.call(x), x.double().var(0).float(), tolerance=1e-3)


@SLOW
@pytest.mark.parametrize(
    "program", [lambda x: x.softmax(1), lambda x: F.layer_norm(x, x.shape[1:])]
)
def test_few_long_rows_are_read_twice(program):
    result = compiled(program, large(2, 2**18))
    assert passes(result) == 2
    x = with_specials(tensor(5, 16391, seed=0))
    assert_same(result.call(x), program(x))


class Tail(nn.Module):
    def __init__(self, norm, after):
        super().__init__()
        self.norm, self.after = norm, after
        self.shift = nn.Parameter(torch.randn(12, 1, 1))
        for parameter in norm.parameters():
            nn.init.normal_(parameter)

    def forward(self, x):
        return self.after(self.norm(x + self.shift))


TAILS = {
    "group": lambda: Tail(nn.GroupNorm(4, 12), torch.Tensor.contiguous),
    "group_pool": lambda: Tail(nn.GroupNorm(4, 12), nn.MaxPool2d(2)),
    "batch_mean": lambda: Tail(nn.BatchNorm2d(12), nn.AdaptiveAvgPool2d(1)),
    "instance_max": lambda: Tail(nn.InstanceNorm2d(12), lambda x: x.amax(1)),
}


@pytest.mark.parametrize(
    ("name", "channels_last"),
    [
        pytest.param(name, last, marks=[] if last and name == "group" else SLOW)
        for name in TAILS
        for last in (False, True)
    ],
)
def test_a_norm_stores_only_its_statistics(name, channels_last):
    model = TAILS[name]().to(DEVICE)
    reference = copy.deepcopy(model)
    result = compiled(model, large(4, 12, 190, 190, channels_last=channels_last))
    assert 1 <= passes(result) <= 2
    assert len(re.findall(r"empty\w*\(\s*(x,|\(x_dim0, \w+, x_dim2, x_dim3)", result.source)) <= (
        name == "group"
    )
    x = tensor(2, 12, 5, 6, seed=0)
    with torch.no_grad():
        for given in (x, x.contiguous(memory_format=torch.channels_last)):
            assert_same(result.call(given), reference(given), tolerance=1e-4)


@SLOW
@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0), (1, 1, 1), (3, 2, 70)])
@pytest.mark.filterwarnings("ignore:var")
def test_rows_in_pieces_may_be_empty(shape):
    def program(x):
        return x.var((0, 2)), x.sum((0, 2))

    result = compiled(program, large(8, 16, 2048))
    x = tensor(*shape)
    assert_same(result.call(x), program(x))


def test_a_sum_of_random_numbers_is_split_sooner_than_one_of_loads():
    def drawn(x):
        return (torch.rand_like(x) < x).sum()

    loaded = compiled(lambda x: (x > 0).sum(), large(50_000))
    result = compiled(drawn, large(50_000))
    assert "split_rows" in result.source and "split_rows" not in loaded.source
    assert abs(result.call(torch.full((20_000,), 0.25, device=DEVICE)) - 5000) < 400
