"""What probing learns about a reference's inputs."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import prune

from tritonize.errors import InputError
from tritonize.problem.live import live_spec
from tritonize.problem.spec import ProblemSpec
from tritonize.verify import calls
from tritonize.verify.judge import Judge
from tritonize.verify.survey import Survey
from tritonize.verify.trial import Trial


def judge_of(function, *inputs):
    return Judge(live_spec(function, inputs, isolate=False), gpu=False)


def ties(judge):
    return sorted(sorted(slot.name for slot, _, _ in s.slots) for s in judge.space.symbols)


def every_call(judge):
    plan = judge.plan()
    recipes = judge.recipes(Trial(plan.starts[0], plan.values))
    return [calls.build(judge.problem, recipe, "cpu") for recipe in recipes]


def meta(*shape):
    return torch.empty(shape, device="meta")


def test_equal_sizes_are_tied_only_where_the_reference_needs_it():
    judge = judge_of(lambda a, b: a @ b, meta(4096, 4096), meta(4096, 4096))
    assert ties(judge) == [["a.shape[0]"], ["a.shape[1]", "b.shape[0]"], ["b.shape[1]"]]


def test_sizes_in_a_ratio_or_one_apart_move_together():
    def gated(x, bias, edges):
        return (x[:, 0::2] * x[:, 1::2] + bias) / edges.diff()[:, None]

    judge = judge_of(gated, meta(1000, 512), meta(256), meta(1001))
    shapes = {tuple(arg.shape for arg in call.args) for call in every_call(judge)}
    assert len({x[0] for x, _, _ in shapes}) > 5 and len({x[1] for x, _, _ in shapes}) > 5
    assert all(x == (edges[0] - 1, 2 * bias[0]) for x, bias, edges in shapes)


def test_a_size_that_must_divide_stays_a_multiple():
    judge = judge_of(lambda x: x.view(len(x), 8, -1).sum(1), meta(100, 4096))
    widths = {call.args[0].shape[1] for call in every_call(judge)}
    assert all(width % 8 == 0 for width in widths) and any(width % 16 for width in widths)


def test_an_axis_argument_is_no_size():
    judge = judge_of(lambda x, dim: x.sum(dim), meta(2, 64, 64), 2)
    assert all(name != "dim" for tied in ties(judge) for name in tied)
    dims = [call.args[1] for call in every_call(judge)]
    assert [dim for dim in dims if dim != 2] == [1]  # its one neighbour that the reference takes


def test_trials_cover_awkward_sizes_and_layouts():
    inputs = [call.args[0] for call in every_call(judge_of(lambda x: x + 1, meta(4096, 4096)))]
    for axis in (0, 1):
        assert {0, 1, 257, 4096, 4099, 40_009} <= {x.shape[axis] for x in inputs}
    assert {0, 1, 2} <= {x.stride(1) for x in inputs} and any(
        x.stride(0) == 1 < len(x) for x in inputs
    )
    assert any(x.data_ptr() % 16 and x.shape[1] % 16 == 0 for x in inputs)
    assert any(x.isnan().any() for x in inputs) and any(x.isinf().any() for x in inputs)


def test_targets_stay_integers_in_range():
    targets = torch.randint(0, 5, (64,))  # Far from the bound, which only probing can find.
    judge = judge_of(lambda x, t: F.cross_entropy(x, t), torch.randn(64, 1000), targets)
    made = [call.args for call in every_call(judge) if call.args[1].numel()]
    assert len(made) > 40
    assert all(t.dtype == torch.int64 and 0 <= t.min() <= t.max() < x.shape[1] for x, t in made)
    assert any(t.max() == x.shape[1] - 1 > 5 for x, t in made)


@pytest.mark.parametrize("ends", [[8, 32], [2, 5, 5, 11, 16, 20, 29, 32], [0, 9, 9, 32]])
def test_offsets_stay_sorted_and_end_at_the_last_row(ends):
    def experts(tokens, weights, offs):
        return F.grouped_mm(tokens, weights, offs=offs)

    factors = torch.randn(32, 16).bfloat16(), torch.randn(len(ends), 16, 32).bfloat16()
    made = [x.args for x in every_call(judge_of(experts, *factors, torch.tensor(ends).int()))]
    assert len({len(tokens) for tokens, _, _ in made}) > 5
    assert all(offs[-1] == len(x) and (offs.diff() >= 0).all() for x, _, offs in made if len(offs))


def test_offsets_that_begin_at_zero_keep_doing_so():
    def experts(tokens, weights, indptr):
        return F.grouped_mm(tokens, weights, offs=indptr[1:])

    factors = torch.randn(32, 16).bfloat16(), torch.randn(4, 16, 32).bfloat16()
    judge = judge_of(experts, *factors, torch.tensor([0, 8, 11, 24, 32]).int())
    made = [call.args for call in every_call(judge)]
    assert len({len(indptr) for _, _, indptr in made}) > 3
    assert all(indptr[0] == 0 and indptr[-1] == len(x) for x, _, indptr in made)


def test_rows_after_the_last_group_have_no_answer():
    tokens, weights = torch.ones(32, 16).bfloat16(), torch.ones(2, 16, 32).bfloat16()
    for last in (31, 32):
        with Survey() as survey:
            F.grouped_mm(tokens, weights, offs=torch.tensor([8, last]).int())
        assert survey.undefined == (last < 32)


def test_a_full_length_is_not_taken_for_an_offset():
    def masked(x, lengths):
        return x * (torch.arange(x.shape[1], device=x.device) < lengths[:, None])

    judge = judge_of(masked, torch.randn(1, 16), torch.tensor([16]).int())
    assert any((call.args[1] < call.args[0].shape[1]).any() for call in every_call(judge))


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    "wrap",
    [
        torch.nn.utils.weight_norm,
        torch.nn.utils.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_a_weight_that_a_hook_computes_is_no_state(wrap):
    class Counting(torch.nn.Linear):
        def forward(self, x):
            self.calls.add_(1)
            return super().forward(x)

    layer = Counting(8, 8)
    layer.calls = torch.zeros(())
    judge = judge_of(torch.nn.Sequential(wrap(layer)), torch.randn(4, 8))
    assert judge.example().loose == ("0.calls",)


def test_a_permutation_stays_one():
    def scatter(x, order):
        return torch.empty_like(x).index_copy_(0, order, x)

    judge = judge_of(scatter, torch.randn(500), torch.randperm(500))
    orders = [call.args[1] for call in every_call(judge)]
    assert len({len(order) for order in orders}) > 5
    assert all(torch.equal(order.sort().values, torch.arange(len(order))) for order in orders)


def test_a_reference_that_needs_values_is_probed_with_them():
    judge = judge_of(lambda x, y: (x * y)[x > 0].sum(), meta(8192, 8192), meta(8192))
    assert ties(judge) == [["x.shape[0]"], ["x.shape[1]", "y.shape[0]"]]


def test_a_tie_that_meta_tensors_overlook():
    index = torch.randint(0, 64, (100,))
    judge = judge_of(
        lambda x, i, s: x.index_add(0, i, s), torch.ones(64, 32), index, torch.ones(100, 32)
    )
    assert ["s.shape[1]", "x.shape[1]"] in ties(judge)


def test_ordinary_values_keep_the_reference_finite():
    assert judge_of(lambda x: x.log(), meta(100)).plan().values == "uniform"


def test_the_example_stands_in_when_no_generated_input_is_taken():
    root = torch.randn(12, 12)
    plan = judge_of(lambda x: torch.linalg.cholesky(x), root @ root.T + torch.eye(12)).plan()
    assert plan.values == "example" and "make_inputs" in plan.notes[0]


def test_layer_widths_shrink_and_parameters_are_random(tmp_path):
    (tmp_path / "model.py").write_text(
        "import torch\n"
        "class Model(torch.nn.Sequential):\n"
        "    def __init__(self, wide, narrow):\n"
        "        super().__init__(torch.nn.Linear(wide, narrow), torch.nn.BatchNorm1d(narrow))\n"
        "def get_init_inputs(): return [65536, 65536]\n"
        "def get_inputs(): return [torch.rand(65536, 65536)]\n"
    )
    judge = Judge(ProblemSpec(tmp_path / "model.py"), gpu=False)
    assert ties(judge) == [["input.shape[0]"], ["input.shape[1]", "wide"], ["narrow"]]
    recipe = judge.recipe(Trial(judge.plan().starts[0]))
    linear, norm = calls.build(judge.problem, recipe, "cpu").function
    assert linear.weight.numel() <= 4096
    assert norm.weight.std() > 0.1 and norm.bias.std() > 0.1 and norm.running_var.min() > 0


def test_a_reference_that_raises_is_bad_input():
    with pytest.raises(InputError, match=r"test_inference.py:\d+: running the reference failed"):
        judge_of(lambda x: x @ x, torch.randn(3, 5))


def test_the_targets_of_ctc_loss_stay_among_its_classes():
    def loss(x, targets):
        return F.ctc_loss(x.log_softmax(2), targets, (6, 6), (3, 2))

    found = every_call(judge_of(loss, torch.randn(6, 2, 5), torch.randint(1, 5, (2, 3))))
    assert found and all(call.args[1].max() < call.args[0].shape[2] for call in found)
