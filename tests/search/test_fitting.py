"""What is generated fits every target: by its plan's default, or else by an entry."""

import dataclasses
import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from compiling_programs import compiled, imported, tensor

from tritonize.compiler.generate import generate
from tritonize.launches.record import record_launches
from tritonize.port.driver import Porter
from tritonize.problem.load import load_problem
from tritonize.problem.spec import ProblemSpec, Settings
from tritonize.records.optimization import Optimization, TableEntry, TargetFit
from tritonize.runtime import launcher, plans
from tritonize.search import fitting, optimize
from tritonize.search.track import TunableFile
from tritonize.search.tuning import CANDIDATES
from tritonize.search.writing import with_table
from tritonize.targets import TARGETS, targets_named

# Each plan at the size of its largest default, in fp64, with more than one value alive.
STRESSING = """\
import torch

def stressing(
    flat, tiles, turned, rows, columns, long_rows, long_columns, few_rows, few_columns,
    scan_rows, scan_long_rows, scan_columns, scan_long_columns, *images,
):
    pooled = [torch.nn.functional.max_pool2d(image, 2) for image in images]
    return (
        pooled[0],
        torch.nn.functional.max_pool2d(images[1].movedim(3, 1), 2).contiguous(),
        pooled[2].amax(3),
        pooled[3].amax(1),
        flat * flat + flat,
        tiles[1:, 1:] - tiles[:-1, :-1],
        turned.t() * turned + turned.flip(0).t(),
        rows * rows.sum(1, keepdim=True) - rows.amax(1, keepdim=True),
        columns * columns.sum(0) - columns.amax(0),
        long_rows * long_rows.sum(1, keepdim=True),
        long_columns.sum(0) - long_columns.amax(0),
        few_rows.sum(1) - few_rows.amax(1),
        few_columns.sum(0) - few_columns.amax(0),
        scan_rows * scan_rows.cumsum(1),
        scan_long_rows * scan_long_rows.cumsum(1),
        scan_columns * scan_columns.cumsum(0),
        scan_long_columns * scan_long_columns.cumsum(0),
    )

def get_inputs():
    shapes = [(2**20,), (513, 513), (1024, 1024), (4000, 16384), (256, 4096), (4001, 2**16)]
    shapes += [(300, 2**17), (2, 2**22), (2**18, 128)]
    shapes += [(3000, 4096), (500, 2**15), (64, 2**14), (700, 2**19)]
    shapes += [(4, 64, 64, 64)] * 4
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
    assert used == (CANDIDATES.keys() & vars(plans)) - TRAINING_PLANS


TRAINING_PLANS = {"plan_sweep", "plan_long_sweep", "plan_pairs"}
TRAINING = """\
import torch

def training(x, weight, long, long_weight, pairs):
    even, odd = pairs[:, 0::2], pairs[:, 1::2]
    turned = torch.stack([even * odd - odd, odd * even + even], -1).flatten(1)
    normed = torch.rms_norm(x, weight.shape, weight)
    return normed, torch.rms_norm(long, long_weight.shape, long_weight), turned

def get_inputs():
    shapes = [(4096, 8192), (8192,), (2000, 2**15), (2**15,), (3000, 1024)]
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
"""


@pytest.mark.slow
def test_the_default_of_every_backward_plan_fits_every_target(fit):
    targets = [target.name for target in TARGETS]
    generated, fits = fit(TRAINING, settings=Settings(backward=True), targets=targets)
    assert {name: (x.fits, x.entries, x.reason) for name, x in fits.items()} == dict.fromkeys(
        targets, (True, [], None)
    )
    module, used = imported(generated.source), set()
    module.first_launch = lambda key, kernel, plan, *rest: used.add(plan.__name__)
    with torch.device("meta"):
        sum(result.sum() for result in module.training(*module.get_inputs())).backward()
    assert used >= TRAINING_PLANS


PRODUCTS = """\
import torch
from torch.nn.functional import conv2d

def products(a, x, dense, thin):
    wide = a @ a.T, (a @ a[:128].T).softmax(1)
    return *wide, conv2d(x, dense).mean((2, 3)), conv2d(x, dense * 2), conv2d(x[:, :3], thin)

def get_inputs():
    shapes = [(4096, 1024), (8, 64, 64, 64), (256, 64, 3, 3), (32, 3, 3, 3)]
    return [torch.randn(shape) for shape in shapes]
"""


@pytest.mark.slow
def test_the_default_of_every_product_fits_every_target(fit):
    generated, fits = fit(PRODUCTS, targets=[target.name for target in TARGETS])
    assert generated.torch_ops == []
    assert {name: (x.fits, x.entries, x.reason) for name, x in fits.items()} == {
        target.name: (True, [], None) for target in TARGETS
    }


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
        PRODUCTS, ("config |= tuned\n", 'config |= {"num_warps": 32} | tuned\n'), targets=["gfx942"]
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


def optimized(folder, reference, old, new, target="sm_90"):
    """What `optimize` makes of a file with this edit, and each source that it checked."""

    def edited(generated, entries):
        assert old in generated.source
        return with_table(generated, entries).replace(old, new)

    def check(checker, candidate, **options):
        checked.append(candidate.path.read_text())
        return true_check(checker, candidate, **options)

    (folder / "f.py").write_text(reference)
    checked, true_check = [], optimize.Checker.check
    with (
        mock.patch.object(optimize, "with_table", edited),
        mock.patch.object(fitting, "with_table", edited),
        mock.patch.object(fitting, "TARGETS", targets_named([target])),
        mock.patch.object(optimize.Checker, "check", check),
    ):
        return optimize.optimize(ProblemSpec.parse(folder / "f.py"), target=target), checked


without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU overrules --target")


@without_gpu
def test_the_target_of_the_check_gets_its_entry_before_the_check_that_counts(tmp_path):
    outcome, checked = optimized(tmp_path, FLAT, '"num_warps": 4', '"num_warps": 32', "mi300x")
    assert (outcome.record.verdict, outcome.record.method.compiled_for) == ("correct", "mi300x")
    (fit,) = outcome.record.targets
    assert (fit.fits, fit.evidence) == (True, "compiled only")
    table = {("f_kernel", "gfx942", ()): {"num_warps": 16}}
    assert imported(outcome.source).TUNED == imported(checked[-1]).TUNED == table
    assert checked[-1].rpartition("gpu_names = ")[0] in outcome.source


@without_gpu
@pytest.mark.slow
def test_a_target_of_the_check_that_nothing_fits_fails_it(tmp_path):
    edit = '"num_warps": 4} | tuned', '"num_warps": 32}'
    outcome, checked = optimized(tmp_path, FLAT, *edit, "gfx942")
    assert ([x.check for x in outcome.record.failures], len(checked)) == (["compile"], 1)


# Four stages of these tiles need 384 KiB of shared memory, which no GPU has.
TOO_DEEP = (
    "config |= tuned\n",
    'config |= {"ROWS": 128, "COLS": 256, "DEPTH": 128, "num_warps": 8} | tuned\n',
)


@pytest.mark.gpu
def test_a_default_that_does_not_fit_this_gpu_is_mended_tuned_checked_and_timed(tmp_path):
    here = "sm_{}{}".format(*torch.cuda.get_device_capability())
    outcome, checked = optimized(tmp_path, PRODUCTS.replace("ones", "randn"), *TOO_DEEP, here)
    record = outcome.record
    assert record.verdict == "correct", record.failures
    (fit,) = record.targets
    assert (fit.evidence, [entry.size_class for entry in fit.entries]) == ("measured", [()])
    assert record.tuned and record.timed
    assert len(checked) == 2 and checked[-1] in outcome.source


def test_a_kernel_that_misfits_at_two_sizes_takes_the_least_of_each_setting():
    configs = [{"BLOCK": 64, "num_stages": 2}, {"BLOCK": 128, "num_warps": 4}]
    entries = [TableEntry(kernel="k", gpu="sm_89", size_class=(8,), config=c) for c in configs]
    fits = [TargetFit(target="sm_89", fits=True, entries=entries)]
    (entry,) = fitting.for_every_size(fits, "sm_89")
    assert (entry.size_class, entry.config) == ((), {"BLOCK": 64, "num_stages": 2, "num_warps": 4})
    assert fitting.for_every_size(fits, "sm_90") == []


def test_an_entry_for_every_size_yields_to_one_for_the_class_and_is_where_tuning_starts():
    result = compiled(lambda x: x + 1, tensor(5))
    result.module.gpu_names = lambda device: ("L4", "sm_89")
    (launch,) = record_launches(lambda: result.call(tensor(5)))
    result.module.TUNED[launch.name, "sm_89", ()] = {"num_stages": 1}
    result.module.TUNED[launch.name, "sm_89", (8, False)] = {"num_stages": 2}
    for size, stages in [(5, 2), (100, 1)]:
        call = functools.partial(result.call, tensor(size))
        ((_, configs),) = TunableFile(result.module, result.runtime_names, call).trials()
        assert configs[0] == {"num_stages": stages}
        assert {config["num_stages"] for config in configs} == {stages}


@pytest.mark.gpu
def test_an_entry_for_this_architecture_runs(tmp_path):
    (tmp_path / "f.py").write_text(FLAT)
    generated = generate(load_problem(ProblemSpec.parse(tmp_path / "f.py")))
    here = "sm_{}{}".format(*torch.cuda.get_device_capability())
    entry = TableEntry(kernel="f_kernel", gpu=here, size_class=(8, False), config={"num_warps": 1})
    module = imported(with_table(generated, [entry]))
    (launch,) = record_launches(lambda: module.f(torch.ones(5, device="cuda")))
    assert launch.options["num_warps"] == 1
