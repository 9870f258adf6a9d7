"""Elastic training: workers die, leave and join, and the job ends with the result it would have had anyway.

    job = reknit.join(state={"model": model, "optimizer": optimizer})
    for step in job.steps(dataset, global_batch=256, micro_batch=32, epochs=3):
        for x, y in step:
            loss_fn(model(x), y).backward()
        if step.commit():
            optimizer.step()
        optimizer.zero_grad()

Start it with `reknit run -n 4 -- python train.py`. Started alone, it is a job of one worker.
"""

from reknit import metrics
from reknit._data.batching import ShardShuffle
from reknit._data.streams.kinds import Stream
from reknit._errors import Error, MemberLost, MismatchError, StepAborted, UsageError
from reknit._group.group import Gathered, Group, Handle
from reknit._job import Job, join
from reknit._native import VERSION
from reknit._replica import Replica
from reknit._shards import shard
from reknit._state.checkpoint import load
from reknit._train.rounds import Round, Rounds
from reknit._train.steps import Loop, Step

__version__: str = VERSION

__all__ = [
    "Error",
    "Gathered",
    "Group",
    "Handle",
    "Job",
    "Loop",
    "MemberLost",
    "MismatchError",
    "Replica",
    "Round",
    "Rounds",
    "ShardShuffle",
    "Step",
    "StepAborted",
    "Stream",
    "UsageError",
    "join",
    "load",
    "metrics",
    "shard",
]
