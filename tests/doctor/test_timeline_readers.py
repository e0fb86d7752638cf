import gzip
import json
import os
import random
import re

import made_traces as made
import pytest
from made_traces import examined, looped, rules

from tritonize.doctor.readers import read_profile, torch_trace_json
from tritonize.errors import InputError

PROGRAM = looped(made.host_sync)
TEXT = PROGRAM.text()
SUMMARIES = """\
Processing [r.sqlite] with [/opt/nsys/reports/osrt_sum.py]...
Time (%),Total Time (ns),Num Calls,Avg (ns),Name
100.0,900000000,12,75000000.0,poll

Processing [r.sqlite] with [/opt/nsys/reports/cuda_api_sum.py]...
Time (%),Total Time (ns),Num Calls,Avg (ns),Name
99.0,7000000,1000,7000.0,cudaLaunchKernel
1.0,70000,1,70000.0,cudaDeviceSynchronize

Processing [r.sqlite] with [/opt/nsys/reports/cuda_gpu_kern_sum.py]...
Time (%),Total Time (ns),Instances,Avg (ns),Name
100.0,1500000,1000,1500.0,"step(float *, int)"
"""
COLUMNS = """\
[6/6] Executing 'cuda_gpu_mem_time_sum' stats report

 Time (%)  Total Time (ns)  Count  Avg (ns)               Operation
 --------  ---------------  -----  --------  ------------------------------------
    100.0        8,400,000  1,200   7,000.0  [CUDA memcpy Unified Host-to-Device]
"""


def saved(folder, data, name="profile"):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return folder / name


def in_2021(text):
    for new, old in (("kernel", "Kernel"), ("cuda_runtime", "Runtime"), ("cpu_op", "Operator")):
        text = text.replace(f'"{new}"', f'"{old}"')
    return text.replace('"gpu_memcpy"', '"Memcpy"')


TRACES = {
    "gzip": gzip.compress(TEXT.encode()),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "bom": TEXT.encode("utf-8-sig"),
    "bare list": json.dumps(PROGRAM.events),
    "reversed": json.dumps({"traceEvents": PROGRAM.events[::-1]}),
    "decimal commas": re.sub(r"(\d)\.(\d)", r"\1,\2", TEXT),
    "inf": TEXT.replace('"bytes": 4', '"bytes": 4, "memory bandwidth (GB/s)": inf'),
    "windows path": TEXT.replace(made.SECRET, r"C:\Users\me\x"),
    "output around": f"epoch 1\n{TEXT}\ndone\n",
    "2021": in_2021(TEXT),
    "rocm": TEXT.replace('"name": "cuda', '"name": "hip'),
}


@pytest.mark.parametrize("form", TRACES)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, form):
    (clean,) = examined(saved(tmp_path, TEXT)).findings
    assert examined(saved(tmp_path, TRACES[form])).findings == [clean]


@pytest.mark.parametrize("form", ["decimal commas", "inf", "windows path", "bare list"])
def test_values_may_straddle_what_is_read_at_once(tmp_path, monkeypatch, form):
    clean = examined(saved(tmp_path, TEXT)).findings
    monkeypatch.setattr(torch_trace_json, "_CHUNK", 37)
    monkeypatch.setattr(torch_trace_json, "_LOOKAHEAD", 30)
    assert examined(saved(tmp_path, TRACES[form])).findings == clean


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TEXT[: len(TEXT) // 2], "cut short"),
        (TEXT[:-1], "cut short"),
        (TEXT.replace('"dur":', '"dur" oops', 1), "not valid JSON"),
        ('{"traceEvents": []}', "no events"),
        ('{"traceEvents": [' + "[" * 600 + "]" * 600 + "]}", "nested over 500"),
        ('{"traceEvents": [' + "[" * 100_000, "nested over 500"),
        (SUMMARIES[:-30], "cut short"),
        ('Total Time (ns),Instances,Avg (ns),Name\n900,3,300,"void k<int, ', "cut short"),
        (COLUMNS.replace("(ns)  Count", "(us)  Count").replace("8,400,000", "    8,400"), None),
    ],
    ids=range(9),
)
def test_bad_files_are_refused_and_other_numbers_settle_a_doubt(tmp_path, data, message):
    if message is None:
        assert read_profile(saved(tmp_path, data)).timeline.work_totals[0].time_us == 8400
    else:
        with pytest.raises(InputError, match=message):
            read_profile(saved(tmp_path, data))


def test_a_database_is_read_gzipped_and_left_alone(tmp_path):
    path = PROGRAM.database(tmp_path)
    before = path.read_bytes()
    packed = saved(tmp_path, gzip.compress(before))
    assert rules(examined(path)) == rules(examined(packed)) == ["host-sync"]
    assert (path.read_bytes(), set(tmp_path.iterdir())) == (before, {path, packed})
    with pytest.raises(InputError, match="cut short"):
        read_profile(saved(tmp_path, before[: len(before) // 2]))


def test_a_view_in_a_database_never_runs(tmp_path):
    endless = (
        "CREATE VIEW CUPTI_ACTIVITY_KIND_MEMSET AS WITH RECURSIVE n(start) AS "
        "(SELECT 1 UNION ALL SELECT start + 1 FROM n) SELECT start FROM n WHERE start < 0"
    )
    assert rules(examined(PROGRAM.database(tmp_path, endless))) == ["host-sync"]


def test_graphs_count_as_busy_and_other_processes_do_not(tmp_path):
    program = looped(made.launch_bound)
    graphs = (
        "CREATE TABLE CUPTI_ACTIVITY_KIND_GRAPH_TRACE AS SELECT start, start + {} AS end, "
        "globalPid + {} AS globalPid, deviceId FROM CUPTI_ACTIVITY_KIND_KERNEL"
    )
    assert rules(examined(program.database(tmp_path, graphs.format(15_000, 0)))) == []
    (tmp_path / "export.sqlite").unlink()
    profile = read_profile(program.database(tmp_path, graphs.format(1000, 1 << 24)))
    assert set(profile.timeline.work.name) == {"tiny"}
    assert "2 processes" in profile.notes[0]


def test_a_report_goes_through_nsys(tmp_path, monkeypatch):
    report = saved(tmp_path, b"NVIDIA Tegra Profiler Report 2025@5@2@1v0.")
    nsys = saved(tmp_path, f'#!/bin/sh\ncp "{PROGRAM.database(tmp_path)}" "$5"\n', "nsys")
    nsys.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert rules(examined(report)) == ["host-sync"]
    nsys.write_text("#!/bin/sh\necho 'Error: too new'; exit 1\n")
    with pytest.raises(InputError, match="too new"):
        read_profile(report)


@pytest.mark.parametrize("step", [made.launch_bound, made.host_sync, made.pageable_copy])
def test_trace_tables_alone_together_and_in_two_files(tmp_path, step):
    program, expected = looped(step), [step.__name__.replace("_", "-")]
    gpu = saved(tmp_path, program.gpu_table(), "r_cuda_gpu_trace.csv")
    api = saved(tmp_path, program.api_table(), "r_cuda_api_trace.csv")
    both = saved(tmp_path, f"Processing...\n{program.api_table()}\n{program.gpu_table()}\nDone\n")
    assert rules(examined(gpu)) == rules(examined(both)) == rules(examined(api, gpu)) == expected
    assert examined(api, gpu).timelines[0].breakdown_us == examined(both).timelines[0].breakdown_us


@pytest.mark.parametrize(
    "text",
    [
        SUMMARIES,
        SUMMARIES.replace(",", ";").replace(".0", ",0"),
        SUMMARIES.replace("Time (ns)", "Time (us)")
        .replace("7000000,", "7000.0,")
        .replace("1500000,", "1500.0,"),
    ],
    ids=["clean", "semicolons", "scaled"],
)
def test_summaries(tmp_path, text):
    diagnosis = examined(saved(tmp_path, text))
    assert rules(diagnosis) == ["launch-bound"]
    assert diagnosis.findings[0].saving_us == pytest.approx(5500)
    assert "pageable-copy" in diagnosis.not_measured[0].rules


def test_a_summary_in_columns(tmp_path):
    assert rules(examined(saved(tmp_path, COLUMNS))) == ["page-faults"]


def mutated(data, dice):
    odd = [b"-1", b"1e999", b"null", b"[]", b"{}", b'"x"', b"0", b"9" * 30, b"", b"NaN", b"1,234"]
    if dice.random() < 0.6 and not data.startswith(b"SQLite"):
        for _ in range(dice.randint(1, 6)):
            found = dice.choice(list(re.finditer(rb'\d[\d.]*|"[^"\n]*"', data)))
            data = data[: found.start()] + dice.choice(odd) + data[found.end() :]
        return data
    changed = bytearray(data)
    for _ in range(dice.randint(1, 8)):
        changed[
            dice.choice([i for i in dice.choices(range(len(data)), k=99) if data[i]] or [0])
        ] = dice.randrange(256)
    return bytes(changed[: dice.choice([len(data), len(data), dice.randrange(len(data))])])


def test_a_damaged_file_is_read_or_refused(tmp_path):
    program = looped(made.pageable_copy, 2, looped(made.host_sync, 2))
    for name in ("pow", "mul", "mean", "masked_fill", "add", "copy_", "sum"):
        program.op(
            name,
            ("float", [4, 8]),
            ("float", [4, 8]) if name < "mean" else "[-1]",
            "1",
            length=4000,
        )
    samples = [program.text(), program.api_table() + program.gpu_table(), SUMMARIES, COLUMNS]
    samples = [*(sample.encode() for sample in samples), program.database(tmp_path).read_bytes()]
    outcomes = set()
    for seed in range(int(os.environ.get("TRITONIZE_FUZZ", 300))):
        path = saved(tmp_path, mutated(samples[seed % len(samples)], random.Random(seed)))
        try:
            diagnosis = examined(path)
        except InputError:
            outcomes.add("refused")
            continue
        outcomes.add("read")
        for finding in diagnosis.findings:
            assert 0 <= (finding.saving_share or 0) <= 1, seed
            compile(finding.problem or "", f"seed {seed}", "exec")
    assert outcomes == {"read", "refused"}
