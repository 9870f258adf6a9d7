"""The chaos run's PyTorch job: `torch_job.py FOLDER [--alone] [--copies=2]`. It prints commits as `reknit train` does.

It trains in rounds of one loop and one `job.map`, up to the round that FOLDER/last-round names once it exists.

Importing torch takes longer than most faults. So this process imports it once and never joins the job, and each life
of the worker is a fork of it. SIGUSR1 starts the next life.
"""

# ruff: noqa: E402
import os
import signal

# Both must precede the threads that imports start.
os.environ["OMP_NUM_THREADS"] = "1"
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

import gc
import hashlib
import itertools
import json
import sys
import time
from pathlib import Path

import torch
import torch._dynamo  # Optimizers import this at their first use.
from torch import nn

import reknit

#: `ROUND_STEPS` in job.rs is the same.
ROUND_STEPS = 24
#: The exit status of a survivor of lost pieces that has left the checkpoint's loop.
START_AGAIN = 75


def digest(value):
    """Of the bits of every tensor and number in `value`."""
    if isinstance(value, dict):
        value = [(key, digest(value[key])) for key in sorted(value)]
    elif isinstance(value, torch.Tensor):
        value = value.numpy().tobytes()
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def emit(line):
    """In one write, so that a kill cannot cut it."""
    os.write(1, f"{line}\n".encode())


def work(folder, alone, is_sharded):
    inputs = torch.randn(192, 8, generator=torch.Generator().manual_seed(0))
    data = torch.utils.data.TensorDataset(inputs, (inputs[:, :4] * inputs[:, 4:]).argmax(1))
    # Only the first weights of w0 are those of the undisturbed run, so going on from any other's would show.
    torch.manual_seed(0 if alone or os.environ["REKNIT_NAME"] == "w0" else os.getpid())
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 4))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    if is_sharded and not alone:
        reknit.shard(optimizer, copies=2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 100)
    scores = {"count": 0, "digest": ""}
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scores": scores}
    job = reknit.join(state) if alone else reknit.join(state, checkpoint_dir=folder / "saved", checkpoint_every=10)

    def pace(seconds):
        if not alone:
            time.sleep(seconds)

    @torch.no_grad()
    def score(batch):
        pace(0.035)
        return nn.functional.cross_entropy(model(batch[0]), batch[1]).item()

    def evaluate(batch):
        """Every result goes into the state, and so into the digests of all later steps."""
        model.eval()
        if (losses := job.map(data, score, batch, progress=False)) is not None:
            scores.update(count=scores["count"] + 1, digest=digest([scores["digest"], losses]))
        model.train()

    def report(number, members, loss):
        # A sharded optimizer's state shows in the weights of the next step.
        parts = {name: part for name, part in state.items() if not (is_sharded and part is optimizer)}
        held = {name: part if part is scores else part.state_dict() for name, part in parts.items()}
        commit = {"event": "commit", "worker": job.worker, "pid": os.getpid(), "step": number, "members": members}
        emit(json.dumps(commit | {"view": 0, "samples": [], "loss": loss, "digest": digest(held), "time": time.time()}))

    for number in itertools.count():
        for step in job.steps(data, global_batch=24, micro_batch=4, steps=ROUND_STEPS, exact=True):
            members = job.world.size
            for x, y in step:
                loss = nn.functional.cross_entropy(model(x), y)
                loss.backward()
                step.record(loss=loss)
            pace(0.01)
            if step.commit():
                optimizer.step()
                scheduler.step()
                # A worker that is dropped within a sharded update has only some of the new weights.
                if not is_sharded or job.world.rank is not None:
                    report(number * ROUND_STEPS + step.index, members, step.metrics["loss"])
                # After step 9 a periodic checkpoint follows the map, and after step 16 none does.
                if step.index in (9, 16):
                    evaluate(batch=24)
            optimizer.zero_grad()
        if (folder / "last-round").exists() and number >= int((folder / "last-round").read_text()):
            break
        # This one takes long enough for its members to share results on the way.
        evaluate(batch=6)


def fork_each_life(folder):
    """Returns in each fork. This process exits with the one that finishes the job, or fails."""
    gc.freeze()
    emit(f"launcher {os.getpid()}")
    while pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if status == START_AGAIN:
            continue
        emit(f"life {pid} ended with {status}")
        if status not in (0, -signal.SIGKILL) or (folder / "last-round").exists():
            sys.exit(status)
        signal.sigwait([signal.SIGUSR1])


if __name__ == "__main__":
    folder, alone = Path(sys.argv[1]), "--alone" in sys.argv
    if not alone:
        fork_each_life(folder)
    is_sharded = "--copies=2" in sys.argv
    try:
        work(folder, alone, is_sharded)
    except reknit.Error as error:
        if not is_sharded or "which this worker has passed" not in str(error):
            raise
        sys.exit(START_AGAIN)
