"""Every configuration that the tuner may pick is valid across its size class."""

import pytest
import torch
from compiling_programs import assert_same, compiled, tensor

from tritonize.launches import interpreter
from tritonize.launches.record import record_launches
from tritonize.runtime import plans
from tritonize.search.tuning import CANDIDATES, compiled_trials, fastest

# For each plan: a program, the example that selects the plan, and a size to run.
CASES = {
    "plan_flat": (lambda x: x + 1, (4, 6), (3, 700)),
    "plan_tiles": (lambda x: x[1:, 1:] - x[:-1, :-1], (4, 6), (9, 49)),
    "plan_transpose": (lambda x: x.t().contiguous(), (4, 6), (70, 45)),
    "plan_rows": (lambda x: x.softmax(1), (4, 6), (9, 200)),
    "plan_columns": (lambda x: x.softmax(0), (4, 6), (20, 90)),
    "plan_long_rows": (lambda x: x.var(1), (4, 6), (2, 2501)),
    "plan_long_columns": (lambda x: x.amax(0), (4, 6), (300, 70)),
    "plan_split_rows": (lambda x: x.amax(1), (2, 2**20), (2, 17001)),
    "plan_split_columns": (lambda x: x.amax(0), (2**14, 64), (300, 70)),
}


def test_every_plan_has_candidates():
    assert {name for name in vars(plans) if name.startswith("plan_")} == {*CANDIDATES} == {*CASES}


@pytest.mark.parametrize("name", CASES)
def test_candidates_compute_the_same(name):
    if interpreter.interpreting():
        interpreter.mend()
    program, example, size = CASES[name]
    result, x = compiled(program, torch.empty(example, device="meta")), tensor(*size)
    default, seen = getattr(result.module, name), []
    setattr(result.module, name, lambda width, *sizes: seen.append(sizes) or default(width, *sizes))
    record_launches(lambda: result.call(x))
    for config in CANDIDATES[name](*seen[0]):
        setattr(result.module, name, lambda *args, config=config: default(*args, **config))
        result.module.LAUNCHES.clear()
        assert_same(result.call(x), program(x))


@pytest.mark.gpu
def test_the_tuned_configuration_is_the_one_that_runs():
    x = tensor(4096, 1024)
    result = compiled(lambda x: x.softmax(1), x)
    (entry,) = map(
        fastest, compiled_trials(result.module, result.runtime_names, lambda: result.call(x))
    )
    assert entry.tried > 3
    assert entry.device_us <= entry.default_us
    result.module.TUNED[entry.kernel, entry.gpu, entry.size_class] = {"ROWS": 16, "num_warps": 16}
    (launch,) = record_launches(lambda: result.call(x))
    assert (launch.arguments["ROWS"], launch.options["num_warps"]) == (16, 16)
    (launch,) = record_launches(lambda: result.call(x[:, :100]))
    assert launch.options["num_warps"] == 4
