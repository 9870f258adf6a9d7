"""`job.map` over streams, and with loader processes."""

import os
import time
from itertools import count

import pytest
from data_job import SAMPLES, Asking, Indexed, NeverAsking, Seeking, ids_of, open_lane
from harness import alone, assert_same, die, eventually, outcomes, run
from machines import first_time

import reknit

DATA = {
    "a function": lambda: reknit.Stream(open_lane, 7),
    "seeking": lambda: reknit.Stream(Seeking, 3),
    "torch's": Asking,
    "torch's that never asks": NeverAsking,
    "indexed": Indexed,
}


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("kind", DATA)
def test_each_batch_once_and_in_one_order_through_a_kill_and_a_join(kind, num_workers, cluster, tmp_path):
    calls = count()

    def work(batch):
        # The map takes several rounds.
        time.sleep(0.02)
        if next(calls) == 3 and first_time(tmp_path, "kill"):
            die()
        return batch

    def program(_):
        return reknit.join().map(DATA[kind](), work, 2, num_workers=num_workers)

    workers = cluster.founders(2, program, least=2)
    victim = eventually(lambda: next((one for one in workers if one.poll()), None))
    victim.killed(), workers.remove(victim)
    expected = alone(lambda: reknit.join().map(DATA[kind](), lambda batch: batch, 2))
    assert_same(outcomes([*workers, cluster.fork(2, program, 2, 2)]), [expected] * 2)
    assert sorted(number for batch in expected for number in batch["id"].tolist()) == list(range(SAMPLES))


@pytest.mark.parametrize("num_workers", [0, 1])
def test_results_come_lane_by_lane_and_each_lane_has_one_reader(num_workers):
    def open_own(lane, lanes, epoch):
        return ((number, os.environ["REKNIT_NAME"], os.getpid()) for number in ids_of(lane, lanes))

    def program(_):
        stream = reknit.Stream(open_own, 7)
        return reknit.join().map(
            stream, lambda batch: (batch, os.getpid()), 10, collate_fn=list, num_workers=num_workers
        )

    results = run(2, program)[0]
    assert [len(batch) for batch, _ in results] == [10, 10, 10, 1, 5, 10, 10, 4, 1, 10, 10, 10, 10, 2]
    samples = [one for batch, _ in results for one in batch]
    assert [number for number, _, _ in samples] == list(range(SAMPLES))
    assert len({name for _, name, _ in samples[:31]}) == 1 and len({name for _, name, _ in samples}) == 2
    assert all((batch[0][2] != pid) == bool(num_workers) for batch, pid in results)


def test_an_indexed_data_set_is_loaded_in_other_processes():
    class Pids:
        def __len__(self):
            return 40

        def __getitem__(self, _):
            return os.getpid()

    own, pids = alone(lambda: (os.getpid(), reknit.join().map(Pids(), lambda batch: batch.item(), num_workers=2)))
    assert len(set(pids)) == 2 and own not in pids


def test_a_reader_that_fails_everywhere_ends_the_map_with_its_lane_and_position():
    def broken(lane, lanes, epoch):
        yield from range(5)
        if lane == 1:
            raise OSError("gone")

    def program(_):
        with pytest.raises(reknit.Error, match=r"lane 1 of 3 in epoch 0 has failed at position 5: OSError: gone"):
            reknit.join().map(reknit.Stream(broken, 3), len, 2)

    run(3, program)
