"""The page, in a real browser."""

import pytest
from report.invented import CACHED, CPU, CPU_CEILINGS, NO_GPU, around, record, roofline, run

from tritonize.report.page import render_page

MARKUP = "_<img src=x onerror=alert(1)>$\\frac{$ \"'&amp; 中文"
SOURCE = '\nx = 1 < 2  # </code></pre><script>document.title = "ran"</script>\n'


@pytest.fixture
def visit(open_page):
    return lambda records: open_page(render_page(records))


def test_every_mark_is_a_record_and_every_name_is_text(visit):
    shared = {"problem": MARKUP, "roofline": roofline(10**6, 10**6)}
    page = visit(
        [
            *run(compiled=None, size=10, candidate={"source": SOURCE}, **shared),
            *run(size=20, triton=0.123, candidate={"flags": [CACHED]}, **shared),
            record(MARKUP, 199, size=20, notes=["throttled\x1b[2J"], **shared),
        ]
    )
    assert page.locator("h1").inner_text() == f"{MARKUP} on Imaginary GPU"
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    assert page.locator("svg .speedup").count() == page.locator("svg .interval").count() == 3
    assert page.locator("svg .mark").count() == 2 * page.locator(".bar").count() == 2 * 5
    drawn = page.locator("svg text").all_text_contents()
    assert {"2.00x", "1.01x, tie", "torch.compile: not timed", "triton: flagged"} <= set(drawn)
    assert any(text.startswith("_<img src") and text.endswith("not measured") for text in drawn)
    assert any(MARKUP in tip for tip in page.locator(".mark title").all_text_contents())
    ranks = page.locator(".case").nth(1).locator("td:first-child").all_inner_texts()
    assert ranks == ["1", "2", "2", ""]
    errors = page.locator("#errors").inner_text()
    assert all(text in errors for text in ("out of memory", CACHED.detail, "throttled"))
    assert "\x1b" not in errors and "0.12" not in page.locator("main").inner_text()

    page.get_by_role("link", name="source", exact=True).click()
    assert page.locator("pre").is_visible() and page.locator("pre").text_content() == SOURCE

    backgrounds = set()
    for width, scheme in [(1280, "light"), (360, "dark")]:
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_a_long_list_is_filtered_and_shown_in_steps(visit):
    page = visit([one for n in range(70) for one in run(problem=f"problem {n}.")])
    shown = page.locator(".case:visible")
    assert shown.count() == 50 and page.locator("svg .speedup").count() == 0
    page.get_by_role("button", name="Show more").click()
    assert shown.count() == 70
    page.get_by_role("searchbox").fill("69.")
    assert shown.count() == 1 and "problem 69." in shown.inner_text()


def test_a_cpu_shows_its_caches_and_threads():
    bound = roofline(10**6, 0, CPU_CEILINGS)
    page = render_page(run(machine=CPU, roofline=bound, us_by_threads={1: 700}))
    for text in ("Bandwidth by cache level", "48 KB", "Scaling over threads", "Time over threads"):
        assert text in page


def test_without_a_gpu_nothing_is_drawn_and_nothing_has_failed():
    page = render_page(run(None, None, None, machine=NO_GPU))
    assert "Nothing was timed" in page and "No record is wrong" in page
    assert "<svg" not in page and 'class="bar"' not in page


def test_impossible_figures_are_left_out():
    nan = float("nan")
    bound = roofline(10**6, 10**6)
    ceilings = bound.ceilings.model_copy(update={"flops_per_s": {"fp32": 0}, "launch_us": nan})
    odd = {"roofline": bound.model_copy(update={"ceilings": ceilings}), "share_of_bound": nan}
    records = run(0, -1, nan, **odd) + run(size=2, wall_us=around(0), spread=-0.1, **odd)
    assert render_page(records).count('class="bar"') == 3
