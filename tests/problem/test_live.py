"""Callables and tensors from a running program, as a worker receives them."""

import inspect
import itertools
import linecache
import re
import textwrap
import threading

import pytest
import torch

from tritonize.errors import InputError
from tritonize.problem.carried import carried_source
from tritonize.problem.errors import user_error
from tritonize.problem.live import adopt, live_spec
from tritonize.problem.load import load_problem
from tritonize.worker import Worker

CELLS = itertools.count()


def cell(source, names):
    """Run source as a notebook does: in `__main__`, with its text in linecache and in no file."""
    source, file = textwrap.dedent(source), f"<ipython-input-{next(CELLS)}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), names)
    return names


@pytest.fixture
def notebook():
    names = cell(
        "import torch\nimport torch.nn.functional as F\nSCALE = 3", {"__name__": "__main__"}
    )
    cell("def activate(x):\n    return F.relu(x) * SCALE", names)
    return cell(
        """
        class Net(torch.nn.Module):
            def __init__(self, width, bias=True):
                super().__init__()
                self.width = width
                self.linear = torch.nn.Linear(width, 2)

            def forward(self, x):
                return activate(self.linear(x))
        """,
        names,
    )


@pytest.fixture(scope="module")
def worker():
    with Worker() as worker:
        yield worker


def run(spec):
    problem = load_problem(spec)
    inputs = problem.inputs("cpu", 0)
    with torch.no_grad():
        return problem.reference()(*inputs), inputs


def source_of(spec):
    return inspect.getsource(load_problem(spec).target)


def test_a_notebooks_function_arrives_with_its_globals_and_source(worker, notebook):
    spec = live_spec(notebook["activate"], torch.tensor([-1.0, 2.0]))
    assert worker.call(run, spec)[0].tolist() == [0, 6]
    assert "F.relu(x) * SCALE" in worker.call(source_of, spec)


def test_a_notebooks_module_arrives_with_its_parameters(worker, notebook):
    net, x = notebook["Net"](4), torch.randn(8, 4)
    assert torch.equal(worker.call(run, live_spec(net, [x]))[0], net(x))


def test_strides_and_aliasing_survive_both_ways(worker):
    base = torch.zeros(4, 6, dtype=torch.bfloat16)
    views = [base.t(), base[1:, ::2], base[0].expand(3, 6)]
    _, arrived = worker.call(run, live_spec(lambda a, b, c: a.add_(1), views))
    for view, twin in zip(views, arrived, strict=True):
        assert (twin.stride(), twin.storage_offset()) == (view.stride(), view.storage_offset())
        assert torch.equal(twin, view + 1)
    assert not base.any()


def test_a_notebooks_module_is_carried_as_source(notebook):
    net, x = notebook["Net"](4), torch.randn(4, 8).t()
    carried, names = carried_source(load_problem(live_spec(net, [x]))), {}
    exec("\n".join([*carried.imports, carried.model, carried.inputs]), names)
    twin = names[carried.base](*names["get_init_inputs"]())
    twin.load_state_dict(net.state_dict())
    assert torch.equal(twin(x), net(x))
    assert names["get_inputs"]()[0].stride() == x.stride()


def test_what_cannot_be_pickled_names_the_way_out():
    lock = threading.Lock()

    def locked(x):
        with lock:
            x += 1

    x = torch.zeros(1)
    with pytest.raises(InputError, match="isolate=False"):
        live_spec(locked, [x])
    assert run(live_spec(locked, [x], isolate=False))[1][0] == 1
    assert x == 0


@pytest.mark.parametrize(
    ("target", "inputs", "advice"),
    [
        (torch.nn.ReLU, [], "Pass an instance"),
        ("ref.py", [], "Expected a function"),
        (torch.relu, {"x": 1}, "list or tuple"),
    ],
)
def test_bad_usage(target, inputs, advice):
    with pytest.raises(InputError, match=advice):
        live_spec(target, inputs)


def test_an_adopted_module_shares_parameters_and_mode():
    class Faster(torch.nn.Linear):
        pass

    module = torch.nn.Linear(2, 2)
    twin = adopt(Faster, module)
    module.eval()
    assert (twin.weight is module.weight, twin.training, type(twin)) == (True, False, Faster)


def test_an_error_in_a_cell_is_shown_at_its_line(worker, notebook):
    def explain(spec):
        try:
            run(spec)
        except RuntimeError as error:
            return str(user_error(error, "running it", ""))

    lines = worker.call(explain, live_spec(notebook["Net"](4), [torch.ones(5)])).splitlines()
    assert re.match(r"<ipython-input-\d+>:9: running it failed", lines[0])
    assert lines[1] == "    return activate(self.linear(x))"
