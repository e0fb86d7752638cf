"""Every configuration that the tuner may pick is valid across its size class."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from compiling_programs import assert_same, compiled, tensor

from tritonize.launches import interpreter
from tritonize.launches.record import record_launches
from tritonize.ops.kernels import fft, grouped_mm, spmv
from tritonize.problem.spec import Settings
from tritonize.runtime import plans
from tritonize.runtime import products as product_plans
from tritonize.search import tuning
from tritonize.search.track import TunableFile
from tritonize.search.tuning import CANDIDATES, fastest, launch_sites


def pooled(x):
    return torch.nn.functional.max_pool2d(x, 2)


# For each plan: a program, the example that selects the plan, and a size to run.
CASES = {
    "plan_flat": (lambda x: x + 1, (4, 6), (3, 700)),
    "plan_tiles": (lambda x: x[1:, 1:] - x[:-1, :-1], (4, 6), (9, 49)),
    "plan_transpose": (lambda x: x.t().contiguous(), (4, 6), (70, 45)),
    "plan_window_tiles": (pooled, (2, 3, 8, 8), (2, 3, 7, 9)),
    "plan_window_transpose": (
        lambda x: pooled(x.movedim(3, 1)).contiguous(),
        (2, 8, 8, 3),
        (2, 7, 9, 3),
    ),
    "plan_window_rows": (lambda x: pooled(x).amax(3), (2, 3, 8, 8), (2, 3, 7, 9)),
    "plan_window_columns": (lambda x: pooled(x).amax(1), (2, 3, 8, 8), (2, 3, 7, 9)),
    "plan_rows": (lambda x: x.softmax(1), (4, 6), (9, 200)),
    "plan_columns": (lambda x: x.softmax(0), (4, 6), (20, 90)),
    "plan_long_rows": (lambda x: x.var(1), (4, 6), (2, 2501)),
    "plan_long_columns": (lambda x: x.amax(0), (4, 6), (300, 70)),
    "plan_split_rows": (lambda x: x.amax(1), (2, 2**20), (2, 17001)),
    "plan_split_columns": (lambda x: x.amax(0), (2**14, 64), (300, 70)),
    "plan_scan_rows": (lambda x: x.cumsum(1), (4, 6), (9, 50)),
    "plan_scan_columns": (lambda x: x.cumsum(0), (4, 6), (20, 90)),
    "plan_scan_long_rows": (lambda x: (x > 0).cumsum(1), (4, 6), (2, 4101)),
    "plan_scan_long_columns": (lambda x: (x > 0).cumsum(0), (4, 6), (150, 20)),
    "plan_triple_dot": (lambda x: (x > 0).float() @ (x < 0).float().T, (4, 6), (140, 35)),
    "plan_dot": (lambda x: torch.conv1d(x.sign(), x[..., :2].sign()), (5, 6, 9), (3, 6, 50)),
    "plan_stencil": (lambda x: torch.conv1d(x.sign(), x[..., :2].sign()), (5, 2, 9), (3, 2, 90)),
}


def products(a, b):
    return [x @ y for x, y in zip(a, b, strict=True)]


def factors(inner):
    return [[tensor(*s, dtype=torch.float16) / 4 for _ in "ab"] for s in [(9, inner), (inner, 8)]]


# For each plan: a program and its arguments.
LIBRARY_CASES = {
    "plan_fft_rows": (lambda x: torch.fft.rfft(x), lambda: [tensor(80, 16)]),
    "plan_fft_pairs": (
        lambda x, gain: torch.fft.irfft(torch.fft.rfft(x, 128) * gain),
        lambda: [tensor(80, 50), torch.complex(tensor(65), tensor(65))],
    ),
    "plan_fft_pass": (lambda x: torch.fft.rfft(x, norm="ortho"), lambda: [tensor(2**15)]),
    "plan_spmv_shares": (lambda a, x: a @ x, lambda: [tensor(30, 40).to_sparse_csr(), tensor(40)]),
    "plan_grouped": (products, lambda: factors(8)),
    "plan_grouped_unaligned": (products, lambda: factors(7)),
}


def normed(x, weight):
    return torch.rms_norm(x, weight.shape, weight)


def turned(x, weight):
    even, odd = x[:, 0::2], x[:, 1::2]
    return torch.stack([even * weight - odd, odd * weight + even], -1).flatten(1)


# For each plan: a program, the shapes of the example that selects the plan, and shapes to run.
TRAINING_CASES = {
    "plan_sweep": (normed, [(4096, 1024), (1024,)], [(9, 200), (200,)]),
    "plan_long_sweep": (normed, [(4096, 1024), (1024,)], [(2, 9001), (9001,)]),
    "plan_pairs": (turned, [(64, 128), (64,)], [(9, 40), (20,)]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINING_CASES)
def test_candidates_give_the_same_gradients(name):
    if interpreter.interpreting():
        interpreter.mend()
    program, example, shapes = TRAINING_CASES[name]
    example = [torch.empty(shape, device="meta", requires_grad=True) for shape in example]
    result = compiled(program, *example, settings=Settings(backward=True))
    args = [tensor(*shape).requires_grad_() for shape in shapes]

    def step(function):
        out = function(*args)
        return out, torch.autograd.grad(out, args, tensor(*out.shape, seed=3))

    default, seen = getattr(result.module, name), []
    setattr(result.module, name, lambda width, *sizes: seen.append(sizes) or default(width, *sizes))
    step(result.call)
    for config in CANDIDATES[name](*seen[0]):
        setattr(result.module, name, lambda *args, config=config: default(*args, **config))
        result.module.LAUNCHES.clear()
        assert_same(step(result.call), step(program))


def test_every_plan_has_candidates():
    names = {
        name for module in (plans, product_plans, fft, grouped_mm, spmv) for name in vars(module)
    }
    tuned = {name for name in names if name.startswith("plan_")} - {"plan_spmv_mend"}
    assert tuned == {*CANDIDATES} == {*CASES, *LIBRARY_CASES, *TRAINING_CASES}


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


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("name", LIBRARY_CASES)
def test_the_librarys_candidates_compute_the_same(name):
    if interpreter.interpreting():
        interpreter.mend()
    program, make = LIBRARY_CASES[name]
    result, results = compiled(program, *(args := make())), []
    names = result.runtime_names
    sites = launch_sites(result.module, names, lambda: results.append(result.call(*args)))
    assert {site.plan.__name__ for site in sites} == {name}
    assert_same(results[0], program(*args), 4e-3)
    default = getattr(result.module, name)
    for config in sites[-1].distinct([{}, *CANDIDATES[name](*sites[-1].extents)])[1:]:
        setattr(result.module, name, lambda *args, c=config, **tuned: default(*args, **c | tuned))
        result.module.LAUNCHES.clear()
        assert_same(result.call(*args), results[0], 4e-3)


def test_what_a_table_of_addresses_points_to_outlives_the_call():
    result, last = compiled(products, *factors(8)), []

    def call():
        last.append(weakref.ref(result.call(*factors(8))[-1]))

    sites = launch_sites(result.module, result.runtime_names, call)
    gc.collect()
    assert (len(sites), last[0]().shape) == (1, (9, 8))


@pytest.mark.gpu
def test_the_tuned_configuration_is_the_one_that_runs():
    x = tensor(4096, 1024)
    result = compiled(lambda x: x.softmax(1), x)
    file = TunableFile(result.module, result.runtime_names, lambda: result.call(x))
    (entry,) = map(fastest, file.trials())
    assert entry.tried > 3
    assert entry.device_us <= entry.default_us
    result.module.TUNED[entry.kernel, entry.gpu, entry.size_class] = {"ROWS": 16, "num_warps": 16}
    (launch,) = record_launches(lambda: result.call(x))
    assert (launch.arguments["ROWS"], launch.options["num_warps"]) == (16, 16)
    (launch,) = record_launches(lambda: result.call(x[:, :100]))
    assert launch.options["num_warps"] == 4


@pytest.mark.parametrize(
    ("first_calls", "hasty", "expected"),
    [
        ([1200, 1000, 1050], True, [1200, 999, 1049]),
        ([1200, 1000, 1100], True, [1200, 1000, 1100]),
        ([120, 100, 110], True, [119, 99, 109]),
        ([1200, 1000, 1100], False, [1199, 999, 1099]),
    ],
    ids=["two are near", "one is far ahead", "a short kernel", "no haste"],
)
def test_one_call_rules_out_only_a_long_kernels_slow_configurations(
    monkeypatch, first_calls, hasty, expected
):
    """Sampling finds a microsecond less than the first call, so that it shows."""
    site = SimpleNamespace(run=lambda config: config["us"])
    monkeypatch.setattr(tuning, "clock", lambda call: (0, call.thunk()))
    monkeypatch.setattr(
        tuning, "device_times", lambda thunks, budget: {k: [f() - 1] for k, f in thunks.items()}
    )
    trial = site, [{"us": us} for us in first_calls]
    assert tuning.median_times(trial, hasty) == dict(enumerate(expected))
