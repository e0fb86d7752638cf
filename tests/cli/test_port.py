"""`tritonize port`, as a user runs it."""

import json
from pathlib import Path

import pytest
from report.commands import exit_status, without_torch

from tritonize.records.porting import PortedKernel, PortedTarget, Porting

FILES = Path(__file__).parents[1] / "port" / "files"


def test_a_sweep_with_a_misfit_as_json_without_torch():
    sizes = ("--input", "f32[N]", "--sweep", "N=64,8388608")
    done = without_torch("port", "tall.py", "-t", "h100,l4", *sizes, "--json", cwd=FILES)
    result = json.loads(done.stdout)
    assert (done.returncode, result["schema"], result["evidence"]) == (1, 1, "compiled only")
    assert [each["target"] for each in result["targets"]] == ["sm_90", "sm_89"]
    small, large = result["targets"][0]["kernels"]
    assert small.keys() >= {"name", "registers", "spill_bytes", "shared_bytes", "occupancy"}
    assert (small["fits"], large["fits"], large["case"]) == (True, False, "f32[8388608]")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("tall.py", "--target", "voodoo2"), "sm_90 (h100, h200)"),
        (("absent.py",), "no such file"),
        (("tall.py", "--force"), "--bundle DIR"),
        (("tall.py", "--bundle", "tall.py"), "tall.py"),
    ],
)
def test_bad_usage_is_refused_before_any_work(args, message, capsys):
    assert exit_status("port", *args, cwd=FILES) == 2
    printed = " ".join(capsys.readouterr().err.split())
    assert message in printed and "Compiling" not in printed


@pytest.mark.parametrize("width", [40, 60, 80])
def test_a_narrow_terminal_gets_every_figure(monkeypatch, capsys, width):
    kernel = PortedKernel(
        name="k", fits=True, registers=63, shared_bytes=2048, threads=128, limiters=["registers"]
    ).model_copy(update={"occupancy": 0.5, "matrix_instructions": ["wgmma"]})
    target = PortedTarget(target="sm_90", fits=True, kernels=[kernel])
    found = Porting(file="tall.py", subject="f", fits=True, triton_version="3.6", targets=[target])
    monkeypatch.setattr("tritonize.port.driver.port", lambda *args, **options: found)
    monkeypatch.setenv("COLUMNS", str(width))
    assert exit_status("port", "tall.py", cwd=FILES) == 0
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) <= width
    assert all(word in text for word in ("regs", "63", "2K", "50%", "registers", "wgmma"))
