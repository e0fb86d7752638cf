"""Which inputs `--backward` differentiates."""

import pytest
import torch

from tritonize.errors import InputError
from tritonize.problem.carried import carried_source
from tritonize.problem.gradients import one_call
from tritonize.problem.live import live_spec
from tritonize.problem.load import load_problem
from tritonize.problem.spec import ProblemSpec, Settings

BACKWARD = Settings(backward=True)


@pytest.fixture
def load(tmp_path):
    (tmp_path / "f.py").write_text("def f(a, b, c):\n    return a * b * c\n")
    return lambda *inputs: load_problem(ProblemSpec.parse(tmp_path / "f.py", inputs, BACKWARD))


@pytest.mark.parametrize(
    "inputs, flags",
    [
        (["f32[4]", "bf16[4]", "i64[4]"], [True, True, False]),
        (["f32[4]", "f32[4]:0..1:grad", "f32[4]"], [False, True, False]),
    ],
)
def test_the_stated_inputs_get_gradients_or_else_all(load, inputs, flags):
    problem = load(*inputs)
    for args in (problem.example, problem.inputs("cpu", 0)):
        assert [x.requires_grad for x in args] == flags
    assert carried_source(problem).inputs.count("requires_grad_") == (":grad" in inputs[1])


def test_nothing_to_differentiate_is_an_error(load):
    with pytest.raises(InputError, match="nothing to differentiate"):
        load("i64[4]", "i64[4]", "2.0")
    with pytest.raises(InputError, match="int64 has no gradient"):
        load("i64[4]:grad", "f32[4]", "2.0")
    load_problem(live_spec(torch.nn.Embedding(3, 2), [torch.tensor([1])], BACKWARD))


def test_a_live_examples_flags_are_written_only_for_backward():
    args = [torch.ones(2, requires_grad=True), torch.ones(2)]
    for settings in (Settings(), BACKWARD):
        text = carried_source(load_problem(live_spec(torch.mul, args, settings))).inputs
        assert text.count("requires_grad_") == settings.backward


def test_the_keys_of_stored_suites_stay():
    assert repr(Settings()) == "Settings(tf32=False, autocast=None, eval=False)"
    assert repr(BACKWARD) != repr(Settings())


def test_the_backward_pass_runs_outside_autocast_and_accumulates_nothing():
    layer, x, casting = torch.nn.Linear(3, 2), torch.ones(4, 3, requires_grad=True), []
    x.register_hook(lambda _: casting.append(torch.is_autocast_enabled("cpu")))
    with torch.autocast("cpu"), torch.no_grad():
        result, gradients = one_call(BACKWARD, layer, [x])()
        assert torch.is_autocast_enabled("cpu")
    assert (result.dtype, len(gradients), casting) == (torch.bfloat16, 3, [False])
    assert x.grad is None and layer.weight.grad is None
