"""A small structure that stands for 2**30 leaves is refused at once."""

import resource
from pathlib import Path

import pytest
import torch
from harness import alone, run

import reknit


def cap_memory():
    """Allows 3 GB beyond what this process has mapped, and half a minute of computing."""
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (3 << 30),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))


def shared(width):
    value = torch.zeros(1)
    for _ in range({2: 30, 1024: 3}[width]):
        value = [value] * width
    return value


@pytest.mark.parametrize("width", [2, 1024])
def test_a_collective_refuses_it_on_all_members(width):
    def program(rank):
        cap_memory()
        world, x = reknit.join().world, shared(width) if rank == 0 else [[], []]
        calls = [world.all_gather, world.broadcast, world.all_to_all, lambda x: world.all_gather(x, concat=0)]
        for call in calls:
            with pytest.raises(reknit.MismatchError, match="same lists or dicts in so many places"):
                call(x)
        return list(world.all_gather([[rank] * 2] * 2))

    assert run(2, program) == [[[[0, 0]] * 2, [[1, 1]] * 2]] * 2


class Holder:
    def __init__(self, value):
        self.state_dict, self.load_state_dict = lambda: {"value": value}, lambda _: None


@pytest.mark.parametrize("width", [2, 1024])
@pytest.mark.parametrize("place", ["entry", "state dict", "added later", "map"])
def test_a_state_or_a_map_refuses_it(place, width):
    def program():
        cap_memory()
        with pytest.raises(ValueError, match="same lists or dicts in so many places") as raised:
            log = []
            job = reknit.join({"x": {"entry": shared(width), "state dict": Holder(shared(width))}.get(place, log)})
            if place == "map":
                job.map(1, lambda _: shared(width))
            for step in job.steps(steps=2):
                assert step.commit()
                log.append(shared(width))
        return str(raised.value)

    assert alone(program).startswith("it holds" if place == "map" else "state['x']")
