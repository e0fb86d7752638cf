"""A generated file reads as a person would have written it."""

import ast
import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from compiling_programs import DEVICE, assert_matches, compiled, rivals, tensor

from tritonize.compiler.emit.reuse import with_names_reused
from tritonize.compiler.emit.text import WIDTH, packed
from tritonize.problem.spec import Settings


def test_the_readme_shows_what_is_generated():
    root = Path(__file__).parents[2]
    shown = (root / "README.md").read_text().partition("```python\n")[2].partition("```")[0]
    softmax = runpy.run_path(str(root / "examples" / "softmax.py"))["softmax"]
    assert shown.startswith("@triton.jit")
    assert shown in compiled(softmax, tensor(64, 64, dtype=torch.bfloat16)).source
    assert shown in (root / "examples" / "softmax_triton.py").read_text()


def test_a_variable_that_is_assigned_again_keeps_its_name():
    def program(x, bias):
        x = x + bias
        x = x.exp()
        x = x * 2
        return x

    result = compiled(program, tensor(5), tensor(5))
    assert "\n    x = x + bias\n" in result.source
    assert "\n    x = tl.exp(x)\n" in result.source
    assert "(out,) = run(x, bias)" in result.source
    assert_matches(result.call, program, tensor(9), tensor(9))


@pytest.mark.parametrize(
    "source",
    [
        "x = f()\nx2 = x + 1\ng(x, x2)",
        "x = f()\nfor k in r:\n    x2 = x + 1\n    g(x2)",
        "x = f()\nx2 = x + 1\nfor k in r:\n    x2 += k",
        "for k in r:\n x = f()\n x2 = x + 1\nfor k in r:\n x = f()\n x2 = x + 1\n g(x)",
        "x2 = x + 1",
    ],
    ids=["read later", "read in a loop", "carried", "read later in one loop", "a parameter"],
)
def test_a_name_that_is_still_needed_is_not_reused(source):
    lines = source.split("\n")
    assert with_names_reused(lines, {"x": "x", "x2": "x"}) == lines


def test_reuse_leaves_comments_and_keywords_alone():
    lines = ["mask = f()", "# mask2 = ~mask", "mask2 = ~mask", "g(p, mask2=mask2)"]
    renamed = with_names_reused(lines, {"mask": "mask", "mask2": "mask"})
    assert renamed == ["mask = f()", "# mask2 = ~mask", "mask = ~mask", "g(p, mask2=mask)"]


def test_a_long_call_has_a_line_for_each_group():
    condition = " and ".join(f"tensor{k}.is_contiguous()" for k in range(9))
    groups = [["kernel", "plan"], ["(a", "b)"], ["(stride", f"{condition})"]]
    text = packed("launch(", groups, ")")
    assert ast.dump(ast.parse(text)) == ast.dump(
        ast.parse(f"launch(kernel, plan, (a, b), (stride, {condition}))")
    )
    assert text.split("\n")[:3] == ["launch(", "    kernel, plan,", "    (a, b),"]
    assert max(map(len, text.split("\n"))) <= WIDTH


def test_files_with_convolutions_long_conditions_and_pairs_pass_ruff():
    def program(images, filters):
        return F.group_norm(F.conv2d(images, filters, groups=4), 2)

    def dense(images, filters):
        return F.conv2d(images, filters).argmax(0)

    def turned(x, y):
        x = x * y
        even, odd = x[:, ::2], x[:, 1::2]
        return torch.stack([even - odd, even + odd], -1).flatten(1)

    files = rivals(program, tensor(2, 4, 9, 9), tensor(4, 1, 3, 3))
    files += rivals(dense, tensor(2, 16, 9, 9), tensor(16, 16, 3, 3))
    tall = [tensor(30000, 64, dtype=torch.bfloat16).requires_grad_() for _ in range(2)]
    files += rivals(turned, *tall, settings=Settings(backward=True))
    files = [x.module.__file__ for x in files]
    options = ["--isolated", f"--line-length={WIDTH}"]
    for command in (["check", "--select=E,F,SIM"], ["format", "--check"]):
        assert not subprocess.run(
            [sys.executable, "-m", "ruff", *command, *options, *files]
        ).returncode


@pytest.mark.parametrize("count", [2, 3])
def test_equal_chunks_ask_for_a_multiple(count):
    def program(x):
        return torch.stack(x.chunk(count, -1)).sum(0)

    result = compiled(program, tensor(4, 12))
    assert f"x.shape[1] must be a multiple of {count}." in result.domain
    assert_matches(result.call, program, tensor(3, 6))
    with pytest.raises(ValueError, match=f"multiple of {count}; got 7"):
        result.call(tensor(3, 7))


@pytest.mark.parametrize(("dim", "shape"), [(1, (2, 20_000)), (0, (700, 5))])
def test_a_store_that_needs_no_sum_gets_no_pass_of_its_own(dim, shape):
    def program(x, y):
        hidden = x + y
        return hidden, hidden.sum(dim)

    result = compiled(program, *(torch.empty(2048, 32768, device="meta") for _ in "xy"))
    assert "in one pass" in result.source and "in 2 passes" not in result.source
    assert_matches(result.call, program, tensor(*shape).round(), tensor(*shape).round())


def test_a_stored_reduction_keeps_the_users_name():
    def pool(tokens, keep):
        summed = (tokens * keep).sum(1)
        return F.normalize(summed / keep.sum(1), dim=-1)

    assert "summed_ptr" in compiled(pool, tensor(16, 128, 384), tensor(16, 128, 1)).source


def test_a_convolution_names_and_explains_its_indices():
    def program(x, filters):
        x = F.conv2d(x, filters)
        return x - x.mean((0, 2, 3), keepdim=True)

    result = compiled(program, tensor(2, 8, 9, 9), tensor(8, 8, 3, 3))
    for name in ("out_h", "out_w", "tap_h", "tap_w", "channel", "x_conv2d"):
        assert re.search(rf"\n +{name} = ", result.source), name
    assert "- `vectors` is (x_dim1 + 3) // 4." in result.source
    assert "- `slices` and `depth` only size the launch." in result.source
    assert not re.search(r"\bk\d\b", result.source)


def test_a_windows_loads_are_named_by_where_they_lie():
    def program(x):
        return F.max_pool2d(x, 3, stride=1, padding=1)

    result = compiled(program, tensor(2, 3, 9, 9))
    lines = [line.strip() for line in result.source.split("\n")]
    assert "has_up_left = has_up & has_left" in lines
    load = 'x_right = tl.load(x_here + x_stride3, mask=inside & has_right, other=-float("inf"))'
    assert load in lines
    assert "largest = nan_maximum(largest, x_up_right)" in lines
    first = next(k for k, line in enumerate(lines) if line.startswith("largest = "))
    assert lines[first - 1] == "# return F.max_pool2d(x, 3, stride=1, padding=1)"
    assert_matches(result.call, program, tensor(1, 2, 5, 7))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32])
@pytest.mark.parametrize(("value", "is_folded"), [(0, True), (3, False)])
def test_padding_is_the_loads_other_value(dtype, value, is_folded):
    def program(x):
        return F.pad(x, (1, 2), value=value) * 2

    result = compiled(program, tensor(5, 9, dtype=dtype))
    assert (", other=0" in result.source) == is_folded
    assert_matches(result.call, program, tensor(3, 7, dtype=dtype))


def test_a_second_load_is_named_by_its_index():
    def program(logits, labels):
        return F.cross_entropy(logits, labels)

    labels = tensor(5).long() * 0
    assert "logits_at_labels = tl.load(" in compiled(program, tensor(5, 9), labels).source


def test_a_kernel_that_packs_says_what_for():
    def program(x, w):
        return F.conv2d(x, w, padding=1)

    source = rivals(program, *(tensor(*s).float() for s in [(2, 8, 6, 6), (4, 8, 3, 3)]))[0].source
    assert "def program_padded_tiles(" in source
    assert "`padded` is a convolution's input with its margins" in source
    assert "terms = depth_vectors * 4" in source


def test_a_size_is_refused_in_its_own_terms():
    call = compiled(lambda x: F.avg_pool2d(x, 5, stride=3), tensor(2, 3, 20, 20)).call
    with pytest.raises(ValueError, match=r"x.shape\[2\] must be at least 5; got 4"):
        call(tensor(2, 3, 4, 20))


def test_what_every_row_reads_again_is_not_evicted():
    def program(x, weight):
        return F.group_norm(x, 8, weight)

    source = compiled(
        program, torch.empty(64, 64, 64, 64, device="meta"), tensor(64).float()
    ).source
    loads = re.findall(r"(\w+)_ptr[^=]*mask=[^\n]*evict_first", source)
    assert "x" in loads and "weight" not in loads


def test_directions_start_from_the_element_that_is_written():
    def difference(x):
        return x - F.pad(x, (1, 0))[:, :-1]

    def wide(x):
        return F.max_pool1d(x, 5, stride=1, padding=2)

    assert "x - x_left" in compiled(difference, tensor(4, 9)).source
    loaded = set(re.findall(r"(\w+) = tl.load", compiled(wide, tensor(2, 3, 9)).source))
    assert loaded == {"x_2left", "x_left", "x", "x_right", "x_2right"}


def test_no_formula_has_a_name_that_means_something_else_in_the_kernel():
    def program(x, size):
        return x.roll(size, 1) * (x.shape[0] + size)

    assert not re.search(r"` is .*\bsize\b", compiled(program, tensor(4, 9), 2).source)


def test_a_shift_along_the_channels_is_no_direction():
    def program(x):
        return x[:, 1:] - x[:, :-1]

    assert "x_back" not in compiled(program, tensor(2, 4, 5, 5)).source


def test_numbers_may_be_named_as_tritons_options_and_pythons_types():
    def program(x, debug, num_warps, float):
        return x * debug + num_warps * float

    result = compiled(program, tensor(3, 5), 0.5, 3, 2.0)
    kernel = result.module.program_kernel
    assert not {"debug", "num_warps"} & {*inspect.signature(kernel.fn).parameters}
    assert_matches(result.call, program, tensor(4, 2), 1.5, 2, 3)


def assigned(source):
    """The names that the generated kernels give their values."""
    kernels = [x for x in ast.parse(source).body if getattr(x, "name", "").startswith("program_")]
    names = (x for kernel in kernels for x in ast.walk(kernel) if isinstance(x, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def large(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def test_a_training_step_names_its_sums_after_what_they_become():
    def program(x, bias, weight):
        total = x.float() + bias
        scale = torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6)
        return (total * scale * weight).to(x.dtype), total.to(x.dtype)

    example = large(4096, 1024), large(1024), large(1024)
    source = compiled(program, *example, settings=Settings(backward=True)).source
    names = assigned(source)
    assert {"squares", "partial_grad_weight", "grad_bias", "grad_total_out"} <= names
    assert not [name for name in names if name[-1].isdigit()]
    assert "has_stored_sums = row >= shares" in source and "0 * row" not in source
    assert not re.search(r"\.to\(\n", source)


def test_a_buffer_that_names_a_kernel_keeps_its_name():
    def program(x, y):
        total = y.float() + 1
        return x * 2, total.to(y.dtype)

    source = compiled(program, large(8), large(9)).source
    assert "def program_out2_kernel(" in source and "out2_ptr" in source


def test_sums_leave_the_user_their_name():
    def program(a, b):
        total = a.mean(-1) + b.mean(-1) + (a * b).mean(-1)
        return total * 2

    result = compiled(program, tensor(4, 9), tensor(4, 9))
    assert {"a_total", "b_total", "total_sum", "total"} <= assigned(result.source)
    assert_matches(result.call, program, tensor(3, 7), tensor(3, 7))


def test_draws_are_named_for_what_they_serve_and_quoted_once():
    def program(n):
        x = torch.rand(n, device=DEVICE)
        y = torch.rand(n, device=DEVICE)
        hits = (x * x + y * y <= 1).sum()
        return hits

    source = compiled(program, 10**8).source
    assert {"x_seed", "y_seed", "x_bits", "y_bits"} <= assigned(source)
    quotes = re.findall(r"^ +# (\w+) = ", source.split("@triton.jit")[1], re.MULTILINE)
    assert quotes == ["x", "y", "hits"]


def test_chunks_keep_their_names():
    def program(x, bias):
        h = x + bias
        a, gate = h.chunk(2, dim=-1)
        return a * gate.sigmoid()

    result = compiled(program, tensor(4, 12), tensor(12))
    assert "\n    gate = gate_x + gate_bias\n" in result.source
    assert_matches(result.call, program, tensor(3, 6), tensor(6))


def test_a_name_that_is_made_up_never_hides_one_of_the_users():
    def program(x, gate_x, y_factor: float):
        a, gate = (x + 1).chunk(2, dim=-1)
        y = a * (y_factor + 1) + gate_x
        z = gate * (y_factor + 2)
        return y * z * y_factor

    result = compiled(program, tensor(4, 12), tensor(4, 6), 0.5)
    assert_matches(result.call, program, tensor(3, 6), tensor(3, 3), 1.5)


def test_an_update_explains_its_numbers_and_its_barrier():
    def program(m, v, step):
        mhat = m / (1 - 0.9**step)
        vhat = v / (1 - 0.999**step)
        m.add_(vhat)
        v.add_(mhat)

    source = compiled(program, tensor(9), tensor(9), 7).source
    assert "mhat = m / mhat_divisor" in source
    assert "- `vhat_divisor` is 1.0 - 0.999 ** float(step)." in source
    assert "tl.debug_barrier()  # " in source


def test_loads_at_fixed_places_go_by_their_numbers():
    def program(box):
        return (box[:, 2] - box[:, 0]) * (box[:, 3] - box[:, 1])

    result = compiled(program, tensor(9, 4))
    assert "box_2 - box_0" in result.source and "box_3 - box_1" in result.source
    assert_matches(result.call, program, tensor(5, 4))


def test_a_number_is_not_named_as_one_that_it_is_made_from():
    source = compiled(lambda x, divisor: x / (divisor + 1), tensor(9), 2.0).source
    assert "- `scalar` is divisor + 1.0." in source
