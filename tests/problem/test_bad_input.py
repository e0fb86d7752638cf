"""Each message gives the file, the line where there is one, and what to do."""

import pytest

from tritonize.errors import InputError
from tritonize.problem.errors import user_error
from tritonize.problem.load import load_problem
from tritonize.problem.spec import CandidateSpec, ProblemSpec
from tritonize.verify.candidates import Loaded

F = "def f(x):\n    return x\n"
MODEL = (
    "class Model(torch.nn.Linear):\n    def __init__(self, n):\n        super().__init__(n, n)\n"
)
INPUTS = "def get_inputs():\n    return [torch.ones(2)]\n"

FILES = {
    "syntax": ("def f(x)\n    return x", "ref.py:2:", "Fix the syntax"),
    "indentation": ("def f(x):\nreturn x", "ref.py:3:", "Fix the syntax"),
    "missing module": ("import not_a_module", "ref.py:2:", "Install that module"),
    "raises on import": (F + "1 / 0", "ref.py:4:", "__main__"),
    "exits on import": ("raise SystemExit(3)", "ref.py:2:", "sys.exit(3)"),
    "empty": ("", "ref.py:", "Define a function"),
    "no example": (F, "ref.py:", "--input"),
    "ambiguous": (F + "def g(x):\n    return x\n" + INPUTS, "ref.py:", "f, g. Name one"),
    "inputs raise": (F + "def get_inputs():\n    return [torch.ones(-1)]", "ref.py:5:", "Fix it"),
    "inputs missing": (F + "def get_inputs():\n    pass", "ref.py:4:", "Return a list"),
    "inputs not a function": (F + "get_inputs = [1]", "ref.py:", "function"),
    "too few inputs": ("def f(x, y):\n    return x\n" + INPUTS, "ref.py:2:", "'y'"),
    "no init inputs": (MODEL + INPUTS, "ref.py:3:", "get_init_inputs()"),
    "no forward": ("class Model(torch.nn.Module):\n    pass\n" + INPUTS, "ref.py:", "forward"),
    "not a module": ("class Model:\n    pass\n" + INPUTS, "ref.py:", "torch.nn.Module"),
}


def message(function, *args, **kwargs):
    with pytest.raises(InputError) as caught:
        function(*args, **kwargs)
    return str(caught.value)


@pytest.mark.parametrize(("source", "place", "advice"), FILES.values(), ids=FILES)
def test_a_bad_file(load, source, place, advice):
    text = message(load, source)
    assert text.startswith(place)
    assert advice in text


@pytest.mark.parametrize(
    ("ref", "advice"),
    [
        ("gone.py", "gone.py: no such file. Check the path."),
        ("gone.py:f", "gone.py: no such file."),
        ("ref", "Did you mean ref.py?"),
        (".", "is a folder"),
        ("ref.py:", "write the name"),
        ("ref.py:g", "there is no g. Define it, or name another as ref.py:NAME (the file has f)."),
        ("book.ipynb", "tritonize.optimize("),
    ],
)
def test_a_bad_reference_argument(load, write, ref, advice):
    write("", "book.ipynb")
    assert advice in message(load, F + INPUTS, ref=ref)


@pytest.mark.parametrize(
    ("data", "place"), [(b"x = 1\n\n# gr\xf6\xdfe\n", "ref.py:3:"), (b"PK\0\0", "ref.py:")]
)
def test_a_file_that_is_not_utf8_text(write, data, place):
    write("").write_bytes(data)
    text = message(load_problem, ProblemSpec.parse("ref.py"))
    assert text.startswith(place)
    assert "UTF-8" in text


def test_an_error_in_a_sibling_names_the_sibling(load, write):
    write("x = (", "broken_sibling.py")
    assert message(load, "import broken_sibling").startswith("broken_sibling.py:2:")


def test_a_reference_that_raises_inside_torch_is_shown_at_the_users_line(load):
    problem = load("def f(x):\n    return torch.nn.functional.layer_norm(x, (3,))\n" + INPUTS)
    with pytest.raises(RuntimeError) as caught, problem.running("cpu"):
        problem.reference()(*problem.inputs("cpu", 0))
    place, line, advice = str(user_error(caught.value, "running it", "Fix it.")).splitlines()
    assert place.startswith("ref.py:3: running it failed: RuntimeError")
    assert (line, advice) == ("    return torch.nn.functional.layer_norm(x, (3,))", "Fix it.")


def test_a_constructor_that_raises(load):
    problem = load(MODEL + INPUTS + "def get_init_inputs():\n    return [-2]")
    assert message(problem.reference).startswith("ref.py:4: building Model failed")


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        (F, "there is no ModelNew"),
        (MODEL.replace("Model", "ModelNew").replace("n, n", "n, 9"), "same names and shapes"),
    ],
)
def test_a_candidate_that_does_not_match(load, write, source, advice):
    problem = load(MODEL + INPUTS + "def get_init_inputs():\n    return [2]")
    spec = CandidateSpec(write(source, "new.py"))
    text = message(lambda: Loaded(spec, problem).built(problem.reference(), "cpu"))
    assert text.startswith("new.py:")
    assert advice in text
