"""A worker for the tests of monitoring. It has subgroups, shapes, checkpoints and a loss, and hangs while told to."""

import os
import sys
import time
from pathlib import Path

import numpy

import reknit

folder = Path(sys.argv[1])


class Weights:
    values = numpy.zeros(200_000, numpy.float32)

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


weights = Weights()
state = {"weights": weights}
if copies := os.environ.get("COPIES"):
    import torch

    state["optimizer"] = reknit.shard(torch.optim.Adam([torch.zeros(80_000, requires_grad=True)]), int(copies))
job = reknit.join(state, checkpoint_dir=folder / "checkpoints", checkpoint_every=50)
rack = os.environ["REKNIT_LABEL"].split("=", 1)[1]
group = job.group(f"rack {rack}", where={"rack": rack})
boxes = numpy.zeros((3 + sum(job.worker.encode()) % 7, 4), numpy.float32)
other = {"gradient norm": 1.5} if job.name.isalpha() else {job.name: -1.0}
for step in job.steps(10**9, global_batch=4, micro_batch=1, steps=10**8):
    with step:
        for (sample,) in step:
            step.record(loss=0.3 + 2 / (1 + step.index / 40) + sample % 7 / 20, **other)
        time.sleep(0.025 + 0.002 * len(boxes))
        while (folder / f"hang-{os.getppid()}").exists():
            time.sleep(0.01)
        job.world.all_gather(boxes, name="boxes")
        group.barrier()
        job.world.all_reduce(weights.values)
    step.commit()
