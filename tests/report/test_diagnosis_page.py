"""The doctor's page, in a real browser."""

import pytest
from report.diagnosed import COMMAND, MARKUP, access, everything

from tritonize.records.diagnosis import Diagnosis, KernelSummary, Lane, TimelineSummary
from tritonize.report.diagnosis_page import render_diagnosis
from tritonize.report.diagnosis_pictures import cache_lines, outline, point_of


def test_every_mark_is_measured_and_every_name_is_text(open_page):
    page = open_page(render_diagnosis(everything()))
    assert page.locator("h1").inner_text() == "2 things worth fixing"
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    assert f"See {MARKUP}." in page.locator(".finding").first.inner_text()
    assert "saving not measured" in page.locator(".finding").last.inner_text()
    assert "\x1b" not in page.content() and page.locator(".command").inner_text() == COMMAND

    assert page.locator(".mark title").all_text_contents() == [f"1. {MARKUP}: 1.0 TFLOP/s"]
    assert "no FLOPs: copy" in page.locator("#roofline").inner_text()
    assert "not measured: untimed" in page.locator("#roofline").inner_text()
    levels = page.locator(".traffic").first.locator("dd").all_inner_texts()
    assert [text.strip() for text in levels] == ["not measured", "not measured", "2.0 GB", "500 MB"]
    widths = [bar.bounding_box()["width"] for bar in page.locator(".stack .bar").all()]
    assert widths[0] / widths[1] == pytest.approx(3, rel=0.01)
    assert page.locator("svg.lane").count() == 2
    assert page.locator("rect.used").count() == page.locator("rect.moved").count() == 3
    assert page.locator("#changes .badge").all_inner_texts() == ["not measured", "better"]
    for link in page.locator("nav a").all():
        assert page.locator(link.get_attribute("href")).count() == 1

    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_an_access_is_drawn_by_line_and_sector():
    first, far = cache_lines(access([[24, 32, 1024], [40, None, 1032]], itemsize=8))
    assert (first.sectors, first.runs) == ({0, 1}, [(24, 8, True), (32, 8, True), (40, 8, False)])
    assert (far.address, far.after_gap, first.after_gap) == (1024, True, False)


def test_a_lane_is_as_high_as_it_is_busy():
    assert outline(Lane(name="", busy=[0, 0, 1, 0.25])) == "M0 1V1.00H2V0.00H3V0.75H4V1Z"


def test_a_kernels_rate_is_that_of_one_launch():
    kernel = KernelSummary(name="k", launches=4, time_us=8, flops=1e6, traffic_bytes={"DRAM": 2e6})
    point = point_of(kernel, 1, faulted=False)
    assert (point.intensity, point.rate, point.peak) == (0.5, 5e11, None)


def test_zeros_and_absences_draw_nothing():
    found = Diagnosis(
        kernels=[KernelSummary(name="k", launches=0, time_us=0, traffic_bytes={"DRAM": 0})],
        timelines=[TimelineSummary(wall_us=0, gpu_busy_us=0, breakdown_us={"idle": 0})],
        accesses=[access([[None]])],
        changes=[],
    )
    page = render_diagnosis(found)
    assert "<svg" not in page and "Nothing worth fixing" in page
    assert "Nothing could be compared" in page and "Its addresses were not measured" in page
