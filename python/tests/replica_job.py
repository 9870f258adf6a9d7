"""A small language model that trains in plain PyTorch, and in replicas with FSDP2, tensor parallelism or both.

Its shards are uneven, one is empty, its sequences have different numbers of tokens, and its last batch is short.
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

import reknit

WORDS, SAMPLES, GLOBAL_BATCH, MICRO_BATCH = 11, 43, 10, 2
#: The sizes of FSDP's mesh and of tensor parallelism's. None leaves that one out.
LAYOUTS = {"fsdp": (2, None), "tp": (None, 2), "both": (2, 2)}


def size_of(layout):
    return (layout[0] or 1) * (layout[1] or 1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 14), nn.Linear(14, 6)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(WORDS, 6), nn.Sequential(Block(), Block())
        self.gate, self.head = nn.Linear(6, 1), nn.Linear(6, WORDS, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.blocks(self.embed(tokens))
        return self.head(x * torch.sigmoid(self.gate(x)))


def make_model(dtype=torch.float64):
    torch.manual_seed(0)
    return Net().to(dtype)


def make_data(samples=SAMPLES):
    random = torch.Generator().manual_seed(1)
    tokens, targets = torch.randint(WORDS, (2, samples, 4), generator=random)
    targets[torch.arange(4) >= torch.randint(1, 5, (samples, 1), generator=random)] = -100
    return torch.utils.data.TensorDataset(tokens, targets)


def loss_of(model, tokens, targets):
    return functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())


def meshes(layout, backend="gloo"):
    """FSDP's and tensor parallelism's."""
    dist.init_process_group(backend)
    mesh = init_device_mesh("cpu", (layout[0] or 1, layout[1] or 1), mesh_dim_names=("dp", "tp"))
    return mesh["dp"], mesh["tp"]


def parallelize(model, layout, backend="gloo", **options):
    """`options` go to `fully_shard`."""
    if layout == (None, None):
        return model
    data_mesh, tensor_mesh = meshes(layout, backend)
    for block in model.blocks if layout[1] else []:
        parallelize_module(block, tensor_mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    for module in [*model.blocks, model] if layout[0] else []:
        fully_shard(module, mesh=data_mesh, **options)
    return model


def whole(tensors):
    return {key: (x.full_tensor() if isinstance(x, DTensor) else x).detach().clone() for key, x in tensors.items()}


def make_optimizer(model):
    # With foreach, torch refuses a mixture of DTensors and plain tensors.
    return torch.optim.AdamW(model.parameters(), 0.02, foreach=False)


def train_plainly(steps, model=None, optimizer=None, first=0):
    """The weights and the losses of plain PyTorch."""
    model = model or make_model()
    optimizer, losses = optimizer or make_optimizer(model), {}
    batches = list(torch.utils.data.DataLoader(make_data(), GLOBAL_BATCH))
    for step in range(first, steps):
        loss = loss_of(model, *batches[step % len(batches)])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses[step] = loss.item()
    return whole(model.state_dict()), losses


def on_gradient(layer, act):
    """Has `act` called when backward comes to the output of `layer`. For `embed`, that is between reduce-scatters."""
    return layer.register_forward_hook(lambda _, __, output: output.register_hook(lambda _: act()) and None)


#: What `train` has made in this process.
made = {}


def train(layout, steps, *, model=None, at=lambda point, step: None, shard=None, join=None, **loop):
    """The same in a job. `at` is called at each point of a step, and `shard` has the options of `reknit.shard`."""
    model = model or parallelize(make_model(), layout)
    optimizer, losses = make_optimizer(model), {}
    if shard is not None:
        reknit.shard(optimizer, **shard)
    job = reknit.join({"model": model, "optimizer": optimizer, "losses": losses}, **join or {})
    made.update(model=model, optimizer=optimizer, job=job)
    for step in job.steps(make_data(), GLOBAL_BATCH, MICRO_BATCH, steps=steps, shuffle=False, **loop):
        at("begin", step)
        for tokens, targets in step:
            step.weight((targets >= 0).sum())
            at("forward", step)
            with on_gradient(model.embed, lambda step=step: at("backward", step)):
                loss = loss_of(model, tokens, targets)
            loss.backward()
            step.record(loss=loss)
            at("pass", step)
        at("commit", step)
        if step.commit():
            at("update", step)
            optimizer.step()
            losses[step.index] = step.metrics["loss"]
            at("end", step)
        optimizer.zero_grad()
    return whole(model.state_dict()), losses


def assert_close(got, expected, tolerance=1e-9):
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)


def own_rank():
    return int(os.environ["RANK"])
