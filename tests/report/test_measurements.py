"""What `bench` prints."""

import pytest
from report.invented import GPU_CEILINGS, record, roofline
from rich.console import Console

from tritonize.measure.advice import benchmark_of
from tritonize.report.measurements import benchmark_report


def printed(records, width=80):
    console = Console(width=width)
    with console.capture() as capture:
        for part in benchmark_report(benchmark_of(records)):
            console.print(part)
    return capture.get()


@pytest.mark.parametrize("width", [40, 62, 80, 120])
def test_no_name_or_figure_is_cut_at_any_width(width):
    records = [record("eager", 1202.6), record("softmax_triton", 179.4, checked="unchecked")]
    text = printed(records, width)
    assert "softmax_triton (unchecked)" in text and "\u2026" not in text
    assert all(figure in text for figure in ("1,202.6", "179.4", "6.70x"))


def test_large_counts_have_no_exponent():
    ceilings = GPU_CEILINGS.model_copy(update={"flops_per_s": {"fp32": 1.4e15}})
    text = printed([record("eager", roofline=roofline(8, 11 * 10**11, ceilings))])
    assert "1.1 TFLOP take" in text and "1,400 TFLOP/s" in text


def test_an_unknown_bound_is_said_to_be_unknown():
    line = roofline(8, 0)
    costs = line.costs.model_copy(update={"uncounted": ["rand"]})
    line = line.model_copy(update={"bound": "unknown", "costs": costs})
    assert "No bound is known. Not counted: rand." in printed([record("eager", roofline=line)])
