"""A stream's samples on their way to another process, and their digests."""

import dataclasses
import warnings

import numpy as np
import pytest
import torch
from harness import alone, assert_same, run
from stream_job import flat, own_batches

import reknit
from reknit import _native
from reknit._data.streams.encoding import decode, encode


@dataclasses.dataclass
class Record:
    number: int


@pytest.mark.parametrize("num_workers", [0, 1])
def test_samples_that_cannot_be_sent_are_read_where_they_are_needed(num_workers):
    def program(_):
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            steps = own_batches(reknit.Stream(lambda *_: map(Record, range(40)), 1), num_workers=num_workers)
        return steps, [str(one.message) for one in said if "read it themselves" in str(one.message)]

    steps, said = zip(*run(2, program), strict=True)
    assert sorted(one.number for one in flat(*steps)) == list(range(40)) and len(flat(steps[1])) == 20
    assert len(said[0]) == 1 and "is a Record" in said[0][0] and not said[1]


def test_samples_keep_their_types_on_their_way_to_another_worker():
    base = torch.arange(12).reshape(3, 4)
    tensors = [base.T, base[1], torch.tensor(1.5).bfloat16(), torch.empty(0, 3), torch.tensor([True]), base.to_sparse()]
    tensors += [base[:1, 2], base[:0, 2], torch.from_numpy(np.array([], np.int64))]
    value = [{"a": (1, 2.0, None), 3: b"x"}, np.float32(2), np.array(["ab"]), 2**80, {"é"}, *tensors]
    assert_same(decode(encode(value, "it")), value)


def views():
    image = np.arange(600.0).reshape(10, 20, 3).transpose(2, 0, 1)
    arrays = [image, image[:, 1:, 2:], image[None], np.ones((2, 4, 4, 1)).transpose(0, 3, 1, 2)]
    return [*arrays, *map(torch.from_numpy, arrays), torch.ones(3).expand(2, 3), torch.arange(9).unfold(0, 3, 1)]


def strides(arrays):
    return [one.stride() if torch.is_tensor(one) else one.strides for one in arrays]


def test_samples_keep_their_strides_on_their_way_to_another_worker():
    assert_same(sent := decode(encode(views(), "it")), views())
    assert strides(sent) == strides(views())
    corner = np.arange(30000.0).reshape(100, 100, 3).transpose(2, 0, 1)[:, :4, :2][:, ::-1]
    assert_same(sent := decode(encode(corner, "it")), corner)
    assert sent.strides == (8, 48, 24)


def test_so_do_batches_from_a_loader_process():
    def program():
        stream = reknit.Stream(lambda *_: [0], 1)
        [batch] = own_batches(stream, collate_fn=lambda _: views(), num_workers=1)[0]
        assert_same(batch, views())
        return strides(batch)

    assert alone(program) == strides(views())


def test_digests_never_change_and_tell_samples_apart():
    plain = [None, 1, -(2**70), 1.0, "1", b"1", [1], [[1]], {"a": 1}, {"a": 2}, {1}, Record(1), Record(2)]
    arrays = [np.ones(2), np.ones((2, 1)), np.ones(4)[::2] * 2, torch.ones(2), torch.ones(2).bfloat16(), np.array([{}])]
    tree = {"children": []}
    tree["children"] += [{"parent": tree}, {"parent": tree}]
    plain.append(tree)
    digests = [_native.digest(0, one) for one in plain + arrays]
    assert len(set(digests)) == len(digests)
    assert _native.digest(0, {"a": 1, "b": 2}) == _native.digest(0, {"b": 2, "a": 1})
    assert _native.digest(0, plain + arrays) == 5701625357758159227
