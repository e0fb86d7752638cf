"""Which spellings of attention become the library's kernel, and which must not."""

import math
import subprocess

import pytest
import torch
import torch.nn.functional as F
from compiling_programs import DEVICE, assert_matches, assert_same, compiled, tensor
from ruff.__main__ import find_ruff_bin

INF = math.inf


def qkv(*batch, queries=5, keys=7, size=4, dtype=torch.float32):
    return [tensor(*batch, length, size, dtype=dtype) for length in (queries, keys, keys)]


def ones(scores):
    return torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device)


def places(scores):
    rows, cols = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
    return rows[:, None], cols


def masked(mask):
    return lambda q, k, v: mask(q @ k.mT).softmax(-1) @ v


def plain(q, k, v):
    return (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v


def by_einsum(q, k, v):
    weights = torch.einsum("...id,...jd->...ij", q * q.shape[-1] ** -0.5, k).softmax(-1)
    return torch.einsum("bjd,bij->ibd", v, weights)


def in_place(q, k, v):
    scores = torch.bmm(q, k.transpose(1, 2) / torch.tensor(4.0).sqrt())
    scores.masked_fill_(torch.ones_like(scores).tril() == 0, -INF)
    scores *= 0.7
    return torch.bmm(F.dropout(F.softmax(scores, dim=2), 0.1, training=False), v)


added = masked(lambda s: s + torch.full_like(s[0], -INF).triu(1))
filled = masked(lambda s: torch.where(torch.ge(*places(s)), 0.3 * s, -INF))


@pytest.mark.parametrize(
    "reference",
    [
        by_einsum,
        in_place,
        masked(lambda s: s.masked_fill(~ones(s).tril(s.shape[-1] - s.shape[-2]), -INF)),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.2),
        lambda q, k, v: plain(q[0], k, v[0]),
    ],
)
def test_the_usual_spellings(reference):
    file = compiled(reference, *qkv(2))
    assert (file.generator, file.torch_ops) == ("library", [])
    args = qkv(3, queries=9, keys=11, size=6)
    assert_same(file.call(*args), reference(*args))


def shows_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights[0]


@pytest.mark.parametrize(
    "reference",
    [
        shows_weights,
        lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
        lambda q, k, v: (q @ k.mT).softmax(-1).half().float() @ v,
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, attn_mask=q @ k.mT > 0),
        masked(lambda s: s * -0.5),
        masked(lambda s: s.masked_fill(ones(s).triu(1), -1e4)),
        masked(lambda s: s.masked_fill(ones(s).triu(), -INF)),
        masked(lambda s: s.masked_fill(ones(s).tril(-1), -INF)),
        masked(lambda s: s.masked_fill(ones(s)[:1].triu(1), -INF)),
        masked(lambda s: s.masked_fill((s > 0).triu(1), -INF)),
        masked(lambda s: s + ones(s).triu(1) * -INF),
    ],
)
def test_what_is_not_the_same_stays_in_pytorch(reference):
    assert compiled(reference, *qkv(2)).generator == "compiler"


def test_a_softmax_in_float32_and_any_strides():
    def widened(q, k, v):
        return (q.float() @ k.float().mT / 2).softmax(-1).to(v.dtype) @ v

    file = compiled(widened, *qkv(2, 3, dtype=torch.float16))
    assert (file.kernels, file.torch_ops) == (1, [])
    assert_matches(file.call, widened, *qkv(1, 2, dtype=torch.float16))


def test_grouped_heads():
    def grouped(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    file = compiled(grouped, tensor(2, 6, 5, 8), *qkv(2, 3, size=8)[1:])
    args = tensor(2, 4, 3, 8), *qkv(2, 2, size=8)[1:]
    assert file.torch_ops == []
    assert_same(file.call(*args), grouped(*args))


@pytest.mark.parametrize("reference", [added, filled])
def test_a_nan_behind_the_mask_shows_as_in_pytorch(reference):
    q, k, v = qkv(2, keys=200)
    k[0, -1, 0] = v[1, -1, 2] = math.nan
    file = compiled(reference, q, k, v)
    assert file.torch_ops == []
    assert_same(file.call(q, k, v), reference(q, k, v))


def test_its_conditions_are_stated_and_checked():
    def scaled(q, k, v, scale):
        return (q @ k.mT * scale).softmax(-1) @ v

    file = compiled(scaled, *qkv(), 0.5)
    assert {"q.shape[1] must be at most 256.", "scale must be > 0."} <= set(file.domain)
    with pytest.raises(ValueError, match="at most 256; got 257"):
        file.call(*qkv(size=257), 0.5)
    with pytest.raises(ValueError, match="scale must be > 0"):
        file.call(*qkv(), -0.5)
    assert compiled(scaled, *qkv(size=257), 0.5).generator == "compiler"


class SelfAttention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(8, 24)

    def forward(self, x):
        batch, length, _ = x.shape
        parts = self.project(x).chunk(3, -1)
        q, k, v = (part.view(batch, length, 2, -1).transpose(1, 2) for part in parts)
        return plain(q, k, v).transpose(1, 2).reshape(x.shape) + x


def test_inside_a_module():
    model = SelfAttention().to(DEVICE)
    file = compiled(model, tensor(2, 5, 8))
    assert (file.generator, file.torch_ops) == ("library", [])
    assert_same(file.call(x := tensor(3, 6, 8)), model(x))


def test_the_file_stands_alone_and_keeps_its_promises():
    file = compiled(plain, *(args := qkv(2)))
    unwanted = ("import tritonize", "from tritonize", "hopper", "def attention_backward")
    assert not any(word in file.source for word in unwanted)
    assert "sm_100" in file.module.ATTENTION_CONFIGS
    command = [find_ruff_bin(), "check", "--isolated", "--no-cache", "--stdin-filename=file.py"]
    assert subprocess.run(command, input=file.source, text=True).returncode == 0

    args[0].requires_grad_()
    result = torch.compile(file.call, fullgraph=True, backend="aot_eager")(*args)
    assert_same(result, plain(*args))
    with pytest.raises(RuntimeError, match="--backward"):
        result.sum().backward()
