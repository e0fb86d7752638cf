"""A training loop that asks the GPU for numbers at every step.

tritonize doctor -- python examples/case_studies/training.py
python examples/case_studies/training.py --fixed
"""

import argparse
import time

import torch
from torch import nn


def clip_on_the_host(parameters: list[nn.Parameter]) -> None:
    norm = sum(p.grad.norm().item() ** 2 for p in parameters) ** 0.5
    if norm > 1:
        for p in parameters:
            p.grad /= norm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="Leave the numbers on the GPU.")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()

    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(768, 12, 3072, 0.0, batch_first=True, norm_first=True)
    encoder = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(1024, 768), encoder, nn.Linear(768, 1024)).cuda()
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, 1e-4, fused=True)
    tokens = torch.randint(1024, (options.batch, 512), device="cuda")

    losses = []
    for step in range(-10, options.steps):
        if step == 0:
            torch.cuda.synchronize()
            start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        optimizer.zero_grad()
        loss.backward()
        if options.fixed:
            nn.utils.clip_grad_norm_(parameters, 1.0)
            losses.append(loss.detach())
        else:
            clip_on_the_host(parameters)
            losses.append(loss.item())
        optimizer.step()
    torch.cuda.synchronize()
    each = (time.perf_counter() - start) / options.steps
    print(f"{each * 1e3:.3f} ms a step; last loss {float(losses[-1]):.4f}")


if __name__ == "__main__":
    main()
