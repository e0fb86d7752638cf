"""The rules for sizes that a file states: short, and met by the same sizes as those they replace.

Set TRITONIZE_PROGRAMS=first:last for a longer search.
"""

import itertools
import os
import random

import pytest
import sympy
import torch
import torch.nn.functional as F
from compiling_programs import compiled, tensor

from tritonize.graph.phrasing import Place, phrased
from tritonize.graph.redundancy import essential
from tritonize.graph.sizes import Div, Mod, python
from tritonize.problem.spec import Settings

SEEDS = range(*map(int, os.environ.get("TRITONIZE_PROGRAMS", "0:40").split(":")))
a, b, c = sympy.symbols("a b c", integer=True, nonnegative=True)
n, scale = sympy.Symbol("n", integer=True), sympy.Symbol("scale", real=True)
PLACES = {symbol: Place(symbol.name, symbol.name) for symbol in (a, b, c, n, scale)}


def equal(left, right):
    return sympy.Eq(left, right, evaluate=False)


def rules(conditions):
    return essential([phrased(condition, PLACES) for condition in conditions])


@pytest.mark.parametrize(
    "conditions, expected",
    [
        ([equal(b - 2, a - 2), equal(a - 2, 2)], "b must be a; a must be 4"),
        ([equal(b * 4, a * 2)], "b * 2 must be a"),
        ([a - Div(a + 1, 2) >= 1, 2 * Div(a + 1, 2) >= a], "a must be at least 2"),
        ([equal(Div(a, 2), Div(a + 1, 2))], "a must be a multiple of 2"),
        ([a - b >= 0, 3 * c < 20], "a must be at least b; c must be at most 6"),
        ([(a - 2) * (b - 2) > 0], "(a - 2) * (b - 2) must be at least 1"),
        ([equal(a * c, b * c), equal(a, b)], "a must be b"),
        ([equal(a * b * n, c * c * n), equal(a * b, c * c)], "a * b must be c * c"),
        ([equal(Mod(a, 2), 0), equal(Mod(a, 4), 0)], "a must be a multiple of 4"),
        (
            [a * b >= 1, a >= 1, sympy.Ne(b, 0), 4 * b >= 1],
            "a must be at least 1; b must be at least 1",
        ),
        ([a >= n, a >= b + n], "a must be at least b + n"),
        ([equal(b, a - 1), a >= 1], "b must be a - 1"),
        # c may be 0, n may be negative, and a float rounds.
        ([equal(a * c, b * c)], "a * c must be b * c"),
        ([a >= b, a >= b + n], "a must be at least b; a must be at least b + n"),
        ([scale - 0.1 > 0.2], "scale - 0.1 must be > 0.2"),
        # The divisor is still checked before the division.
        ([b >= 1, equal(Mod(a, b), 0), b >= 3], "b must be at least 3; a must be a multiple of b"),
    ],
)
def test_wording(conditions, expected):
    assert "; ".join(rule.statement for rule in rules(conditions)) == expected


def random_size(rng, depth=2):
    if depth == 0 or rng.random() < 0.25:
        return rng.choice([a, b, c, a, b, n])
    x, y, k = random_size(rng, depth - 1), random_size(rng, depth - 1), rng.randint(2, 4)
    forms = [x + y, x - y, x * y, k * x, x + k - 1, x - k + 1, Div(x, k), x - Div(x + 1, k)]
    return rng.choice([*forms, Mod(x, k), sympy.Max(x, y)])


def random_conditions(rng):
    """Some are made of earlier ones, so that there is something to leave out."""
    sides = []
    for _ in range(rng.randint(1, 5)):
        relation = rng.choice(["==", "==", "!=", ">=", ">=", ">", "<=", "<"])
        left = random_size(rng)
        right = random_size(rng, 1) if rng.random() < 0.5 else sympy.Integer(rng.randint(0, 3))
        if sides and rng.random() < 0.6:
            left, right, relation = rng.choice(sides)
            factor, extra = rng.choice([1, 2, a, c, n]), rng.choice([0, 0, 1, -1, b, n])
            left, right = left * factor + extra, right * factor
        sides.append((left, right, relation))
    conditions = [sympy.Rel(*each, evaluate=False) for each in sides]
    if rng.random() < 0.3:
        conditions += [b >= 1, equal(Mod(a, b), 0)]
    rng.shuffle(conditions)
    return sorted(conditions, key=lambda x: x.has(Mod(a, b)))


@pytest.mark.parametrize("seed", SEEDS)
def test_the_same_sizes_pass(seed):
    rng = random.Random(seed)
    for _ in range(5):
        conditions = random_conditions(rng)
        before = " and ".join(map(python, conditions))
        after = " and ".join(f"not ({rule.broken})" for rule in rules(conditions)) or "True"
        agree = eval(f"lambda a, b, c, n: bool({before}) == bool({after})")
        for sizes in itertools.product(range(9), range(7), range(5), range(-3, 5)):
            assert agree(*sizes), (sizes, before, after)


def size_rules(result):
    return [line for line in result.domain if ".shape[" in line]


def test_a_file_states_and_checks_the_short_rules():
    def program(a, b):
        return torch.min(a[:, None, 2:], b[:, 2:]) - torch.max(a[:, None, :2], b[:, :2])

    result = compiled(program, tensor(5, 4), tensor(3, 4))
    assert size_rules(result) == ["b.shape[1] must be a.shape[1].", "a.shape[1] must be 4."]
    with pytest.raises(ValueError, match=r"^a.shape\[1\] must be 4; got 5$"):
        result.call(tensor(5, 5), tensor(3, 5))


def test_the_flattened_operands_of_a_backward_pass_add_no_rule():
    def program(x, weight):
        left, right = F.linear(x, weight).chunk(2, -1)
        return x + left * right

    result = compiled(program, tensor(3, 5, 4), tensor(8, 4), settings=Settings(backward=True))
    assert sorted(size_rules(result)) == [
        "weight.shape[0] must be at least 2.",
        "weight.shape[0] must be x.shape[2] * 2.",
        "x.shape[2] must be weight.shape[1].",
    ]
    assert "x.shape[0] * x.shape[1]" not in result.source
