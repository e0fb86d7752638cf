"""`torch.compile(backend="tritonize")` against eager PyTorch."""

import copy
import dataclasses
import os
import subprocess
import sys
import tomllib
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from backend.calls import assert_compiled, assert_trains_alike, close, compiled, gated, rand
from compiling_programs import DEVICE
from torch import nn
from torch.utils.checkpoint import checkpoint

from tritonize import InputError
from tritonize.backend import (
    FallbackWarning,
    building,
    compile_graph,
    loading,
    rehearsing,
    reports,
    tuning,
    warming,
)
from tritonize.backend.options import parse_options
from tritonize.compiler.generate import Captured
from tritonize.problem.files import import_file

SLOW = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::tritonize.backend.FallbackWarning")


def test_it_trains_and_refuses_a_second_derivative():
    call, args = compiled(gated), (rand(3, 8, grad=True), rand(8, grad=True))
    assert_trains_alike(call, gated, *args)
    assert_compiled()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(call(*args).sum(), args, create_graph=True)


@pytest.mark.parametrize(
    "mode, options, message",
    [
        ("fastest", None, "no mode 'fastest'"),
        (None, {"tuen": True}, "no option 'tuen'. It takes tune"),
        (None, {"check": "yes"}, "'check' takes True or False"),
        (None, {"recompile_limit": -1}, "0 or more"),
        (None, {"output_dir": __file__}, "cannot be made"),
    ],
)
def test_bad_options_are_named(mode, options, message):
    with pytest.raises(InputError, match=message):
        parse_options(mode, options)


@SLOW
def test_two_processes_find_it_by_name_and_share_the_cache(tmp_path):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    target = project["project"]["entry-points"]["torch_dynamo_backends"]["tritonize"]
    (info := tmp_path / "entry-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: entry\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[torch_dynamo_backends]\ntritonize = {target}\n")
    (tmp_path / "main.py").write_text(
        f"import torch\nx = torch.ones(4, device='{DEVICE}')\n"
        "assert torch.compile(lambda x: x * 2 + 1, backend='tritonize')(x).sum() == 12\n"
        "from tritonize.backend import reports\n"
        "assert reports()[0].kernels == 1\n"
    )
    both = [subprocess.Popen([sys.executable, tmp_path / "main.py"], env=os.environ) for _ in "ab"]
    assert [process.wait() for process in both] == [0, 0]


@SLOW
def test_only_what_dynamo_left_open_is_free_and_nothing_is_checked_twice(tmp_path):
    def program(x, y, n, scale):
        return (x + y).reshape(x.shape[0] * 2, -1).softmax(-1) * n * scale

    call = compiled(program)
    for rows in (3, 4, 5, 9):
        args = rand(rows, 8, grad=True), rand(rows, 8), rows + 10, rows / 3
        assert_trains_alike(call, program, *args)
    assert_compiled()
    assert [report.compilations for report in reports()] == [1, 1]
    for path in (tmp_path / "cache/graphs").iterdir():
        assert "check_tensor" not in path.read_text()


@SLOW
@pytest.mark.parametrize("limit, compilations", [(8, 3), (1, 2)])
def test_it_compiles_again_where_its_own_assumption_fails(monkeypatch, limit, compilations):
    from tritonize.graph import capture

    attempt = capture._attempt
    monkeypatch.setattr(
        capture, "_attempt", lambda *args: None if args[2].sizes else attempt(*args)
    )
    call = compiled(lambda x: x.exp(), dynamic=True, recompile_limit=limit)
    for size in (3, 4, 5, 3, 5):
        close(call(x := rand(size)), x.exp())
    (report,) = reports()
    assert report.compilations == compilations
    assert bool(report.fallbacks) == (limit == 1)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


def modes(x):
    with torch.no_grad():
        scale = x.abs().amax()
    with torch.autocast(DEVICE, torch.bfloat16):
        y = (x / scale) @ x.t()
    return y.float() + 1


def writes_to_a_product(x):
    y = x.exp()
    torch._dynamo.graph_break()
    return y.clone().mul_(2) + F.linear(y[None], x).relu_().sum()


def writes_after_a_break(x):
    y = F.linear(x[None] * 2, x).view(-1)
    torch._dynamo.graph_break()
    return y.mul_(3).sin()


@SLOW
@pytest.mark.parametrize(
    "program, left",
    [
        (lambda x: torch.special.i0e(x * 2) + 1, "aten::special_i0e"),
        (lambda x: (x * 2).detach().to(torch.float8_e4m3fn).float() * x, "aten::_to_copy"),
        (lambda x: Reversed.apply(x.exp()) * 2, "autograd_function_apply"),
        (lambda x: checkpoint(torch.sin, x * 2, use_reentrant=False) + 1, "checkpoint"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1, "cond"),
        (modes, ""),
        (writes_to_a_product, ""),
        (writes_after_a_break, ""),
    ],
)
def test_what_it_cannot_take_stays_in_pytorch(program, left):
    tolerance = 5e-2 if program is modes else 1e-4
    assert_trains_alike(compiled(program), program, rand(4, 4, grad=True), tolerance=tolerance)
    assert_compiled()
    assert left in " ".join(op for report in reports() for op in report.torch_ops)


@SLOW
def test_a_whole_step_with_its_optimizer():
    def step(model, optimizer, x):
        model(x).tanh().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    first = nn.Linear(4, 3).to(DEVICE)
    models, x = (first, copy.deepcopy(first)), rand(2, 4)
    for model, call in zip(models, (step, compiled(step)), strict=True):
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        for _ in range(3):
            call(model, optimizer, x)
    close(*(model.state_dict() for model in models))
    assert not [x for report in reports() for x in report.fallbacks if "not compiled" in x]


@SLOW
def test_a_failure_of_the_compiler_warns_once(monkeypatch):
    monkeypatch.setattr(Captured, "file", lambda *args, **options: 1 / 0)
    call = compiled(gated)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_trains_alike(call, gated, rand(3, 8, grad=True), rand(8))
    (warning,) = [x for x in caught if x.category is FallbackWarning]
    assert "ZeroDivisionError" in str(warning.message)


@SLOW
def test_mutation_and_aliasing_are_eagers():
    def program(x, y):
        x.add_(1)
        z = x * y
        return x[1:], z, z.t()

    call = compiled(program)
    for overlap in (False, True, False):
        x = rand(4, 4)
        ours, theirs = ((t, t[:] if overlap else t + 1) for t in (x.clone(), x.clone()))
        view, z, turned = found = call(*ours)
        close((found, ours), (program(*theirs), theirs))
        assert view.data_ptr() == ours[0][1:].data_ptr() and z.data_ptr() == turned.data_ptr()
    assert reports()[0].kernels


@SLOW
def test_buffers_modes_and_the_check():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten()
    model = nn.Sequential(*layers).to(DEVICE)
    twin = copy.deepcopy(model)
    call = compiled(twin, check=True)
    for training in (True, True, False):
        x = rand(3, 2, 5, 5, grad=True)
        assert_trains_alike(call.train(training), model.train(training), x, tolerance=2e-3)
        close(twin.state_dict(), model.state_dict(), 2e-3)
    with torch.inference_mode():
        close(call(x), model(x), 2e-3)
    assert_compiled()
    assert [report.checked for report in reports()] == [1, 1, 1]


@SLOW
def test_the_check_allows_for_dropout_and_catches_a_wrong_kernel(monkeypatch):
    compiled(lambda x: F.dropout(x.exp(), 0.3), check=True)(rand(20, 20, grad=True))
    assert_compiled()
    original = Captured.file

    def wrong(*args, **options):
        file = original(*args, **options)
        return dataclasses.replace(file, source=file.source.replace("1.25", "1.2501"))

    monkeypatch.setattr(Captured, "file", wrong)
    close(compiled(lambda x: x * 1.25, check=True)(x := rand(50)), x * 1.25, 1e-7)
    assert "result 0 is off by" in reports()[-1].fallbacks[0]


@SLOW
def test_the_written_file_quotes_the_user_and_stands_alone(tmp_path):
    args = rand(3, 8, grad=True), rand(8, grad=True)
    compiled(gated, output_dir=tmp_path / "out")(*args)
    (path,) = reports()[0].files
    assert "# gate = (x * weight).sigmoid()" in path.read_text()
    function = getattr(import_file(path), path.stem)
    assert_trains_alike(lambda *args: function(*args)[0], gated, *args)
    with pytest.raises(ValueError, match="must be 3"):
        function(rand(4, 8), args[1])


@SLOW
def test_repeated_layers_share_kernels_unless_their_types_differ():
    def program(xs):
        return [x.flip(0) for x in xs]

    xs = [rand(8).to(dtype) for dtype in (torch.float32, torch.float64) for _ in range(10)]
    close(compiled(program)(xs), program(xs))
    assert reports()[0].kernels == 2


@SLOW
def test_every_launch_is_foreseen(monkeypatch):
    ready, seen = building._ready, []

    def noting(captured, routes, rehearse):
        file = ready(captured, routes, rehearse)
        seen.append(({x.name for x in warming.launches_of(file, rehearse)}, file.launched))
        return file

    monkeypatch.setattr(building, "_ready", noting)
    compiled(lambda x, w: gated(x, w).sort()[0] + 1)(rand(3, 8, grad=True), rand(8, grad=True))
    assert_compiled()
    ((foreseen, launched),) = seen
    assert foreseen == launched


@SLOW
def test_tuning_is_kept_and_used_unasked(tmp_path, monkeypatch):
    """With a made-up GPU and clock."""
    trials, times = [], iter([2.0, 1.0])

    def fastest(trial):
        trials.append(trial)
        return SimpleNamespace(config={"num_warps": 2})

    for module in (building, loading, tuning):
        monkeypatch.setattr(module, "gpu_name", lambda device: "Some GPU")
    monkeypatch.setattr(tuning.tuning, "fastest", fastest)
    monkeypatch.setattr(tuning, "device_times", lambda x, _: {"step": [x["step"]() or next(times)]})

    def run(**options):
        torch.compiler.reset()
        trials.clear()
        x = rand(4, 4)
        close(compiled(lambda x: (x @ x).tanh(), **options)(x), (x @ x).tanh())
        assert_compiled()
        return len(trials), reports()[-1].torch_ops

    assert run() == (0, [])
    count, vendor = run(tune=True)
    assert count and vendor
    assert run(tune=True) == run(output_dir=tmp_path) == (0, vendor)
    assert '{"num_warps": 2}' in reports()[-1].files[0].read_text()
    for path in (tmp_path / "cache/tuning").iterdir():
        path.write_text("{")
    times = iter([2.0, 1.0])
    assert run(tune=True) == (count, vendor)


@pytest.mark.gpu
def test_max_autotune_on_a_gpu(tmp_path):
    def program(x, w):
        return F.gelu(x @ w).softmax(-1)

    call = torch.compile(program, backend=compile_graph, mode="max-autotune")
    assert_trains_alike(call, program, rand(256, 64, grad=True), rand(64, 128, grad=True))
    assert_compiled()
    assert list((tmp_path / "cache/tuning").iterdir())


@SLOW
def test_flex_attention_is_listed_by_its_name():
    from torch.nn.attention.flex_attention import flex_attention

    compiled(lambda q: flex_attention(q.sin(), q, q).tanh())(rand(1, 1, 8, 16))
    (report,) = reports()
    assert "flex_attention" in " ".join(report.fallbacks + report.torch_ops)


def test_item_sees_a_write_through_an_alias():
    def program(x, counts, first):
        counts.add_(1)
        return x * first.item()

    x, counts = rand(3), torch.ones(3, device=DEVICE)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        close(compiled(program)(x, counts, counts[0]), x * 2)


def test_a_file_that_cannot_be_written_costs_no_kernels(tmp_path, monkeypatch):
    def refuse(path, text):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(building, "write_whole", refuse)
    with pytest.warns(RuntimeWarning, match=r"could not write .*\.py: Permission denied"):
        close(compiled(lambda x: x * 2 + 1, output_dir=tmp_path)(x := rand(3)), x * 2 + 1)
    assert_compiled()


def test_a_rehearsal_that_runs_out_of_memory_costs_no_kernels(monkeypatch):
    def exhaust(output):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(rehearsing, "_noise", exhaust)
    monkeypatch.setattr(building, "gpu_name", lambda device: "Some GPU")
    call = compiled(gated, check=True, tune=True)
    with pytest.warns(RuntimeWarning, match="out of memory"):
        assert_trains_alike(call, gated, rand(3, 8, grad=True), rand(8))
    assert_compiled()
    assert [item.split()[0] for item in reports()[0].skipped] == ["tune", "check"]
    assert not reports()[0].checked


def test_attention_gets_a_mask_that_is_whole_along_the_keys(tmp_path):
    def attend(q, keep):
        mask = (keep > 0.1).expand(2, 1, 8, 8)
        return F.scaled_dot_product_attention(q, q, q, attn_mask=mask).tanh()

    args = rand(2, 2, 8, 16), rand(8, 1).abs() + 1
    close(compiled(attend, output_dir=tmp_path)(*args), attend(*args))
    assert_compiled()
    (file,) = tmp_path.glob("*.py")
    work = file.read_text().partition("def run_graph")[2]
    assert "scaled_dot_product" in work and ".expand(" not in work
