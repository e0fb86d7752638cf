"""Which files are problems, what they are called, and what their keys depend on."""

from dataclasses import replace

import pytest
import torch

from tritonize.errors import InputError
from tritonize.problem.load import load_problem
from tritonize.problem.spec import ProblemSpec, Settings
from tritonize.records.measurement import Machine
from tritonize.records.stamp import stamped
from tritonize.suite.discover import discover
from tritonize.suite.task import Method

PROBLEM = "def f(x):\n    return x\ndef get_inputs():\n    return [1]\n"
H100 = Machine(device="H100", kind="cuda", versions={"torch": "2.11"})


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def tasks_in(*paths, **options):
    return {task.name: task for task in discover(list(map(str, paths)), Method(), **options).tasks}


def test_a_folder_gives_its_problems_in_natural_order(tmp_path):
    files = dict.fromkeys(["a/10_x.py", "a/2_x.py", "b/2_x.py"], PROBLEM)
    files |= dict.fromkeys([".hidden.py", "_private.py", ".git/p.py", "env/p.py"], PROBLEM)
    files |= {
        "env/pyvenv.cfg": "",
        "broken.py": "def f(:",
        "shares.py": "from inputs import get_inputs\ndef f(x): return x\n",
        "inputs.py": "def get_inputs(): return [1]\n",
        "plot.py": "print(1)\n",
        "generated.py": stamped(PROBLEM),
        "a/2_x_triton.py": PROBLEM,
        "answer.py": "class ModelNew: pass\ndef get_inputs(): return []\n",
    }
    lay_out(tmp_path, files)
    found = discover([str(tmp_path), str(tmp_path / "b/2_x.py")], Method())
    assert [task.name for task in found.tasks] == ["a/2_x", "a/10_x", "b/2_x", "broken", "shares"]
    assert found.skipped == [tmp_path / "plot.py"]


def test_files_of_one_name_and_functions_of_one_file_stay_apart(tmp_path):
    lay_out(tmp_path, {"a/p.py": PROBLEM, "b/p.py": PROBLEM})
    tasks = tasks_in(tmp_path / "a/p.py", f"{tmp_path}/b/p.py:f", f"{tmp_path}/b/p.py:g")
    assert list(tasks) == ["a/p", "b/p.f", "b/p.g"]
    assert tasks["b/p.g"].function == "g"


def test_what_finds_nothing_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="Found no problem"):
        tasks_in(tmp_path)
    with pytest.raises(InputError, match="no such file"):
        tasks_in(tmp_path / "absent.py")
    with pytest.raises(InputError, match="no such folder"):
        tasks_in(candidates=tmp_path / "absent")
    with pytest.raises(InputError, match=r"--only sofmax\* matches no problem.*softmax_small"):
        tasks_in(only=["fft", "sofmax*"])


def test_only_takes_patterns_and_problem_names():
    assert list(tasks_in(only=["softmax*", "fft", "spmv_small"])) == [
        *("softmax_small", "softmax_large", "spmv_small", "fft_small", "fft_large")
    ]


def test_a_candidate_is_never_another_problems_or_the_reference(tmp_path):
    lay_out(tmp_path / "p", dict.fromkeys(["a/x.py", "b/x.py", "a/y.py", "z.py"], PROBLEM))
    lay_out(tmp_path / "c", dict.fromkeys(["a/x.py", "x.py", "y_triton.py", "y.py"], ""))
    tasks = tasks_in(tmp_path / "p", candidates=tmp_path / "c")
    assert {name: task.candidate and task.candidate.origin for name, task in tasks.items()} == {
        "a/x": tmp_path / "c/a/x.py",
        "a/y": tmp_path / "c/y_triton.py",
        "b/x": None,
        "z": None,
    }
    assert tasks_in(tmp_path / "p", candidates=tmp_path / "p")["z"].candidate is None


def test_imported_siblings_travel_and_are_in_the_key(tmp_path):
    used = {
        "p.py": f"import torch, helper\n{PROBLEM}",
        "helper.py": "def late():\n    from pack.inner import X\n",
        "pack/__init__.py": "",
        "pack/inner.py": "from . import deep\nfrom ....far import away\n",
        "pack/deep.py": "import helper\n",
    }
    lay_out(tmp_path / "here", used | {"unused.py": ""})
    before = tasks_in(tmp_path / "here/p.py")["p"]
    main = replace(before.reference, origin=None).on_disk(tmp_path / "there")
    assert tasks_in(main)["p"].reference.files.keys() == used.keys()
    assert tasks_in(main)["p"].key(H100) == before.key(H100)
    lay_out(tmp_path / "there", {"pack/deep.py": "X = 2\n"})
    assert tasks_in(main)["p"].key(H100) != before.key(H100)


def test_the_key_changes_with_all_that_changes_a_result(monkeypatch):
    tasks = tasks_in()
    task, other = tasks["fft_small"], tasks["fft_large"].reference
    methods = [Method(Settings(tf32=True)), Method(seed=1), Method(max_autotune=True)]
    variants = [task, replace(task, reference=other), replace(task, candidate=other)]
    keys = [one.key(H100) for one in variants + [replace(task, method=m) for m in methods]]
    for change in ({"device": "A100"}, {"versions": {"torch": "2.12"}}):
        keys.append(task.key(H100.model_copy(update=change)))
    monkeypatch.setattr("tritonize.suite.task.__version__", "99")
    keys.append(task.key(H100))
    assert len(set(keys)) == len(keys)


def test_the_small_built_in_problems_run(tmp_path):
    tasks = tasks_in()
    assert len(tasks) == 20
    shapes = {}
    for name, task in tasks_in(only=["*_small"]).items():
        assert task.reference.digest != tasks[f"{task.problem}_large"].reference.digest
        problem = load_problem(ProblemSpec(task.reference.on_disk(tmp_path)))
        with problem.running("cpu"), torch.no_grad():
            result = problem.reference()(*problem.inputs("cpu", 0))
        first = result if torch.is_tensor(result) else result[0]
        assert first.isfinite().all()
        shapes[name] = tuple(first.shape)
    stated = {"s000_small": (32_000,), "fft_small": (128, 1024), "spmv_small": (4096,)}
    assert stated.items() <= shapes.items()
