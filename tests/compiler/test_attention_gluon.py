"""The Gluon kernel in a generated file, and the portable one wherever that cannot serve."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from compiling_programs import DEVICE, assert_same, compiled, imported, tensor
from ops.comparing import replayed
from ruff.__main__ import find_ruff_bin

from tritonize.launches import interpreter
from tritonize.launches.record import record_launches


def causal(q, k, v):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    return scores.masked_fill(~seen, -torch.inf).softmax(-1) @ v


def qkv(length=70, size=64):
    return [tensor(1, 2, length, size, dtype=torch.float16) for _ in range(3)]


def expected(*args):
    return causal(*(x.float() for x in args)).half()


@pytest.fixture(scope="module")
def source():
    if interpreter.interpreting():
        interpreter.mend()
    return compiled(causal, *qkv()).source


def on_hopper(source, monkeypatch):
    module = imported(source)
    module.attention_generation = lambda device: "sm_90"
    gpu = SimpleNamespace(multi_processor_count=132)
    if DEVICE == "cpu":
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    return module


def first_kernel(function, *args):
    return record_launches(lambda: function(*args))[0].name


def test_the_file_is_clean_and_runs_anywhere(source):
    assert "from tritonize" not in source and max(map(len, source.splitlines())) <= 100
    command = [find_ruff_bin(), "check", "--isolated", "--no-cache", "--stdin-filename=file.py"]
    assert subprocess.run(command, input=source, text=True).returncode == 0
    function, args = imported(source).causal, qkv()
    assert_same(function(*args), expected(*args))
    traced = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert torch.equal(traced(*args), function(*args))


def test_hopper_takes_it_for_heads_of_33_to_128(source, monkeypatch):
    function = on_hopper(source, monkeypatch).causal
    names = [first_kernel(function, *qkv(size=size)) for size in (32, 40, 128, 136)]
    assert names == ["attention_forward", "hopper_forward", "hopper_forward", "attention_forward"]


def test_without_gluon_it_imports_and_warns_once(source, monkeypatch, recwarn):
    monkeypatch.setitem(sys.modules, "triton.experimental.gluon.nvidia.hopper", None)
    function = on_hopper(source, monkeypatch).causal
    assert [first_kernel(function, *qkv()) for _ in range(2)] == ["attention_forward"] * 2
    (said,) = [str(w.message) for w in recwarn if "portable kernel" in str(w.message)]
    assert "gluon.nvidia.hopper" in said


def test_a_failed_compilation_leaves_it_to_the_portable_kernel(source, monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError("PassManager::run failed")

    module, args = on_hopper(source, monkeypatch), qkv()
    module.hopper_forward.run = fail
    with pytest.warns(UserWarning, match="PassManager"):
        assert_same(module.causal(*args), expected(*args))


def test_gluons_names_give_way_to_the_users(monkeypatch):
    def tma(gl, gluon, hopper_launch):
        return (gl @ gluon.mT).softmax(-1) @ hopper_launch

    module = on_hopper(compiled(tma, *qkv()).source, monkeypatch)
    assert first_kernel(module.tma, *qkv()) == "hopper_forward"
    assert "tma2.store_wait" in module.hopper_attend.src


@pytest.mark.slow
def test_it_ports_with_gluon_on_sm_90_alone(source, tmp_path):
    (path := tmp_path / "k.py").write_text(source)
    inputs = ["--input", "f16[2,4,512,128]"] * 3
    command = [sys.executable, "-m", "tritonize", "port", f"{path}:causal", *inputs, "--json"]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"TRITON_INTERPRET": "0"})
    targets = json.loads(done.stdout)["targets"]
    assert len(targets) == 8 and all(target["fits"] for target in targets)
    gluon = [t["target"] for t in targets if "hopper_forward" in [k["name"] for k in t["kernels"]]]
    assert gluon == ["sm_90"]


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "size"), [(1100, 128), (4200, 64), (333, 40)])
def test_on_a_gpu_eager_compiled_and_in_a_graph(source, length, size):
    module, (q, k, v) = imported(source), qkv(length, size)
    result = module.causal(q, k, v)
    assert_same(result, expected(q, k, v))
    assert torch.equal(torch.compile(module.causal, fullgraph=True)(q, k, v), result)
    assert torch.equal(replayed(lambda q: module.causal(q, k, v), q), module.causal(q, k, v))
    module.LAUNCHES.clear()  # A repeated launch is direct, and so is not recorded.
    is_hopper = torch.cuda.get_device_capability() == (9, 0)
    assert (first_kernel(module.causal, q, k, v) == "hopper_forward") == is_hopper
