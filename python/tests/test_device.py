"""The seam between a CPU and a GPU, and collectives on the fake GPU."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from fake_gpu import FakeCuda, on_host
from harness import alone, assert_same, run
from torch._subclasses import FakeTensorMode

import reknit
from reknit import _arrays, _device
from reknit._state.state import State


def test_only_the_seam_uses_torch_cuda_and_the_fake_replaces_all_of_that():
    package = Path(reknit.__file__).parent
    uses = re.compile(r"(torch(\(\))?|\"\])\.(cuda|accelerator)\b|\bis_cuda\b")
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


def test_a_result_in_the_drivers_memory_is_borrowed(double, monkeypatch):
    def program(rank):
        cuda = double.install(rank)
        # As in a program that imports torch only when a tensor arrives.
        monkeypatch.setattr(_arrays, "uses_torch", lambda: False)
        return reknit.join().world.all_reduce(torch.ones(2)).tolist(), cuda.allocations

    assert run(2, program) == [([2, 2], [])] * 2


def test_the_choice_of_a_device(double):
    def program():
        cuda = double.install(2)
        with pytest.raises(reknit.UsageError, match="state is on cuda:2 while it was given cuda:1"):
            os.environ["REKNIT_DEVICE"] = "cuda:1"
            _device.choose([torch.ones(1)])
        del os.environ["REKNIT_DEVICE"]
        chosen = [_device.choose([torch.ones(1)]), _device.choose([])]
        os.environ["REKNIT_OFFERED_GPU"] = "3"
        chosen.append(_device.choose([on_host(torch.ones(1))]))
        cuda.is_available, os.environ["REKNIT_DEVICE"] = lambda: False, "cuda:2"
        with pytest.raises(reknit.UsageError, match="torch sees no GPU"):
            _device.choose([])
        return chosen

    assert alone(program) == ["cuda:2", "cuda:2", "cuda:3"]


def test_batches_are_pinned_and_a_maps_results_are_brought_to_the_host(double):
    def program(rank):
        cuda, norm = double.install(rank), torch.nn.BatchNorm1d(1)
        job = reknit.join({"norm": norm})
        for step in job.steps(torch.arange(4.0), 4, 2, steps=1, pin_memory=True):
            assert list(map(id, step)) == list(map(id, cuda.pinned)) != []
            assert step.commit()
        downloads = cuda.downloads
        results = job.map(torch.arange(4.0)[:, None], lambda x: {"sums": [norm(x).detach().sum() + x.sum()]}, 2)
        assert norm.num_batches_tracked == 0 and job.device == torch.device("cpu")
        return [round(one["sums"][0].item()) for one in results], cuda.downloads - downloads

    results, downloads = zip(*run(2, program), strict=True)
    assert results == ([1, 5], [1, 5]) and sum(downloads) >= 2
