"""The round on the host in which members tell each other what they have in an attempt."""

import math
import struct
from contextlib import suppress
from typing import NamedTuple

from reknit import _native
from reknit._errors import Error, MismatchError, StepAborted, UsageError

_HEAD = struct.Struct("<II?ddI")


class Note(NamedTuple):
    """One member's part of the summary."""

    trainable_digest: int
    strides_digest: int
    #: Whether it has gradients or buffers that the planned calls have not carried.
    has_extras: bool
    #: The norm of the gradients that came after its micro-batches; NaN if it had no micro-batch.
    late_norm: float
    #: The sum of its micro-batches' weights.
    weight: float
    #: A byte for each trainable parameter: 1 if it has had a gradient.
    used: bytes
    #: A byte for each planned buffer: 1 if it has changed.
    buffers: bytes

    def encode(self) -> bytes:
        return _HEAD.pack(*self[:5], len(self.used)) + self.used + self.buffers

    @staticmethod
    def decode(data: bytes) -> "Note":
        *head, used = _HEAD.unpack_from(data)
        return Note._make((*head, data[_HEAD.size : _HEAD.size + used], data[_HEAD.size + used :]))


def _either(flags: list[bytes]) -> bytes:
    union = 0
    for one in flags:
        union |= int.from_bytes(one, "little")
    return union.to_bytes(len(flags[0]), "little")


def _disagreement(named: list[tuple[str, Note]], own: Note) -> Error | None:
    if odd := [name for name, note in named if note.trainable_digest != own.trainable_digest]:
        return MismatchError(
            f"{', '.join(odd)} set requires_grad on other parameters than this worker, or changed their dtype or shape"
        )
    norms = [(name, note.late_norm) for name, note in named if math.isfinite(note.late_norm)]
    if odd := [name for name, norm in norms if not math.isclose(norm, norms[0][1], rel_tol=1e-3)]:
        return UsageError(
            f"after their micro-batch loops, {', '.join(odd)} made other gradients than {norms[0][0]}. Call "
            "backward() inside `for batch in step:`, before the next batch is taken: not on list(step)"
        )
    return None


class Summary:
    """All members' notes together. It is the same on each of them, and so are the errors that it raises."""

    def __init__(self, group: _native.Group, own: Note) -> None:
        named = [(name, Note.decode(data)) for name, data in group.share(own.encode())]
        notes, error = [note for _, note in named], _disagreement(named, own)
        self.strides_differ = any(note.strides_digest != own.strides_digest for note in notes)
        if error is not None or self.strides_differ:
            # The first member to act on this aborts the attempt, which must not keep the others from reading the notes.
            with suppress(StepAborted):
                group.share(b"\0")
        if error is not None:
            raise error
        self.has_extras = any(note.has_extras for note in notes)
        self.weight = sum(note.weight for note in notes)
        self.used, self.buffers = _either([note.used for note in notes]), _either([note.buffers for note in notes])
