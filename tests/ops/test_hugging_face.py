"""The example that puts our attention into GPT-2."""

import runpy
from pathlib import Path

from ops.comparing import DEVICE

from tritonize import ops

EXAMPLE = Path(__file__).parents[2] / "examples" / "hugging_face.py"


def test_logits_and_generated_tokens_match(monkeypatch):
    example, attention, calls = runpy.run_path(str(EXAMPLE)), ops.attention, []
    monkeypatch.setattr(ops, "attention", lambda *a, **k: calls.append(1) or attention(*a, **k))
    difference, theirs, ours = example["compare"](example["small_gpt2"]().to(DEVICE).eval(), DEVICE)
    assert difference < 1e-4 and ours == theirs
    assert len(calls) == 2 * (1 + 6)
