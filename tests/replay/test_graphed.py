import copy
import dataclasses
import math

import pytest
import torch
from torch import nn

import tritonize
from tritonize.replay.arguments import Arguments
from tritonize.replay.graphed import MOST_GRAPHS, _State, _watched

gpu = pytest.mark.gpu


def key(*args, **kwargs):
    return hash(Arguments.of(args, kwargs).key())


def randn(*shape):
    return torch.randn(shape, device="cuda")


def counting(function):
    def counted(*args, **kwargs):
        counted.calls += 1
        return function(*args, **kwargs)

    counted.calls = 0
    return counted


def test_what_a_graph_bakes_in_is_in_its_key():
    x = torch.ones(2, 2)
    assert key(x, a=math.nan, b=[x + 1]) == key(x + 2, b=[x], a=float("nan"))
    calls = [(x,), (x.T,), (x[:1],), (x.half(),), ([x],), (x, x), (x, x + 1), ({"a": x},)]
    calls += [({"b": x},), (x, 1), (x, 1.0), (x, True), (x, 0.0), (x, -0.0), (x, "1"), (x, None)]
    assert len({key(*call) for call in calls}) == len(calls)
    with torch.no_grad():
        without = key(x)
    assert without != key(x)


@pytest.mark.parametrize(
    ("function", "inputs", "says"),
    [
        (abs, (object(),), "cannot tell whether a object"),
        (abs, torch.ones(2), r"as in \(x,\)"),
        (3, (), "a function or a module"),
    ],
)
def test_bad_input(function, inputs, says):
    with pytest.raises(tritonize.InputError, match=says):
        tritonize.graphed(function, inputs)


def test_a_write_behind_pytorchs_back_is_seen():
    tensors = torch.full((3, 2), math.nan).T, torch.zeros(4)[::2], torch.zeros(())
    _, written = _watched(lambda a, b, c: b.numpy().fill(1), Arguments.of(tensors, {}))
    assert written == {1}


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.double(),
        lambda m: m.load_state_dict(copy.deepcopy(m.state_dict()), assign=True),
        lambda m: m.__setitem__(0, nn.Linear(2, 2)),
    ],
)
def test_a_module_whose_tensors_moved_is_noticed(change):
    model = nn.Sequential(nn.Linear(2, 2))
    state = _State(model)
    model.load_state_dict(nn.Sequential(nn.Linear(2, 2)).state_dict())
    assert not state.has_moved()
    change(model)
    assert state.has_moved()


@pytest.mark.parametrize(
    "step",
    [
        lambda m: setattr(m, "running_mean", m.running_mean + 1),
        lambda m: setattr(m.running_mean, "data", m.running_mean + 1),
    ],
)
def test_what_a_capture_replaces_in_a_module_is_put_back_and_refused(step):
    state = _State(model := nn.BatchNorm1d(2))
    with state.kept():
        model.running_var.add_(1)
    with pytest.raises(tritonize.InputError, match="`running_mean`"), state.kept():
        step(model)
    assert not state.has_moved() and not model.running_mean.any()


def test_a_lazy_module_has_no_addresses_yet():
    assert not _State(nn.LazyBatchNorm1d()).has_moved()


@pytest.mark.parametrize(
    "change",
    [lambda cache: cache["k"].append(1), lambda cache: cache.update(k=[cache["k"][0] + 1])],
)
def test_a_change_to_a_list_or_dict_is_not_silently_lost(change):
    arguments = Arguments.of((), {"cache": {"k": [torch.ones(2)]}})
    assert _watched(lambda cache: cache["k"][0].add_(1), arguments)[1] == {0}
    with pytest.raises(tritonize.InputError, match="changes a list or a dict"):
        _watched(change, arguments)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_says_so_and_calls_the_function():
    with pytest.warns(UserWarning, match="no CUDA GPU"):
        fast = tritonize.graphed(torch.neg, (torch.ones(2),))
    assert fast(torch.ones(3)).tolist() == [-1] * 3


@dataclasses.dataclass
class Box:
    inside: torch.Tensor


@gpu
def test_results_survive_later_calls_and_python_does_not_run():
    function = counting(lambda x, k: {"a": x.sin() * k, "box": Box(x + 1)})
    fast, xs = tritonize.graphed(function, (randn(5), 2)), [randn(5) for _ in range(3)]
    before, results = function.calls, [fast(x, 2) for x in xs]
    assert function.calls == before
    for x, result in zip(xs, results, strict=True):
        assert torch.equal(result["a"], x.sin() * 2) and torch.equal(result["box"].inside, x + 1)
    assert torch.equal(fast(xs[0], 3)["a"], xs[0].sin() * 3)


@gpu
def test_other_shapes_get_graphs_up_to_a_limit_and_each_call_runs_once():
    total = torch.zeros((), device="cuda")
    function = counting(lambda x: total.add_(x.sum()) * 1)
    fast, expected = tritonize.graphed(function, (torch.zeros(1, device="cuda"),)), 0
    with pytest.warns(UserWarning, match="already graphs"):
        for size in range(2, MOST_GRAPHS + 3):
            before = function.calls
            for _ in range(4):
                expected += size
                assert fast(torch.ones(size, device="cuda")) == expected
            assert function.calls - before == (2 if size <= MOST_GRAPHS else 4)


@gpu
def test_inputs_are_updated_as_by_the_function():
    fast = tritonize.graphed(lambda a, b: a.add_(1) + b, (example := randn(4), randn(4)))
    a, b = torch.zeros(4, device="cuda"), torch.zeros(4, device="cuda")
    assert fast(a, b).tolist() == a.tolist() == [1] * 4 and not b.any()
    assert fast(a, a[:]).tolist() == [4] * 4
    with torch.inference_mode():
        for _ in range(3):
            assert torch.equal(fast(example.clone(), b), example + 1)


@gpu
def test_a_module_follows_its_mode_and_its_weights():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()).cuda()
    x = randn(16, 8)
    fast = tritonize.graphed(model, (x,))
    assert model[1].num_batches_tracked == 0
    assert not torch.equal(fast(x), fast(x)) and model[1].num_batches_tracked == 2
    with pytest.raises(RuntimeError, match="no backward pass"):
        fast(x).sum().backward()
    model.eval()
    for _ in range(2):
        for _ in range(3):
            torch.testing.assert_close(fast(x), model(x))
        model[0].weight = nn.Parameter(randn(8, 8))
    for _ in range(3):
        with torch.autocast("cuda"):
            torch.testing.assert_close(fast(x), model(x))
    with pytest.warns(UserWarning, match="requires a gradient"):
        fast(x.requires_grad_()).sum().backward()
    assert x.grad.any()


@gpu
def test_a_whole_training_step():
    def stepper(model):
        optimizer = torch.optim.Adam(model.parameters(), 0.01, capturable=True)

        def step(x):
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            return loss.detach()

        return step

    model, batches = nn.Linear(8, 8).cuda(), [randn(4, 8) for _ in range(6)]
    plain = stepper(copy.deepcopy(model))
    fast, expected = tritonize.graphed(stepper(model), batches[:1]), list(map(plain, batches))
    torch.testing.assert_close([fast(x) for x in batches[1:]], expected[1:])


@gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_what_cannot_be_captured_is_refused_and_leaves_cuda_working():
    with pytest.raises(tritonize.InputError, match=r"\.item\(\)"):
        tritonize.graphed(lambda x: x * x.sum().item(), (randn(4),))
    with pytest.raises(tritonize.InputError, match="cpu and cuda"):
        tritonize.graphed(torch.mul, (randn(4), torch.tensor(2.0)))
    assert tritonize.graphed(torch.neg, (x := randn(4),))(x).tolist() == (-x).tolist()
