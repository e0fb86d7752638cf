"""The example that puts our attention into GPT-2."""

import runpy
from pathlib import Path

import pytest
import torch
from ops.comparing import DEVICE

from tritonize import ops

EXAMPLE = Path(__file__).parents[2] / "examples" / "hugging_face.py"


def test_logits_and_generated_tokens_match(monkeypatch):
    example, attention, calls = runpy.run_path(str(EXAMPLE)), ops.attention, []
    monkeypatch.setattr(ops, "attention", lambda *a, **k: calls.append(1) or attention(*a, **k))
    difference, theirs, ours = example["compare"](example["small_gpt2"]().to(DEVICE).eval(), DEVICE)
    assert difference < 1e-4 and ours == theirs
    assert len(calls) == 2 * (1 + 6)


@torch.no_grad()
def test_a_static_cache_is_read_as_far_as_it_is_filled_and_holes_are_refused():
    example, logits = runpy.run_path(str(EXAMPLE)), []
    model = example["small_gpt2"]().to(DEVICE).eval()
    tokens = torch.randint(1, 500, (1, 4), device=DEVICE)
    static = {"cache_implementation": "static", "disable_compile": True, "max_new_tokens": 2}
    options = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    for name in ("eager", "tritonize"):
        model.set_attn_implementation(name)
        logits.append(torch.stack(model.generate(tokens, **static, **options).logits))
    assert (logits[0] - logits[1]).abs().max() < 1e-4
    with pytest.raises(ValueError, match="no holes"):
        model(tokens, attention_mask=torch.tensor([[1, 0, 1, 1]], device=DEVICE))
