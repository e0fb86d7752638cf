"""Under `--backward`, what is timed, counted and audited is both passes."""

import pytest
import torch

import tritonize
from tritonize.errors import InputError
from tritonize.graph.costs import count_costs
from tritonize.measure.describe import case_of
from tritonize.measure.stage import Stage
from tritonize.problem.live import live_spec
from tritonize.problem.load import load_problem
from tritonize.problem.spec import Settings
from tritonize.records.measurement import Case


def staged(function, *args, backward=True):
    spec = live_spec(function, args, Settings(backward=backward), isolate=False)
    return Stage(load_problem(spec), "cpu")


def costs(stage):
    with stage.running():
        return count_costs(stage.step, stage.inputs)


def test_the_costs_cover_both_passes():
    found = costs(staged(torch.mul, torch.randn(100), torch.randn(100)))
    assert (found.bytes_read, found.bytes_written) == (1200, 1200)
    layer, x = torch.nn.Conv2d(3, 4, 3, padding=1), torch.randn(2, 3, 8, 8)
    both, forward = (costs(staged(layer, x, backward=flag)) for flag in (True, False))
    assert sum(both.flops.values()) == 3 * sum(forward.flops.values()) and not both.uncounted


def test_a_call_gives_the_same_gradients_each_time():
    stage = staged(torch.nn.Linear(3, 2), torch.randn(4, 3))
    with stage.running():
        (_, first), (_, second) = stage.eager.thunk(), stage.eager.thunk()
    assert len(first) == 3 and all(map(torch.equal, first, second))
    assert stage.reference.weight.grad is None
    with pytest.raises(InputError, match="nothing to differentiate"):
        staged(torch.argmax, torch.randn(4))


def test_a_case_with_backward_is_another_case():
    case = case_of(staged(torch.sin, torch.randn(4)).problem)
    old = Case.model_validate(case.model_dump(exclude={"backward"}))
    assert case.inputs == ["f32[4]:grad"] and not old.backward and old.key != case.key


@pytest.mark.slow
def test_the_audit_sees_a_wrong_gradient(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)

    def wrong(x):
        return x.sin().detach() + (x - x.detach())

    result = tritonize.bench(
        torch.sin,
        {"right": lambda x: x.sin(), "wrong": wrong},
        [torch.randn(4096)],
        backward=True,
        device="cpu",
        check=False,
        compile=False,
        seconds=0.2,
        isolate=False,
    )
    assert not result["right"].flags and result["right"].peak_bytes >= 2 * 4 * 4096
    assert [flag.kind for flag in result["wrong"].flags] == ["outputs"]
