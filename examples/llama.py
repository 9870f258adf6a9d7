"""A small Llama-style language model over bytes, with FSDP2 and tensor parallelism inside each replica.

reknit run -n 8 --replica-size 4 --restarts 3 -- examples/llama.py README.md --tensor-parallel 2 --exact
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

import reknit

CONTEXT, HEAD = 64, 16
#: The target at a padded position, which the loss leaves out.
PADDING = -100


def rotate(x: Tensor) -> Tensor:
    """Rotary position embeddings, for heads of the shape (batch, heads, length, HEAD)."""
    rates = 10_000 ** -torch.linspace(0, 1, HEAD // 2, device=x.device)
    angles = torch.arange(x.shape[2], device=x.device)[:, None] * rates
    (first, second), cos, sin = x.chunk(2, -1), angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.forward_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.query, self.out = nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False)
        self.key, self.value = nn.Linear(width, width // 2, bias=False), nn.Linear(width, width // 2, bias=False)
        self.gate, self.up = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, 3 * width, bias=False)
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        # With tensor parallelism, a rank has only some of the heads.
        q, k, v = (one(normed).unflatten(2, (-1, HEAD)).transpose(1, 2) for one in (self.query, self.key, self.value))
        attended = functional.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.forward_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.bytes, self.blocks = nn.Embedding(256, width), nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, 256, bias=False)

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        """The mean loss of the bytes that are not padding."""
        logits = self.head(self.norm(self.blocks(self.bytes(x))))
        return functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten())

    @torch.no_grad()
    def initialise(self) -> None:
        """Draws one whole tensor at a time, so that the weights do not depend on how they are sharded."""
        random = torch.Generator().manual_seed(0)
        for own in self.parameters():
            value = torch.ones(own.shape) if own.ndim == 1 else 0.02 * torch.randn(own.shape, generator=random)
            own.copy_(distribute_tensor(value, own.device_mesh, own.placements) if isinstance(own, DTensor) else value)


def parallelize(model: Llama, mesh: DeviceMesh, policy: MixedPrecisionPolicy) -> None:
    plan = {name: ColwiseParallel() for name in ("query", "key", "value", "gate", "up")}
    for block in model.blocks:
        if mesh["tp"].size() > 1:
            parallelize_module(block, mesh["tp"], plan | {"out": RowwiseParallel(), "down": RowwiseParallel()})
        fully_shard(block, mesh=mesh["dp"], mp_policy=policy)
    fully_shard(model, mesh=mesh["dp"], mp_policy=policy)


def pieces(text: bytes) -> list[Tensor]:
    """The text's lines, cut to fit the context."""
    cut = [line[at : at + CONTEXT + 1] for line in text.splitlines(True) for at in range(0, len(line) - 1, CONTEXT)]
    return [torch.tensor(list(piece)) for piece in cut]


def pad(samples: list[Tensor]) -> tuple[Tensor, Tensor]:
    padded = nn.utils.rnn.pad_sequence(samples, batch_first=True, padding_value=PADDING)
    return padded[:, :-1].clamp(min=0), padded[:, 1:]


def choose_device() -> torch.device:
    """That of `--device`, or else a GPU of this worker's own if the machine has enough."""
    has_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    own = f"cuda:{os.environ.get('LOCAL_RANK', '0')}" if has_gpus else "cpu"
    if (device := torch.device(os.environ.get("REKNIT_DEVICE") or own)).type == "cuda":
        torch.cuda.set_device(device)
    return device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="the file to learn")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--tensor-parallel", type=int, default=1, choices=[1, 2], help="FSDP spans the other ranks")
    parser.add_argument("--bf16", action="store_true", help="compute in bfloat16")
    parser.add_argument("--exact", action="store_true", help="the same bits with any number of replicas")
    parser.add_argument("--checkpoints", metavar="DIR", help="keep checkpoints here, and resume from them")
    parser.add_argument("--save", metavar="FILE", help="write the whole model here")
    arguments = parser.parse_args()

    if arguments.exact:
        # On a GPU, some kernels would otherwise add in another order each time.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    device, size = choose_device(), int(os.environ.get("WORLD_SIZE", "1"))
    if size % arguments.tensor_parallel:
        parser.error(f"--tensor-parallel {arguments.tensor_parallel} does not divide the replica's size, {size}")
    with torch.device("meta"):
        model = Llama(width=64, layers=2)
    # These variables describe this replica alone. Started without them, this is a plain program of one process.
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        shape = size // arguments.tensor_parallel, arguments.tensor_parallel
        policy = MixedPrecisionPolicy(torch.bfloat16 if arguments.bf16 else None, reduce_dtype=torch.float32)
        parallelize(model, init_device_mesh(device.type, shape, mesh_dim_names=("dp", "tp")), policy)
    model.to_empty(device=device).initialise()
    # With foreach, torch would refuse parameters on different meshes.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-6, foreach=False)
    dataset = pieces(arguments.text.read_bytes())

    job = reknit.join(state={"model": model, "optimizer": optimizer}, checkpoint_dir=arguments.checkpoints)
    for step in job.steps(dataset, 32, 8, steps=arguments.steps, exact=arguments.exact, collate_fn=pad):
        for x, targets in step:
            step.weight((targets != PADDING).sum())
            loss = model(x.to(job.device), targets.to(job.device))
            loss.backward()
            step.record(loss=loss)
        if step.commit():
            optimizer.step()
            if step.index % 10 == 0 and job.world.rank == 0:
                replicas = job.world.size // job.replica.size
                print(f"step {step.index}: loss {step.metrics['loss']:.4f} with {replicas} replicas")
        optimizer.zero_grad()

    def save() -> None:
        whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        if job.replica.rank == 0:
            torch.save(whole, arguments.save)

    if arguments.save:
        job.once(save, replica=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
