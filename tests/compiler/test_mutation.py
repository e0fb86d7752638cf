"""In-place updates, aliasing and version counters match the reference."""

import pytest
import torch
from compiling_programs import assert_matches, compiled, tensor, transposed

from tritonize.problem.spec import Settings


def scale(x, y):
    return x.mul_(2).add_(y)


def write_a_row(x, y):
    x[1] = y[0] * 2


def shift_right(x, y):
    x[:, 1:] = x[:, :-1] + y[:, 1:]


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)


def normalize(x, y):
    x /= x.abs().sum(1, keepdim=True)
    return x * y


def two_slices(x, y):
    x[0] += y[0]
    x[:, 0] = 5
    return x.sum(0)


def into_out(x, y):
    torch.add(y, 1, out=x)


def old_value_outlives(x, y):
    before = x.sum(0)
    x.zero_()
    return before @ y.t()


def momentum_step(x, y):
    y.mul_(0.9).add_(x.sin())
    x.sub_(y, alpha=0.1)


@pytest.mark.parametrize(
    "program, copies",
    [
        (scale, 0),
        (write_a_row, 0),
        (shift_right, 1),
        (swap, 1),
        (normalize, 0),
        (two_slices, 2),
        (into_out, 0),
        (old_value_outlives, 0),
        (momentum_step, 0),
    ],
)
def test_updates(program, copies):
    result = compiled(program, tensor(4, 6), tensor(4, 6))
    assert_matches(result.call, program, tensor(5, 37), tensor(5, 37))
    assert_matches(result.call, program, tensor(2, 2500), tensor(2, 2500), tolerance=1e-4)
    assert result.source.split("def run_")[1].split("\n\n\n")[0].count(".copy_(") == copies


def test_an_updated_input_is_returned_itself_and_its_version_moves():
    x, y = tensor(4, 6), tensor(4, 6)
    versions = x._version, y._version
    assert compiled(scale, x, y).call(x, y) is x
    assert x._version > versions[0]
    assert y._version == versions[1]


def test_views_of_an_input_stay_views():
    result = compiled(lambda x: (x[1:].t(), x + 1), tensor(4, 6))
    x = tensor(5, 7)
    view, _ = result.call(x)
    assert (view.data_ptr(), view.stride()) == (x[1:].data_ptr(), (1, 7))


def test_results_that_share_memory_still_do():
    def program(x):
        y = x + 1
        return y, y[0], y

    whole, row, again = compiled(program, tensor(4, 6)).call(tensor(3, 5))
    assert again is whole
    assert row.data_ptr() == whole.data_ptr()


def test_contiguous_copies_only_when_pytorch_would():
    call = compiled(lambda x: x.t().contiguous(), tensor(4, 6)).call
    x = transposed(tensor(4, 6))
    assert call(x).data_ptr() == x.data_ptr()
    x = tensor(4, 6)
    assert call(x).data_ptr() != x.data_ptr()


def test_overlapping_arguments_are_refused_and_disjoint_slices_are_not():
    call = compiled(scale, tensor(4, 6), tensor(4, 6)).call
    x = tensor(4, 12)
    with pytest.raises(ValueError, match="x is written to, so it must not overlap y"):
        call(x[:, :6], x[:, 5:11])
    with pytest.raises(ValueError, match="expanded"):
        call(x[:1, :6].expand(4, 6), tensor(4, 6))
    expected = x[:, :6] * 2 + x[:, 6:]
    torch.testing.assert_close(call(x[:, :6], x[:, 6:]), expected)


def test_the_result_keeps_a_channels_last_layout():
    x = tensor(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert compiled(lambda x: x.relu() + 1, x).call(x).stride() == x.stride()


def test_strides_are_restricted_only_where_they_decide_what_a_write_reaches():
    def private(x):
        return (x + 1).reshape(-1).relu_()

    def shared(x):
        flat = x.flatten()
        x[0] = 0
        return flat + 1

    assert_matches(compiled(private, tensor(4, 6)).call, private, tensor(3, 5))
    with pytest.raises(ValueError, match="x must be contiguous"):
        compiled(shared, tensor(4, 6)).call(transposed(tensor(4, 6)))


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "copy, shapes",
    [
        (lambda y: y.transpose(1, 2).contiguous(), [(2, 1, 3), (2, 3, 1)]),
        (lambda y: y.transpose(0, 1).reshape(-1, y.shape[2]), [(1, 2, 3), (2, 1, 3)]),
        (lambda y: y[..., :3].flatten(1), [(2, 4, 3), (2, 1, 5)]),
        (lambda y: y[..., 0].contiguous(), [(2, 2, 1)]),
        (lambda y: y.mT.reshape(y.shape), [(2, 2, 2)]),
    ],
    ids=["contiguous", "reshape", "flatten", "column", "same shape"],
)
def test_a_write_to_a_copy_is_refused_where_pytorch_would_make_none(copy, shapes, backward):
    def program(x):
        y = x * 2
        copy(y).zero_()
        return y

    example = tensor(3, 4, 5).requires_grad_(backward)
    call = compiled(program, example, settings=Settings(backward=backward)).call
    x = tensor(4, 2, 7)
    assert torch.equal(call(x), x * 2)
    for x in [*(tensor(*shape) for shape in shapes), transposed(tensor(3, 4, 5))]:
        with pytest.raises(ValueError, match="must"):
            call(x)
    assert not any(program(tensor(*shape)).all() for shape in shapes)


def test_a_write_through_a_view_is_refused_where_pytorch_would_copy():
    def program(x):
        x[:, ::2].reshape(-1).zero_()

    call, x = compiled(program, tensor(3, 6)).call, tensor(2, 4)
    call(x)
    assert not x[:, ::2].any() and x[:, 1::2].all()
    with pytest.raises(ValueError, match="must"):
        call(tensor(2, 3))


def test_a_write_through_a_reshape_binds_the_strides_of_a_trained_file():
    def program(x):
        y = x * 2
        y.reshape(-1).mul_(3)
        return y

    call = compiled(program, tensor(4, 6).requires_grad_(), settings=Settings(backward=True)).call
    with pytest.raises(ValueError, match="x must be contiguous"):
        call(transposed(tensor(4, 6)))


@pytest.mark.parametrize(
    "program",
    [
        lambda x, y: x.diagonal(1).add_(y[0, 0]).sum(),
        lambda x, y: (x + y).diagonal(-1).zero_() + y[0, 0],
        lambda x, y: x.view(torch.int32).bitwise_and_(2**31 - 1).view(torch.float32) + y,
        lambda x, y: torch.tensor([1.0, 2.0], device=x.device).add_(x[0, :2]),
    ],
)
def test_writes_through_other_views(program):
    assert_matches(compiled(program, tensor(4, 6), tensor(4, 6)).call, program, *tensor(2, 5, 9))


def test_two_slices_leave_the_rest_of_a_large_input_alone():
    source = compiled(two_slices, tensor(4, 6), tensor(4, 6)).source
    assert "empty_like(x" not in source


def test_diagonal_and_unfold_are_views():
    x = tensor(4, 6)
    views = compiled(lambda x: (x.diagonal(), x.unfold(1, 2, 2)), x).call(x)
    assert [view.data_ptr() for view in views] == [x.data_ptr()] * 2


def test_a_write_through_data_may_change_a_parameter():
    def step(weight, grad):
        weight.data.add_(grad, alpha=-0.5)

    weight = torch.nn.Parameter(tensor(5))
    expected = weight.detach() - 0.5
    compiled(step, tensor(4), tensor(4)).call(weight, torch.ones_like(weight))
    torch.testing.assert_close(weight.detach(), expected)


@pytest.mark.parametrize("example", [torch.contiguous_format, torch.channels_last])
def test_contiguous_obeys_its_memory_format(example):
    x = tensor(2, 3, 4, 5)
    call = compiled(
        lambda x: x.contiguous(memory_format=torch.channels_last),
        x.contiguous(memory_format=example),
    ).call
    out = call(x)
    assert torch.equal(out, x)
    assert out.is_contiguous(memory_format=torch.channels_last)
    assert call(out).data_ptr() == out.data_ptr()
