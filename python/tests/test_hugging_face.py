"""What is particular to Hugging Face's streams. Its library is imported in forks, since it starts threads."""

import importlib
import random
import time

import pytest
from harness import Cluster, alone, eventually
from torch.utils.data import IterableDataset

import reknit


def numbers():
    return importlib.import_module("datasets").Dataset.from_dict({"id": range(64)}).to_iterable_dataset(num_shards=8)


def trained(data, **options):
    seen = []
    for step in reknit.join().steps(data, 12, 3, epochs=1, **options):
        own = [number for batch in step for number in batch["id"].tolist()]
        seen += own * step.commit()
    return seen


class Wrapper(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


def test_take_and_skip_choose_what_they_do_in_one_process():
    def program():
        held_out = reknit.join().map(numbers().take(10), lambda batch: batch["id"].tolist(), 16)
        with pytest.warns(UserWarning, match="choose other samples"):
            trained(reknit.Stream(numbers().skip(10), lanes=2))
        return held_out, trained(numbers().skip(10)), trained(Wrapper(numbers().skip(10)))

    assert alone(program) == ([list(range(10))], list(range(10, 64)), list(range(10, 64)))


@pytest.mark.parametrize("wrap", [lambda data: data, Wrapper])
def test_workers_whose_shuffles_have_no_seed_do_not_train_together(wrap):
    def program():
        data = numbers()
        with Cluster() as cluster:
            workers = cluster.founders(2, lambda _: trained(wrap(data.shuffle(buffer_size=4))))
            eventually(lambda: all(one.poll() for one in workers))
            return [one.outcome(one.status) for one in sorted(workers, key=lambda one: one.status)]

    seen, refusal = alone(program)
    assert sorted(seen) == list(range(64)) and "shuffle and interleave_datasets a seed" in refusal


def test_a_data_set_that_is_split_by_node_is_refused():
    def program():
        data = importlib.import_module("datasets.distributed").split_dataset_by_node(numbers(), 0, 2)
        for source in data, Wrapper(data):
            with pytest.raises(reknit.UsageError, match="Leave out split_dataset_by_node"):
                trained(source)

    alone(program)


def test_random_numbers_in_its_threads_get_a_warning(capfd):
    def noisy(data):
        return data.map(lambda _: {"noise": random.random()})

    alone(lambda: trained(noisy(numbers().shuffle(seed=0))))
    assert "in threads" not in capfd.readouterr().err
    alone(lambda: trained(noisy(numbers()).shuffle(seed=0)))
    assert capfd.readouterr().err.count("in threads") == 1


def test_the_lanes_of_parquet_files_do_not_each_pause_at_their_end(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1"), monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))

    def program():
        datasets, files, pauses = (
            importlib.import_module("datasets"),
            [str(tmp_path / f"{n}.parquet") for n in range(4)],
            [],
        )
        for number, file in enumerate(files):
            datasets.Dataset.from_dict({"id": range(number * 9, number * 9 + 9)}).to_parquet(file)
        time.sleep = pauses.append
        data = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True).shuffle(seed=0)
        return sorted(trained(data)), list(pauses), len(list(data)), pauses

    assert alone(program) == (list(range(36)), [], 36, [5])
