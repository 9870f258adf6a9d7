"""The seam between a CPU and a GPU, and collectives on the fake GPU."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from fake_gpu import FakeCuda
from harness import alone, assert_same, run
from torch._subclasses import FakeTensorMode

import reknit
from reknit import _arrays, _device
from reknit._state import State


def test_only_the_seam_uses_torch_cuda_and_the_fake_replaces_all_of_that():
    package = Path(reknit.__file__).parent
    uses = re.compile(r"torch(\(\))?\.cuda\b|\"\]\.cuda\b|\bis_cuda\b")
    files = [path for path in package.rglob("*.py") if "gpu_check" not in str(path.relative_to(package))]
    assert [path.name for path in files if uses.search(path.read_text())] == ["_device.py"]
    assert not uses.search((package / "_device.py").read_text().partition("\ncuda = Cuda()\n")[2])
    assert {name for name in vars(_device.Cuda) if not name.startswith("_")} <= set(vars(FakeCuda))


def test_memory_is_allocated_on_one_stream_and_recorded_for_the_other(double):
    def allocate(first, stream):
        with torch.inference_mode(), FakeTensorMode(), torch.device("meta"):
            return _arrays.allocate(3, 100, first, stream)

    def program():
        cuda = double.install(3)
        with ThreadPoolExecutor() as threads:
            storages = [threads.submit(allocate, *streams).result() for streams in [(512, 512), (0, 512), (512, 0)]]
        assert [storage.nbytes() for storage in storages] == [100] * 3
        assert [stream.cuda_stream for _, stream in cuda.allocations] == [512, 1, 512]
        recorded = [(address, stream.cuda_stream) for address, stream in cuda.recorded]
        assert recorded == [(storages[1].data_ptr(), 512), (storages[2].data_ptr(), 1)]

    alone(program)


def test_collectives_on_a_gpu(double):
    def given(rank):
        return {
            "rows": torch.full((rank, 3), rank + 0.5),
            "flags": torch.ones(3, dtype=torch.bool),
            "n": torch.tensor(7),
        }

    def program(rank):
        double.install(rank)
        world = reknit.join().world
        total = world.all_reduce(torch.arange(6.0).view(2, 3).t() * (rank + 1), async_op=True).wait()
        return total.clone(), [{key: x.clone() for key, x in one.items()} for one in world.all_gather(given(rank))]

    assert_same(run(3, program), [(torch.arange(6.0).view(2, 3).t() * 6, [given(rank) for rank in range(3)])] * 3)


def test_results_come_from_torchs_allocator_and_obey_record_stream(double):
    def program(rank):
        cuda, world = double.install(rank), reknit.join().world
        with cuda.using(caller := cuda.new_stream(rank)):
            results = [world.all_reduce(torch.ones(5)), *world.all_gather(torch.ones(rank + 1, dtype=torch.int16))]
            handle = world.broadcast(torch.ones(7), async_op=True)
        with cuda.using(waiter := cuda.new_stream(rank)):
            results.append(handle.wait())
        # `record_stream` finds a block of the caching allocator by the tensor's storage.
        allocated = [storage for storage, _ in cuda.allocations]
        for x, stream in zip(results, [caller, caller, caller, waiter], strict=True):
            assert any(x.untyped_storage() is storage for storage in allocated)
            assert (x.untyped_storage().data_ptr(), stream) in cuda.recorded
        return [x.tolist() for x in results]

    assert run(2, program) == [[[2] * 5, [1], [1, 1], [1] * 7]] * 2


def test_a_strided_parameter_on_a_gpu_is_in_the_state_once(double):
    def program():
        double.install(0)
        model = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 2, bias=False), torch.nn.Conv2d(2, 2, 2, bias=False))
        state = State({"model": model.to(memory_format=torch.channels_last)})
        return [name for name, _ in state.save()]

    assert alone(program) == ["__reknit__", "model.0.weight", "model.1.weight"]
