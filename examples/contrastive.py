"""Learns to match the top half of a digit with its bottom half, with CLIP's loss over the whole global batch.

reknit run -n 3 --restarts 3 -- python examples/contrastive.py
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import reknit


class Towers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.top, self.bottom = (
            nn.Sequential(nn.Linear(32, 128, bias=False), nn.SyncBatchNorm(128), nn.GELU(), nn.Linear(128, 32))
            for _ in range(2)
        )
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, top: Tensor, bottom: Tensor) -> tuple[Tensor, Tensor]:
        return functional.normalize(self.top(top)) * self.log_scale.exp(), functional.normalize(self.bottom(bottom))


def clip_loss(world: reknit.Group, tops: Tensor, bottoms: Tensor) -> Tensor:
    """The mean loss of this worker's pairs, each against all workers' samples."""
    all_tops, all_bottoms = zip(*world.all_gather((tops, bottoms)), strict=True)
    labels = sum(map(len, all_tops[: world.rank])) + torch.arange(len(tops), device=tops.device)
    each_way = tops @ torch.cat(all_bottoms).T, bottoms @ torch.cat(all_tops).T
    return (functional.cross_entropy(each_way[0], labels) + functional.cross_entropy(each_way[1], labels)) / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--save", metavar="FILE", help="write the model here")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = Towers()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-6)
    dataset = TensorDataset(*(torch.tensor(load_digits().data, dtype=torch.float32) / 16).chunk(2, dim=1))
    job = reknit.join(state={"model": model, "optimizer": optimizer})
    model.to(job.device)

    for step in job.steps(dataset, global_batch=200, epochs=arguments.epochs, lockstep=True):
        # A lost member breaks the gather off, and `with` goes on to the commit.
        with step:
            for top, bottom in step:
                loss = clip_loss(job.world, *model(top.to(job.device), bottom.to(job.device)))
                loss.backward()
                step.record(loss=loss)
        if step.commit():
            optimizer.step()
            if step.ends_epoch and job.world.rank == 0:
                print(f"epoch {step.epoch}: loss {step.metrics['loss']:.4f} with {job.world.size} workers")
        optimizer.zero_grad()

    if arguments.save:
        job.once(lambda: torch.save(model.state_dict(), arguments.save))


if __name__ == "__main__":
    main()
