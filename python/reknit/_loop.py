"""A loop of agreed steps."""

import sys
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING

from reknit import _native
from reknit._arrays import uses_torch
from reknit._errors import UsageError
from reknit._loader import Loader
from reknit._map import maps
from reknit._open_loop import OpenLoop, close_abandoned
from reknit._places import Site
from reknit._readback import Readback
from reknit._step import Step

if TYPE_CHECKING:
    from reknit._job import Job
    from reknit._trainer import Trainer

FORGOTTEN = (
    "a step was left without commit(); end every step with `if step.commit(): optimizer.step()`, "
    "and break only after that"
)


class Loop:
    """What `job.steps` returns. Each iteration over it is a new loop of the job, with a new shuffle."""

    def __init__(
        self,
        job: "Job",
        settings: _native.Loop,
        make_loader: Callable[[], Loader] | None,
        exact: bool,
        reduce_in_float32: bool,
        site: Site,
    ):
        self._job, self._settings, self._make_loader = job, settings, make_loader
        self._exact, self._reduce_in_float32 = exact, reduce_in_float32
        self._site = site
        self._total = settings.total()

    def __len__(self) -> int:
        """The number of steps, which a learning-rate schedule may need."""
        return self._total

    def __iter__(self) -> Iterator[Step]:
        site = self._site if self._site.is_named else self._job._places.iterated(self._site, sys._getframe(1))
        opened = OpenLoop()
        steps = self._run(opened, site)
        opened.steps = weakref.ref(steps)
        return _unless_closed(steps, opened)

    def _run(self, opened: OpenLoop, site: Site) -> Generator[Step, None, None]:
        job, state = self._job, self._job._state
        close_abandoned()
        job._check_no_step_forgotten()
        steps = job._native.steps(self._settings, site)
        maps.move("")
        loader: Loader | None = None
        trainer: Trainer | None = None
        step: Step | None = None
        guard = None
        try:
            if uses_torch():
                from reknit._optimizers import Guard

                guard = Guard(state, job._gradients, lambda: step)
            loader = None if self._make_loader is None else self._make_loader()
            fingerprint, commits = state.fingerprint(), 0
            while (native := steps.next(state, fingerprint)) is not None:
                share, attempt, readback = native.share(), None, Readback()
                if (model := state.model(afresh=False)) is not None:
                    if trainer is None:
                        from reknit import _trainer, _training

                        has_gpu = job._device != "cpu"
                        trainer = _trainer.Trainer(job._gradients, state, self._exact, self._reduce_in_float32, has_gpu)
                    run = None if loader is None else share.of(native.index)
                    attempt = _training.Attempt(trainer, model, native, run, readback)
                maps.move(f"step {native.index} of loop {steps.number()}")
                step = Step(native, share, loader, attempt, readback)
                opened.note_caller()
                yield step
                forgotten = step._is_forgotten()
                step._abandon()
                if forgotten:
                    raise UsageError(FORGOTTEN)
                state.gradients.verify_prediction()
                # An optimizer has its state only after its first step.
                if (commits := commits + 1) == 1:
                    state.check()
        finally:
            maps.move(None)
            if guard is not None:
                guard.close()
            if job._native.is_open():
                if step is not None:
                    # A break before any work loses none.
                    if step._is_forgotten() and step._begun:
                        job._forgot_a_step, job._broke_off = True, opened.ends_by_break()
                    step._abandon()
                    steps.rescue(state, not step._has_committed, opened.ends_by_break())
                job._note_search()
                for part in (steps, loader, trainer):
                    if part is not None:
                        part.close()


def _unless_closed(steps: Iterator[Step], opened: OpenLoop) -> Iterator[Step]:
    yield from steps
    if opened.was_closed:
        raise UsageError("step loops do not nest, and another loop or reknit.join has ended this one")
