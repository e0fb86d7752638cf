"""The README's chart."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from report.invented import CPU, record, run

from tritonize.errors import InputError
from tritonize.records.measurement import Case
from tritonize.records.store import append
from tritonize.report.speedups import readme_chart

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "chart.py"


def test_the_same_records_in_any_order_give_the_same_bytes(tmp_path):
    records = [*run(size=1), *run(300, None, size=9), *run(problem="a$b$ <c>\x01", triton=400)]
    append(tmp_path / "results.jsonl", records[::-1])
    (tmp_path / "matplotlibrc").write_text("font.size: 30\ntext.usetex: True\n")
    subprocess.run([sys.executable, SCRIPT, ".", "-o", "chart.svg"], cwd=tmp_path, check=True)
    chart = (tmp_path / "chart.svg").read_text(encoding="utf-8")
    assert chart == readme_chart(records)
    texts = set(ElementTree.fromstring(chart).itertext())
    assert {"2.00x", "3.00x", "0.50x", "torch.compile: not timed"} <= texts
    assert any(text.startswith("a$b$ <c>") for text in texts)
    assert chart.count('class="speedup"') == 5


def test_a_size_that_crashed_keeps_its_place_and_pytorch_gets_its_credit():
    crash = record(time=None, checked="unchecked", case=Case(problem="a_large"), task="a_large@1")
    small = run(problem="a", task="a_small@1", candidate={"torch_ops": ["aten::mm"]})
    texts = list(ElementTree.fromstring(readme_chart([crash, *small])).itertext())
    in_order = ["2.00x, part PyTorch", "Small inputs", "triton: failed", "Large inputs"]
    assert [text for text in texts if text in in_order] == in_order


def test_it_does_not_mix_devices():
    with pytest.raises(InputError, match="one device"):
        readme_chart(run() + run(machine=CPU))
