"""`tritonize tune`, as a user runs it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tritonize.launches.record import record_launches
from tritonize.problem.files import import_file
from tritonize.records.stamp import provenance

EXAMPLES = Path(__file__).parents[2] / "examples"


def tune(example, folder, *args, **env):
    path = folder / example
    path.write_bytes((EXAMPLES / example).read_bytes())
    command = [sys.executable, "-m", "tritonize", "tune", path, *args]
    return path, subprocess.run(command, capture_output=True, text=True, env=os.environ | env)


@pytest.mark.parametrize(
    "example, message",
    [("softmax.py", "tritonize did not write it"), ("softmax_triton.py", "Tuning needs a GPU")],
)
def test_a_foreign_file_or_no_gpu_exits_2(tmp_path, example, message):
    path, done = tune(example, tmp_path, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and "Traceback" not in done.stderr
    assert path.read_bytes() == (EXAMPLES / example).read_bytes()


@pytest.mark.gpu
def test_a_sweep_is_entered_and_then_runs(tmp_path):
    sweep = "--input", "bf16[2048,N]", "--sweep", "N=768,1024,20001"
    path, done = tune("softmax_triton.py", tmp_path, *sweep, "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["written"], provenance(path)) == (True, "ours")
    assert [(e["kernel"], len(e["sizes"]), e["rejected"]) for e in result["entries"]] == [
        ("softmax_rows", 2, []),
        ("softmax_long_rows", 1, []),
    ]
    module = import_file(path)
    for entry in result["entries"]:
        x = torch.randn(entry["sizes"][0]["extents"], dtype=torch.bfloat16, device="cuda")
        (launch,) = record_launches(lambda x=x: module.softmax(x))
        assert entry["config"].items() <= (launch.arguments | launch.options).items()
        torch.testing.assert_close(module.softmax(x), x.softmax(1))


def run(*args, **env):
    command = [sys.executable, "-m", "tritonize", *args]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | env)


@pytest.mark.parametrize("args, message", [([], "Tuning needs a GPU"), (["--tf32"], "for a file")])
def test_ops_exits_2_and_writes_nothing(tmp_path, args, message):
    done = run("tune", "ops", *args, CUDA_VISIBLE_DEVICES="", TRITONIZE_CACHE_DIR=str(tmp_path))
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "ops").exists()


@pytest.mark.gpu
def test_ops_is_tuned_for_one_head_size(tmp_path):
    done = run("tune", "ops", "--head-size", "64", "--json", TRITONIZE_CACHE_DIR=str(tmp_path))
    assert done.returncode == 0, done.stderr
    entries = json.loads(done.stdout)["entries"]
    assert [(e["kernel"], e["action"], e["rejected"]) for e in entries] == [
        (kernel, "added", [])
        for kernel in ("attention_forward", "attention_backward", "paged_parts")
    ]
    assert all(e["tried"] > 2 for e in entries)
    stored = json.loads((tmp_path / "ops" / "tuned.json").read_text())["entries"]
    assert [e["config"] for e in stored] == [e["config"] for e in entries]


@pytest.mark.gpu
def test_attention_is_optimized_checked_and_tuned(tmp_path):
    reference = EXAMPLES.parent / "src/tritonize/suite/builtin/attention.py"
    done = run("optimize", reference, "-o", path := tmp_path / "k.py", "--json")
    assert done.returncode == 0 and json.loads(done.stdout)["verdict"] == "correct", done.stderr
    done = run("tune", path, "--json")
    assert done.returncode == 0, done.stderr
    (entry,) = json.loads(done.stdout)["entries"]
    assert (entry["rejected"], provenance(path)) == ([], "ours")
    key = ("attention_forward", torch.cuda.get_device_name(), (64, 2))
    assert import_file(path).TUNED[key] == entry["config"]
