"""Measurement chooses among the compiler's files. The files are real; clocks and GPU are not."""

import contextlib
import dataclasses
import time
import weakref
from types import SimpleNamespace

import pytest
import torch

import tritonize
from tritonize.compiler.generate import generate
from tritonize.errors import InputError
from tritonize.launches import interpreter
from tritonize.measure import timer
from tritonize.problem.files import import_file
from tritonize.problem.live import live_spec
from tritonize.problem.load import load_problem
from tritonize.problem.spec import ProblemSpec
from tritonize.records.optimization import Optimization
from tritonize.records.verdict import Failure, Verdict
from tritonize.report.optimization import optimization_report
from tritonize.search import fitting, racing, routes, track, tuning, workbench
from tritonize.search import optimize as search
from tritonize.search.generators import Generators
from tritonize.search.writing import stored_by_content
from tritonize.targets import targets_named
from tritonize.worker import Worker

REFERENCE = """\
import torch

def f(x):
    return {}

def get_inputs():
    return [torch.randn(8, 40)]
"""
BODIES = {
    "in one kernel": "x * 2 + 1",
    "in two kernels": "1 + (x * 2).sort(0).values * 0 + x * 2",
    "wrongly": "x * 2 + 3",
}
ONE, TWO, WRONG = BODIES
TORCH, BROKEN = "in PyTorch", "not at all"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The problem, and each of its rivals by route."""
    folder, rivals = tmp_path_factory.mktemp("racing"), {}
    for k, (route, body) in enumerate(BODIES.items()):
        (folder / f"f{k}.py").write_text(REFERENCE.format(body))
        generated = generate(load_problem(ProblemSpec.parse(folder / f"f{k}.py")))
        rivals[route] = dataclasses.replace(generated, torch_ops=[])
    plain = dataclasses.replace(rivals[ONE], kernels=0, torch_ops=["aten::matmul"])
    rivals[TORCH] = dataclasses.replace(plain, source=REFERENCE.format(BODIES[ONE]))
    rivals[BROKEN] = dataclasses.replace(plain, source=REFERENCE.format("x.view(7)"))
    return ProblemSpec.parse(folder / "f0.py"), {
        route: dataclasses.replace(x, route=route, source=f"{x.source}\nROUTE = {route!r}\n")
        for route, x in rivals.items()
    }


@pytest.fixture
def race(files, monkeypatch):
    """`race.run({route: microseconds})` optimizes as if on a GPU. Tuning halves a time."""
    if not interpreter.interpreting():
        pytest.skip("the files run on the CPU")
    interpreter.mend()
    spec, rivals = files
    world = SimpleNamespace(gpu=True, turns=0, inside=False, checked=[], compiled=[], host={})

    class Checker(contextlib.nullcontext):
        def __init__(self, *args, **options):
            super().__init__(self)

        def settle(self):
            pass

        def check(self, candidate, **options):
            module, x = import_file(candidate.path), torch.randn(2, 3)
            world.checked.append(module.ROUTE)
            if module.ROUTE != BROKEN and torch.allclose(module.f(x), x * 2 + 1):
                return Verdict(verdict="correct")
            return Verdict(verdict="wrong", failures=[Failure(check="values", detail="Off by 2.")])

    class Referee(Checker):
        options = search.BenchOptions()

        def measure(self, candidates, known, alone):
            world.known = known["triton"]
            return []

    def names_of(call):
        return call.func.__globals__

    def device_us(call):
        assert world.inside
        return world.times[names_of(call)["ROUTE"]] / (2 if names_of(call).get("TUNED") else 1)

    def sampled(clock):
        return lambda calls, budget: {k: [clock(call)] for k, call in calls.items()}

    @contextlib.contextmanager
    def alone():
        time.sleep(0.01)
        world.turns, world.inside = world.turns + 1, True
        try:
            yield
        finally:
            world.inside = False

    def precompile(launches, meanwhile):
        assert not world.inside
        meanwhile()
        world.compiled.append(launches)

    def run(times, port=False, **options):
        world.times, entered = times, [rivals[route] for route in times]
        monkeypatch.setattr(workbench, "compile_problem", lambda spec: (entered, world.gpu))
        outcome = search.optimize(spec, isolate=False, alone=alone, port=port, **options)
        world.source = " ".join(outcome.source.split())
        world.report = "\n".join(map(str, optimization_report(outcome.record)))
        return outcome.record

    wall_us = sampled(lambda call: world.host.get(names_of(call)["ROUTE"], 0))
    for owner, name, fake in [
        (search, "Checker", Checker),
        (search, "Referee", Referee),
        (workbench, "architecture", lambda: "sm_90"),
        (track, "DEVICE", "cpu"),
        (track, "precompile", precompile),
        (track, "gc", SimpleNamespace(collect=lambda: None)),
        (timer, "clock", lambda call: (0, device_us(call.thunk))),
        (timer, "device_times", sampled(device_us)),
        (timer, "wall_times", wall_us),
        (tuning, "clock", lambda call: (0, 10)),
        (tuning, "device_times", lambda thunks, budget: {k: [10 - k] for k in thunks}),
        (tuning, "CANDIDATES", dict.fromkeys(tuning.CANDIDATES, lambda *_: [{"num_warps": 2}])),
        (torch.cuda, "get_device_name", lambda: "Fake"),
    ]:
        monkeypatch.setattr(owner, name, fake)
    world.run = run
    return world


def fates(record):
    return [(rival.fate, rival.default_us, rival.final_us) for rival in record.rivals]


def test_the_fastest_after_tuning_wins_and_one_far_behind_is_not_tuned(race):
    record = race.run({TORCH: 100, TWO: 170, ONE: 150})
    assert fates(record) == [("slower", 100, 100), ("slower", 170, None), ("chosen", 150, 75)]
    assert (record.route, race.checked, race.turns) == (ONE, [ONE], 1)
    assert [entry.config["num_warps"] for entry in record.tuned] == [2]
    line = (
        "Route: in one kernel (75.0 us), over in PyTorch (100.0 us); "
        "in two kernels (170.0 us before tuning)."
    )
    assert line in race.report and line in race.source
    assert 0.01 <= record.waited_seconds < record.seconds
    assert Optimization.model_validate_json(record.model_dump_json()) == record

    (launches,) = race.compiled
    assert len({id(launch.kernel) for launch in launches}) == 3
    assert {launch.options["num_warps"] for launch in launches} == {2, 4}
    assert all(next(iter(launch.arguments.values())).is_meta for launch in launches)


@pytest.mark.parametrize("times", [{ONE: 202, TORCH: 100}, {TORCH: 101, ONE: 200}])
def test_a_tie_goes_to_the_earlier(race, times, monkeypatch):
    monkeypatch.setattr(racing, "_WORTH_TUNING", 3)
    assert race.run(times).route == next(iter(times))


def test_the_host_counts_where_it_is_slower_and_the_vendor_can_win(race):
    race.host = {ONE: 30, TORCH: 12}
    record = race.run({ONE: 4, TORCH: 5})
    assert fates(record) == [("slower", 30, None), ("chosen", 12, None)]
    assert record.torch_ops == race.known["torch_ops"] == ["aten::matmul"]


def test_a_wrong_winner_is_named_and_the_next_is_tuned_in_its_turn(race):
    record = race.run({TORCH: 9000, ONE: 6000, WRONG: 3000})
    assert (record.verdict, race.checked, race.turns) == ("correct", [WRONG, ONE], 2)
    assert [rival.fate for rival in record.rivals] == ["slower", "chosen", "wrong"]
    assert record.tuned
    for text in (race.report, race.source):
        assert "failed the check): values: Off by 2." in text


def test_one_that_does_not_run_drops_out(race):
    record = race.run({BROKEN: 1, ONE: 100, TORCH: 60})
    assert fates(record) == [("failed", None, None), ("slower", 100, None), ("chosen", 60, None)]
    assert "Not at all (did not run): RuntimeError: shape" in race.report
    assert "RuntimeError" in race.known["notes"][0]
    assert (race.checked, race.turns) == ([TORCH], 1)


def test_if_none_passes_nothing_is_kept(race):
    record = race.run({BROKEN: 1, WRONG: 100})
    assert (record.verdict, race.checked) == ("wrong", [WRONG])
    assert "did not run" in race.report and "failed the check" in race.report


def test_if_the_race_itself_fails_the_first_is_tuned_and_kept(race, monkeypatch):
    monkeypatch.setattr(timer, "device_times", lambda *args: 1 / 0)
    record = race.run({ONE: 100, TORCH: 1})
    assert record.route == ONE and record.tuned
    assert "Nothing was measured to choose it" in race.report
    assert "ZeroDivisionError" in record.rivals[1].detail


def test_no_file_keeps_its_temporaries_while_another_runs(race, monkeypatch):
    made, launch_sites = [], tuning.launch_sites

    def watched(*args):
        assert not any(tensor() is not None for tensor in made)
        sites = launch_sites(*args)
        made.extend(weakref.ref(x) for site in sites for x in site.args[1:2] if x.is_cpu)
        return sites

    monkeypatch.setattr(tuning, "launch_sites", watched)
    record = race.run({WRONG: 100, ONE: 90})
    assert fates(record) == [("slower", 100, 50), ("chosen", 90, 45)]
    assert len(made) == 4 and not any(tensor() is not None for tensor in made)


def test_a_single_file_is_compiled_ahead_and_tuned_but_not_raced(race):
    record = race.run({TWO: None})
    assert (record.rivals, len(record.tuned), len(race.compiled), race.turns) == ([], 2, 1, 1)
    assert "Route: in two kernels." in race.report


def test_a_kernel_with_next_to_nothing_to_do_is_not_tuned(race, tmp_path):
    path = tmp_path / "f.py"
    reference = REFERENCE.format("x.sum(1), y + 1").replace("f(x)", "f(x, y)")
    path.write_text(reference.replace("40)", "4000), torch.randn(7)"))
    spec = ProblemSpec.parse(path)
    generated = generate(load_problem(spec))
    files = [(stored_by_content(tmp_path, generated.source), generated)]
    course = track.Track(spec, files)
    course.build_inputs()
    course.warm_up(0)
    assert (generated.kernels, [entry.kernel for entry in course.tune(0)]) == (2, ["f_rows"])


@pytest.mark.slow
def test_the_compilers_own_rivals_share_a_modules_state(race, tmp_path):
    module = torch.nn.Sequential(torch.nn.Conv2d(16, 16, 3), torch.nn.ReLU())
    spec = live_spec(module, [torch.randn(2, 16, 6, 6)], isolate=False)
    rivals = workbench.compile_problem(spec)[0]
    course = track.Track(spec, [(stored_by_content(tmp_path, x.source), x) for x in rivals])
    course.compile_ahead()
    course.build_inputs()
    for k, rival in enumerate(rivals):
        course.warm_up(k)
        assert bool(course.tune(k)) == bool(rival.kernels)
    assert len(rivals) > 1 and race.compiled[0]
    kept = [x.generated for x in routes.entrants_of(rivals, "triton") if not x.left_out]
    assert kept and not any(x.torch_ops for x in kept)


def test_without_a_gpu_the_first_that_passes_is_kept_and_that_is_said(race):
    race.gpu = False
    record = race.run({WRONG: 1, ONE: 1, TORCH: 1})
    assert [rival.fate for rival in record.rivals] == ["wrong", "chosen", "unmeasured"]
    assert (race.turns, race.compiled) == (0, [])
    for text in (race.report, race.source):
        assert "Route: in one kernel. Nothing was measured to choose it" in text
        assert "Wrongly (failed the check)" in text


@pytest.mark.parametrize("route, kept", [("triton", ONE), ("vendor", TORCH)])
def test_a_route_can_be_asked_for(race, route, kept):
    race.run({ONE: None, TORCH: None}, route=route)
    assert f"Route: {kept}, by --route {route}." in race.report


def test_a_route_counts_only_products(files):
    ops = [["aten::topk", "aten::sort"], ["aten::linear"], ["aten::linear", "aten::conv2d"]]
    rivals = [dataclasses.replace(files[1][ONE], torch_ops=each) for each in ops]
    for route, kept in {"triton": 0, "vendor": 2}.items():
        entrants = routes.entrants_of(rivals, route)
        assert [k for k, entrant in enumerate(entrants) if not entrant.left_out] == [kept]


def test_a_bad_route_is_refused(files):
    with pytest.raises(InputError, match="--route takes triton or vendor, not 'cudnn'"):
        tritonize.optimize(torch.relu, [torch.ones(2)], route="cudnn", isolate=False)
    with pytest.raises(InputError, match="--generator compiler"):
        search.optimize(files[0], route="triton", generators=Generators(command="x", ours=False))


def test_an_older_record_opens(race):
    stored = race.run({TORCH: 1}).model_dump(exclude={"route", "rivals", "waited_seconds"})
    assert Optimization.model_validate(stored).routing() == ""


@pytest.mark.slow
def test_other_gpus_are_compiled_for_the_winner_alone(race, monkeypatch):
    monkeypatch.setattr(fitting, "TARGETS", targets_named(["sm_80"]))
    record = race.run({TWO: 100, ONE: 10}, port=True)
    assert [(fit.target, fit.fits) for fit in record.targets] == [("sm_80", True)]


CPU_TRACK = """
from tritonize.search import track
track.DEVICE = "cpu"
track._times = lambda calls, rough: dict.fromkeys(calls, 1.0)
Track = track.Track
"""


@pytest.mark.slow
def test_the_others_go_on_when_one_ends_the_worker(files, tmp_path, monkeypatch):
    spec, plain = files[0], files[1][TORCH]
    (tmp_path / "cpu_track.py").write_text(CPU_TRACK)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(racing, "_TRACK", "cpu_track:Track")
    sources = [plain.source, REFERENCE.format("__import__('os')._exit(7)"), plain.source]
    entered = {routes.Entrant(plain): stored_by_content(tmp_path, source) for source in sources}
    with Worker() as bench:
        racing.Race(spec, bench, lambda: None, contextlib.nullcontext).run(entered)
    assert [(x.final_us, "status 7" in x.error) for x in entered] == [
        (1.0, False),
        (None, True),
        (1.0, False),
    ]


@pytest.mark.gpu
@pytest.mark.alone
def test_a_real_race(files, monkeypatch, tmp_path):
    rivals, path = files[1], tmp_path / "large.py"
    path.write_text(REFERENCE.format(BODIES[ONE]).replace("8, 40", "4096, 4096"))
    entered = [rivals[route] for route in (BROKEN, TORCH, WRONG, ONE)]
    monkeypatch.setattr(workbench, "compile_problem", lambda spec: (entered, True))
    monkeypatch.setattr(routes, "ROUTE_TIE", 1.2)  # so that the wrong one is sure to come first
    record = search.optimize(ProblemSpec.parse(path), isolate=False, port=False).record
    assert [rival.fate for rival in record.rivals] == ["failed", "slower", "wrong", "chosen"]
    assert record.verdict == "correct" and record.timed and record.tuned
    assert record.rivals[3].final_us < record.rivals[1].default_us
