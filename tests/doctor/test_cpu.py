"""perf and VTune. The fixtures are ours; the public files are read where they are at hand."""

import json
import random
import re
import time
from pathlib import Path

import pytest

from tritonize.doctor.cpu.examine import examine_cpu
from tritonize.doctor.cpu.naming import program_name
from tritonize.doctor.readers import read_profile
from tritonize.errors import InputError

PUBLIC = Path(__file__).parents[3] / "shared/profiles/public"

HEALTHY = {
    "cycles": 6_000_000_000,
    "instructions": 15_000_000_000,
    "branches": 1_000_000_000,
    "branch-misses": 2_000_000,
    "LLC-loads": 50_000_000,
    "LLC-load-misses": 1_000_000,
}
MISSING_CACHE = HEALTHY | {"instructions": 2_400_000_000, "LLC-load-misses": 30_000_000}
SCALAR = {
    "fp_arith_inst_retired.scalar_double": 4_000_000_000,
    "fp_arith_inst_retired.256b_packed_double": 1000,
}


def plain(counts):
    rows = "".join(f"{value:>18,}      {event}    # a remark\n" for event, value in counts.items())
    return (
        " Performance counter stats for './bin/solve --token hunter2':\n\n"
        f"          2,000.50 msec task-clock    #    1.000 CPUs utilized\n{rows}\n"
        "       2.000500000 seconds time elapsed\n"
    )


def separated(counts, mark=","):
    rows = ["2000.50,msec,task-clock,2000500000,100.00,1.000,CPUs utilized"]
    rows += [f"{value},,{event},2000500000,100.00,," for event, value in counts.items()]
    return "".join(row.replace(",", mark) + "\n" for row in rows)


def json_lines(counts):
    clock = {"unit": "msec", "metric-value": 1.0, "metric-unit": "CPUs utilized"}
    rows = [{"counter-value": "2000.500000", "event": "task-clock", **clock}]
    rows += [{"counter-value": f"{v}.000000", "unit": "", "event": e} for e, v in counts.items()]
    return "".join(json.dumps(row | {"pcnt-running": 100.0}) + "\n" for row in rows)


def localised(text, group="."):
    marks = {",": group, ".": ","}
    return re.sub(r"(?<=\d)[.,](?=\d)", lambda match: marks[match[0]], text)


STYLES = {
    "plain": plain,
    "German": lambda counts: localised(plain(counts)),
    "French": lambda counts: localised(plain(counts), "\u202f"),
    "spaces": lambda counts: localised(plain(counts), " "),
    "among output": lambda counts: f"12 cycles\n{plain(counts)}3 instructions\n",
    "user mode": lambda counts: plain({f"{event}:u": value for event, value in counts.items()}),
    "from a web page": lambda counts: plain(counts).replace(" ", "\u00a0"),
    "csv": separated,
    "spreadsheet": lambda counts: separated({e: f'"{v:,}"' for e, v in counts.items()}),
    "tabs": lambda counts: separated(counts, "\t"),
    "German semicolons": lambda counts: localised(separated(counts, ";")),
    "German commas": lambda counts: re.sub(r"(\d)\.(\d\d),", r"\1,\2,", separated(counts)).replace(
        "1.000", "1"
    ),
    "repeated": lambda counts: separated(counts).replace(",2000500000", ",0.31%,2000500000"),
    "json": json_lines,
    "German json": lambda counts: localised(json_lines(counts)),
}

SUMMARY = """\
vtune: Executing actions 75 % Generating a report       Elapsed Time: 10.250s
    CPU Time: 40.000s
        Spin Time: 12.000s
            Imbalance or Serial Spinning: 10.000s
             | Memory Bound: 99.0% is advice, and no figure.
    Instructions Retired: 90,000,000,000
    Bad Speculation: 3.0% of Pipeline Slots
    Memory Bound: 45.0% of Pipeline Slots
        L2 Bound
        DRAM Bound: 38.0% of Clockticks
        NUMA: % of Remote Accesses: 50.0%
    Total Thread Count: 4
Vectorization: 2.0% of Packed FP Operations
        DP FLOPs: 30.0% of uOps

Top Hotspots
Function   Module  CPU Time
---------  ------  --------
relax(a)   solve    25.000s

Collection and Platform Info
    Application Command Line: /home/me/solve "--token" "hunter2"
"""
FUNCTIONS = """\
Function,CPU Time,Bad Speculation(%),Back-End Bound:Memory Bound(%),Module
"walk<int, 2>",3.000000,1.0,60.0,solve
"walk<int, 2>",1.000000,1.0,20.0,solve
pick,2.000000,35.0,,solve
gomp_team_barrier_wait_end,3.990000,0.0,90.0,libgomp.so.1
tiny,0.010000,80.0,80.0,[Unknown]
"""


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "profile").write_bytes(text.encode(encoding))
        return read_profile(tmp_path / "profile")

    return read


def rules(profile):
    return {finding.rule for finding in examine_cpu([profile]).findings}


@pytest.mark.parametrize("style", STYLES)
def test_every_style_of_perf_gives_the_same_figures(read, style):
    profile = read(STYLES[style](MISSING_CACHE))
    (run,) = profile.cpu
    assert (run.cpu_us, run.cycles, run.llc_misses, run.ipc) == (2_000_500, 6e9, 3e7, 0.4)
    assert run.wall_us == (None if style == "German commas" else pytest.approx(2_000_500))
    (finding,) = examine_cpu([profile]).findings
    assert (finding.rule, finding.saving_us) == ("cpu-cache", pytest.approx(0.4 * 2_000_500))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, set()),
        ({"branch-misses": 120_000_000}, {"branch-misses"}),
        ({"branches": 100_000, "branch-misses": 50_000}, set()),
        ({"LLC-loads": 1000, "LLC-load-misses": 1000, "instructions": 10**9}, set()),
        ({"LLC-load-misses": 30_000_000}, set()),
        (SCALAR, {"unvectorised"}),
        (SCALAR | {"fp_arith_inst_retired.scalar_double": 10**6}, set()),
        (SCALAR | {"fp_arith_inst_retired.256b_packed_double": 6 * 10**9}, set()),
        ({"slots": 1000, "topdown-mem-bound": 500}, {"cpu-cache"}),
        (MISSING_CACHE | {"slots": 1000, "topdown-be-bound": 100}, set()),
    ],
)
def test_only_what_costs_time_is_a_finding(read, changes, expected):
    assert rules(read(plain(HEALTHY | changes))) == expected


def test_events_that_were_not_counted_are_not_zero(read):
    text = plain({"cycles": 7, "branch-misses": 7}).replace(" 7 ", " <not supported> ")
    found = examine_cpu([read(text)])
    assert not found.findings and "bare metal" in found.notes[0]
    assert found.not_measured[0].rules == ["cpu-cache", "branch-misses"]
    assert found.not_measured[0].command.startswith("perf stat -d")


def test_a_hybrid_cpu_is_weighted_by_where_the_program_ran(read):
    rows = """\
     1,000,000,000      cpu_atom/cycles/u      #    1.9 GHz      (1.00%)
     6,000,000,000      cpu_core/cycles/u      #    3.0 GHz      (99.00%)
       900,000,000      cpu_atom/branch-misses/u                 (1.00%)
         1,000,000      cpu_core/branch-misses/u                 (99.00%)
             TopdownL1 (cpu_atom)     #     60.0 %  tma_bad_speculation
             TopdownL1 (cpu_core)     #      5.0 %  tma_backend_bound
                                      #      2.0 %  tma_bad_speculation   (99.00%)
"""
    profile = read(plain({}).replace("utilized\n", f"utilized\n{rows}"))
    (run,) = profile.cpu
    assert (run.cycles, run.branch_misses) == pytest.approx((5.95e9, 9.99e6))
    assert (run.bad_speculation, rules(profile)) == (0.02, set())


@pytest.mark.parametrize(
    "row",
    [
        "     {time}   500.00 msec task-clock   # 1.0 CPUs utilized",
        "     {time}   500,000,000   task-clock   # 1.0 CPUs utilized",
        "     {time},500.00,msec,task-clock,500000000,100.00,1.000,CPUs utilized",
        "     {time},S0-D0-C1,2,500,00,msec,task-clock,500000000,100,00,1,CPUs utilized",
        '{{"interval" : {time}, "counter-value" : "500", "unit" : "msec", "event" : "cpu-clock"}}',
    ],
)
def test_intervals_add_up(read, row):
    (run,) = read("".join(row.format(time=f"{t / 2:.9f}") + "\n" for t in (1, 2, 3))).cpu
    assert (run.wall_us, run.cpu_us) == (1.5e6, 1.5e6)


@pytest.mark.parametrize(
    "row",
    [
        "   my pool-{n}   {ms:.2f} msec task-clock",
        "pool-{n},{ms:.2f},msec,task-clock,1,100.00,,",
        "CPU{n}     {cycles:,}    cpu-cycles",
        "S0-D0-C{n};2;{cycles};;cycles;1;100.00;;",
    ],
)
def test_uneven_threads_are_found_and_idle_helpers_are_not(read, row):
    def text(*loads):
        rows = (row.format(n=n, ms=ms, cycles=ms * 3 * 10**6) for n, ms in enumerate(loads))
        return "\n".join(rows) + "\n  1.000000000 seconds time elapsed\n"

    (finding,) = examine_cpu([read(text(1000, 200, 200, 200))]).findings
    assert (finding.rule, finding.saving_us) == ("thread-imbalance", pytest.approx(600_000))
    assert rules(read(text(1000, 950, 980, 2))) == set()


@pytest.mark.parametrize("style", ["plain", "csv", "json"])
def test_runs_in_one_file_stay_apart(read, style):
    profile = read(STYLES[style](HEALTHY) + STYLES[style](MISSING_CACHE))
    (finding,) = examine_cpu([profile]).findings
    assert len(profile.cpu) == 2 and finding.subject.endswith("(run 2)")


@pytest.mark.parametrize(
    "text",
    [plain(HEALTHY)[:300], separated(HEALTHY)[:-25], json_lines(HEALTHY)[:-30], SUMMARY[:300]],
)
def test_a_cut_file_is_refused(read, text):
    with pytest.raises(InputError, match="cut short"):
        read(text)


@pytest.mark.parametrize("save", [str, localised, lambda text: text.replace("\n", "\r\n")])
def test_a_vtune_summary(read, save):
    profile = read(save(SUMMARY), "utf-16")
    (run,) = profile.cpu
    assert (run.name, run.wall_us, run.instructions) == ("solve", 10.25e6, 9e10)
    found = {finding.rule: finding for finding in examine_cpu([profile]).findings}
    assert set(found) == {"cpu-cache", "unvectorised", "thread-imbalance"}
    assert found["cpu-cache"].saving_share == pytest.approx(0.45)
    assert "relax(a)" in found["cpu-cache"].evidence and "numactl" in found["cpu-cache"].advice
    assert found["thread-imbalance"].saving_us == pytest.approx(10.25e6 / 4)


def test_a_vtune_summary_as_csv(read):
    rows = ["Hierarchy Level,Metric Name,Metric Value", "0,Elapsed Time,2.500000", "1,L2 Bound,"]
    profile = read("\n".join([*rows, "1,Bad Speculation,31.0", ""]).replace(",", "\t"))
    assert (profile.cpu[0].wall_us, rules(profile)) == (2.5e6, {"branch-misses"})


@pytest.mark.parametrize(
    "text", [FUNCTIONS, FUNCTIONS.replace("0.010000", "1.0E-02") + "Total,10.0,,,\n"]
)
def test_vtune_functions_are_judged_one_by_one(read, text):
    found = examine_cpu([read(text)])
    assert {(f.rule, f.subject, round(f.saving_share, 2)) for f in found.findings} == {
        ("cpu-cache", "walk<int, 2>", 0.2),
        ("branch-misses", "pick", 0.07),
        ("thread-imbalance", "the program", 0.4),
    }
    assert [gap.rules for gap in found.not_measured] == [["unvectorised"]]


def test_a_vtune_text_table_of_threads(read):
    text = "Thread   CPU Time\n-------  --------\nOMP #0     9.000s\nOMP #1     1.000s\n"
    profile = read(text)
    assert (profile.cpu[0].cpu_us, rules(profile)) == (10e6, {"thread-imbalance"})


def test_no_argument_or_folder_is_kept(read):
    said = examine_cpu([read(SUMMARY), read(plain(MISSING_CACHE))]).model_dump_json()
    assert "hunter2" not in said and "/home" not in said
    assert program_name("env KEY=./hunter2 python3 /home/me/train.py --key x") == "train.py"


@pytest.mark.skipif(not PUBLIC.exists(), reason="needs the public profiles")
def test_public_files_read_and_are_healthy():
    for path in [*PUBLIC.glob("perf_stat/*"), *PUBLIC.glob("vtune/*")]:
        profile = read_profile(path)
        assert profile.cpu[0].cpu_us and not rules(profile), path
    assert read_profile(PUBLIC / "perf_stat/csv_de_DE.csv").cpu[0].cpu_us == 210_010
    assert len(read_profile(PUBLIC / "perf_stat/two_sum.txt").cpu) == 3


def test_long_runs_of_digits_do_not_stall_the_reader(read):
    start = time.process_time()
    assert len(read(plain({}) + ("1" * 990 + "%\n") * 300).cpu) == 1
    assert time.process_time() - start < 2


def test_damaged_files_are_read_or_refused(read):
    generator = random.Random(8)
    samples = [*(style(MISSING_CACHE | SCALAR) for style in STYLES.values()), SUMMARY, FUNCTIONS]
    scraps = ["", "0", ",", ".", "\n", '"', "-", "%", " ", "9" * 50, "1e99", "\0", "<not counted>"]
    for _ in range(500):
        text = generator.choice(samples)
        for _ in range(generator.randint(1, 5)):
            at = generator.randrange(len(text) + 1)
            text = text[:at] + generator.choice(scraps) + text[at + generator.choice([0, 1, 12]) :]
        try:
            found = examine_cpu([read(text)])
        except InputError:
            continue
        assert all(0 <= (finding.saving_share or 0) <= 1 for finding in found.findings), text


def test_a_setting_before_the_program_is_not_its_name():
    assert program_name("TOKEN=a/secret ./solver --key secret") == "solver"
