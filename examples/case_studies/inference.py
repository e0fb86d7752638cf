"""One short request at a time through a small transformer: the GPU waits for Python.

tritonize doctor -- python examples/case_studies/inference.py
python examples/case_studies/inference.py --fixed
"""

import argparse
import time

import torch
from torch import nn

import tritonize


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="Replay a CUDA graph.")
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()

    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model = nn.TransformerEncoder(layer, 12).to("cuda", torch.bfloat16).eval()
    requests = torch.randn(64, 1, 32, 256, device="cuda", dtype=torch.bfloat16)
    run = tritonize.graphed(model, (requests[0],)) if options.fixed else model

    for step in range(-10, options.steps):
        if step == 0:
            torch.cuda.synchronize()
            start = time.perf_counter()
        answer = run(requests[step % len(requests)])
    torch.cuda.synchronize()
    each = (time.perf_counter() - start) / options.steps
    print(f"{each * 1e3:.3f} ms a step; last answer {answer[0, 0, 0]:.4f}")


if __name__ == "__main__":
    main()
