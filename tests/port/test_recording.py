"""Every way of launching a kernel is seen, with the target's answers about the device."""

import textwrap

import pytest
import torch

from tritonize.errors import InputError
from tritonize.launches.pretend import pretending
from tritonize.port.subject import load_subject
from tritonize.problem.spec import ProblemSpec, Settings
from tritonize.targets import target_named

KERNEL = """
import torch, triton, triton.language as tl

@triton.jit
def fill(x, TAG: tl.constexpr = 0):
    tl.store(x, 1.0)
"""


def written(folder, text, name="file.py"):
    (folder / name).write_text(KERNEL + textwrap.dedent(text))
    return folder / name


@pytest.fixture(scope="module")
def habits(ported):
    return ported("habits.py:everything", "h100,mi300x")


def test_code_hears_the_targets_answers(habits):
    tags = [result.kernels[0].config["TAG"] for result in habits.targets]
    assert tags == ["9 False 90 NVIDIA H100 80GB HBM3", "9 True gfx942 AMD Instinct MI300X"]
    assert habits.fits and not any(result.notes for result in habits.targets)


def test_a_warmed_kernel_has_the_grid_of_its_direct_call(habits):
    assert [result.kernels[1].grid for result in habits.targets] == [(132, 1, 1), (304, 1, 1)]


def test_each_configuration_has_its_own_descriptor_and_heuristics(habits):
    small, large = (kernel for kernel in habits.targets[0].kernels if kernel.name == "tiles")
    assert (small.config["HALF"], large.config["HALF"], small.tuning) == (4, 8, large.tuning)
    assert small.shared_bytes < large.shared_bytes and small.copy_instructions == ["tma"]
    assert small.parameter_bytes > 128  # A descriptor is passed by value.


def test_backward_kernels_and_those_never_launched(habits):
    last = habits.targets[0].kernels[-1]
    assert (last.phase, last.config["TAG"], last.arguments) == ("backward", "back", {"n": 128})
    assert habits.never_launched == ["forgotten"]


def test_a_cuda_only_operator_is_looked_into(ported):
    (result,) = ported("habits.py:through_an_operator", "h100").targets
    assert [kernel.name for kernel in result.kernels] == ["copy"]


def test_a_launcher_that_reads_values_gets_real_tensors(ported):
    (result,) = ported("habits.py:reads_values", "h100").targets
    assert result.kernels[0].arguments == {"n": 48} and "ran on the CPU" in result.notes[0]


def test_a_script_that_tests_and_times_itself_at_import(ported, tmp_path):
    script = """
        x = torch.zeros(4, device="cuda")
        fill[(1,)](x)
        assert x[0] == 1
        print(1 / triton.testing.do_bench(lambda: fill[(1,)](x, 1)))
    """
    (result,) = ported(written(tmp_path, script), "a100").targets
    assert [(k.phase, k.config["TAG"]) for k in result.kernels] == [("import", 0), ("import", 1)]
    assert "raised AssertionError at import" in result.notes[0]


def test_profiler_marks_generators_and_the_generic_device_functions_work(ported, tmp_path):
    text = """
        def run(x):
            with torch.cuda.nvtx.range("run"), torch.accelerator.device_index(0):
                fill[(1,)](x, torch.accelerator.current_accelerator().type)
            torch.accelerator.synchronize()
            generator = torch.Generator(device="cuda").manual_seed(1)
            assert isinstance(generator, torch.Generator)
            torch.randn(4, device="cuda", generator=generator)
    """
    (kernel,) = ported(written(tmp_path, text), "a100", ["f32[4]"]).targets[0].kernels
    assert kernel.config["TAG"] == "cuda"


PLACING = """
    TABLE, MOVED = torch.ones(4), torch.ones(4).cuda()

    @triton.jit
    def pair(x, table):
        tl.store(x, tl.load(table))

    def run(x):
        {launches}
"""
ON_CPU = ["TABLE", "torch.arange(4)[1:].float() * 2", "torch.ones_like(x, device='cpu')", "x.cpu()"]
ON_GPU = [
    "MOVED",
    "x",
    "TABLE.to(x.device)",
    "TABLE.to(x)",
    "TABLE if TABLE.is_cuda else TABLE.cuda()",
    "torch.as_tensor(TABLE, device='cuda')",
    "torch.ones(4, pin_memory=True)",
    "torch.empty(4, device='cuda').copy_(TABLE)",
    "x.cpu().cuda()",
    "x * torch.tensor(2.0)",
    "torch.empty(0)",
]


@pytest.mark.parametrize("before", ["pass", "x.to('cpu'), x[0].item()"], ids=["meta", "real"])
def test_a_launch_with_a_cpu_tensor_would_fail(ported, tmp_path, before):
    def misfits(*tables):
        launches = "\n        ".join([before, *(f"pair[(1,)](x, {each})" for each in tables)])
        file = written(tmp_path, PLACING.format(launches=launches))
        (result,) = ported(file, "h100", ["f32[4]"]).targets
        found = [(m.kind, m.detail) for kernel in result.kernels for m in kernel.misfits]
        assert result.fits == (not found)
        return found

    assert misfits(*(each for each in ON_GPU if before != "pass" or "cpu" not in each)) == []
    for table in ON_CPU:
        ((kind, detail),) = misfits(table)
        assert kind == "CPU tensor" and "would fail, since table is a CPU tensor" in detail


def test_inputs_and_weights_are_on_the_gpu_wherever_they_were_made(ported, tmp_path):
    text = """
        X, WEIGHT = torch.ones(4), torch.ones(4)
        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(WEIGHT)
            def forward(self, x):
                fill[(1,)](x, x[0].item())
                fill[(1,)](self.weight)
        def get_inputs(): return [X]
    """
    assert ported(written(tmp_path, text), "h100").fits


FALLING_BACK = """
    def caught(x):
        for warps in (32, 4):
            try:
                return fill[(1,)](x, num_warps=warps)
            except triton.OutOfResources:
                pass
    def uncaught(x):
        caught(x)
        fill[(1,)](x, num_warps=32)
    def measured(x):
        fill.warmup(x, num_warps=32, grid=(1,))
        fill[(1,)](x)
"""


@pytest.mark.parametrize(
    ("name", "fits", "told"),
    [("caught", True, True), ("uncaught", False, False), ("measured", True, False)],
)
def test_a_launcher_that_finds_its_own_fit(ported, tmp_path, name, fits, told):
    file = f"{written(tmp_path, FALLING_BACK)}:{name}"
    (result,) = ported(file, "mi300x", ["f32[4]"], search=False).targets
    assert (result.fits, "The file catches that" in "".join(result.notes)) == (fits, told)
    assert [kernel.config["num_warps"] for kernel in result.kernels] == [4 if fits else 32]


def test_a_sibling_module_is_imported_anew_for_each_target(ported, tmp_path):
    written(tmp_path, "MAJOR = torch.cuda.get_device_capability()[0]", "helper.py")
    file = written(tmp_path, "import helper\ndef run(x): helper.fill[(1,)](x, helper.MAJOR)")
    porting = ported(file, "a100,b200", ["f32[4]"])
    assert [result.kernels[0].config["TAG"] for result in porting.targets] == [8, 10]


def test_a_file_that_refuses_one_gpu_or_dies_on_it(ported):
    (refused,) = ported("troubles.py:needs_hopper", "a100").targets
    assert not refused.fits and "needs Hopper" in refused.error
    alive, dead = ported("troubles.py:dies_on_amd", "a100,mi300x").targets
    assert alive.fits and not dead.fits and "Aborted" in dead.error


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("def run(x): raise ValueError('never')", "", r"file.py:7: calling run failed.*never"),
        ("def a(x): fill[(1,)](x)\ndef b(x): fill[(2,)](x)", "", "more than one .*: a, b"),
        ("def run(x): fill[(1,)](x)", ":fill", "fill is a kernel"),
        ("", "", "found no function that launches"),
        ("def run(x): fill[(len(x) / 4,)](x)", "", "file.py:7: .*a grid must hold integers"),
        ("import absent_module", "", "Install that module"),
    ],
)
def test_a_file_that_fails_on_every_gpu_is_bad_input(ported, tmp_path, text, name, message):
    with pytest.raises(InputError, match=message):
        ported(f"{written(tmp_path, text)}{name}", "h100", ["f32[4]"])


def test_the_launcher_is_told_from_helpers_and_tests(tmp_path):
    text = """
        def reference(x): return x
        def inner(x): fill[(1,)](x)
        def outer(x): inner(x)
        def test_outer(): outer(torch.ones(1))
    """
    with pretending(target_named("h100")):
        subject = load_subject(ProblemSpec.parse(written(tmp_path, text), ["f32[4]"]))
    assert subject.name == "outer"


def test_pretending_leaves_nothing_behind():
    def answers():
        return torch.cuda.is_available(), torch.version.hip, torch.cuda.Stream, torch.ones(1).device

    before = answers()
    with pretending(target_named("mi355x")):
        assert torch.version.hip and torch.ones(1).device.type == "cuda"
        assert torch.cuda.get_device_properties(0).gcnArchName.startswith("gfx950")
    assert answers() == before


def test_targets_take_turns_with_a_large_example_that_must_be_real(ported, tmp_path):
    text = f"""
        import os, time
        def run(x):
            x[0].item()
            os.mkdir({str(tmp_path / "busy")!r})
            time.sleep(0.2)
            os.rmdir({str(tmp_path / "busy")!r})
            fill[(1,)](x)
        def get_inputs(): return [torch.empty(1 << 27)]
    """
    assert ported(written(tmp_path, text), "a100,h100").fits


def test_autocast_decides_the_types_that_kernels_get(ported, tmp_path):
    file = written(tmp_path, "def run(x): fill[(1,)](x @ x, torch.is_autocast_enabled('cuda'))")
    (kernel,) = ported(file, "h100", ["f32[4,4]"], Settings(autocast="bfloat16")).targets[0].kernels
    assert (kernel.dtypes, kernel.config["TAG"]) == (["bfloat16"], True)
