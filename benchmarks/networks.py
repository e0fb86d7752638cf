"""The models that models.py runs, with random weights."""

from collections.abc import Callable
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import nn


def built(name: str, small: bool, device: str) -> tuple[nn.Module, torch.Tensor, Callable]:
    """The model, its input, and how to get one tensor from its result. Dropout is off."""
    torch.manual_seed(0)
    if name == "resnet18":
        import torchvision

        images = torch.randn((2, 3, 40, 40) if small else (32, 3, 224, 224), device=device)
        if not small:
            return torchvision.models.resnet18().to(device), images, lambda out: out
        return narrow_resnet(torchvision.models.resnet).to(device), images, lambda out: out

    import transformers

    tokens = torch.randint(64, (2, 8) if small else (8, 512), device=device)
    if name == "gpt2":
        sizes = {"n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 64, "n_positions": 8}
        drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        sizes |= {"bos_token_id": 0, "eos_token_id": 0}
        config = transformers.GPT2Config(use_cache=False, **drops, **(sizes if small else {}))
        return transformers.GPT2LMHeadModel(config).to(device), tokens, lambda out: out.logits
    sizes = {"num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 32, "vocab_size": 64, "max_position_embeddings": 8}
    drops = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), 0.0)
    config = transformers.BertConfig(**drops, **(sizes if small else {}))
    return transformers.BertModel(config).to(device), tokens, lambda out: out.last_hidden_state


def narrow_resnet(resnet: ModuleType) -> nn.Module:
    """ResNet-18's layers at a sixteenth of their width."""
    model = resnet.resnet18()
    model.inplanes, model.fc = 4, nn.Linear(32, 10)
    model.conv1, model.bn1 = nn.Conv2d(3, 4, 7, 2, 3, bias=False), nn.BatchNorm2d(4)
    for k in range(4):
        layer = model._make_layer(resnet.BasicBlock, 4 << k, 2, stride=2 if k else 1)
        setattr(model, f"layer{k + 1}", layer)
    return model


def small_gpt(layers: int, width: int, vocabulary: int, length: int) -> nn.Module:
    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
            self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
            attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.mix(attended.transpose(1, 2).flatten(2))
            return x + self.down(F.gelu(self.up(self.norm2(x))))

    class GPT(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tokens = nn.Embedding(vocabulary, width)
            self.places = nn.Parameter(0.02 * torch.randn(length, width))
            self.blocks = nn.Sequential(*(Block() for _ in range(layers)))
            self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

        def forward(self, text: torch.Tensor) -> torch.Tensor:
            hidden = self.blocks(self.tokens(text[:, :-1]) + self.places)
            logits = self.head(self.norm(hidden))
            return F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())

    torch.manual_seed(0)
    return GPT()
