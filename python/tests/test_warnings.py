"""Where the result is not that of one process, one warning names the tensor and the cure."""

import warnings
from contextlib import contextmanager

import pytest
import torch
from harness import alone, run
from torch import nn

import reknit

X = torch.sin(torch.arange(48.0)).view(12, 4)


@contextmanager
def recorded():
    """Gives the texts of the warnings, once the block has ended. Each must point at this file."""
    texts = []
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        yield texts
    assert [warning.filename for warning in said] == [__file__] * len(said), list(map(str, said))
    texts += [str(warning.message) for warning in said]


def train(model, micro_batch=2, backward=True):
    with recorded() as texts:
        job = reknit.join({"model": model})
        for _ in range(2):
            for step in job.steps(X, 6, micro_batch, epochs=1, shuffle=False):
                for x in step:
                    loss = model(x).square().mean()
                    if backward:
                        loss.backward()
                assert step.commit()
                model.zero_grad()
    return texts


class Counter(nn.Linear):
    def __init__(self, how):
        super().__init__(4, 4)
        self.how = how
        self.register_buffer("count", torch.zeros(()), persistent=how != "replaced")

    def forward(self, x):
        if self.how == "replaced":
            self.count = self.count + len(x)
        elif self.how == "data":
            self.count.data += len(x)
        elif self.how == "in place" or torch.equal(x, X[4:6]):
            self.count += len(x)
        return super().forward(x)


@pytest.mark.parametrize("how", ["in place", "replaced", "data", "only in a later micro-batch"])
def test_a_counter_in_a_buffer(how, start_device):
    def program(rank):
        start_device(rank)
        return train(nn.Sequential(Counter(how), nn.BatchNorm1d(4)))

    for (text,) in run(4, program):
        assert text.startswith("model.0.count changed") and "step.add" in text


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", None, persistent=False)
        self.register_buffer("ones", torch.ones(1).expand(4), persistent=False)

    def forward(self, x):
        self.table = torch.arange(4.0) if self.table is None else self.table
        return x * self.table * self.ones


def test_ordinary_training_is_quiet(start_device):
    def program(rank):
        start_device(rank)
        spectral = [nn.utils.spectral_norm(nn.Linear(4, 4)), nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))]
        return train(nn.Sequential(*spectral, nn.BatchNorm1d(4), Cached(), nn.SyncBatchNorm(4).eval()))

    assert run(4, program) == [[]] * 4


def test_a_counter_is_right_with_one_micro_batch_in_a_step():
    model = Counter("in place")
    assert alone(lambda: (train(model, micro_batch=6), model.count.item())) == ([], 24)


@pytest.mark.parametrize(("momentum", "backward"), [(None, False), (None, True), (0.1, False)])
def test_a_pass_for_batch_norms_statistics_in_steps(momentum, backward, start_device):
    def program(rank):
        start_device(rank)
        return train(nn.BatchNorm1d(4, momentum=momentum), backward=backward)

    for (text,) in run(2, program):
        assert "model.running_mean" in text and "update_bn" in text


@pytest.mark.parametrize(("layer", "name"), [("norm", "model.running_mean"), ("counter", "model.count")])
def test_a_buffer_that_changes_in_a_map(layer, name, start_device):
    def program():
        start_device(0)
        model = nn.BatchNorm1d(4, momentum=None) if layer == "norm" else Counter("only in a later micro-batch")
        job = reknit.join({"model": model})
        with recorded() as texts:
            for _ in range(2):
                job.map(X, lambda x: model(x).sum(), batch=2)
        return texts

    (text,) = alone(program)
    assert name in text and "job.map" in text and "update_bn" in text


def test_a_parameter_that_changes_in_a_map(start_device):
    def program():
        start_device(0)
        table = nn.Embedding.from_pretrained(torch.arange(4.0)[:, None], max_norm=1.5)
        with recorded() as texts:
            reknit.join({"table": table}).map(4, lambda samples: table(torch.tensor(samples)))
        return texts

    (text,) = alone(program)
    assert "parameter table.weight was written in job.map" in text


def test_a_map_in_eval_mode_is_quiet(start_device):
    def program():
        start_device(0)
        model = nn.Sequential(nn.BatchNorm1d(4), Cached()).eval()
        with recorded() as texts:
            reknit.join({"model": model}).map(X, lambda x: model(x).sum(), batch=2)
        return texts

    assert alone(program) == []


def test_sync_batch_norm():
    model = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    for (text,) in run(2, lambda _: train(model)):
        assert "SyncBatchNorm model.1 normalises over one micro-batch" in text and "GroupNorm" in text


def test_collectives_on_a_tensor_that_needs_a_gradient():
    verbs = ["all_gather", "all_reduce", "reduce", "reduce_scatter", "gather", "all_to_all", "broadcast", "scatter"]

    def program(rank):
        world, x = reknit.join().world, torch.ones(2, requires_grad=True) * 2
        with recorded() as quiet:
            world.all_gather(x.detach())
            with torch.no_grad():
                world.all_gather(x)
        with recorded() as texts:
            for verb in verbs * 2:
                getattr(world, verb)({"inner": [None, x]} if verb == "gather" else x)
            world.recv(0) if rank else world.send(x, 1)
        assert not quiet and all("cut from the graph" in text and "detach()" in text for text in texts)
        return [text.split("(")[0] for text in texts]

    assert run(2, program) == [[*verbs, "send"], verbs[:-2]]
