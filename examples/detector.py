"""Trains a small detector of handwritten digits, and evaluates it with COCO mAP through the death of a worker.

    reknit run -n 3 -- python examples/detector.py --kill w0

It prints the same numbers as `python examples/detector.py`.
"""

import argparse
import os
import signal

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import reknit

SIDE, CELL = 32, 8
Sample = tuple[Tensor, dict[str, Tensor]]


class Scenes(torch.utils.data.Dataset[Sample]):
    """Images with up to three digits each, and their targets as torchvision has them."""

    def __init__(self, ids: range) -> None:
        digits = load_digits()
        self.ids, self.digits, self.labels = ids, torch.tensor(digits.images).float() / 16, torch.tensor(digits.target)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> Sample:
        random = torch.Generator().manual_seed(self.ids[index])
        chosen = torch.randint(len(self.labels), (index % 4,), generator=random)
        corners = torch.randint(SIDE - CELL, (len(chosen), 2), generator=random)
        image = torch.zeros(1, SIDE, SIDE)
        for digit, (x, y) in zip(self.digits[chosen], corners, strict=True):
            image[0, y : y + CELL, x : x + CELL] += digit
        boxes = torch.cat([corners, corners + CELL], 1).float()
        return image, {"boxes": boxes, "labels": self.labels[chosen], "image_id": torch.tensor(self.ids[index])}


def collate(samples: list[Sample]) -> tuple[Tensor, list[dict[str, Tensor]]]:
    return torch.stack([image for image, _ in samples]), [target for _, target in samples]


def loss(cells: Tensor, targets: list[dict[str, Tensor]]) -> Tensor:
    """Each cell gives ten classes and "nothing", and where in it a digit's centre is."""
    classes, offsets = torch.full(cells[:, 0].shape, 10), torch.zeros_like(cells[:, :2])
    for number, target in enumerate(targets):
        centres = target["boxes"][:, :2] / CELL + 0.5
        x, y = centres.long().T
        classes[number, y, x], offsets[number, :, y, x] = target["labels"], centres.frac().T
    misplaced = (cells[:, 11:] - offsets).abs().sum(1) * (classes < 10)
    return nn.functional.cross_entropy(cells[:, :11], classes) + 2 * misplaced.mean()


def detect(cells: Tensor) -> dict[str, Tensor]:
    scores, labels = cells[:11].softmax(0)[:10].max(0)
    y, x = (scores > 0.05).nonzero().T
    corners = (torch.stack([x, y], 1) + cells[11:, y, x].T - 0.5) * CELL
    return {"boxes": torch.cat([corners, corners + CELL], 1), "scores": scores[y, x], "labels": labels[y, x]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--kill", metavar="WORKER", help="this worker kills itself at its third evaluation batch")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    stages = [[nn.Conv2d(a, b, 4, stride=2, padding=1), nn.ReLU()] for a, b in [(1, 24), (24, 48), (48, 96)]]
    model = nn.Sequential(*(layer for stage in stages for layer in stage), nn.Conv2d(96, 13, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)

    job = reknit.join(state={"model": model, "optimizer": optimizer})
    for step in job.steps(Scenes(range(20_000)), 48, 16, steps=arguments.steps, exact=True, collate_fn=collate):
        for images, targets in step:
            loss(model(images), targets).backward()
        if step.commit():
            optimizer.step()
        optimizer.zero_grad()

    metric, batches = reknit.metrics.CocoMap(), iter(range(10**9))

    @torch.no_grad()
    def evaluate(batch: tuple[Tensor, list[dict[str, Tensor]]]) -> None:
        if job.worker == arguments.kill and next(batches) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        images, targets = batch
        metric.update([detect(cells) for cells in model(images)], targets)

    job.map(Scenes(range(20_000, 21_000)), evaluate, batch=16, collate_fn=collate)
    if (result := metric.compute()) is not None:
        job.once(lambda: print(f"mAP {result['map']:.12f}, at IoU 0.5 {result['map_50']:.12f}"))


if __name__ == "__main__":
    main()
