"""An image classifier with BatchNorm and dropout, on scikit-learn's handwritten digits.

    reknit run -n 3 --restarts 3 -- python examples/digits.py --exact

Kill a worker while it runs: the others go on, it comes back as a joiner, and the result is the same.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import reknit


class Digits(torch.utils.data.Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.images, self.labels = images, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        # Reknit seeds this noise, so it does not depend on which worker or loader process draws it.
        return self.images[index] + 0.05 * torch.randn(1, 8, 8), self.labels[index]


def block(inputs: int, outputs: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.AvgPool2d(2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--loaders", type=int, default=1, help="loader processes for each worker")
    parser.add_argument("--exact", action="store_true", help="the same bits with any workers")
    parser.add_argument("--save", metavar="FILE", help="write the model and the optimizer here")
    arguments = parser.parse_args()

    digits = load_digits()
    images, labels = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, torch.tensor(digits.target)
    torch.manual_seed(0)
    model = nn.Sequential(block(1, 16), block(16, 32), nn.Flatten(), nn.Dropout(0.1), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones=[30, 150], gamma=0.5)

    job = reknit.join(state={"model": model, "optimizer": optimizer, "scheduler": scheduler})
    for step in job.steps(
        Digits(images[:1500], labels[:1500]),
        global_batch=128,
        micro_batch=16,
        epochs=arguments.epochs,
        exact=arguments.exact,
        num_workers=arguments.loaders,
    ):
        for x, y in step:
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            step.record(loss=loss)
        if step.commit():
            optimizer.step()
            scheduler.step()
            if step.index % 12 == 0 and job.world.rank == 0:
                print(f"epoch {step.epoch}: loss {step.metrics['loss']:.4f} with {job.world.size} workers")
        optimizer.zero_grad()

    accuracy = (model.eval()(images[1500:]).argmax(1) == labels[1500:]).float().mean()
    job.once(lambda: print(f"accuracy on held-out images: {accuracy:.1%}"))
    if arguments.save:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        job.once(lambda: torch.save(state, arguments.save))


if __name__ == "__main__":
    main()
