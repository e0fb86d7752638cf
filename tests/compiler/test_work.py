"""A file does each piece of work once, and in few launches."""

import copy
import math
import re

import pytest
import torch
import torch.nn.functional as F
from compiling_programs import DEVICE, assert_matches, assert_same, compiled, rivals, tensor
from torch import nn


def launches(result, *args):
    """For each launch of a call: its kernel's name, and its extents."""
    seen, launch = [], result.module.launch
    (run,) = (x for name, x in vars(result.module).items() if name.startswith("run_"))

    def noting(kernel, plan, tensors, extents, *rest, **options):
        seen.append((kernel.__name__, extents))
        launch(kernel, plan, tensors, extents, *rest, **options)

    run.__defaults__ = (noting,)
    with torch.no_grad():
        result.call(*args)
    return seen


SHARING = {
    "joined": lambda x: F.group_norm(torch.cat([x, x[:, :4]], 1), 2),
    "flattened": lambda x: F.group_norm(x.flatten(1), 2),
    "padded": lambda x: F.pad(F.layer_norm(x, x.shape[-1:]).flatten(1), (0, 3)),
    "looked_up": lambda x: x.softmax(2).flatten()[(x.flatten() > 0).long()],
}


@pytest.mark.parametrize("name", SHARING)
def test_a_reduction_that_elements_share_is_run_once(name):
    program, x = SHARING[name], tensor(2, 6, 12)
    result = compiled(program, x)
    assert max(math.prod(extents) for _, extents in launches(result, x)) <= 2 * x.numel()
    assert_matches(result.call, program, tensor(3, 8, 10, seed=1), tolerance=1e-4)


def test_a_mean_before_a_matmul_is_taken_once():
    def program(x, weight):
        return F.linear(x.mean(2), weight)

    args = tensor(4, 8, 20), tensor(16, 8)
    result = rivals(program, *args)[0]
    assert sum(name.endswith("_rows") for name, _ in launches(result, *args)) == 1
    assert_matches(result.call, program, *args, tolerance=1e-4)


def test_running_statistics_take_no_launches_of_their_own():
    def stack(**options):
        layers = [x for _ in range(5) for x in (nn.BatchNorm1d(3, **options), nn.Conv1d(3, 3, 1))]
        return nn.Sequential(*layers).to(DEVICE)

    x, theirs = tensor(4, 3, 5), stack()
    plain, tracking = (
        rivals(model, x)[-1] for model in (stack(track_running_stats=False), copy.deepcopy(theirs))
    )
    assert len(launches(tracking, x)) == len(launches(plain, x)) + 1  # for all of the counts
    theirs(x)
    assert_same(tracking.call.state_dict(), theirs.state_dict(), tolerance=1e-3)


@pytest.mark.parametrize(
    ("before", "stride", "side", "kernels"),
    [
        (F.gelu, 1, 512, 2),
        (F.dropout, 1, 512, 2),
        (F.relu, 1, 512, 1),
        (F.gelu, 3, 512, 1),
        (F.gelu, 1, 8, 1),
    ],
)
def test_what_overlapping_windows_share_is_stored_if_that_pays(before, stride, side, kernels):
    def program(x):
        return F.avg_pool2d(before(x), 3, stride, 1)

    result = compiled(program, torch.zeros(4, 8, side, side, device=DEVICE))
    assert result.kernels == kernels
    if before is not F.dropout:
        assert_matches(result.call, program, tensor(2, 3, 9, 11))


def test_windows_of_windows_do_not_multiply():
    def program(x):
        for _ in range(5):
            x = F.max_pool2d(x, 2)
        return x

    x = tensor(2, 3, 64, 96)
    result = compiled(program, x)
    assert len(re.findall(r"tl\.load\(|load_along\(", result.source)) <= 4**5 / 8
    assert_matches(result.call, program, x)


@pytest.mark.parametrize(
    ("parts", "rows", "is_one"), [(20, 10**6, False), (20, 8, True), (2, 10**6, True)]
)
def test_the_costly_parts_of_a_large_cat_are_stored(parts, rows, is_one):
    def program(x):
        return torch.cat([(x + k).sin() for k in range(parts)], 1)

    result = compiled(program, torch.zeros(rows, 3, device=DEVICE))
    assert (result.kernels == 1) == is_one and not result.torch_ops
    assert_matches(result.call, program, tensor(5, 6))


@pytest.mark.parametrize("join", [torch.cat, torch.stack])
def test_many_parts_are_joined_by_pytorch(join):
    def program(x):
        return join([(x * k).sin() for k in range(33)], 1)

    result = compiled(program, tensor(3, 4))
    assert result.torch_ops == [f"aten::{join.__name__}"]
    assert_matches(result.call, program, tensor(5, 6), tolerance=1e-4)


@pytest.mark.parametrize(("dim", "torch_ops"), [(-1, []), (2, []), (0, ["aten::stack"])])
def test_a_stack_that_is_reduced_is_never_stored(dim, torch_ops):
    def program(x):
        return torch.stack([(x + k).sin() for k in range(33)], -1).abs().sum(dim)

    result = compiled(program, tensor(3, 4))
    assert result.torch_ops == torch_ops and (torch_ops or result.kernels == 1)
    assert_matches(result.call, program, tensor(5, 6), tolerance=1e-4)


def test_sizes_that_two_ops_hold_equal_are_checked_once():
    def program(a, b):
        return a.flatten(1) @ b.flatten(0, 1)

    result = compiled(program, tensor(5, 4, 6), tensor(3, 8, 7))
    assert result.source.count("a.shape[1] * a.shape[2] must be") == 1
    assert "b.shape[0] * b.shape[1] must be" not in result.source
