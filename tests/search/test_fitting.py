"""What is generated fits every target: by its plan's default, or else by an entry."""

import dataclasses
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from compiling_programs import imported

from tritonize.compiler.generate import generate
from tritonize.launches.record import record_launches
from tritonize.port.driver import Porter
from tritonize.problem.load import load_problem
from tritonize.problem.spec import ProblemSpec, Settings
from tritonize.records.optimization import Optimization, TableEntry
from tritonize.runtime import launcher, plans
from tritonize.search import fitting
from tritonize.search.tuning import CANDIDATES
from tritonize.search.writing import with_table
from tritonize.targets import TARGETS, targets_named

# Each plan at the size of its largest default, in fp64, with more than one value alive.
STRESSING = """\
import torch

def stressing(flat, tiles, turned, rows, columns, long_rows, long_columns, few_rows, few_columns):
    return (
        flat * flat + flat,
        tiles[1:, 1:] - tiles[:-1, :-1],
        turned.t() * turned + turned.flip(0).t(),
        rows * rows.sum(1, keepdim=True) - rows.amax(1, keepdim=True),
        columns * columns.sum(0) - columns.amax(0),
        long_rows * long_rows.sum(1, keepdim=True),
        long_columns.sum(0) - long_columns.amax(0),
        few_rows.sum(1) - few_rows.amax(1),
        few_columns.sum(0) - few_columns.amax(0),
    )

def get_inputs():
    shapes = [(2**20,), (513, 513), (1024, 1024), (4000, 16384), (256, 4096), (4001, 2**16)]
    shapes += [(300, 2**17), (2, 2**22), (2**18, 128)]
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]
"""


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    """From a reference's source, and edits to what is generated, to that and its fits."""
    folder = tmp_path_factory.mktemp("fitting")

    def fit(reference, *edits, settings=None, targets=("sm_90,gfx942",)):
        (folder / "reference.py").write_text(reference)
        spec = ProblemSpec.parse(folder / "reference.py", settings=settings)
        generated = generate(load_problem(spec))
        for old, new in edits:
            assert old in generated.source
            generated = dataclasses.replace(generated, source=generated.source.replace(old, new))
        with mock.patch.object(fitting, "TARGETS", targets_named(targets)):
            return generated, {x.target: x for x in fitter.submit(spec, generated).result()}

    with fitting.Fitter(folder, None, Porter()) as fitter:
        yield fit


@pytest.mark.slow
def test_the_default_of_every_plan_fits_every_target(fit):
    generated, fits = fit(STRESSING, targets=[target.name for target in TARGETS])
    assert {name: (x.fits, x.entries, x.reason) for name, x in fits.items()} == {
        target.name: (True, [], None) for target in TARGETS
    }
    module, used = imported(generated.source), set()
    module.first_launch = lambda key, kernel, plan, *rest: used.add(plan.__name__)
    with torch.device("meta"):
        module.stressing(*module.get_inputs())
    assert used == CANDIDATES.keys() & vars(plans)


FLAT = (
    "import torch\ndef f(x):\n    return x + 1\ndef get_inputs():\n    return [torch.ones(5000)]\n"
)


def test_a_default_that_does_not_fit_gets_an_entry_for_the_architecture(fit):
    _, fits = fit(FLAT, ('"num_warps": 4', '"num_warps": 32'))  # An AMD wave has 64 threads.
    entry = TableEntry(
        kernel="f_kernel",
        gpu="gfx942",
        size_class=launcher.size_class((5000,)),
        config={"num_warps": 16},
    )
    assert (fits["gfx942"].entries, fits["sm_90"].entries) == ([entry], [])
    record = Optimization.model_construct(targets=[fits["sm_90"], fits["gfx942"]])
    assert record.portability() == [
        "Compiled only, at the example's size: fits sm_90, gfx942 (by an entry)."
    ]


PRODUCTS = """
import torch
def f(a, b):
    return [x @ y for x, y in zip(a, b)]
def get_inputs():
    return [[torch.ones(shape).half()] * 2 for shape in [(24, 64), (64, 32)]]
"""


def test_so_does_a_kernel_of_the_library(fit):
    _, fits = fit(
        PRODUCTS, ("config |= tuned |", 'config |= {"num_warps": 32} | tuned |'), targets=["gfx942"]
    )
    (entry,) = fits["gfx942"].entries
    assert (entry.kernel, entry.size_class[1:]) == ("grouped_tiles", (2, 64, 32, 64, True))


def test_a_target_that_nothing_fits_is_named(fit):
    _, fits = fit(FLAT, ('"num_warps": 4} | tuned', '"num_warps": 32}'))
    assert [name for name, found in fits.items() if not found.fits] == ["gfx942"]
    (line,) = Optimization.model_construct(targets=[fits["gfx942"]]).portability()
    assert line.startswith(
        "No configuration was found to fit gfx942: f_kernel: needs 2,048 threads"
    )


def test_under_autocast_the_example_is_never_built(fit):
    product = FLAT.replace("x + 1", "(x @ x).relu()").replace("5000", "2**16, 2**16")
    generated, fits = fit(product, settings=Settings(autocast="bfloat16"))
    assert "Autocast must be torch.bfloat16." in generated.domain
    assert {(found.fits, found.reason) for found in fits.values()} == {(True, None)}


def test_a_file_that_cannot_be_ported_says_why(fit):
    _, fits = fit(FLAT, ("torch.ones(5000)", "1 / 0"))
    assert {(found.fits, found.reason) for found in fits.values()} == {
        (None, "get_inputs() failed: ZeroDivisionError: division by zero")
    }


@pytest.mark.parametrize(
    "gpus, warps", [(["sm_89", "L4"], 2), (["sm_89", "A100"], 1), (["sm_80", "A100"], 4)]
)
def test_the_launcher_takes_the_model_then_the_architecture(gpus, warps):
    table = {("k", gpu, (8, False)): {"num_warps": 1 + k} for k, gpu in enumerate(gpus)}
    x = SimpleNamespace(device=torch.device("cuda", 0), element_size=lambda: 4)
    l4, chosen = SimpleNamespace(name="L4", major=8, minor=9), {}

    def plan(*args, **tuned):
        chosen.update(plans.plan_flat(*args, **tuned)[1])
        return 0, {}

    with (
        mock.patch.dict(launcher.TUNED, table),
        mock.patch.object(torch.cuda, "get_device_properties", lambda device: l4),
    ):
        launcher.first_launch((), SimpleNamespace(__name__="k"), plan, (x,), (5,), (), ())
    assert chosen["num_warps"] == warps


@pytest.mark.gpu
def test_an_entry_for_this_architecture_runs(tmp_path):
    (tmp_path / "f.py").write_text(FLAT)
    generated = generate(load_problem(ProblemSpec.parse(tmp_path / "f.py")))
    here = "sm_{}{}".format(*torch.cuda.get_device_capability())
    entry = TableEntry(kernel="f_kernel", gpu=here, size_class=(8, False), config={"num_warps": 1})
    module = imported(with_table(generated, [entry]))
    (launch,) = record_launches(lambda: module.f(torch.ones(5, device="cuda")))
    assert launch.options["num_warps"] == 1
