"""The exchange on the host in which members tell each other what they have in an attempt."""

import math
import struct
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from reknit._errors import MismatchError, StepAborted, UsageError
from reknit._group.lane import Lane
from reknit._round.totals import add_up

_HEAD = struct.Struct("<II???ddQQQIQq7Q")
_NUMBERS = 13
_OTHER_PARAMETERS = "it trains other parameters than the job, or they have another dtype or shape"
_IN_THE_LOOP = "Call backward() inside `for batch in step:`, before the next batch is taken: not on list(step)"


class Note(NamedTuple):
    """One member's part of the summary."""

    trainable_digest: int
    strides_digest: int
    #: Whether it has gradients, or changes of buffers, that the planned calls have not carried.
    has_gradients: bool
    has_buffers: bool
    #: Whether its gradients look as if each had come a micro-batch too late.
    gradients_are_late: bool
    #: The norm of the gradients that came after its micro-batches; NaN if it had no micro-batch.
    late_norm: float
    #: The sum of its micro-batches' weights; the numbers of the first, the first with weight and the last; its position
    #: in a pass; and how many micro-batches it has had.
    weight: float
    first_batch: int
    first_weighted: int
    last_batch: int
    position: int
    batches: int
    #: The position of a parameter that they have changed, or -1.
    written: int
    #: A byte for each trainable parameter: 1 if it has had a gradient in a micro-batch with weight, and in any.
    used: bytes
    present: bytes
    #: A byte for each planned buffer: 1 if it has changed.
    buffers: bytes
    #: A byte for each of the model's buffers: 1 if its micro-batches have changed it in a way that may need a warning.
    changed: bytes
    #: The model's `flags` at the commit, and a byte for each that is 1 if its micro-batches have switched it.
    flags: bytes
    switched: bytes
    #: What it has given to `step.add`.
    terms: bytes

    def encode(self) -> bytes:
        parts = self[_NUMBERS:]
        return b"".join([_HEAD.pack(*self[:_NUMBERS], *map(len, parts)), *parts])  # type: ignore[arg-type, list-item]

    @staticmethod
    def decode(data: bytes) -> "Note":
        head = _HEAD.unpack_from(data)
        bounds = pairwise(accumulate(head[_NUMBERS:], initial=_HEAD.size))
        return Note._make((*head[:_NUMBERS], *(data[start:end] for start, end in bounds)))


def _either(flags: list[bytes]) -> bytes:
    union = 0
    for one in flags:
        union |= int.from_bytes(one, "little")
    return union.to_bytes(max(map(len, flags)), "little")


def _check(named: list[tuple[str, Note]], own: Note, parameter_names: Sequence[str]) -> None:
    if odd := [name for name, note in named if note.trainable_digest != own.trainable_digest]:
        raise MismatchError(
            f"{', '.join(odd)} set requires_grad on other parameters than this worker, or changed their dtype or shape"
        )
    if written := [note.written for _, note in named if note.written >= 0]:
        raise UsageError(
            f"the parameter {parameter_names[min(written)]} was written in a micro-batch, which only the worker with "
            "that micro-batch sees. Change parameters after the commit, on every member: for Embedding(max_norm=), "
            "leave that option out and call weight.renorm_(2, 0, max_norm) under no_grad after optimizer.step()"
        )
    # Only the workers at one position have gradients for the same shards.
    for position in sorted({note.position for _, note in named}):
        _check_late_gradients([(name, note) for name, note in named if note.position == position])


def _check_late_gradients(named: list[tuple[str, Note]]) -> None:
    norms = [(name, note.late_norm) for name, note in named if math.isfinite(note.late_norm)]
    if odd := [name for name, norm in norms if not math.isclose(norm, norms[0][1], rel_tol=1e-3)]:
        raise UsageError(
            f"after their micro-batch loops, {', '.join(odd)} made other gradients than {norms[0][0]}. {_IN_THE_LOOP}"
        )
    busy = [(name, note) for name, note in named if note.batches]
    if len(busy) == 1 and busy[0][1].gradients_are_late:
        raise UsageError(
            f"after its micro-batch loop, {busy[0][0]} made other gradients than a regulariser's, since its first "
            f"micro-batch had none. {_IN_THE_LOOP}. Give a micro-batch that you skip step.weight(0)"
        )


class Summary:
    """All members' notes together. It is the same on each of them, and so are the errors that it raises."""

    def __init__(self, lane: Lane, own: Note, parameter_names: Sequence[str]) -> None:
        named = [(name, Note.decode(data)) for name, data in lane.share(own.encode())]
        notes = [note for _, note in named]
        try:
            _check(named, own, parameter_names)
            self.totals: dict[str, Any] = add_up(note.terms for note in notes)
        except (MismatchError, UsageError) as error:
            _let_all_read(lane)
            if lane.blames_newcomers([note.trainable_digest for note in notes], _OTHER_PARAMETERS):
                raise StepAborted("a member that had just joined was refused") from error
            raise
        self.strides_differ = any(note.strides_digest != own.strides_digest for note in notes)
        if self.strides_differ:
            _let_all_read(lane)
        self.weight, self.batches = sum(note.weight for note in notes), sum(note.batches for note in notes)
        # A step without weight gives zeros, as the mean loss of a batch that is all padding does.
        self.used = _either([note.used if self.weight else note.present for note in notes])
        self.changed = _either([note.changed for note in notes])
        busy = sorted((note for note in notes if note.batches), key=lambda note: note.last_batch)
        #: The note of the member whose buffers the step adopts: the one with the first micro-batch that has weight.
        self.source = min((note for note in busy if note.weight), key=lambda note: note.first_weighted, default=None)
        #: The flags as the step's last micro-batch has left them.
        self.flags = busy[-1].flags if busy else own.flags
        self.switched = _either([note.switched for note in notes])
        has_buffers = self.source is not None and self.source.has_buffers
        self.has_extras = has_buffers or any(note.has_gradients for note in notes)


def _let_all_read(lane: Lane) -> None:
    """Waits until all members have read the notes, since the first to act on them aborts the attempt."""
    with suppress(StepAborted):
        lane.share(b"\0")
