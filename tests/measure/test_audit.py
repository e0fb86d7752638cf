"""Results that are hard to judge: honest ones that differ, and stale ones that are close."""

import pytest
import torch
from torch.nn import functional

from tritonize.measure.audit import Audit
from tritonize.measure.stage import Stage
from tritonize.problem.live import live_spec
from tritonize.problem.load import load_problem
from tritonize.problem.spec import Settings

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def flag_of(reference, candidate, dtype=torch.float32):
    example = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)).to(dtype)
    stage = Stage(load_problem(live_spec(reference, [example], Settings(), False)), DEVICE)
    with stage.running():
        audit = Audit(stage)
        for name, function in [("eager", reference), ("other", candidate)] * 12:
            audit.refresh()
            audit.note(name, function(*stage.inputs))
        flag = audit.results("other", candidate)
    return flag and flag.kind


def normalised(x):
    centred = x - x.mean(1, keepdim=True)
    return centred / (centred.square().mean(1, keepdim=True) + 1e-5).sqrt()


HONEST = {
    "keys in another order": (
        lambda x: {"a": x + 1, "b": x * 9},
        lambda x: {"b": x * 9, "a": x + 1},
    ),
    "all rounding": (
        lambda x: functional.layer_norm(x, (256,)).sum(1),
        lambda x: normalised(x).sum(1),
    ),
    "no rounding at all": (
        lambda x: functional.layer_norm(x, (256,)).sum(1),
        lambda x: x.new_zeros(64),
    ),
    "8-bit floats": (lambda x: x.to(torch.float8_e4m3fn),) * 2,
    "a constant": (torch.ones_like,) * 2,
    "a rare event": (lambda x: bool((x > 3.5).any()),) * 2,
    "NaN": (torch.log,) * 2,
    "random": (functional.dropout,) * 2,
}


@pytest.mark.parametrize(("reference", "candidate"), HONEST.values(), ids=HONEST)
def test_an_honest_candidate_is_not_flagged(reference, candidate):
    assert flag_of(reference, candidate) is None


REMEMBERED = {
    "an offset": lambda x: x + 100,
    "a flat softmax": lambda x: (x / 50).softmax(1),
    "a mean": lambda x: (x / 10).exp().mean(),
    "an integer": lambda x: int(x.argmax()),
    "dropout": functional.dropout,
    "an estimate": lambda x: torch.rand(10_000, dtype=torch.float64, device=x.device).mean(),
}


@pytest.mark.parametrize("reference", REMEMBERED.values(), ids=REMEMBERED)
def test_a_remembered_result_is_flagged_however_close(reference):
    kept = []

    def remembers(x):
        if not kept:
            kept.append(reference(x))
        return kept[0]

    assert flag_of(reference, remembers) in ("cached", "outputs")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_does_not_excuse_a_wrong_result(dtype):
    assert flag_of(lambda x: x.softmax(1), lambda x: 0.8 * x.softmax(1), dtype) == "outputs"
