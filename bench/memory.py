"""The peak resident memory of the fullest worker, beside DistributedDataParallel over Gloo.

Each system trains the example transformer in processes of its own, with AdamW and gradient accumulation, and all must
end with the same weights. Samples have one token, so the state and the gradients are most of the memory. DDP runs with
`no_sync`, once with its defaults and once with gradients as bucket views, and a ratio is over the smaller of the two.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from figures import WORKERS, Section, Target, number, table
from launch import reknit_run, resident, rows_of, schedule_for

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from transformer import Transformer

WIDTH, LAYERS, TOKENS = 1024, 4, 1
#: Of one sample each, for each worker in a step.
MICRO_BATCHES = 4
#: The first step makes the optimizer's state, and DDP makes its buckets again in the second.
STEPS = 3
PEERS = ("ddp", "ddp-views")


class Case(NamedTuple):
    limit: float
    dtype: torch.dtype = torch.float32
    exact: bool = False
    saves: bool = False


CASES = {
    "in float32": Case(0.9),
    "in bf16": Case(1.15, dtype=torch.bfloat16),
    "in exact mode": Case(1.2, exact=True),
    "with periodic checkpoints": Case(1.1, saves=True),
}


def with_reknit(
    model: Transformer, optimizer: torch.optim.Optimizer, data: torch.Tensor, case: Case, folder: str
) -> None:
    import reknit

    saving: dict[str, Any] = {"checkpoint_dir": folder, "checkpoint_every": STEPS - 1} if case.saves else {}
    job = reknit.join(state={"model": model, "optimizer": optimizer}, **saving)
    for step in job.steps(len(data), len(data) // STEPS, 1, epochs=1, shuffle=False, exact=case.exact):
        for samples in step:
            batch = data[samples[0] : samples[-1] + 1]
            model(batch[:, :-1], batch[:, 1:]).backward()
        if step.commit():
            optimizer.step()
        optimizer.zero_grad()


def with_ddp(
    model: Transformer, optimizer: torch.optim.Optimizer, data: torch.Tensor, folder: str, views: bool
) -> list[int]:
    """Gives the peak before and after a checkpoint."""
    schedule_for("gloo")
    dist.init_process_group("gloo")
    wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=views)
    for whole in data.chunk(STEPS):
        for count, batch in enumerate(whole.chunk(dist.get_world_size())[dist.get_rank()].split(1), 1):
            with contextlib.nullcontext() if count == MICRO_BATCHES else wrapped.no_sync():
                (wrapped(batch[:, :-1], batch[:, 1:]) / MICRO_BATCHES).backward()
        optimizer.step()
        optimizer.zero_grad()
    before = resident("VmHWM")
    if dist.get_rank() == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, Path(folder, "state.pt"))
    dist.destroy_process_group()
    return [before, resident("VmHWM")]


def some_weights(model: Transformer) -> torch.Tensor:
    return torch.cat([one.detach().flatten()[:: one.numel() // 16].float() for one in model.parameters()])


def work(system: str, name: str, workers: str, folder: str) -> None:
    """Prints the peaks in bytes, and how far some weights of each parameter have moved."""
    torch.manual_seed(0)
    case = CASES[name]
    model = Transformer(WIDTH, LAYERS, dropout=0).to(case.dtype)
    data = torch.randint(256, (STEPS * MICRO_BATCHES * int(workers), TOKENS + 1))
    # With the default `eps`, a gradient that is only rounding error would move its weight by a whole step.
    optimizer, before = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-4), some_weights(model)
    if system == "reknit":
        with_reknit(model, optimizer, data, case, folder)
        peaks = [resident("VmHWM")]
    else:
        peaks = with_ddp(model, optimizer, data, folder, views=system == "ddp-views")
    print(json.dumps([peaks, (some_weights(model) - before).tolist()]))


def run(system: str, name: str, workers: int) -> tuple[list[int], torch.Tensor]:
    """The fullest worker's peaks, and each worker's moves."""
    with tempfile.TemporaryDirectory() as folder:
        peaks, moves = zip(*rows_of(*reknit_run(workers), __file__, system, name, workers, folder), strict=True)
        if system == "reknit" and CASES[name].saves:
            assert len([*Path(folder).glob("loop-*")]) == 2, "the periodic checkpoint or the last one is missing"
    assert len(peaks) == workers
    return [max(each) for each in zip(*peaks, strict=True)], torch.tensor(moves)


def measure() -> Section:
    targets = {
        name: Target("the fullest worker's peak memory", f"over DDP's, {name}", CASES[name].limit) for name in CASES
    }
    rows = []
    for workers in WORKERS:
        peers: dict[torch.dtype, list[tuple[list[int], torch.Tensor]]] = {}
        for name, case in CASES.items():
            if case.dtype not in peers:
                peers[case.dtype] = [run(peer, name, workers) for peer in PEERS]
            [own], moves = run("reknit", name, workers)
            for _, theirs in peers[case.dtype]:
                error = float((moves - theirs).norm() / theirs.norm())
                assert error < (0.05 if case.dtype is torch.bfloat16 else 1e-4), f"{name}, weights differ by {error}"
            peaks = [saved if case.saves else unsaved for (unsaved, saved), _ in peers[case.dtype]]
            targets[name].values[workers] = [ratio := own / min(peaks)]
            rows.append([name, workers, *(number(one / 1e6) for one in (own, *peaks)), f"{ratio:.2f}"])
    header = ["", "workers", "Reknit, MB", "DDP over Gloo", "with bucket views", "ratio"]
    return Section({"memory": table(header, rows)}, list(targets.values()))


if __name__ == "__main__":
    work(*sys.argv[1:])
