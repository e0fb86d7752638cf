"""Faults that ordinary trials do not show, and right kernels that ordinary trials would reject."""

import pytest
import torch

from tritonize.errors import InputError

interpreter_only = pytest.mark.skipif(torch.cuda.is_available(), reason="tests the lack of a GPU")

MAP = """
@triton.jit
def kernel(x_ptr, out_ptr, n):
    i = tl.program_id(0) * 8192 + tl.arange(0, 8192)
    x = tl.load(x_ptr + i, mask=i < n)
    tl.store(out_ptr + i, {kernel}, mask=i < n)

def launch(x, most=2**30):
    x = x.contiguous()
    out = torch.empty_like(x)
    kernel[(min(most, triton.cdiv(x.numel(), 8192)),)](x, out, x.numel())
    return out

def reference(x, *others):
    return {reference}

def candidate(x, *others):
    {first}
    return launch(x)

def get_inputs():
    return [{inputs}]
"""


def mapping(reference="x * 2", kernel="x * 2", first="pass", inputs="torch.randn(10**6)"):
    return MAP.format(reference=reference, kernel=kernel, first=first, inputs=inputs)


def checks(verdict):
    return [failure.check for failure in verdict.failures]


@pytest.mark.parametrize(
    ("line", "check"), [("assert len(x) < 10**6", "refusal"), ("1 / (len(x) - 10**6)", "exception")]
)
def test_raising_at_the_examples_size_is_wrong(line, check, check_source):
    assert checks(check_source(mapping(first=line))) == [check]


def test_code_that_asks_about_its_gpu_is_right_without_one(check_source):
    asks = "assert x.device.type == 'cuda' and torch.cuda.current_stream() and ACTIVE().backend"
    source = mapping(first=asks) + (
        "DEVICE = triton.runtime.driver.active.get_active_torch_device()\n"
        "ACTIVE = lambda: triton.runtime.driver.active.get_current_target()\n"
    )
    verdict = check_source(source)
    assert verdict.correct and not verdict.limits


@interpreter_only
@pytest.mark.parametrize("line", ["assert torch.cuda.is_available()", "torch.cuda.Stream()"])
def test_what_cannot_be_faked_needs_a_gpu(line, check_source):
    verdict = check_source(mapping(first=line, inputs="torch.randn(100)"))
    assert (verdict.verdict, checks(verdict)) == ("unverifiable", ["no-gpu"])


def test_a_fast_path_for_round_sizes(check_source):
    fast = "if len(x) and len(x) % 128 == x.shape[1] % 128 == 0: x = x * 2"
    assert checks(check_source(mapping(first=fast, inputs="torch.randn(2048, 2048)"))) == ["values"]


def test_a_fault_that_needs_two_long_axes(check_source):
    both = "if min(x.shape) > 128 and max(x.shape) > 1024: x = x * 2"
    assert checks(check_source(mapping(first=both, inputs="torch.randn(2048, 2048)"))) == ["values"]


def test_a_capped_grid(check_source):
    assert checks(check_source(mapping(first="return launch(x, most=64)"))) == ["unwritten"]


MODULES = """
class reference(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.rand(1))

    def forward(self, x):
        return x * self.scale * 2

class candidate(torch.nn.Module):
    def __init__(self):
        super().__init__()
        {built}

    def forward(self, x):
        {forward}
"""
SCALE = "self.scale = torch.nn.Parameter(torch.rand(1))"


def modules(built, forward):
    return mapping() + MODULES.format(built=built, forward=forward)


def test_a_copy_of_the_parameters_is_a_limit(check_source):
    source = modules(
        f"{SCALE}; self.kept = self.scale.detach() + 0", "return launch(x * self.kept)"
    )
    verdict = check_source(source)
    assert verdict.correct and "keeps a copy of its parameters" in verdict.limits[0].detail
    assert "keeps a copy" in check_source(source, strict=True).failures[0].detail


def test_parameters_of_other_names_are_matched_by_shape(check_source):
    built = SCALE.replace("scale", "gain")
    assert check_source(modules(built, "return launch(x * self.gain)")).correct
    with pytest.raises(InputError, match="cannot take the state"):
        check_source(modules(built.replace("(1)", "(2)"), "return x"))


BACKWARD = """
class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        return launch(x + y)

    @staticmethod
    def backward(ctx, g):
        return {}
"""


@pytest.mark.parametrize(
    ("gradients", "says"),
    [
        ("g * 2, g.mul_(2)", "overwrites grad_output"),
        ("g * 2, g * 2 if ctx.needs_input_grad[0] else None", "needs_input_grad"),
    ],
)
def test_a_backward_pass_that_is_right_only_alone(gradients, says, check_source):
    first, inputs = "return Doubled.apply(x, *others)", "torch.randn(99), torch.randn(99)"
    source = mapping("(x + others[0]) * 2", first=first, inputs=inputs)
    (failure,) = check_source(source + BACKWARD.format(gradients)).failures
    assert failure.check == "gradient" and says in str(failure)


@pytest.mark.parametrize(
    ("reference", "wrong", "right"),
    [
        ("(x > 0.7).float()", "(x >= 0.7).to(tl.float32)", "(x > 0.7).to(tl.float32)"),
        ("torch.threshold(x, 0.1, 5.0)", "tl.where(x < 0.1, 5.0, x)", "tl.where(x <= 0.1, 5.0, x)"),
        ("x.round()", "tl.floor(x + 0.5)", None),
    ],
)
def test_boundary_values(reference, wrong, right, check_source):
    assert checks(check_source(mapping(reference, wrong))) == ["values"]
    assert not right or check_source(mapping(reference, right)).correct


def test_integer_data_is_large_too(check_source):
    source = mapping("x * 3", "x.to(tl.int32) * 3", inputs="torch.randint(1000, (4096,))")
    assert "large integers" in check_source(source).failures[0].cause


def test_ignore_index_is_tried_though_the_example_lacks_it(check_source):
    source = mapping(
        "torch.nn.functional.nll_loss(x, others[0], ignore_index=-100, reduction='none') * 2",
        first="x = -x.gather(1, others[0].clamp(min=0)[:, None])[:, 0]",
        inputs="torch.randn(64, 100), torch.randint(100, (64,))",
    )
    assert "ignore_index" in check_source(source).failures[0].cause
    assert check_source(source.replace("ignore_index=-100, ", "")).correct


@pytest.mark.parametrize(
    ("reference", "scalar"), [("x * 2 if others[0] else x * 3", True), ("x * others[0]", 2)]
)
def test_int_and_bool_arguments_are_varied(reference, scalar, check_source):
    verdict = check_source(mapping(reference, inputs=f"torch.randn(4096), {scalar}"))
    assert checks(verdict) == ["values"]


def test_a_version_counter_that_stays(check_source):
    source = mapping("x.mul_(2)", first="x.data.copy_(launch(x)); return x")
    verdict = check_source(source)
    assert verdict.correct and any("version counter" in note for note in verdict.method.notes)
    assert checks(check_source(source, strict=True)) == ["mutation"]


def test_a_size_kept_on_the_instance(check_source):
    stale = "return launch(x * self.scale) * (vars(self).setdefault('n', len(x)) == len(x))"
    verdict = check_source(modules(SCALE, stale))
    assert checks(verdict) == ["repeat"] and verdict.method.mode == "train"


@pytest.mark.parametrize(
    "source",
    [mapping(first="if len(x) >= 10**6: return x * 2"), mapping(kernel="x", first="x = x * 2")],
    ids=["fallback", "copy"],
)
def test_a_kernel_for_show(source, check_source):
    assert checks(check_source(source)) == ["no-kernel"]


def test_a_kernel_that_is_wrong_only_on_nan(check_source):
    source = mapping("x.relu()", "tl.maximum(x, 0.0)")
    report = str(check_source(source))
    assert "right on all finite inputs" in report and "tl.PropagateNan.ALL" in report
    assert check_source(source, finite=True).correct


def test_lost_precision_is_not_taken_for_a_wrong_index(check_source):
    inputs = "torch.randn(4096, dtype=torch.float64)"
    source = mapping(kernel="x.to(tl.float32) * 2", inputs=inputs)
    assert "lower precision" in check_source(source).failures[0].cause


def test_a_failing_exception_is_not_also_a_limit(check_source):
    verdict = check_source(mapping(first="assert len(x) < 2000", inputs="torch.randn(5000)"))
    assert checks(verdict) == ["refusal"] and not verdict.limits


DFT = """
def reference(x):
    return torch.fft.fft(x)

def candidate(x):
    at = torch.arange(x.shape[1], device=x.device, dtype=torch.float64)
    roots = torch.exp(-2j * torch.pi / len(at) * at[:, None] * at)
    return (x.to(torch.complex128) @ roots).to(torch.complex64) * {factor}

def get_inputs():
    return [torch.randn(3, 5, dtype=torch.complex64)]
"""


@pytest.mark.parametrize(("factor", "verdict"), [(1, "correct"), (1.0001, "wrong")])
def test_an_fft_may_spread_nan_over_its_row_but_not_err(check_source, factor, verdict):
    options = {"strict": True, "exact_shapes": True, "needs_kernel": False}
    found = check_source(DFT.format(factor=factor), **options)
    assert found.verdict == verdict, str(found)
