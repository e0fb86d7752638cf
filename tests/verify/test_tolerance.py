"""The rule passes other orders of summation and catches lower precision, emulated in PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from tritonize.problem.live import live_spec
from tritonize.problem.pickling import dumps
from tritonize.problem.spec import Settings
from tritonize.verify import calls, tolerance, transfer
from tritonize.verify.comparison import coarsely
from tritonize.verify.judge import Judge
from tritonize.verify.oracle import Oracle, _jittered
from tritonize.verify.trial import Options, Trial


def first_failure(reference, other, inputs, settings=None, **options):
    judge = Judge(live_spec(reference, inputs, settings, isolate=False), gpu=False)
    judge.begin(Options(**options))
    first = judge.recipe(Trial(judge.plan().starts[0], judge.plan().values))
    for recipe in [first, *judge.recipes(first.trial)]:
        if 0 not in recipe.trial.sizes and recipe.elements < 30_000:
            args = calls.build(judge.problem, recipe, "cpu").args
            if failure := judge.rule(recipe, dumps(calls.observe(other(*args), {}))).failure:
                return f"{failure} {recipe.description}"
    return None


def blocked_sum(x, dtype=torch.float32):
    total = torch.zeros(len(x), dtype=dtype)
    for block in x.split(256, 1):
        total += block.sum(1).to(dtype)
    return total.float()


def tf32(x):
    return (x.contiguous().view(torch.int32) & -0x2000).view(torch.float32)


def rotary(positions):
    return (positions[:, None] * 1e4 ** (-torch.arange(32) / 32)).sin()


def rotary_by_exp(positions):
    return (positions[:, None] * (-torch.arange(32) * 0.28782313662425575).exp()).sin()


def masked(x):
    return x.masked_fill(x < 0, torch.finfo(x.dtype).min)


def fused_product(x):
    """x * conj(x) with fused multiply-adds, which leave a residue where PyTorch gives 0."""
    a, b = x.real, x.imag
    return torch.complex(a * a + b * b, (b.double() * a - (a * b)).float())


X, HALF = torch.randn(64, 64), torch.randn(64, 64).bfloat16()
RIGHT = {
    "blocked sum": (lambda x: x.sum(1), blocked_sum, [X]),
    "fused complex product": (lambda x: x * x.conj(), fused_product, [torch.complex(X, X.t())]),
    "tanh by sigmoid": (torch.tanh, lambda x: 2 * (2 * x).sigmoid() - 1, [X]),
    "rounded once": (
        lambda x: x * 3.3 + x * x,
        lambda x: (x.float() * 3.3 + x.float() ** 2).bfloat16(),
        [HALF],
    ),
    "flip at a step": (lambda x: (x / 0.1).floor(), lambda x: (x * 10).floor(), [X]),
    "no float inputs": (rotary, rotary_by_exp, [torch.randint(0, 4000, (100,))]),
    "stable where the reference overflows": (lambda x: x.exp().log1p(), F.softplus, [X]),
}
WRONG = {
    "fp16 accumulator": (lambda x: x.sum(1), lambda x: blocked_sum(x, torch.half), [X]),
    "one term dropped": (lambda x: x.sum(1), lambda x: x[:, :4098].sum(1), [X]),
    "inner float() spoils nothing": (
        lambda x: x.float().exp(),
        lambda x: x.half().exp().float(),
        [X],
    ),
    "TF32": (lambda a, b: a @ b, lambda a, b: tf32(a) @ tf32(b), [X, X.clone()]),
    ">= for >": (lambda x, y: (x > y).float(), lambda x, y: (x >= y).float(), [X, X.clone()]),
    "default epsilon": (
        lambda x: F.rms_norm(x, x.shape[1:]),
        lambda x: F.rms_norm(x, x.shape[1:], eps=0.0).nan_to_num(0) + 0 * x.sum(1, keepdim=True),
        [X],
    ),
    "finfo": (masked, lambda x: x.masked_fill(x < 0, -1e9), [X]),
    "large integers": (
        lambda x: x + 2**60,
        lambda x: x + 2**60 + 1,
        [torch.randint(0, 99, (9, 9))],
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_right(name):
    assert first_failure(*RIGHT[name]) is None


@pytest.mark.parametrize("name", WRONG)
def test_wrong(name):
    assert "should be" in first_failure(*WRONG[name])


def test_tf32_passes_where_the_reference_allows_it():
    assert first_failure(*WRONG["TF32"], Settings(tf32=True)) is None


def test_given_tolerances_replace_the_rule():
    case = lambda x: x * 2, lambda x: x * 2.002, [X]
    assert first_failure(*case, rtol=2e-3) is None
    assert first_failure(*case, rtol=5e-4) and first_failure(*case)


def test_a_large_result_comes_by_file_and_is_compared_in_pieces(monkeypatch, tmp_path):
    monkeypatch.setattr(tolerance, "PIECE", 100)
    judge = Judge(live_spec(lambda x: x.exp(), [HALF], isolate=False), gpu=False)
    recipe = judge.recipe(Trial((31, 67)))
    result = calls.build(judge.problem, recipe, "cpu").args[0].exp()

    def sent():
        return transfer.packed(calls.observe(result, {}), True, str(tmp_path), False, [])

    oracle, rule = Oracle(judge.problem, recipe, "cpu"), tolerance.Rule(True, True)
    assert judge.rule(recipe, sent()).failure is None
    assert coarsely(transfer.unpacked(sent()), oracle, rule) is None
    result[29, 5] += 1
    assert "result[29, 5] is" in judge.rule(recipe, sent()).failure.detail
    assert "result[29, 5] is" in coarsely(transfer.unpacked(sent()), oracle, rule).detail
    assert not list(tmp_path.iterdir())


def test_under_autocast_a_long_sum_of_one_sign_rounds_anew_in_each_draw():
    ones = torch.ones(1 << 16)
    draws = (torch.Generator().manual_seed(seed) for seed in range(8))
    sums = {_jittered(ones, draw, torch.bfloat16).sum().bfloat16().item() for draw in draws}
    assert len(sums) > 2 and min(sums) > 0.96 * len(ones)
