"""Ops that PyTorch cannot run without data, and indices and slices that come from a tensor."""

import gc
import importlib

import pytest
import torch
import torch.nn.functional as F
import torch.utils._device
from compiling_programs import DEVICE, assert_same, compiled, tensor

from tritonize import ops
from tritonize.errors import InputError


@torch.library.custom_op("unfaked::squared", mutates_args=())
def squared(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.cpu().numpy() ** 2).to(x.device)


@torch.library.custom_op("unfaked::ends", mutates_args=())
def ends(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x[:, [0, -1]], x.argmax(1)


@torch.library.custom_op("unfaked::fussy", mutates_args=())
def fussy(x: torch.Tensor) -> torch.Tensor:
    assert x.min() < 0
    return x + 1


LIBRARY = torch.library.Library("unfaked", "FRAGMENT")
LIBRARY.define("clipped(Tensor x) -> Tensor")
for key in ("CPU", "CUDA"):
    LIBRARY.impl("clipped", lambda x: x if x.abs().max() <= 1 else x / x.abs().max(), key)


def written_selection(x, t):
    picked = x[x > 0]
    picked[:1] = 5
    return picked * 2


def written_cast(x, t):
    mask = (x > 0).float()
    mask[:, 0] = 0
    return mask


def inputs(rows, cols, most):
    return tensor(rows, cols, seed=rows), torch.arange(rows, device=DEVICE) % (most + 1)


CASES = {
    "custom": (lambda x, t: squared(x).relu() + x, ["unfaked::squared"]),
    "two results": (lambda x, t: (ends(x)[0].sum(1) * 2, ends(x)[1] + t), ["unfaked::ends"]),
    "may return its operand": (lambda x, t: torch.ops.unfaked.clipped(x) * 2, ["unfaked::clipped"]),
    "written selection": (written_selection, ["aten::index"]),
    "written cast": (written_cast, []),
    "fake_quantize": (
        lambda x, t: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -8, 7) * x,
        ["aten::fake_quantize_per_tensor_affine"],
    ),
    "lstsq": (lambda x, t: torch.linalg.lstsq(x.T, x.T).solution * 2, ["aten::linalg_lstsq"]),
    "one_hot": (lambda x, t: F.one_hot(t) * x[:, :1], ["aten::one_hot"]),
    "slice": (lambda x, t: x[:, : int(t.max())].sum(1), ["aten::slice"]),
    "slice by a tensor": (lambda x, t: x[:, t[1] : t.max() + 5] * 2, ["aten::slice"]),
    "slice of a selection": (lambda x, t: x[x > 2][:3] * 2, ["aten::slice"]),
    "narrow": (lambda x, t: x.narrow(1, int(t[1]), 2) * 2, ["aten::narrow"]),
    "row": (lambda x, t: x[x.sum(1).argmax()] * 2, []),
    "element": (lambda x, t: x[None, -t[1], ..., t.max()] + x[1:, t[1]], []),
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_compiled_and_what_stays_is_listed(name):
    program, left = CASES[name]
    result = compiled(program, *inputs(6, 8, 3))
    assert result.kernels and {*left} <= {*result.torch_ops} and (left or not result.torch_ops)
    for given in (inputs(6, 8, 5), inputs(4, 7, 2)):
        assert_same(result.call(*given), program(*given), 1e-4)


AFTER_A_MASK = {
    "cummax": (lambda y: tuple(y.cummax(0)), []),
    "cummin along a known size": (lambda y: tuple(y.cummin(1)), []),
    "roll": (lambda y: y.roll(3) * 2, []),
    "logsumexp": (lambda y: y.logsumexp((0, 1)), []),
    "a kept dimension": (lambda y: y - y.logsumexp(1, keepdim=True), []),
    "its first row is squeezed": (lambda y: y[:1].squeeze(0).sum(0), ["aten::slice"]),
    "its first row is reduced": (lambda y: y + y[:1].sum(0), ["aten::slice"]),
    "its ends are added": (lambda y: y[:1] + y[-1:], ["aten::slice"]),
    "a sum that is split": (lambda y: (y[:, None] * y).mean(), []),
    "its first row broadcasts": (lambda y: y * y[:1], ["aten::slice"]),
    "its last row broadcasts": (lambda y: y - y[-1:].exp(), ["aten::slice"]),
    "batch_norm": (lambda y: F.batch_norm(y, None, None, training=True), []),
    "group_norm": (lambda y: F.group_norm(y, 2), []),
}


@pytest.mark.parametrize("name", AFTER_A_MASK)
def test_a_size_that_depends_on_data_stops_no_op(name):
    step, left = AFTER_A_MASK[name]

    def program(x):
        return step(x[x[:, 0] > 0])

    result = compiled(program, tensor(12, 10))
    assert {*result.torch_ops} == {"aten::index", *left}
    for x in (tensor(12, 10, seed=1), tensor(23, 14, seed=2)):
        assert_same(result.call(x), program(x), 1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "cummax",
        "cummin along a known size",
        "roll",
        "logsumexp",
        "its first row is reduced",
        "its ends are added",
    ],
)
@pytest.mark.parametrize("rows", [0, 1, 2])
def test_what_was_guessed_of_a_selection_need_not_hold(name, rows):
    def program(x):
        return AFTER_A_MASK[name][0](x[x[:, 0] > 0])

    x = tensor(12, 10)
    x[:, 0] = rows - torch.arange(12)
    assert_same(compiled(program, tensor(12, 10)).call(x), program(x), 1e-4)


def test_a_batch_norm_over_one_selected_row_raises_and_keeps_its_statistics():
    def program(x, mean, variance):
        return F.batch_norm(x[x[:, 0] > 0], mean, variance, training=True)

    x, mean, variance = tensor(12, 4), tensor(4), tensor(4).abs()
    call, before = compiled(program, x, mean, variance).call, (mean.clone(), variance.clone())
    x[:, 0] = 1 - torch.arange(12)
    with pytest.raises(ValueError, match="depend on the data"):
        call(x, mean, variance)
    assert_same((mean, variance), before)


def test_a_selection_that_has_no_row_to_broadcast_raises():
    call = compiled(lambda x: x * x[x[:, 0] > 0][:1], tensor(12, 10)).call
    with pytest.raises(ValueError, match="depend on the data"):
        call(-tensor(12, 10).abs())


@pytest.mark.parametrize("loss", [F.l1_loss, F.mse_loss, F.binary_cross_entropy_with_logits])
def test_a_loss_takes_two_selections_that_are_as_long(loss):
    def program(x, y, z):
        return loss(x[y > 0], y.sigmoid()[z > 0])

    x, y = tensor(6, 5), tensor(6, 5, seed=1)
    result = compiled(program, x, y, y.clone())
    assert any("depend on the data" in line for line in result.domain)
    x, y = tensor(9, 4, seed=2), tensor(9, 4, seed=3)
    assert_same(result.call(x, y, y.flip(0)), program(x, y, y.flip(0)), 1e-4)
    with pytest.raises(ValueError, match="depend on the data"):
        result.call(x, y, y.abs())


def test_the_users_own_branch_on_two_selections_is_refused():
    def program(x):
        return x + 1 if x[x > 0].shape == x[x < 0].shape else x

    with pytest.raises(InputError, match="reads a tensor's value"):
        compiled(program, tensor(6, 5))


def steps(*bounds):
    return torch.arange(*bounds, device=DEVICE)


@pytest.mark.parametrize(
    "program",
    [
        lambda x, n: (x * (steps(n.max()) < n[:, None])).sum(1),
        lambda x, n: x.masked_fill(steps(0, n.max().item()) >= n[:, None], -9).softmax(1),
        lambda x, n: x[:, : n[2]] * steps(n[2]),
        lambda x, n: steps(n[0], n[1]).float().cumsum(0),
        lambda x, n: steps(n.max(), 0, -2) * 2,
    ],
)
def test_a_range_may_take_its_bounds_from_a_tensor(program):
    call = compiled(program, tensor(3, 5), torch.tensor([2, 5, 3], device=DEVICE)).call
    for lengths in ([2, 5, 3], [1, 1, 1], [3, 4, 2, 7]):
        given = tensor(len(lengths), max(lengths)), torch.tensor(lengths, device=DEVICE)
        assert_same(call(*given), program(*given), 1e-4)


def test_the_default_device_still_reaches_a_range_after_capture():
    def program(x):
        with torch.device(DEVICE):
            return x + torch.arange(x.shape[1])

    torch.utils._device._device_constructors.cache_clear()
    compiled(program, tensor(3, 5))
    with torch.device("meta"):
        assert torch.arange(3).is_meta and torch.fft.fftfreq(4).is_meta


def test_a_range_that_ends_before_its_start_raises():
    call = compiled(lambda n: steps(n.max()) * 2, torch.tensor([2, 5], device=DEVICE)).call
    with pytest.raises(ValueError, match="depend on the data"):
        call(torch.tensor([-2, -5], device=DEVICE))


def test_a_norm_over_one_known_value_is_still_refused():
    with pytest.raises(InputError, match="more than 1 value"):
        compiled(lambda x: F.batch_norm(x[:1], None, None, training=True), tensor(4, 3))


def test_an_op_that_reads_values_inside_keeps_the_examples_sizes():
    result, x = compiled(lambda x: torch.cov(x) * 2, tensor(3, 8)), tensor(3, 8)
    assert result.torch_ops == ["aten::cov"] and "x.shape[0] must be 3." in result.domain
    assert_same(result.call(x), torch.cov(x) * 2)


def test_an_op_that_refuses_made_up_values_is_named():
    with pytest.raises(InputError, match=r"(?s)unfaked::fussy.*register_fake"):
        compiled(lambda x: fussy(x) * 2, tensor(3, 4))


@pytest.mark.parametrize("part", [lambda x, t: x[t[1]], lambda x, t: x[: int(t[1])]])
@pytest.mark.parametrize("through_view", [True, False])
def test_a_write_that_such_a_view_would_show_is_refused(part, through_view):
    def program(x, t):
        y = x * 2
        view = part(y, t)
        (view if through_view else y).add_(1)
        return view + 0, y

    with pytest.raises(InputError, match="memory that"):
        compiled(program, *inputs(6, 8, 3))


def test_collecting_garbage_between_captures_changes_nothing():
    x = tensor(6, 8)
    gc.disable()
    try:
        compiled(lambda x: x.quantile(0.3, 1) * 2, x)
    finally:
        gc.enable()
    gc.collect()
    assert_same(compiled(lambda x: x * 2 + 1, x).call(x), x * 2 + 1)


def test_a_file_imports_what_registers_its_operators_or_names_them(tmp_path, monkeypatch):
    (tmp_path / "extension.py").write_text(
        "import torch\n"
        "@torch.library.custom_op('theirs::twice', mutates_args=())\n"
        "def twice(x: torch.Tensor) -> torch.Tensor:\n"
        "    return x + x\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    twice = importlib.import_module("extension").twice

    def f(x):
        return torch.ops.unfaked.clipped(twice(ops.rfft(x).abs())) + 1

    made = compiled(f, tensor(4, 8))
    assert "\nimport extension " in made.source and "\nimport tritonize.ops " in made.source
    assert [line for line in made.domain if "registered" in line] == [
        "unfaked::clipped must have been registered."
    ]
