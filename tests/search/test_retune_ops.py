"""Tuning attention, in `ops` and in a file, with real kernels and a timer that has a favourite."""

import dataclasses
import json
import warnings

import pytest
import torch
import triton
from compiling_programs import DEVICE, compiled, imported, tensor
from rich.console import Console

from tritonize import ops
from tritonize.errors import InputError
from tritonize.launches import interpreter
from tritonize.launches.record import record_launches
from tritonize.ops.kernels import attention as kernels
from tritonize.ops.tuned import load_tuned
from tritonize.problem.spec import ProblemSpec
from tritonize.records.tuned_ops import read_table, table_path
from tritonize.report.retuning import retuning_report
from tritonize.runtime.launcher import LAUNCHES, TUNED
from tritonize.search import attention_trials, trying
from tritonize.search.attention_cases import BACKWARD, FORWARD, PAGED, awkward_cases
from tritonize.search.retune import retune
from tritonize.search.retune_ops import retune_ops
from tritonize.search.table import TabledFile
from tritonize.search.workloads import workloads

GPU = "Test GPU"
DENSE, DECODING = ["f16[1,1,40,16]"], ["f16[1,2,16]", "f16[3,16,1,16]"]
FAVOURITE = {"KEYS": 32, "num_warps": 2, "num_stages": 1}


def key(kernel):
    return kernel, GPU, (16, 2)


def entry(kernel, gpu=GPU, **config):
    return {"kernel": kernel, "gpu": gpu, "head_size": 16, "itemsize": 2, "config": config}


def write(*entries, text=None):
    table_path().parent.mkdir(parents=True, exist_ok=True)
    table_path().write_text(text or json.dumps({"format": 1, "entries": entries}))


def stored():
    return read_table(table_path(), triton.__version__).entries()


def restart():
    TUNED.clear()
    LAUNCHES.clear()
    load_tuned.cache_clear()


def tune(inputs):
    restart()
    return retune_ops(workloads(inputs=inputs), isolate=False, device=DEVICE)


def used(call):
    return {launch.name: launch.arguments | launch.options for launch in record_launches(call)}


def decode():
    table = torch.zeros(1, 1, dtype=torch.int32, device=DEVICE)
    cache = tensor(1, 16, 1, 16).half()
    return ops.paged_attention(tensor(1, 2, 16).half(), cache, cache, table, table[0] + 9)


def spoil(monkeypatch, kernel, fault):
    """`fault` takes the keywords of each launch of `kernel`, and may change them."""
    kind = type(kernels.attention_forward)

    def run(self, *args, run=kind.run, **kwargs):
        if self.__name__ == kernel and not kwargs["warmup"]:
            fault(kwargs)
        return run(self, *args, **kwargs)

    monkeypatch.setattr(kind, "run", run)


@pytest.fixture(autouse=True)
def a_gpu_that_likes_small_blocks(tmp_path, monkeypatch):
    def times(thunks, budget):
        return {k: [thunk.args[0].arguments["KEYS"]] for k, thunk in thunks.items()}

    def candidates(case):
        return [FAVOURITE | ({} if case.kernel == PAGED else {"ROWS": 64})]

    def awkward(case):
        shorter = {"queries": 1 if case.kernel == PAGED else 20, "keys": 40}
        return [dataclasses.replace(each, **shorter) for each in awkward_cases(case)]

    if interpreter.interpreting():
        interpreter.mend()
    machine = {"gpu": GPU, "torch_version": "2", "triton_version": triton.__version__}
    monkeypatch.setenv("TRITONIZE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trying, "machine", lambda: machine)
    monkeypatch.setattr(kernels, "attention_gpu", lambda device: (GPU, "any"))
    monkeypatch.setattr(attention_trials, "device_times", times)
    monkeypatch.setattr(attention_trials, "candidates", candidates)
    monkeypatch.setattr(attention_trials, "awkward_cases", awkward)
    restart()
    yield
    restart()


def test_what_is_tuned_is_merged_and_then_used():
    others = [entry(FORWARD, "Another GPU", KEYS=16), entry(BACKWARD) | {"triton": "2.0"}]
    write(*others, entry(FORWARD, KEYS=128) | {"why": "mine"})
    record = tune(DENSE)
    assert [(e.kernel, e.action, len(e.sizes)) for e in record.entries] == [
        (FORWARD, "replaced", 2),
        (BACKWARD, "added", 2),
    ]
    *kept, mine, _ = json.loads(table_path().read_text())["entries"]
    assert (kept, mine["why"], mine["config"]["KEYS"]) == (others, "mine", 32)
    console = Console(width=120, record=True)
    console.print(*retuning_report(record))
    assert "1 x 1 x 40 x 40 x 16 float16 causal" in console.export_text()

    restart()
    q = tensor(1, 1, 9, 12).half().requires_grad_()
    settings = used(lambda: ops.attention(q, q, q).sum().backward())
    assert all(FAVOURITE.items() <= settings[kernel].items() for kernel in (FORWARD, BACKWARD))
    assert used(lambda: ops.attention(*[q.float()] * 3))[FORWARD]["KEYS"] == 64


def test_paged_attention_reads_the_table_once_and_a_second_run_changes_nothing():
    assert tune(DECODING).written and not tune(DECODING).written
    restart()
    assert FAVOURITE.items() <= used(decode)[PAGED].items()
    write(entry(PAGED, KEYS=16))
    assert used(decode)[PAGED]["KEYS"] == 32


@pytest.mark.parametrize("fault", ["other results", "too large for many heads"])
def test_a_favourite_that_fails_anywhere_is_not_entered(monkeypatch, fault):
    def change(launch):
        if launch["KEYS"] == 32 and fault == "other results":
            launch["grid"] = (0,)
        elif launch["KEYS"] == 32 and launch["ROWS"] > 16:
            raise triton.OutOfResources(2, 1, "shared memory")

    spoil(monkeypatch, PAGED, change)
    (outcome,) = tune(DECODING).entries
    assert (outcome.rejected, stored()[key(PAGED)]["KEYS"]) == ([FAVOURITE], 64)


def test_an_entry_that_does_not_run_is_replaced(monkeypatch):
    def refuse(launch):
        if launch["KEYS"] in (16, 32):
            raise triton.OutOfResources(2, 1, "shared memory")

    write(entry(PAGED, KEYS=16))
    spoil(monkeypatch, PAGED, refuse)
    assert "does not run" in tune(DECODING).notes[0] and stored()[key(PAGED)]["KEYS"] == 64


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('{"format": 1, "entr', "not JSON"),
        ("[]", "lacks"),
        ('{"format": 1, "entries": [3]}', "entry 1"),
        (json.dumps({"format": 1, "entries": [entry(PAGED, KEYS=48)]}), "KEYS to 48"),
        ('{"format": 7}', "format 7"),
    ],
)
def test_a_bad_file_costs_one_warning_and_is_not_lost(text, says):
    write(text=text)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert used(decode)[PAGED]["KEYS"] == 64
        used(lambda: ops.attention(*[tensor(1, 1, 4, 16)] * 3))
        assert [says in str(warning.message) for warning in caught] == [True]
        if says == "format 7":
            with pytest.raises(InputError, match=says):
                tune(DECODING)
        elif says == "not JSON":
            assert says in tune(DECODING).notes[0] and key(PAGED) in stored()
    assert text in [path.read_text() for path in table_path().parent.iterdir()]


def test_a_file_gets_the_entry_in_its_own_table(tmp_path):
    def attention_forward(q, k, v):  # Its kernel has to take another name.
        return (q @ k.mT).softmax(-1) @ v

    args = [tensor(2, 40, 16).half() for _ in range(3)]
    source = compiled(attention_forward, *args).source
    source = source.replace("return gpu_names(device)", f"return {GPU, 'any'}")
    (path := tmp_path / "k.py").write_text(source)
    spec = ProblemSpec.parse(f"{path}:attention_forward", ["f16[2,40,16]"] * 3)
    (outcome,) = retune([spec], isolate=False, device=DEVICE).entries
    assert TabledFile(path.read_bytes(), path).entries == {key(f"{FORWARD}2"): outcome.config}
    module = imported(path.read_text())
    assert FAVOURITE.items() <= used(lambda: module.attention_forward(*args))[f"{FORWARD}2"].items()
    assert not table_path().exists()

    path.write_text(source.replace("attention_entry", "unknown"))
    assert "not tuned" in retune([spec], isolate=False, device=DEVICE).notes[0]


def test_sweeps_and_head_sizes_add_up():
    asked = workloads([64], ["f32[1,4,N,32]", "f32[1,2,N,32]"], ["N=8,16"])
    assert list(map(str, asked)) == [
        *("bfloat16 heads of 64", "float32 [1, 4, 8, 32]", "float32 [1, 4, 16, 32]")
    ]


@pytest.mark.parametrize(
    ("asked", "says"),
    [
        ({"head_sizes": [257]}, "1 to 256"),
        ({"inputs": ["f64[1,1,8,8]"]}, "dtype"),
        ({"inputs": ["f16[1,8,8]"]}, "dimensions"),
        ({"inputs": ["f16[1,3,8,8]", "f16[1,2,8,8]"]}, "fit together"),
        ({"inputs": ["0.5"]}, "tensors"),
        ({"sweeps": ["N=8"]}, "no --input"),
    ],
)
def test_bad_workloads(asked, says):
    with pytest.raises(InputError, match=says):
        workloads(**asked)
