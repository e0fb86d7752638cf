"""Pooling, against PyTorch, at the example's sizes and at others."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from compiling_programs import assert_matches, assert_same, compiled, tensor
from torch import nn

SLOW = pytest.mark.slow


def awkward(*shape, seed=0):
    """Full of ties, with NaN and both infinities."""
    x, dice = tensor(*shape, seed=seed).round(), tensor(*shape, seed=seed + 1)
    x[dice > 1.5], x[dice < -0.5], x[dice.abs() < 0.03] = math.nan, -math.inf, math.inf
    return x


def check(program, example, *others):
    result = compiled(program, tensor(*example))
    assert (result.torch_ops, result.kernels) == ([], 1)
    for shape in others:
        for x in (tensor(*shape, seed=1), awkward(*shape)):
            assert_same(result.call(x), program(x))
    return result


@pytest.mark.parametrize(
    "program",
    [
        nn.MaxPool2d(2),
        nn.MaxPool2d((3, 2), 2, 1, (1, 2), return_indices=True, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        pytest.param(nn.AvgPool2d(3, 3, 1, ceil_mode=True), marks=SLOW),
        pytest.param(nn.AvgPool2d((2, 3), divisor_override=5), marks=SLOW),
        nn.AvgPool2d(7, 3, 3, ceil_mode=True),
        pytest.param(nn.MaxPool2d((5, 7), 4, 2, return_indices=True), marks=SLOW),
        nn.AdaptiveAvgPool2d(1),
        nn.AdaptiveAvgPool2d((3, 4)),
        pytest.param(nn.AdaptiveAvgPool2d((None, 9)), marks=SLOW),
        pytest.param(nn.AdaptiveMaxPool2d((3, 2), return_indices=True), marks=SLOW),
    ],
    ids=str,
)
def test_images(program):
    result = check(program, (2, 3, 8, 10), (1, 2, 9, 12), (2, 1, 3, 3), (0, 2, 6, 5))
    assert_matches(result.call, program, tensor(2, 2, 7, 8, seed=2))


@pytest.mark.parametrize(
    "program, example, other",
    [
        (nn.MaxPool1d(4, 1, 2, 3), (2, 3, 20), (1, 2, 7)),
        (nn.MaxPool1d(2, 1, 1, 3, return_indices=True), (3, 20), (2, 2)),
        (nn.AvgPool1d(40, 7, 5, count_include_pad=False), (3, 90), (2, 31)),
        (nn.AdaptiveMaxPool1d(1, return_indices=True), (2, 3, 9), (3, 2, 2500)),
        (nn.AvgPool3d(2), (2, 4, 4, 6), (3, 5, 2, 7)),
        pytest.param(nn.MaxPool3d(3, 2, 1, 2), (2, 2, 6, 6, 6), (1, 2, 5, 4, 7), marks=SLOW),
        pytest.param(nn.AdaptiveAvgPool3d((2, 1, 3)), (2, 4, 4, 6), (3, 5, 2, 7), marks=SLOW),
    ],
    ids=str,
)
def test_other_ranks(program, example, other):
    check(program, example, other)


@pytest.mark.parametrize("program", [nn.MaxPool2d(2), nn.AvgPool2d(6)], ids=str)
def test_channels_last_stays_so(program):
    x = tensor(2, 5, 12, 13, dtype=torch.float16).contiguous(memory_format=torch.channels_last)
    ours, theirs = compiled(program, x).call(x), program(x)
    assert_same(ours, theirs)
    assert ours.stride() == theirs.stride()


def test_what_leads_to_windows_that_do_not_overlap_is_not_stored():
    def program(x, scale, shift):
        return F.max_pool2d((x * scale + shift).relu(), 2)

    args = tensor(3, 6, 8), tensor(3, 1, 1), tensor(3, 1, 1)
    result = compiled(program, *args)
    assert result.kernels == 1
    assert_matches(result.call, program, *args)


def test_an_input_smaller_than_the_window_is_refused():
    result = compiled(lambda x: F.max_pool1d(x, 4), tensor(2, 9))
    with pytest.raises(ValueError, match=r"x\.shape\[1\]"):
        result.call(tensor(2, 3))


@SLOW
@pytest.mark.parametrize("seed", range(12))
def test_any_geometry(seed):
    draw = random.Random(seed)
    taps = draw.choice([1, 2, 3, 4, 35])
    settings = taps, draw.randint(1, 5), draw.randint(0, taps // 2)
    dilation, ceil_mode, counts = draw.randint(1, 3), draw.random() < 0.6, draw.random() < 0.5

    def program(x):
        peaks = F.max_pool1d(x, *settings, dilation, ceil_mode, return_indices=True)
        return peaks, F.avg_pool1d(x, *settings, ceil_mode, counts)

    result = compiled(program, tensor(2, 120))
    for extra in range(5):
        x = awkward(2, taps * dilation + extra)
        assert_same(result.call(x), program(x))
        assert_same(result.call(x.nan_to_num(1, 2, 3)), program(x.nan_to_num(1, 2, 3)))


@pytest.mark.parametrize("shape", [(9, 6), pytest.param((3, 2500), marks=SLOW)], ids=str)
def test_argmax_and_argmin_take_the_first_nan_or_the_first_tie(shape):
    def program(x):
        return x.argmax(1), x.argmin(1), x.max(0), x.argmin()

    result, x = compiled(program, tensor(4, 6)), awkward(*shape)
    x[0], x[1] = -math.inf, x[1].nan_to_num(0, 0, 0).clamp(max=0) * -1
    for case in (x, x.nan_to_num(0, math.inf, -math.inf)):
        assert_same(result.call(case), program(case))
