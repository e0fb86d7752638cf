import csv
import io
import os
import random
import sys
from pathlib import Path

import pytest

from tritonize.doctor.kernels.examine import examine_kernels
from tritonize.doctor.readers import ncu_report, read_profile
from tritonize.errors import InputError

SHARED = Path(__file__).parents[3] / "shared" / "profiles"
shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the recorded profiles")

NAME = "void pick<float, 4>(T1 *, int)"
ELAPSED = ".avg.pct_of_peak_sustained_elapsed"
METRICS = [
    ("Duration", "gpu__time_duration.sum", "usecond", "1,250.50"),
    ("Memory Throughput", f"gpu__compute_memory_throughput{ELAPSED}", "%", "12.50"),
    ("Memory Throughput", "dram__bytes.sum.per_second", "Gbyte/s", "200.00"),
    ("DRAM Throughput", f"gpu__dram_throughput{ELAPSED}", "%", "10.00"),
    ("Compute (SM) Throughput", f"sm__throughput{ELAPSED}", "%", "85.25"),
    ("Grid Size", "launch__grid_size", "", "4,096"),
    (
        "Avg. Active Threads Per Warp",
        "smsp__thread_inst_executed_per_inst_executed.ratio",
        "",
        "8.25",
    ),
    ("L2 Hit Rate", "lts__t_sector_hit_rate.pct", "%", "n/a"),
]
BANNER = '==PROF== Connected to process 7 (/home/secret/app)\nloss, "0.5\n'
PTXAS = """\
[1/2] Building CUDA object
ptxas warning : Registers are spilled to local memory in function '_Z4pickIfLi4EEvPT_i', 72 bytes \
spill stores, 80 bytes spill loads
ptxas info    : Compiling entry function '_Z4pickIfLi4EEvPT_i' for 'sm_90a'
ptxas info    : Function properties for _Z4pickIfLi4EEvPT_i
ptxas         .     40 bytes stack frame, 72 bytes spill stores, 80 bytes spill loads
ptxas info    : Used 40 registers, used 1 barriers, 512 bytes smem
ptxas info    : Compiling entry function 'wave' for 'sm_90a'
ptxas info    : Function properties for wave
    32 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Used 20 registers
ptxas info    : Function properties for _Z6lookupi
    256 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
"""


def table(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_ALL, lineterminator="\n").writerows(
        rows
    )
    return BANNER + text.getvalue()


def raw(metrics, delimiter=","):
    _, names, units, values = zip(*metrics, strict=True)
    rows = [["ID", "Host Name", "Kernel Name", "CC", *names], ["", "", "", "", *units]]
    return table([*rows, ["0", "secret", NAME, "9.0", *values]], delimiter)


def details(metrics, column=0):
    header = ["ID", "Kernel Name", "CC", "Section Name", "Metric Name", "Metric Unit"]
    rows = [["0", NAME, "9.0", "Any", row[column], *row[2:]] for row in metrics]
    return table([[*header, "Metric Value", "Rule Description"], *rows])


def text(
    metrics, where=" (4096, 1, 1)x(64, 1, 1), Context 1, Stream 7, Device 0, CC 9.0", copies=1
):
    rule = f"    {'-' * 60} {'-' * 11}" + f" {'-' * 12}" * copies + "\n"
    rows = [f"    {row[0]:60} {row[2]:>11}" + f" {row[3]:>12}" * copies + "\n" for row in metrics]
    return f"{BANNER}[7] app@secret\n  {NAME}{where}\n    Section: Any\n{rule}{''.join(rows)}{rule}"


PAGES = {
    "raw": raw,
    "semicolons": lambda metrics: raw(metrics, ";"),
    "labels": details,
    "names": lambda metrics: details(metrics, 1),
    "text": text,
    "text of 2022": lambda metrics: text(metrics, ", 2022-Mar-01 10:00:00, Context 1, Stream 7"),
    "summary": lambda metrics: text(metrics, " (4096, 1, 1)x(64, 1, 1), Invocations 1", 3),
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "profile"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_profile(path)

    return read


def findings(*profiles):
    return [(f.subject.partition("(")[0], f.rule) for f in examine_kernels(profiles).findings]


@pytest.mark.parametrize("marks", [",.", ".,", "\u202f,", " ,"])
@pytest.mark.parametrize("page", PAGES)
def test_every_page_reads_in_every_locale(read, page, marks):
    metrics = [(*row[:3], row[3].translate(str.maketrans(",.", marks))) for row in METRICS]
    profile = read(PAGES[page](metrics).replace("\n", "\r\n").encode("utf-16"))
    (kernel,) = profile.kernels
    assert (kernel.name, kernel.blocks, kernel.l2_hit_rate) == (NAME, 4096, None)
    assert (kernel.time_us, kernel.dram_bytes) == pytest.approx((1250.5, 250.1e6))
    assert kernel.peak_dram_bytes_per_second == pytest.approx(2e12)
    assert findings(profile) == [("void pick<float, 4>", "divergence")]
    assert "secret" not in repr(profile)


def test_a_summary_counts_its_launches(read):
    profile = read(PAGES["summary"](METRICS).replace("Invocations 1", "Invocations 30"))
    assert examine_kernels([profile]).kernels[0].time_us == pytest.approx(30 * 1250.5)


def test_a_raw_row_may_mix_styles(read):
    values = ["336.704000", "12.500000", "200.000000", "10.000000", "85.250000", "101.376", "8,25"]
    (kernel,) = read(raw([(*m[:3], v) for m, v in zip(METRICS, values, strict=False)])).kernels
    assert (kernel.time_us, kernel.blocks, kernel.active_threads) == pytest.approx(
        (336.704, 101_376, 8.25)
    )


def test_remarks_stand_in_for_metrics(read):
    remark = (
        "    Section: Source Counters\n    OPT   Est. Speedup: 70%\n"
        "          There are 7000 excessive\n          sectors (88% of the total 8000 sectors).\n"
    )
    (kernel,) = read(text(METRICS) + remark).kernels
    assert (kernel.sectors, kernel.ideal_sectors) == (8000, 1000)
    assert "bank-conflicts" in kernel.cleared


def test_tensor_work_is_counted_once(read):
    ops = {"fp16": "4000", "fp16_dst_fp32": "4000", "bf16_dst_fp32_sparsity_off": "1000"}
    more = [("", f"sm__ops_path_tensor_src_{kind}.sum", "", n) for kind, n in ops.items()]
    assert read(raw(METRICS + more)).kernels[0].flops == 5000


def test_sectors_a_request_alone_show_a_strided_store(read):
    name = "l1tex__average_t_sectors_per_request_pipe_lsu_mem_global_op_{}.ratio"
    rows = [(name.format(op), "", "sector/request", n) for op, n in (("ld", "4"), ("st", "32"))]
    diagnosis = examine_kernels([read(details(rows))])
    assert [finding.rule for finding in diagnosis.findings] == ["uncoalesced"]
    assert diagnosis.kernels[0].traffic_bytes == {}


def test_unknown_metrics_are_not_measured(read):
    for page in (raw, details, text):
        profile = read(page([("lts__other.sum", "lts__other.sum", "", "5")]))
        assert "divergence" in examine_kernels([profile]).not_measured[0].rules


def test_ptxas(read):
    profile = read(PTXAS)
    assert findings(profile) == [("lookup", "spills"), ("pick<float, 4>", "spills")]
    assert (profile.kernels[0].spill_store_bytes, profile.kernels[0].registers) == (72, 40)
    assert findings(read(PTXAS.partition("ptxas info")[0])) == [("pick<float, 4>", "spills")]
    assert len(examine_kernels([profile, read(raw(METRICS))]).kernels) == 3


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (raw(METRICS)[:-12], "line 5 is cut short"),
        (details(METRICS)[:-30], "cut short"),
        (text(METRICS)[:-200], "cut short"),
        (PTXAS[:330], "cut short"),
        (BANNER, "no kernel's results"),
        (BANNER + "==ERROR== ERR_NVGPUCTRPERM", "not allowed"),
        (raw([(*METRICS[0][:3], "1,250")]), "line 5: '1,250' may be"),
        (raw([(*METRICS[0][:2], "", "12")]), "is no time"),
        (b"NVR\0\x02\0\0\0\x08\x07\x02\0\0\0\x28\x09short", "cut short"),
    ],
    ids=range(9),
)
def test_refusals(read, content, said):
    with pytest.raises(InputError, match=said):
        read(content)


def test_damage_never_crashes(read):
    rng = random.Random(0)
    samples = [*(page(METRICS) for page in PAGES.values()), PTXAS]
    pieces = ["", "0", "-1", "1e308", "1e-300", "9" * 70, '"', ",", "\n", "\0", "(", "<", "E", " "]
    answered = 0
    for _ in range(int(os.environ.get("TRITONIZE_FUZZ", 400))):
        damaged = rng.choice(samples)
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(damaged) + 1)
            damaged = damaged[:at] + rng.choice(pieces) + damaged[at + rng.choice([0, 1, 5, 999]) :]
        try:
            profile = read(damaged)
        except InputError:
            continue
        answered += 1
        assert all(0 < (f.saving_share or 1) <= 1 for f in examine_kernels([profile]).findings)
    assert answered > 50


REPORT = b"NVR\0\x02\0\0\0\x08\x07\x02\0\0\0\x28\x04data"
PACKAGE = """
from types import SimpleNamespace as Object
VALUES = {"gpu__time_duration.sum": (5e5, "ns"), "memory_l2_theoretical_sectors_global": (800, ""),
    "memory_l2_theoretical_sectors_global_ideal": (100, ""),
    "derived__memory_l2_theoretical_sectors_global_excessive": (700, "")}
def metric(name):
    return None if name not in VALUES else Object(
        value=lambda: VALUES[name][0], unit=lambda: VALUES[name][1], num_instances=lambda: 2,
        has_correlation_ids=lambda: True, as_uint64=lambda place: 700 * place,
        correlation_ids=lambda: Object(as_uint64=lambda place: place))
action = Object(name=lambda base: "k<(int)4>()", NameBase_DEMANGLED=1, metric_by_name=metric,
    metric_names=lambda: VALUES,
    source_info=lambda at: Object(file_name=lambda: "/home/secret/k.cu", line=lambda: 10 + at))
def load_report(path):
    actions = Object(num_actions=lambda: 1, action_by_idx=lambda place: action)
    return Object(num_ranges=lambda: 1, range_by_idx=lambda place: actions)
"""


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """Stand-ins for NVIDIA's package and command."""

    def install(package, command=None):
        (tmp_path / "ncu_report.py").write_text(package)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        ncu = tmp_path / "ncu"
        ncu.write_text(
            f"#!{sys.executable}\nimport sys\nopen(sys.argv[-1], 'w').write({command!r})"
        )
        ncu.chmod(0o755)
        found = str(ncu) if command else None
        monkeypatch.setattr("tritonize.environment.commands.find_tool", lambda name: found)

    return install


def test_a_report_names_the_source_line(read, tools):
    tools(PACKAGE)
    (finding,) = examine_kernels([read(REPORT)]).findings
    assert (finding.rule, finding.subject, finding.location) == ("uncoalesced", "k<4>()", "k.cu:11")


def test_a_crash_in_the_package_is_a_refusal_or_is_left_to_ncu(read, tools):
    crash = "import os\nos.kill(os.getpid(), 9)"
    tools(crash)
    with pytest.raises(InputError, match="signal 9"):
        read(REPORT)
    tools(crash, raw(METRICS))
    assert read(REPORT).kernels[0].name == NAME


def test_a_report_without_a_reader_says_what_to_install(read, tools, monkeypatch):
    tools("")
    monkeypatch.setattr(ncu_report.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"tritonize\[ncu\]"):
        read(REPORT)


ANSWERS = {
    "transpose_naive": "uncoalesced",
    "transpose_unpadded": "bank-conflicts",
    "spilling": "spills",
    "smem_hog": "low-occupancy",
    "divergent": "divergence",
    "small_grid": "small-grid",
}


@shared
@pytest.mark.parametrize(
    ("files", "kernels"),
    [
        ("faults_raw.csv", ANSWERS),
        ("faults_details.csv", ANSWERS),
        ("faults_details.txt", ANSWERS),
        ("faults_basic_stdout.csv", ["smem_hog", "small_grid"]),
        ("ptxas.log", ["spilling"]),
        ("ptxas.log faults_basic_stdout.csv", ["smem_hog", "small_grid", "spilling"]),
        ("ptxas.log faults_basic_stdout.csv faults_details.txt faults_raw.csv", ANSWERS),
    ],
)
def test_the_recorded_faults(files, kernels):
    profiles = [read_profile(SHARED / "h100" / name) for name in files.split()]
    assert sorted(findings(*profiles)) == sorted((name, ANSWERS[name]) for name in kernels)


@shared
def test_public_files_read_and_locales_agree():
    paths = [*SHARED.glob("public/ncu_*/*"), *SHARED.glob("public/ptxas/*")]
    profiles = {path.name: read_profile(path) for path in paths}
    assert all(examine_kernels([profile]).kernels for profile in profiles.values())
    copies = [profile for name, profile in profiles.items() if name.startswith("rtx3070")]
    assert len(copies) == 5
    for profile in copies:
        (kernel,) = profile.kernels
        figures = kernel.time_us, kernel.blocks, kernel.cycles, kernel.waves, kernel.dram_share
        assert figures == pytest.approx((336.7, 19_532, 505_649, 141.54, 0.5342), rel=1e-3)
        assert findings(profile) == []
