"""Where the program is in its job, and names for its calls that are the same on every member, joiners included."""

from collections import Counter
from types import FrameType

from reknit._round.places import Places


class _Position:
    def __init__(self) -> None:
        #: The sites of the job's calls, once this process has joined one that can have other workers.
        self._places: Places | None = None
        #: The step that the program is in or after; None outside a loop.
        self._step: str | None = None
        #: How often each name has been given: in that step, and outside loops.
        self._in_step, self._outside = Counter[str](), Counter[str]()

    @property
    def in_loop(self) -> bool:
        return self._step is not None

    def join(self, places: Places | None) -> None:
        self._places = places

    def move(self, step: str | None) -> None:
        self._step = step
        self._in_step.clear()

    def name(self, kind: str, site: str) -> str:
        """Outside a loop the name comes from the call's site, since a joiner may have passed other loops."""
        counts, place = (self._outside, site) if self._step is None else (self._in_step, self._step)
        counts[f"{kind} at {place}"] += 1
        return f"{kind} #{counts[f'{kind} at {place}']} at {place}"

    def name_object(self, kind: str, caller: FrameType) -> str:
        """A name for the object that `caller` is making."""
        site = "the start" if self._places is None or self.in_loop else self._places.site(caller, kind).name
        return self.name(f"the {kind} of {caller.f_code.co_name}", site)


position = _Position()
