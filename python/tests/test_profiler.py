"""Reknit's waits and collectives in `torch.profiler`."""

import torch
from harness import run
from torch.profiler import ProfilerActivity, profile

import reknit


def test_waits_and_collectives_are_named_ranges(small_buckets, tmp_path):
    def program(_):
        model = torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.Linear(9, 9))
        optimizer = reknit.shard(torch.optim.Adam(model.parameters()), copies=1)
        job = reknit.join({"model": model, "optimizer": optimizer}, checkpoint_dir=tmp_path)
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            for step in job.steps(16, 4, 1, steps=3):
                for _ in step:
                    model(torch.ones(9)).sum().backward()
                assert step.commit()
                optimizer.step()
                optimizer.zero_grad()
            job.world.all_gather(1), job.world.barrier(async_op=True).wait()
            job.map(2, len, progress=False), job.once(int), job.save()
        return {event.name: event.cpu_parent and event.cpu_parent.name for event in profiler.events()}

    step = "begin feed load accumulate start_all_reduce reduce all_reduce wait summary vote apply gather_weights"
    for parents in run(2, program):
        names = {name.removeprefix("reknit::") for name in parents if name.startswith("reknit::")}
        assert names == {*step.split(), "all_gather", "barrier", "prepare_to_join", "map", "once", "save"}
        assert parents["reknit::summary"] == "reknit::reduce"
