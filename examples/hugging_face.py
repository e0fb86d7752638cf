"""Use `tritonize.ops.attention` as the attention of a Hugging Face model.

python examples/hugging_face.py [MODEL]     # without a name, a small GPT-2 with random weights
"""

import sys

import torch
import transformers
from transformers.masking_utils import causal_mask_function

from tritonize import ops


def real_keys(*, batch_size, q_length, q_offset, mask_function, device, attention_mask=None, **_):
    """In place of a mask of queries by keys: which tokens so far are not padding."""
    filled = int(q_offset) + q_length  # A static cache has room for more.
    real = torch.ones(batch_size, filled, dtype=torch.bool, device=device)
    if attention_mask is not None:
        real &= attention_mask[:, :filled].bool()
    runs = real[:, 0] + (real[:, 1:] & ~real[:, :-1]).sum(1)
    if mask_function is not causal_mask_function or (runs > 1).any():
        raise ValueError("This attention takes a causal mask with no holes. Pad on the left.")
    return real


def attend(module, q, k, v, real, *, scaling=None, dropout=0.0, **_):
    if dropout:
        raise ValueError("This attention has no dropout. Call model.eval().")
    # Padding on the right comes after every real query, so none sees it.
    starts, k, v = real.int().argmax(1), k[:, :, : real.shape[1]], v[:, :, : real.shape[1]]
    out = ops.attention(
        q,
        k,
        v,
        is_causal=True,
        bottom_right=True,
        scale=scaling,
        enable_gqa=True,
        key_starts=starts,
    )
    return out.transpose(1, 2), None


transformers.AttentionInterface.register("tritonize", attend)
transformers.AttentionMaskInterface.register("tritonize", real_keys)


@torch.no_grad()
def compare(model, device):
    """The largest difference of logits on a padded batch, and each side's generated tokens."""
    tokens = torch.randint(1, model.config.vocab_size, (3, 12), device=device)
    real = torch.arange(12, device=device) >= torch.tensor([[0], [5], [9]], device=device)
    logits, generated = [], []
    for name in ("eager", "tritonize"):
        model.set_attn_implementation(name)
        logits.append(model(tokens, attention_mask=real.long()).logits[real])
        options = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
        generated.append(model.generate(tokens, attention_mask=real.long(), **options).tolist())
    return float((logits[0] - logits[1]).abs().max()), *generated


def small_gpt2():
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 64, "vocab_size": 500, "initializer_range": 0.2}
    config = transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)
    return transformers.GPT2LMHeadModel(config)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(sys.argv[1]) if sys.argv[1:] else small_gpt2()
    difference, theirs, ours = compare(model.to(device).eval(), device)
    print(f"Logits differ by at most {difference:.1e}. The same tokens: {theirs == ours}.")
