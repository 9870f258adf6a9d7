"""This process's place in a job, from joining it to the exit."""

import atexit
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, NoReturn, TypeVar

from reknit import _native
from reknit._errors import UsageError
from reknit._group.group import Group
from reknit._group.lane import Lane
from reknit._profiling import span
from reknit._replica import ALONE, Abreast, Replica
from reknit._round.places import Places, Site
from reknit._round.position import position

T = TypeVar("T")

#: The latest membership of a job that has a coordinator.
_joined: "Membership | None" = None
#: The error for a job of one that has not reached its checkpoint's loop, if the program ends now.
_missed_loop: str | None = None


def joined() -> "Membership | None":
    """This process's membership, while it is in a job that has a coordinator."""
    return _joined if _joined is not None and _joined.is_open() else None


def given_replica() -> Replica:
    """The replica that a supervisor has started this process in. It has no name yet if there is none."""
    return Replica(*_native.given_replica() or ALONE)


def _fail(error: str) -> NoReturn:
    print(error, file=sys.stderr, flush=True)
    sys.stdout.flush()
    os._exit(1)


@atexit.register
def _fail_if_loop_was_missed() -> None:
    if _missed_loop is not None and not hasattr(sys, "last_value"):
        _fail(f"error: {_missed_loop}")


class Checkpointing(NamedTuple):
    """The arguments of `reknit.join` on checkpoints. Those that are None come from the environment."""

    directory: str | None
    every: int | None
    keep: int | None
    keep_every: int | None


class Membership:
    """Making one joins the job. The methods pass their `state` on to the native module, which saves and loads it."""

    def __init__(
        self, device: str, checkpointing: Checkpointing, sample: list[tuple[str, Any]], warms_up: bool
    ) -> None:
        self._native = _native.Job(device, checkpointing, sample)
        #: Whether it prepares before it joins: it may, and has neither done so nor had a step.
        self.is_cold = warms_up and not self._native.alone
        self._places = Places()
        position.join(None if self._native.alone else self._places)
        #: If a loop has ended in a step without a commit: the error, and whether `break` or `return` has ended it.
        self._forgotten: tuple[str, bool] | None = None
        #: This worker and its counterparts: those of its rank in the other replicas.
        self.lane = Lane(self._native.gradient_group())
        #: All members, for calls that do not count as the program's.
        self.own_world = Group(self._native.own_world())
        self._data_lanes: dict[tuple[int, ...], Lane] = {}
        replica = given_replica()
        self.replica = replica._replace(name=replica.name or self._native.worker)
        self.job, self.worker, self.world = self._native.name, self._native.worker, Group(self._native.world(), True)

    def register(self) -> None:
        """Makes this the process's one membership, unless it is of a job of one."""
        global _joined
        if not self._native.alone:
            _joined = self
            atexit.register(self._at_exit)

    def is_open(self) -> bool:
        """False once the job has been finished or left, and in a forked child."""
        return self._native.is_open()

    @property
    def is_alone(self) -> bool:
        """Whether this is a job of one, without a coordinator."""
        return self._native.alone

    @property
    def is_main(self) -> bool:
        """Each group learns of a loss between two steps only by a call of its own."""
        return self.own_world.rank == 0 or (self.replica.rank == 0 and self.lane.group.rank == 0)

    def start_workers(self) -> int:
        """How many workers the job was to begin with."""
        return self._native.start_workers()

    def group(self, name: str, members: list[str] | None, labels: dict[str, str] | None) -> Group:
        return Group(self._native.group(name, members, labels), True)

    def data_lane(self, abreast: Abreast) -> Lane:
        """This worker, and all others that take different micro-batches for the same part of the model's work."""
        if abreast.width > 1 and abreast.ranks not in self._data_lanes:
            self._data_lanes[abreast.ranks] = Lane(self._native.data_group(set(abreast.ranks)))
        return self._data_lanes.get(abreast.ranks, self.lane)

    def site(self, caller: FrameType, verb: str, name: str | None, is_loop: bool = False) -> Site:
        """Where `caller` has called `verb`. For a map or a save inside a loop that does not matter."""
        is_inner = position.in_loop and not is_loop
        site = Site("", "") if is_inner else self._places.site(caller, verb, warns=name is None and is_loop)
        return site if name is None else site.named(name)

    def site_of_iteration(self, made: Site, caller: FrameType) -> Site:
        return made if made.is_named else self._places.iterated(made, caller)

    def rounds(self, settings: _native.Loop, site: Site) -> _native.Rounds:
        return self._native.rounds(settings, site)

    def map(
        self,
        settings: tuple[int, int, bool],
        reading: tuple[int, bool, dict[str, str]] | None,
        abreast: Abreast,
        site: Site,
        state: tuple[object, str],
        work: object,
    ) -> list[Any] | None:
        """`settings` are the samples or lanes, the batch and whether to show progress. `state` has its fingerprint.

        A stream has a `reading`: how many lanes to read at a time, whether it may know nothing of lanes, and what
        workers must agree on.
        """
        place = abreast.width, abreast.position, abreast.reports
        try:
            with span("map"):
                return self._native.map((*settings, place), reading, site, state, work)
        finally:
            self.note_missed_loop()

    def once(self, fn: Callable[[], T], on_all_ranks: bool) -> T | None:
        with span("once"):
            return self._native.once(fn, on_all_ranks)

    def save(self, state: object, site: Site) -> None:
        with span("save"):
            self._native.save(state, site.name)
        self.note_missed_loop()

    def shape_exchanges(self) -> int:
        return self._native.shape_exchanges()

    def counters(self) -> dict[str, int]:
        return self._native.counters()

    def drain(self) -> None:
        self._native.drain()

    def finish(self) -> None:
        self.check_no_step_forgotten(goes_on=False)
        self._native.finish()

    def leave(self) -> None:
        self._native.leave()

    def note_missed_loop(self) -> None:
        """Has a job of one fail at the exit unless it has reached its checkpoint's loop. It never calls `finish`."""
        global _missed_loop
        if self._native.alone:
            _missed_loop = self._native.missed_loop()

    def note_forgotten_step(self, error: str, broke_off: bool) -> None:
        """Keeps `error` for the job's next call, because a generator cannot raise while it is being closed."""
        self._forgotten = error, broke_off

    def check_no_step_forgotten(self, goes_on: bool = True) -> None:
        """Raises if a loop has ended in an uncommitted step. A lone member may go on if an exception ended it."""
        forgotten, self._forgotten = self._forgotten, None
        if forgotten is None:
            return
        error, broke_off = forgotten
        if broke_off or not goes_on or self.world.size > 1:
            raise UsageError(error)
        print("reknit: the last loop ended in the middle of a step, whose work is dropped", file=sys.stderr)

    def _at_exit(self) -> None:
        """Leaves at once if the program has failed. The native exit handler finishes the job if it has not."""
        if not self.is_open():
            return
        if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
            self.leave()
        elif self._forgotten is not None:
            self.leave()
            _fail(f"reknit.UsageError: {self._forgotten[0]}")
