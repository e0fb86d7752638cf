"""A diagnosis on the terminal."""

import pytest
from report.diagnosed import COMMAND, MARKUP, everything, finding
from rich.cells import cell_len

from tritonize.cli.output import show
from tritonize.records.diagnosis import (
    Diagnosis,
    KernelSummary,
    Source,
    TimelineSummary,
    Unmeasured,
)
from tritonize.records.figures import duration
from tritonize.report.diagnosis import diagnosis_report
from tritonize.report.diagnosis_wording import brief_name


@pytest.fixture
def screen(capsys, monkeypatch):
    def shown(found, width=100, every=False):
        monkeypatch.setenv("COLUMNS", str(width))
        show(found, diagnosis_report(found, every), as_json=False)
        return capsys.readouterr().out

    return shown


def test_it_tells_the_saving_the_breakdown_the_gaps_and_the_changes(screen):
    text = screen(everything("tile"))
    for line in (
        "1. uncoalesced  tile  could save 1.5 ms (60%)",
        "   Why: See tile.",
        "2. spills  untimed",
        "   75%   7.5 ms  tile",
        "Not measured: divergence (for tile). To measure:",
        "  better  kernel copy: 1 ms to 500 us a launch (-50%)",
    ):
        assert line in text.splitlines()


def test_nothing_worth_fixing_says_if_something_was_not_measured(screen):
    gap = Unmeasured(rules=["spills"], subjects=[], command=COMMAND)
    assert screen(Diagnosis()).startswith("Nothing worth fixing.")
    assert screen(Diagnosis(not_measured=[gap])).startswith("Nothing worth fixing in what was")


def test_an_idle_gpu_is_not_called_healthy(screen):
    parts = {"kernels": 1e4, "other host work": 9e4, "start-up": 1e5}
    idle = TimelineSummary(wall_us=2e5, gpu_busy_us=1e4, breakdown_us=parts)
    assert "runs no kernel for 90%" in screen(Diagnosis(timelines=[idle])).splitlines()[0]


def test_at_is_for_source_lines(screen):
    sources = [Source(file=name, format="CSV") for name in ("a.csv", "b.csv")]
    findings = [finding(file="a.csv", location=None), finding(file="b.csv", location="k.py:7")]
    lines = screen(Diagnosis(sources=sources, findings=findings)).splitlines()
    places = [line.strip() for line in lines if line.startswith(("   At:", "   In:"))]
    assert places == ["In:  a.csv", "At:  k.py:7", "In:  b.csv"]


def test_many_findings_fit_one_screen_and_all_explains_each(screen):
    found = Diagnosis(findings=[finding(subject=f"k{n}", evidence=f"E{n}.") for n in range(40)])
    text = screen(found)
    assert len(text.splitlines()) <= 24 and "and 32 more" in text and "As for 1." in text
    assert "E3." not in text and "E39." in screen(found, every=True)


@pytest.mark.parametrize("every", [False, True])
def test_names_stay_text(screen, every):
    text = screen(everything(f"{MARKUP}\x1b]0;title\x07\r\u202e\ud800"), 200, every)
    assert f"See {MARKUP}" in text and not set(text) & set("\x1b\x07\r\u202e")


@pytest.mark.parametrize("width", [20, 40, 80])
def test_only_commands_are_wider_than_the_terminal(screen, width):
    lines = screen(everything("long_" * 40), width, every=True).splitlines()
    assert [line.strip() for line in lines if cell_len(line) > width] == [COMMAND]


def test_no_color_is_obeyed(screen, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[32m" in screen(everything())
    monkeypatch.setenv("NO_COLOR", "1")
    assert "32m" not in screen(everything())


@pytest.mark.parametrize(
    "name, brief",
    [
        ("std::enable_if<!T7, void>::type gemv<int, 8>(T13)", "gemv<int, 8>"),
        ("aten::item", "aten::item"),
        ("transpose(float const*, float*, int, int, unsigned long, unsigned long)", "transpose"),
        (
            "void at::native::vectorized_elementwise_kernel<4, at::native::GeluImpl(at::Iterator&)"
            "::{lambda()#1}::operator()() const::{lambda(float)#1}, std::array<char*, 2ul> >(int)",
            "vectorized_elementwise_kernel<GeluImpl>",
        ),
        (
            "void at::elementwise_kernel<4, at::Binary<float, float, at::MulFunctor<float> >, "
            "at::detail::Array<char*, 3> >(int)",
            "elementwise_kernel<Binary<MulFunctor>>",
        ),
        (
            "void (anonymous namespace)::softmax<float, (int)10, (bool)0>(float*, float const*)",
            "softmax<float, 10, 0>",
        ),
        (
            "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__",
            "enumerate(DataLoader)#_Si…ssDataLoaderIter.__next__",
        ),
    ],
)
def test_a_long_name_keeps_what_tells_it_apart(name, brief):
    assert brief_name(name, 51) == brief


def test_durations():
    times = [0.25, 999.6, 1500, 2.5e6, 4e9]
    assert list(map(duration, times)) == ["0.25 us", "1 ms", "1.5 ms", "2.5 s", "4,000 s"]


def test_an_estimate_does_not_pass_for_a_measurement(screen):
    kernels = [
        KernelSummary(name="a", time_us=9, estimated=True),
        KernelSummary(name="b", time_us=8),
    ]
    text = screen(Diagnosis(kernels=kernels))
    assert "~9 us" in text and " 8 us" in text
