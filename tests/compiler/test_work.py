"""A file does each piece of work once, and in few launches."""

import copy
import math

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
