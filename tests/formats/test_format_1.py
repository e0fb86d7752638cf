"""Files of format 1, as the first release wrote them. Never write these fixtures again.

A later format gets fixtures of its own beside them, and every later reader still opens these.
"""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from port.bundles.fake_driver import FakeDriver

from tritonize import load_bundle
from tritonize.llm.model import Prompt, Reply
from tritonize.llm.transcript import Transcript
from tritonize.port.driver import port
from tritonize.problem.spec import ProblemSpec
from tritonize.records import store, transcript
from tritonize.records.stamp import provenance
from tritonize.report.page import render_page
from tritonize.runtime.bundle.manifest import read_bundle
from tritonize.search.table import TabledFile
from tritonize.targets import targets_named

HERE = Path(__file__).parent
GENERATED = HERE / "softmax_triton.py"


def as_far_as(read, written):
    """What was read, without the fields that later versions added."""
    if isinstance(read, dict) and isinstance(written, dict):
        return {key: as_far_as(read[key], written[key]) for key in read.keys() & written.keys()}
    if isinstance(read, list) and isinstance(written, list):
        return [as_far_as(*pair) for pair in zip(read, written, strict=True)]
    return read


def assert_whole(records, path):
    written = [json.loads(line) for line in path.read_text().splitlines()]
    read = [{"schema": 1, **json.loads(record.model_dump_json())} for record in records]
    assert as_far_as(read, written) == written


def test_results_open_whole_and_are_drawn():
    records = store.read([HERE / "results.jsonl"], warn=pytest.fail)
    assert [record.contender for record in records] == ["eager", "torch.compile", "triton"]
    assert_whole(records, HERE / "results.jsonl")
    assert "laplacian" in render_page(records)


def test_results_can_be_added_to(tmp_path):
    path = Path(shutil.copy(HERE / "results.jsonl", tmp_path))
    records = store.read([path], warn=pytest.fail)
    store.append(path, records[:1])
    assert store.read([path], warn=pytest.fail) == [*records, records[0]]


def test_a_transcript_opens_whole():
    entries = transcript.read(HERE / "transcript.jsonl")
    assert [entry.kind for entry in entries] == ["reply", "outcome", "error"]
    assert_whole(entries, HERE / "transcript.jsonl")


def test_a_transcript_resumes_without_asking(tmp_path):
    path = Path(shutil.copy(HERE / "transcript.jsonl", tmp_path))
    model = SimpleNamespace(name="openai:small", ask=lambda *_: pytest.fail("It asked again."))
    reply = Transcript(path, "add_one").ask(model, Prompt("", []), None, (1, 1))
    assert reply == Reply("reply 1 \u2028é", "complete", 100, 20, False, "hm")


def test_a_bundle_opens_whole():
    """Only its PTX was kept."""
    manifest, files = read_bundle(HERE / "bundle")
    written = json.loads((HERE / "bundle" / "manifest.json").read_text())
    assert as_far_as(manifest, written) == written
    assert files == {name: (HERE / "bundle" / name).read_bytes() for name in written["files"]}


def test_a_bundle_runs(monkeypatch):
    gpu = FakeDriver(monkeypatch)
    bundle, x = load_bundle(HERE / "bundle"), torch.randn(100)
    result = bundle(x, 0.5)
    (launch,) = gpu.launches
    assert (launch.grid, launch.threads) == ((2, 1, 1), 128)
    assert gpu.words(launch, 6) == [x.data_ptr(), result.data_ptr(), 100, 0x3F000000, 0, 0]


def test_tune_reads_a_generated_table_and_adds_to_it(tmp_path):
    file = TabledFile(GENERATED.read_bytes(), GENERATED)
    key = "softmax_rows", "NVIDIA H100 80GB HBM3", (16384, 8192, True)
    assert file.entries == {key: {"ROWS": 1, "num_warps": 8, "BLOCK": 8192}}
    assert provenance(GENERATED) == "ours"

    more, path = {("softmax_rows", "NVIDIA L4", key[2]): {"num_warps": 4}}, tmp_path / "tuned.py"
    path.write_bytes(file.merged(more, "Tuned on an NVIDIA L4."))
    tuned = TabledFile(path.read_bytes(), path)
    assert (tuned.entries, tuned.code()) == (file.entries | more, file.code())
    assert provenance(path) == "ours"


def test_port_reads_a_generated_files_kernels():
    porting = port(ProblemSpec.parse(GENERATED), targets_named(["sm_90"]))
    (kernel,) = porting.targets[0].kernels
    assert (porting.fits, kernel.name, kernel.config["BLOCK"]) == (True, "softmax_rows", 8192)
    assert "softmax_long_rows" in porting.never_launched
