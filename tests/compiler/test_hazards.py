"""Programs that are easy to get wrong in ways that ordinary inputs do not show."""

import pytest
import torch
import torch.nn.functional as F
from compiler.test_backward import assert_trains_alike, trainable, wanting
from compiling_programs import DEVICE, assert_matches, assert_same, compiled, sliced, tensor
from torch.utils.checkpoint import checkpoint

import tritonize
from tritonize.errors import InputError
from tritonize.launches.record import record_launches
from tritonize.problem.spec import Settings

SLOW = pytest.mark.slow


def by_hand(x):
    scores = x * 0.3
    weights = (scores - scores.amax(1, keepdim=True)).exp()
    return weights / weights.sum(1, keepdim=True)


@pytest.mark.parametrize(
    "program, function",
    [
        (by_hand, "settled_product"),
        (lambda x: (x / 3).softmax(1), "settled"),
        (lambda x: (-(x * 0.7)).log_softmax(1).exp(), "settled"),
    ],
)
def test_a_scaled_score_cancels_its_own_maximum(program, function):
    """Fused with the subtraction, the product's rounding error would overflow `exp` on a GPU."""
    result = compiled(program, tensor(4, 9))
    assert f" = {function}(" in result.source
    assert_matches(result.call, program, tensor(4, 9) * 1e12)


def test_a_backward_pass_cancels_the_saved_maximum_too():
    def program(x):
        return F.cross_entropy(x * 3.0, torch.arange(len(x), device=x.device) % 5)

    result = trainable(program, *wanting((4, 9)))
    kernels = [x for x in result.source.split("@triton.jit") if "_backward" in x.partition("(")[0]]
    shifting = [x for x in kernels if "tl.exp(" in x]
    assert shifting and all("settled_product(" in x for x in shifting)
    assert_trains_alike(result.call, program, wanting((6, 11)))


def test_a_power_of_two_needs_no_settling():
    for program in (lambda x: (x / 8).softmax(1), lambda x: (x * 4).softmax(1)):
        assert "def settled" not in compiled(program, tensor(4, 9)).source


@pytest.mark.parametrize(
    "program", [lambda x: F.group_norm(x[:, :, :0], 2) + 1, lambda x: x[:, :0].cumsum(1) + 1]
)
def test_rows_that_are_always_empty(program):
    try:
        program(tensor(2, 4, 3))
    except RuntimeError:
        pytest.skip("this PyTorch refuses an empty group itself")
    assert_matches(compiled(program, tensor(2, 4, 3)).call, program, tensor(3, 4, 5))


def test_pytorchs_attention_gets_only_aligned_operands():
    def program(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask).tanh()

    q, mask = tensor(2, 2, 8, 16), tensor(8, 8)
    result = compiled(program, q, q + 1, q + 2, mask)
    assert result.torch_ops == ["aten::scaled_dot_product_attention"]
    shifted = tensor(q.numel() + 1)[1:].view(q.shape)
    assert result.module.aligned(q) is q
    assert result.module.aligned(shifted).data_ptr() % 16 == 0
    expected = program(shifted.clone(), q, q, mask)
    assert_same(result.call(shifted, sliced(q), q, mask), expected)


@SLOW
def test_attention_trains_on_any_strides():
    def program(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).tanh()

    result = trainable(program, *wanting(*[(2, 2, 8, 16)] * 3))
    assert "for_cpu" not in result.source
    assert_trains_alike(result.call, program, wanting((2, 2, 8, 16, 3))[0].unbind(-1))


@SLOW
def test_nan_behind_a_causal_mask_is_no_fault():
    def program(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    inputs = [torch.randn(1, 2, 16, 16, device=DEVICE) for _ in range(3)]
    assert tritonize.optimize(program, inputs).source


def test_dropout_that_a_checkpoint_would_draw_again_is_refused():
    def program(x):
        return checkpoint(lambda t: F.dropout(t.sin()).exp(), x, use_reentrant=False)

    with pytest.raises(InputError, match="Leave checkpoint out"):
        trainable(program, *wanting((4, 4)))


def test_statistics_that_pytorch_updates_count_as_written():
    def program(x, mean, variance):
        return torch.native_batch_norm(x.sin(), None, None, mean, variance, True, 0.1, 1e-5)[0]

    args = tensor(5, 4), tensor(4), tensor(4).abs()
    result = compiled(program, *args)
    assert_matches(result.call, program, *args)
    before = args[1]._version
    result.call(*args)
    assert args[1]._version > before


@SLOW
def test_a_pools_gradient_searches_its_windows_once():
    def program(x, scale):
        return F.max_pool2d((x * scale).relu(), 3, 2, 1)

    args = wanting((2, 3, 9, 9), (3, 1, 1))
    result = trainable(program, *args)
    out = result.call(*args)
    launches = record_launches(lambda: torch.autograd.grad(out, args, torch.ones_like(out)))
    searching = [x for x in launches if any("max_pool" in name for name in x.arguments)]
    assert len(searching) == 1
    assert_trains_alike(result.call, program, args)


def test_equal_sizes_do_not_turn_a_merged_kernel():
    def program(x):
        x = x.view(64, 64)
        return x.sum(0), x.sin()

    result = compiled(program, tensor(4096))
    kernels = result.source.split("@triton.jit")
    assert (result.kernels, max(text.count("tl.load(x_ptr") for text in kernels)) == (1, 1)
    assert_matches(result.call, program, tensor(4096))


def test_an_uneven_chunk_of_one_broadcasts():
    def program(x):
        wide, narrow = x.chunk(2, -1)
        return wide * narrow

    assert_matches(compiled(program, tensor(4, 3)).call, program, tensor(5, 3))


def test_a_branch_on_is_same_size_becomes_a_check():
    def program(x, y):
        return x.sum() + y.sum() if x.is_same_size(y) else x.sum() - y.sum()

    result = compiled(program, tensor(7), tensor(8))
    assert_matches(result.call, program, tensor(5), tensor(9))
    with pytest.raises(ValueError, match="must differ from"):
        result.call(tensor(8), tensor(8))


def test_twins_with_long_names_launch_the_kernel_that_is_kept():
    def program(x):
        for _ in range(18):
            the_running_total_of_every_row_once_it_has_been_turned_on_its_side_now = x.t().cumsum(1)
            x = the_running_total_of_every_row_once_it_has_been_turned_on_its_side_now / 4
        return x

    result = compiled(program, tensor(4, 4))
    assert result.source.count("def program_") < result.kernels
    assert_matches(result.call, program, tensor(3, 3))


@pytest.mark.parametrize("bias", [lambda y: y.sum(0), lambda y: y[0].cumsum(0)])
def test_a_bias_that_needs_a_loop_is_stored_before_the_product(bias):
    def program(x, y):
        return torch.addmm(bias(y), x, y)

    result = compiled(program, tensor(3, 4), tensor(4, 5))
    assert result.torch_ops == []
    assert_matches(result.call, program, tensor(6, 7), tensor(7, 9))


def test_log_softmax_over_one_class_has_a_gradient():
    def program(x):
        return x.sum(1, keepdim=True).log_softmax(1) + x

    assert_trains_alike(trainable(program, *wanting((3, 4))).call, program, wanting((5, 2)))


def test_the_gradient_of_a_variance_refuses_a_single_element():
    call = trainable(lambda x: x / x.std(1, keepdim=True), *wanting((3, 4))).call
    with pytest.raises(ValueError, match=r"^x.shape\[1\] must differ from 1;"):
        call(*wanting((3, 1)))


def test_the_gradient_of_a_group_norm_refuses_empty_planes():
    call = trainable(lambda x, w: F.group_norm(x, 2, w), *wanting((3, 4, 5), (4,))).call
    with pytest.raises(ValueError, match=r"x.shape\[2\] must be at least 1"):
        call(*wanting((3, 4, 0), (4,)))


def test_a_check_never_divides_by_an_empty_size():
    def program(x, y):
        return x.reshape(y.shape[0], -1) * y[:, None]

    with pytest.raises(ValueError, match=r"y.shape\[0\] must be at least 1"):
        compiled(program, tensor(12), tensor(3)).call(tensor(0), tensor(0))


def heads_merged(x):
    batch, tokens, width = x.shape
    return x.view(batch, tokens, 4, -1).transpose(1, 2).softmax(-1).reshape(batch, tokens, width)


def windows(x):
    batch, height, width, channels = x.shape
    tiles = x.view(batch, height // 4, 4, width // 4, 4, channels).transpose(2, 3)
    return tiles.reshape(-1, 4, 4, channels).softmax(1)


COINCIDING = [
    (lambda x: x.reshape(len(x), 4, -1).softmax(2).view_as(x), (2, 4, 3, 3), (2, 8, 3, 5)),
    (lambda x: x.reshape(-1, 8).softmax(1).reshape(x.shape), (3, 8), (3, 16)),
    (lambda x: x.exp().reshape_as(x.t()).softmax(1), (3, 3), (2, 5)),
    (heads_merged, (2, 4, 16), (2, 6, 16)),
]
# With gradients, a computed size of 1 stays 1.
GIVING_ONES = [
    (lambda x: x.unflatten(1, (4, -1)).softmax(1), (3, 4), (3, 8)),
    (lambda x: x[:, ::4].flatten(0, 1).softmax(0), (3, 4, 6), (3, 12, 6)),
    (windows, (2, 4, 4, 3), (2, 8, 8, 3)),
]


@pytest.mark.parametrize(
    "program, example, other, backward",
    [*((*case, False) for case in COINCIDING + GIVING_ONES), *((*x, True) for x in COINCIDING)],
)
def test_a_new_size_that_equals_the_old_one_in_the_example(program, example, other, backward):
    x = tensor(*example).requires_grad_(backward)
    call = compiled(program, x, settings=Settings(backward=backward)).call
    x = tensor(*other).requires_grad_()
    found, expected = call(x), program(x)
    assert_same(found.detach(), expected.detach())
    if backward:
        assert_same(*(torch.autograd.grad(out.sin().sum(), x) for out in (found, expected)), 1e-4)


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x.view(-1, 4, 3) * 2,
        lambda x: x[::4].cumsum(0),
        lambda x: x[::4].norm(dim=0),
        lambda x: torch.stack([x[::4]] * 2),
    ],
)
def test_a_computed_size_of_1_is_followed_or_checked(program):
    call = compiled(program, tensor(4, 3)).call
    assert_matches(call, program, tensor(4, 3))
    try:
        assert_matches(call, program, tensor(12, 3))
    except ValueError as error:
        assert "x.shape[0]" in str(error)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    "zeros",
    [
        lambda x: F.pad(x, (1, 0), value=-0.0),
        lambda x: torch.where(x > 0, x, -0.0),
        lambda x: x.masked_fill(x < 0, -0.0),
        lambda x: x * -0.0,
    ],
)
def test_a_negative_zero_keeps_its_sign(zeros, dtype):
    def program(x):
        return 1 / zeros(x)

    x = tensor(20, dtype=dtype, seed=0)
    assert_matches(compiled(program, x).call, program, x)


@pytest.mark.parametrize(
    "write",
    [
        lambda x, out: torch.add(x, x[0], out=out),
        lambda x, out: torch.cumsum(x, 0, out=out),
        lambda x, out: torch.sum(x, 1, out=out),
        lambda x, out: torch.cummax(x, 0, out=(out, x.new_empty(0, dtype=torch.int64))),
    ],
)
def test_an_empty_out_tensor_is_resized(write):
    def program(x):
        out = x.new_empty(0)
        write(x, out)
        return out * 2

    call = compiled(program, tensor(5, 6)).call
    for shape in [(5, 6), (9, 3)]:
        assert_matches(call, program, tensor(*shape))


def test_an_argument_that_out_would_resize_is_refused():
    with pytest.raises(InputError, match="changes the shape of an argument"):
        compiled(lambda x, out: torch.add(x, 1, out=out), tensor(5, 6), tensor(0))
