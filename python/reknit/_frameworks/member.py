"""One trainer's part in its job: who is the main member, what the members agree on, saving, and evaluating."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

import numpy as np

from reknit._errors import Error, UsageError, warn_caller
from reknit._frameworks.evaluation_data import EvaluationData
from reknit._frameworks.handover import Handover
from reknit._frameworks.joining import Options, join_for
from reknit._frameworks.meeting import Dropped, Purpose, all_evaluate, meet
from reknit._frameworks.pieces import whole_state_dict
from reknit._frameworks.values import pack, put_together, take_apart, unpack
from reknit._job import hold
from reknit._round.position import position
from reknit._state.sharded import ShardedState


class Member:
    def __init__(self, options: Options, folder: str | None, show_role: Callable[[bool], None]) -> None:
        """`show_role` tells the framework whether this worker is the main member."""
        self.options, self.joined, self._show_role = options, join_for(options, folder), show_role
        self.job = self.joined.job
        self.gpu = None if self.job.device.type == "cpu" else self.job.device
        self.handover = Handover(self.gpu)
        self.membership, self.state = self.job._membership, self.job._state
        self._entries: dict[str, Any] = {}
        #: Whether the program is where other members are not, as in a micro-batch. It then meets nobody.
        self.is_apart = False
        #: Whether the framework has saved a checkpoint since the job has.
        self.has_saved = False
        self._acts_as_main = False

    def __getstate__(self) -> None:
        raise UsageError("a trainer that has joined a job cannot be copied or pickled")

    @property
    def is_member(self) -> bool:
        return self.membership.own_world.is_member

    @property
    def is_main(self) -> bool:
        return self._acts_as_main or self.membership.is_main

    def show_role(self) -> None:
        self._show_role(self.is_main)

    @contextmanager
    def apart(self) -> Iterator[None]:
        was_apart, self.is_apart = self.is_apart, True
        try:
            yield
        finally:
            self.is_apart = was_apart

    @contextmanager
    def as_main(self) -> Iterator[None]:
        """Shows the framework the only process of a world of one."""
        before, self._acts_as_main = self._acts_as_main, True
        try:
            self.show_role()
            with self.apart():
                yield
        finally:
            self._acts_as_main = before
            self.show_role()

    def hold(self, entries: Mapping[str, Any]) -> None:
        """Makes these the job's state, with the handover."""
        is_same = entries.keys() == self._entries.keys() and all(self._entries[key] is entries[key] for key in entries)
        if not is_same or self.job._state is not self.state:
            self._entries = dict(entries)
            own = {"handover": self.handover, "job": {"founders": self.joined.founders()}}
            self.membership, self.state = hold(self.job, self._entries | own)

    # Meetings.

    def _meet(self, purpose: Purpose, note: bytes = b"") -> list[bytes | None] | None:
        if self.is_apart or self.membership.is_alone:
            return [note]
        notes = meet(self.membership, purpose, note)
        self.show_role()
        return notes

    def agree(self, flags: Sequence[bool]) -> list[bool]:
        """Whether any member has each flag."""
        notes = self._meet(Purpose.AGREE, bytes(flags)) or [bytes(flags)]
        return [any(column) for column in zip(*filter(None, notes), strict=True)]

    def hand_over(self, flags: Sequence[bool] = ()) -> list[bool]:
        """`agree`, which also brings the handover up to date. That must not change again before the next step."""
        if self.is_apart or (self.membership.is_alone and not (self.joined.is_durable and self.is_member)):
            return list(flags)
        while True:
            is_main = self.membership.is_main
            own = bytes([is_main, *flags]) + (self.handover.changes() if is_main else b"")
            if (notes := self._meet(Purpose.AGREE, own)) is None:
                return list(flags)
            first, size = notes[0] or b"", 1 + len(flags)
            # Otherwise the main member has been lost, and the next one has only just learnt of that.
            if first[0]:
                self.handover.take(first[size:])
                return [any(note[at] for note in notes if note) for at in range(1, size)]

    def wait(self) -> None:
        """A barrier."""
        self._meet(Purpose.WAIT)

    def ask(self, value: Any) -> list[Any]:
        """The `value` of each member that asks too, the main one's first."""
        if self.is_apart or self.membership.is_alone:
            return [value]
        notes = self._meet(Purpose.ASK, pack(value, "a value that is broadcast")) or []
        return [unpack(note, self.gpu) for note in notes if note is not None] or [value]

    def save(self, write: Callable[[list[Any]], object], optimizers: Sequence[Any] = ()) -> None:
        """Runs `write` on the main member, or on the next if that is lost first, with the optimizers' state dicts."""

        def attempt(states: list[Any]) -> bool:
            if None not in states:
                with self.as_main():
                    write(states)
            return None not in states

        if (notes := self._meet(Purpose.SAVE)) is None:
            return
        if self.is_apart or None in notes:
            if self.is_main:
                attempt([one.state_dict() for one in optimizers])
        elif not any(isinstance(one, ShardedState) for one in optimizers):
            self.job.once(lambda: attempt([one.state_dict() for one in optimizers]))
        else:
            self._save_pieces(attempt, optimizers)
        self.show_role()

    def _save_pieces(self, attempt: Callable[[list[Any]], bool], optimizers: Sequence[Any]) -> None:
        world, members = self.membership.own_world, None
        while members != (members := world.members):
            states = [whole_state_dict(one, world) for one in optimizers]
            if self.agree([bool(self.job.once(lambda: attempt(states)))]) == [True]:  # noqa: B023
                return
        warn_caller("a checkpoint is left out, because pieces of the sharded optimizer have been lost")

    # Evaluation.

    def map(
        self, data: EvaluationData, compute: Callable[[int, Any], Any], name: str, gpu: Any
    ) -> Iterator[Any] | None:
        """What `compute` gives for each batch, in order. Tensors that were on a GPU go to `gpu`, unless that is None.

        Outside training, a joiner gets the job's state here. One that comes after all of training gets None.
        """

        def send(numbered: tuple[int, Any]) -> list[Any]:
            outline, found = take_apart(compute(*numbered), "the result of an evaluation's batch")
            return [str(data.digest), np.frombuffer(outline, np.uint8), *found]

        def received(results: list[Any]) -> Iterator[Any]:
            results.reverse()
            while results:
                _, outline, *found = results.pop()
                yield put_together(outline.tobytes(), found, gpu)

        if self.is_apart or not (self.membership.is_alone or all_evaluate(self.membership, data.digest)):
            return (compute(*data[number]) for number in range(len(data)))
        self.hand_over()
        options: dict[str, Any] = data.loading | {"collate_fn": itemgetter(0), "name": name}
        with self.apart():
            results = self.job.map(data, send, **options)
        self.show_role()
        if results is None and position.in_loop:
            raise Dropped
        if results is None:
            # The job has made this one before any training, with the weights that this worker has too.
            with self.apart():
                return None if self.joined.has_missed_training else self.map(data, compute, name, gpu)
        if len({result[0] for result in results}) > 1:
            raise Error("the workers' evaluation loaders give different batches; do not shuffle them, or seed that")
        return received(results)
