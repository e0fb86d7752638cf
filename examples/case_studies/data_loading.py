"""Training on images that the main process prepares, and copies from pageable memory.

tritonize doctor -- python examples/case_studies/data_loading.py
python examples/case_studies/data_loading.py --workers 12 --pinned --prefetch
"""

import argparse
import time
from collections.abc import Iterable, Iterator

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

BATCH = 128


class Crops(Dataset):
    """Normalised crops of one made-up picture."""

    def __init__(self, count: int) -> None:
        self.count, self.picture = count, torch.randint(256, (3, 512, 512), dtype=torch.uint8)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        top, left = index % 283, index % 277
        crop = self.picture[:, top : top + 112, left : left + 112]
        return (crop.flip(2) / 255 - 0.45) / 0.22, index % 10


def prefetched(batches: Iterable[list[torch.Tensor]]) -> Iterator[list[torch.Tensor]]:
    """Copy on a second stream. The host runs ahead, so a copy overlaps the step before it."""
    copying, computing = torch.cuda.Stream(), torch.cuda.current_stream()
    for batch in batches:
        with torch.cuda.stream(copying):
            batch = [x.cuda(non_blocking=True) for x in batch]
        computing.wait_stream(copying)
        for x in batch:
            x.record_stream(computing)
        yield batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--pinned", action="store_true", help="Collate into pinned memory.")
    parser.add_argument("--prefetch", action="store_true", help="Copy on a second stream.")
    parser.add_argument("--steps", type=int, default=80)
    options = parser.parse_args()

    torch.manual_seed(0)
    widths, layers = [3, 128, 256, *[512] * 5], []
    for inner, outer, stride in zip(widths, widths[1:], (2, 2, 1, 1, 1, 1, 1), strict=False):
        layers += [nn.Conv2d(inner, outer, 3, stride, 1), nn.BatchNorm2d(outer), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))
    model = model.to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    images = Crops(BATCH * (options.steps + 30))
    loader = DataLoader(images, BATCH, num_workers=options.workers, pin_memory=options.pinned)

    for step, batch in enumerate(prefetched(loader) if options.prefetch else loader, -30):
        if step == 0:
            torch.cuda.synchronize()
            start = time.perf_counter()
        pictures, labels = (x.cuda(non_blocking=options.pinned) for x in batch)
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.cross_entropy(model(pictures), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == options.steps - 1:  # before the workers are joined
            torch.cuda.synchronize()
            each = (time.perf_counter() - start) / options.steps
    print(f"{each * 1e3:.3f} ms a step; last loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
