"""Global random streams for a reader or a sampler that draws now and then, as if it had a process to itself."""

import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from reknit import _device


class _Twister(NamedTuple):
    """One of the global Mersenne Twisters."""

    seed: Callable[[int], object]
    #: Draws one word.
    draw: Callable[[], object]
    #: Gives its state as it was so many words ago: 0 or 1.
    save: Callable[[int], Any]
    load: Callable[[Any], object]


def _save_pythons(back: int) -> Any:
    version, (*words, position), gauss = random.getstate()
    return version, (*words, position - back), gauss


def _save_numpys(back: int) -> Any:
    state: Any = np.random.get_state()
    # NumPy loads a list four times as fast as an array.
    return state[0], state[1].tolist(), state[2] - back, *state[3:]


_TWISTERS = (
    _Twister(random.seed, lambda: random.getrandbits(32), _save_pythons, random.setstate),
    _Twister(
        lambda seed: np.random.seed(seed >> 32),
        lambda: np.random.randint(1 << 32, dtype="u4"),
        _save_numpys,
        np.random.set_state,
    ),
)


class OwnStreams:
    """They are in place within `with`, and are not put back, since whatever runs next is seeded.

    Saving a Twister is slow, and most readers never draw. So one is only seeded again, until its first word changes.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._first_words = [(one.seed(seed), one.draw())[1] for one in _TWISTERS]
        #: Python's, NumPy's and torch's on the host. Each is None until it has been drawn from.
        self._states: list[Any] = [None] * 3
        self._first_torchs: bytes | None = None

    def __enter__(self) -> None:
        for twister, state in zip(_TWISTERS, self._states, strict=False):
            if state is None:
                twister.seed(self._seed)
            else:
                twister.load(state)
        for generator in _device.generators()[:1]:
            if self._states[2] is None:
                generator.manual_seed(self._seed)
                self._first_torchs = self._first_torchs or generator.get_state().numpy().tobytes()
            else:
                generator.set_state(sys.modules["torch"].from_numpy(np.frombuffer(self._states[2], np.uint8).copy()))

    def __exit__(self, *_: object) -> None:
        for at, twister in enumerate(_TWISTERS):
            if self._states[at] is not None:
                self._states[at] = twister.save(0)
            elif twister.draw() != self._first_words[at]:
                self._states[at] = twister.save(1)
        for generator in _device.generators()[:1]:
            state = generator.get_state().numpy().tobytes()
            self._states[2] = None if state == self._first_torchs else state

    @property
    def has_drawn(self) -> bool:
        """Whether anything had, by the latest end of `with`."""
        return any(self._states)

    def save(self) -> list[Any]:
        """Their states as plain values. Call it within `with`."""
        self.__exit__()
        self.__enter__()
        return list(self._states)

    def load(self, states: list[Any] | None) -> None:
        """None starts them afresh. Call it within `with`."""
        self._states = [None] * 3 if states is None else states
        self.__enter__()
