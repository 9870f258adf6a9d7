"""The Python job whose checkpoints are pinned: `program.py write|resume|run DIRECTORY...`.

`write` stops at the place that the directory is named for. `resume` and `run` go on to the end, and leave a report in
DIRECTORY.json. Pinned checkpoints belong to this very program, so a change to its loops or state needs another file.
"""

import enum
import json
import os
import random
import sys
import time
import traceback
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch._dynamo  # Optimizers import this at their first use, which would cost every fork a second or two.

import reknit

#: The checkpoint that is the newest at each place.
PLACES = {
    "loop-end": "loop-0000-step-000000002",
    "break-and-save": "loop-0002-the-end",
    "later-loop": "loop-0003-step-000000004",
}


class Phase(enum.Enum):
    TUNING = "tuning"


class Best(NamedTuple):
    loss: float
    step: int


def plain_values():
    return {
        "scalars": [None, True, -(2**70), 0.1, float("inf"), 1 - 2j, "naïve\n", b"\0\xff", bytearray(b"ab")],
        "containers": [(1, (2,)), {3, 4}, frozenset("ab"), deque([5], 3), range(1, 9, 2), slice(1, None)],
        "mappings": [{1: "a", (2, 3): "b"}, OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, a=[1])],
        "named": [Phase.TUNING, Best(0.5, 3), Path("runs/best.pt")],
        "numpy": [np.arange(6, dtype=np.int16).reshape(2, 3), np.float32(1.5), np.array([True]), np.zeros((0, 2))],
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cpu"), torch.eye(2).to_sparse()],
        "tensors": [torch.arange(3).to(kind) for kind in (torch.bfloat16, torch.half, torch.bool, torch.complex64)],
    }


def describe(value):
    """`value` as JSON, with the names of its types."""
    kind = type(value).__name__
    if value is None or type(value) in (bool, int, str) or (type(value) is float and np.isfinite(value)):
        return value
    if isinstance(value, torch.Tensor):
        return [kind, str(value.dtype), str(value.layout), list(value.shape), describe(value.to_dense().tolist())]
    if isinstance(value, np.ndarray | np.generic):
        return [kind, str(value.dtype), list(value.shape), describe(value.tolist())]
    if isinstance(value, dict):
        factory = getattr(value, "default_factory", None)
        return [kind + (f" of {factory.__name__}" if factory else ""), {repr(k): describe(v) for k, v in value.items()}]
    if type(value) in (list, tuple):
        items = [describe(item) for item in value]
        return items if type(value) is list else {kind: items}
    if isinstance(value, set | frozenset):
        return [kind, sorted(value)]
    return ["Path", str(value)] if isinstance(value, Path) else [kind, repr(value)]


class Dropout(torch.nn.Module):
    """It draws from NumPy's global stream, which unlike torch's is the same in every version and on every CPU."""

    def forward(self, x):
        return x * torch.from_numpy(np.random.random(x.shape) > 0.25) / 0.75 if self.training else x


class Samples:
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return index, random.getrandbits(31), torch.tensor([index % 5, index % 3, index / 11]).float()


def seeds():
    return [torch.initial_seed(), random.getrandbits(32), int(np.random.randint(2**31))]


def train(directory, reach):
    model = torch.nn.Sequential(
        torch.nn.Linear(3, 4, bias=False), torch.nn.BatchNorm1d(4), Dropout(), torch.nn.Tanh(), torch.nn.Linear(4, 1)
    )
    for parameter in model.parameters():
        parameter.data.copy_(torch.arange(1.0, parameter.numel() + 1).sin().view_as(parameter))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8)
    generators = {"python": random.Random(1), "numpy": np.random.default_rng(2)}
    plain, log, trace = {}, {"commits": 0, "scores": [], "draws": []}, []
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "plain": plain, "log": log}
    job = reknit.join(state=state | {"generators": generators}, checkpoint_dir=directory, checkpoint_every=4)

    def take(loop, step):
        for indices, loading, x in step:
            trace.append([loop, step.index, step.epoch, indices.tolist(), loading.tolist(), seeds()])
            (model(x)[:, 0] - x.prod(1)).square().mean().backward()
        assert step.commit()
        trace.append([loop, step.index, seeds()])
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        log["commits"] += 1
        log["draws"] = [generators["python"].getrandbits(32), int(generators["numpy"].bit_generator.random_raw())]

    @torch.no_grad()
    def score(batch):
        trace.append(["map", batch[0].tolist(), batch[1].tolist(), seeds()])
        return model(batch[2]).sum().item()

    def evaluate():
        model.eval()
        if (scores := job.map(Samples(), score, batch=11, seed=3, progress=False)) is not None:
            log["scores"].append(scores)
        model.train()

    for step in job.steps(Samples(), global_batch=12, micro_batch=6, epochs=1, seed=7):
        take("first", step)
        plain.update(plain_values())
    reach("loop-end")
    evaluate()
    for step in job.steps(Samples(), global_batch=8, micro_batch=4, epochs=9, seed=7, drop_last=True):
        take("stopped", step)
        if step.index == 2:
            break
    job.save()
    reach("break-and-save")
    for step in job.steps(Samples(), global_batch=8, micro_batch=4, steps=7, seed=7, exact=True):
        take("later", step)
        if step.index == 5:
            reach("later-loop")
            evaluate()
    for step in job.steps(Samples(), global_batch=11, micro_batch=11, epochs=1, shuffle=False):
        take("last", step)

    moments = {str(number): dict(sorted(own.items())) for number, own in optimizer.state_dict()["state"].items()}
    result = {"model": dict(model.state_dict()), "moments": moments, "rate": scheduler.get_last_lr(), "log": log}
    return {"trace": trace, "result": describe(result), "plain": describe(plain)}


def main(verb, directory):
    def reach(place):
        if verb == "write" and place == directory.name:
            deadline = time.monotonic() + 60
            while not (directory / PLACES[place]).exists():
                assert time.monotonic() < deadline, f"there is no {PLACES[place]}, only {os.listdir(directory)}"
                time.sleep(0.01)
            os._exit(0)

    loaded = describe(reknit.load(directory)) if verb == "resume" else None
    directory.with_suffix(".json").write_text(json.dumps(train(directory, reach) | {"loaded": loaded}))


if __name__ == "__main__":
    torch.set_num_threads(1)
    for directory in map(Path, sys.argv[2:]):
        if not os.fork():
            try:
                main(sys.argv[1], directory)
            except BaseException:
                directory.with_suffix(".json").write_text(json.dumps({"error": traceback.format_exc()}))
            os._exit(0)
        os.wait()
