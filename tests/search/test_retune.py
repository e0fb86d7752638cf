"""`tune`, with the kernels run for real and a timer that favours a chosen configuration."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from compiling_programs import DEVICE
from rich.console import Console

from tritonize.compiler.generate import generate
from tritonize.errors import InputError, TritonizeError
from tritonize.launches import interpreter
from tritonize.problem.load import load_problem
from tritonize.problem.spec import ProblemSpec
from tritonize.records.stamp import provenance, restamped, stamped
from tritonize.report.retuning import retuning_report
from tritonize.search import trying, tuning
from tritonize.search.retune import retune
from tritonize.search.table import TabledFile

EXAMPLES = Path(__file__).parents[2] / "examples"
GPU = "Test GPU"
FLAT = ("add_one_kernel", GPU, (4096, True))


@pytest.fixture
def tune(tmp_path, monkeypatch):
    """Tunes k.py, which is first given `text`. `cost` takes a launch's extents and settings."""
    if interpreter.interpreting():
        interpreter.mend()
    machine = {"gpu": GPU, "torch_version": "2", "triton_version": "3"}
    monkeypatch.setattr(trying, "machine", lambda: machine)
    # Compiling every candidate would take most of the time on a GPU.
    monkeypatch.setattr(tuning, "candidates", lambda *a, f=tuning.candidates: f(*a)[:4])

    def tune(text, *sizes, cost=lambda extents, config: 1 / config["BLOCK"]):
        def times(thunks, budget):
            launches = {k: (call.func.__self__, call.args[0]) for k, call in thunks.items()}
            return {k: [cost(s.extents, s.planned(c)[1])] for k, (s, c) in launches.items()}

        monkeypatch.setattr(tuning, "device_times", times)
        if text:
            tune.path.write_text(text)
        specs = [ProblemSpec.parse(tune.path, [size] if size else []) for size in sizes]
        return retune(specs, isolate=False, device=DEVICE)

    tune.path = tmp_path / "k.py"
    tune.table = lambda: TabledFile(tune.path.read_bytes(), tune.path).entries
    return tune


def released(name, *edits):
    """An example, whose launcher takes whatever it runs on for the test's GPU."""
    text = (EXAMPLES / f"{name}_triton.py").read_text()
    asking = (
        r"torch.cuda.get_device_name\(device\) if on_gpu else None|(?<= in )gpu_names\(device\)"
    )
    text = restamped(re.sub(asking, lambda m: repr(GPU if "None" in m[0] else [GPU]), text))
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    return text


def with_entry(value):
    return "TUNED = {\n", f"TUNED = {{\n    {FLAT}: {value},\n"


@pytest.mark.parametrize(
    "name, size",
    [
        ("add_one", "f32[3000]"),
        ("laplacian", "f32[1,9,40]"),
        ("layer_norm", "bf16[2,4096]"),
        ("monte_carlo_pi", "16384"),
        ("softmax", "bf16[2,2501]"),
        ("transpose", "f32[70,45]"),
    ],
)
def test_released_files_tune(tune, name, size):
    text = released(name)
    record = tune(text, size, cost=lambda extents, config: config["num_warps"] / config["BLOCK"])
    entry = record.entries[0]
    assert (entry.action, entry.rejected) == ("added", [])
    added = {(entry.kernel, GPU, entry.size_class): entry.config}
    assert tune.table() == TabledFile(text.encode(), tune.path).entries | added
    assert provenance(tune.path) == "ours"
    assert f"on an {GPU}," in tune.path.read_text()


def test_sizes_of_one_class_share_the_entry_that_suits_them_all(tune):
    def cost(extents, config):
        return {512: 1 if extents[0] == 2064 else 9, 1024: 3, 2048: 2}[config["BLOCK"]]

    sizes = "f32[2064]", "f32[4096]", "f32[100]"
    record = tune(released("add_one"), *sizes, cost=cost)
    assert tune.table()[FLAT] == {"BLOCK": 2048, "num_warps": 4}
    assert [len(entry.sizes) for entry in record.entries] == [2, 1]
    console = Console(width=80, record=True)
    console.print(*retuning_report(record))
    assert re.search(r"2064 +3.00 +3.00 +2.00 +added: BLOCK=2048", console.export_text())

    before = tune.path.read_bytes()
    assert not tune(None, *sizes, cost=cost).written
    assert tune.path.read_bytes() == before


@pytest.mark.parametrize(
    "value, time, action, block",
    [
        ('{"BLOCK": 256, "num_stages": 1}', 1.01, "kept", 256),
        ('{"BLOCK": 256, "num_stages": 1}', 1.5, "replaced", 1024),
        ("dict(BLOCK=256, num_stages=1)", 1.5, "kept", 256),
    ],
)
def test_an_entry_stays_unless_it_clearly_loses(tune, value, time, action, block):
    def cost(extents, config):
        return {256: time, 1024: 1}.get(config["BLOCK"], 2)

    record = tune(released("add_one", with_entry(value)), "f32[4096]", cost=cost)
    (entry,) = record.entries
    assert (entry.action, entry.config["BLOCK"], entry.config["num_stages"]) == (action, block, 1)
    assert tune.table().get(FLAT, entry.config) == entry.config
    assert (record.written, record.edited) == (action == "replaced", True)
    assert provenance(tune.path) == "edited"


@pytest.mark.parametrize("fault", ["tl.arange(0, BLOCK) % 1024", "tl.arange(0, 1024)"])
def test_a_configuration_that_changes_the_results_is_not_entered(tune, fault):
    (entry,) = tune(released("add_one", ("tl.arange(0, BLOCK)", fault)), "f32[4096]").entries
    assert entry.rejected == [{"BLOCK": 2048, "num_warps": 4}]
    assert tune.table()[FLAT] == {"BLOCK": 1024, "num_warps": 4}


@pytest.mark.parametrize(
    "old, new, survives",
    [
        ("TUNED = {\n", 'TUNED = {  # shared\n    ("k", "Other", (1, False)): {"A": 1},\n', True),
        (*with_entry({"BLOCK": 64}), False),
        ("tl.arange(0, BLOCK)", "tl.arange(0, 1 * BLOCK)", False),
    ],
)
def test_a_change_made_meanwhile_is_never_lost(tune, old, new, survives):
    changed = released("add_one", (old, new))

    def cost(extents, config):
        tune.path.write_text(changed)
        return 1

    if survives:
        tune(released("add_one"), "f32[4096]", cost=cost)
        assert new in tune.path.read_text() and FLAT in tune.table()
    else:
        with pytest.raises(TritonizeError, match="changed while it was being tuned"):
            tune(released("add_one"), "f32[4096]", cost=cost)
        assert tune.path.read_text() == changed


def test_a_size_that_the_file_refuses_changes_nothing(tune):
    with pytest.raises(InputError, match=r"k.py:\d+: running add_one failed: .*torch.float32"):
        tune(released("add_one"), "f32[100]", "f16[100]")
    assert tune.path.read_text() == released("add_one")


def test_a_new_file_that_writes_in_place_and_took_our_names(tune, tmp_path):
    (tmp_path / "f.py").write_text("def f(TUNED, plan_flat=2):\n    TUNED.mul_(plan_flat)\n")
    source = generate(load_problem(ProblemSpec.parse(tmp_path / "f.py", ["f32[3000]"]))).source
    text = stamped('"""f: it doubles."""\n' + source.replace("in gpu_names(device)", f"in {[GPU]}"))
    (entry,) = tune(text, "f32[3000]").entries
    assert (entry.config["BLOCK"], entry.rejected) == (2048, [])
    assert 'TUNED2 = {\n    ("f_kernel", "Test GPU"' in tune.path.read_text()
    assert tune(None, "f32[3000]").entries[0].previous == entry.config


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_file_of_the_library_tunes_without_making_its_matrix_dense(tune):
    tune.path.write_text(
        "import torch\ndef f(a, x):\n    return a @ x\ndef get_inputs():\n"
        "    starts, columns = torch.arange(3) * 600, torch.arange(1200)\n"
        "    a = torch.sparse_csr_tensor(starts, columns, torch.randn(1200), (2, 1200))\n"
        "    return [a, torch.randn(1200)]\n"
    )
    source = generate(load_problem(ProblemSpec.parse(tune.path))).source
    with mock.patch.object(torch.Tensor, "to_dense", None):
        tune(stamped(f'"""A product."""\n\n{source}\n'), None)
    assert [(key[0], "512" in str(entry)) for key, entry in tune.table().items()] == [
        ("spmv_shares", True)
    ]
