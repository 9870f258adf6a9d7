"""A contrastive model with SyncBatchNorm, in plain PyTorch on the whole batch and in lockstep."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import reknit

#: The last step of an epoch has 2 samples, which is fewer than most jobs have members.
SAMPLES, GLOBAL_BATCH, STEPS = 35, 11, 8


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.images = nn.Sequential(nn.Conv1d(2, 3, 2), nn.SyncBatchNorm(3), nn.Tanh(), nn.Flatten(), nn.Linear(9, 4))
        self.texts = nn.Sequential(nn.Linear(5, 6), nn.SyncBatchNorm(6, momentum=None), nn.Tanh(), nn.Linear(6, 4))
        self.scale = nn.Parameter(torch.ones(1))
        self.double()

    def forward(self, images, texts):
        return self.images(images) * self.scale.exp(), self.texts(texts)


def make_data():
    generator = torch.Generator().manual_seed(1)
    shapes = (SAMPLES, 2, 4), (SAMPLES, 5)
    return TensorDataset(*(torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes))


def whole_loss(images, texts):
    logits, labels = images @ texts.T, torch.arange(len(images))
    return functional.cross_entropy(logits, labels) + functional.cross_entropy(logits.T, labels)


def own_rows(world, images, texts):
    """Each member has the loss of its own samples against all."""
    gathered = world.all_gather({"images": images, "texts": texts})
    labels = sum(len(one["images"]) for one in gathered[: world.rank]) + torch.arange(len(images))
    all_images, all_texts = (torch.cat([one[key] for one in gathered]) for key in ("images", "texts"))
    return sum(functional.cross_entropy(x @ y.T, labels) for x, y in ((images, all_texts), (texts, all_images)))


def all_rows(world, images, texts):
    return whole_loss(*world.all_gather((images, texts), concat=0))


def train_plainly(passes=1):
    """With several passes, the statistics are those of each step's first."""
    model, losses = Towers(), {}
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    batches = list(torch.utils.data.DataLoader(make_data(), GLOBAL_BATCH))
    for step in range(STEPS):
        images, texts = batches[step % len(batches)]
        losses[step], kept = 0.0, None
        for part in torch.arange(len(images)).tensor_split(passes):
            loss = whole_loss(*model(images[part], texts[part])) * len(part) / len(images)
            loss.backward()
            losses[step] += loss.item()
            kept = kept or [buffer.clone() for buffer in model.buffers()]
        torch._foreach_copy_(list(model.buffers()), kept)
        optimizer.step(), optimizer.zero_grad()
    return dict(model.state_dict()), losses


def train(loss_of=own_rows, at=lambda point, step: None, model=None, data=None, join=None, **options):
    model, losses = model or Towers(), {}
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5, foreach=False)
    job = reknit.join({"model": model, "optimizer": optimizer, "losses": losses}, **join or {})
    options = {"lockstep": True, "shuffle": False} | options
    for step in job.steps(data or make_data(), GLOBAL_BATCH, steps=STEPS, **options):
        with step:
            for batch in step:
                at("forward", step)
                features = model(*batch)
                at("gather", step)
                loss = loss_of(job.world, *features)
                features[0].register_hook(lambda _, step=step: at("within backward", step))
                at("backward", step)
                loss.backward()
                step.record(loss=loss)
        at("commit", step)
        if step.commit():
            optimizer.step()
            losses[step.index] = step.metrics["loss"]
        optimizer.zero_grad()
    return {name: x.full_tensor() if hasattr(x, "full_tensor") else x for name, x in model.state_dict().items()}, losses


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-9, atol=1e-9)
