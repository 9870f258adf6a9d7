"""A worker's handle on its job."""

import atexit
import operator
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

import numpy as np

from reknit import _device, _map, _native
from reknit._arrays import uses_torch
from reknit._errors import StepAborted, UsageError
from reknit._group import Group
from reknit._loader import AheadLoader, Batches, Loader
from reknit._loop import FORGOTTEN, Loop
from reknit._open_loop import close_abandoned
from reknit._places import Places, Site
from reknit._state import State

T = TypeVar("T")

_joined: "Job | None" = None
#: The error for a job of one, if the program ends now.
_astray: str | None = None


def _fail(error: str) -> NoReturn:
    print(error, file=sys.stderr, flush=True)
    sys.stdout.flush()
    os._exit(1)


@atexit.register
def _fail_if_astray() -> None:
    if _astray is not None and not hasattr(sys, "last_value"):
        _fail(f"error: {_astray}")


def join(
    state: Mapping[str, Any] | None = None,
    *,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    on_restore: Callable[[], object] | None = None,
) -> "Job":
    """Joins the job that `reknit run` or `reknit worker` has started this process for, or else makes a job of one.

    `state` is everything that a worker needs in order to take the next step: objects with `state_dict` and
    `load_state_dict`, tensors and arrays, and dicts and lists of plain values. The founders take rank 0's at the first
    step, and a worker that joins later takes the others'. Every gradient in it is reduced at each commit.

    With `checkpoint_dir` the state is saved every `checkpoint_every` steps (100 by default), at the end of each loop,
    and when the last worker drains. A job that has no state resumes from there, with any number of workers.
    `on_restore` then runs on every member, and may change what the checkpoint has set, such as the rate.

    The job is complete when a member exits with status 0.
    """
    global _joined
    if _joined is not None and _joined._native.is_open():
        raise UsageError("this process has joined its job already; keep the Job that the first reknit.join returned")
    close_abandoned()
    every = None if checkpoint_every is None else _count("checkpoint_every", checkpoint_every)
    if on_restore is not None and not callable(on_restore):
        raise UsageError(f"on_restore must be a function without arguments, not {type(on_restore).__name__}")
    job = Job(State(state, on_restore), None if checkpoint_dir is None else os.fspath(checkpoint_dir), every)
    if not job._native.alone:
        _joined = job
        atexit.register(job._at_exit)
    return job


def _count(name: str, value: Any) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        count = -1
    if not 0 <= count < 2**64:
        raise UsageError(f"{name} must be a whole number of 0 or more, not {value!r}")
    return count


def _length(verb: str, data: Any) -> int:
    kinds = {kind.__name__ for kind in type(data).__mro__ if kind.__module__.startswith("torch.")}
    if "DataLoader" in kinds:
        raise UsageError(f"{verb}() takes the data set itself and not a DataLoader; it makes the batches")
    if "IterableDataset" in kinds or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise UsageError(
            f"{verb}() needs a length, or a data set with __len__ and __getitem__, not {type(data).__name__}"
        )
    return len(data)


class Job:
    """This process's part in a job. Get it from `reknit.join`."""

    #: The job's name.
    name: str
    #: This worker's name.
    worker: str
    #: The group of all members.
    world: Group

    def __init__(self, state: State, checkpoint_dir: str | None, checkpoint_every: int | None) -> None:
        self._state = state
        model = state.model()
        self._device = _device.choose([] if model is None else model.parameters)
        sample = state.sample() if os.environ.get("REKNIT_COORDINATOR") else []
        self._native = _native.Job(self._device, checkpoint_dir, checkpoint_every, sample)
        self._places = Places()
        _map.maps.places = None if self._native.alone else self._places
        _device.start(self._device)
        self._gradients = self._native.gradient_group()
        #: Whether a loop has ended in a step without a commit, and whether `break` or `return` has ended it.
        self._forgot_a_step = self._broke_off = False
        self.name, self.worker, self.world = self._native.name, self._native.worker, Group(self._native.world())

    def __repr__(self) -> str:
        return f"<reknit.Job {self.name!r}, worker {self.worker!r}>"

    @property
    def device(self) -> Any:
        """This worker's device: a `torch.device`, or its name in a program that has not imported torch."""
        return _device.named(self._device)

    @property
    def shape_exchanges(self) -> int:
        """How many of the program's all-gathers have had to exchange shapes."""
        return self._native.shape_exchanges()

    def group(self, name: str, members: Iterable[str] | None = None, where: Mapping[str, Any] | None = None) -> Group:
        """The members with these names, or with all of these labels. It involves no other worker."""
        names = None if members is None else list(members)
        if isinstance(members, str) or not all(isinstance(member, str) for member in names or []):
            raise UsageError(f'members must be a list of worker names, such as ["w0", "w2"], not {members!r}')
        if members is not None and where is not None:
            raise UsageError("a group is chosen by members= or by where=, not both")
        labels = None if where is None else {str(label): str(value) for label, value in where.items()}
        return Group(self._native.group(name, names, labels))

    def steps(
        self,
        dataset: Any = None,
        global_batch: int | None = None,
        micro_batch: int | None = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        seed: int = 0,
        exact: bool = False,
        reduce_in_float32: bool = True,
        shuffle: bool = True,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        pin_memory: bool = False,
        prefetch_factor: int | None = None,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        timeout: float = 0,
        persistent_workers: bool = False,
        name: str | None = None,
    ) -> Loop:
        """A loop of agreed steps, for `epochs` or for `steps`. Workers join, leave and pause where a step begins.

        `dataset` is a map-style data set, or a length; then a micro-batch is a list of indices. Without one, the steps
        have no data. Each step takes `global_batch` samples, which the workers share out in micro-batches of at most
        `micro_batch` (32 by default). With `exact=True` the result is the same, bit for bit, with any workers.
        With `reduce_in_float32=False`, half-precision gradients travel and are summed over the members as they are.

        The options from `shuffle` on are a DataLoader's. Loader processes always last as long as the loop.

        A joiner or a resumed job knows the loop by where it is called from, or else by `name`.
        """
        numbers = {"global_batch": global_batch, "micro_batch": micro_batch, "epochs": epochs, "steps": steps}
        is_length = isinstance(dataset, int | np.integer)
        numbers["samples"] = dataset if dataset is None or is_length else _length("steps", dataset)
        numbers |= {"seed": seed, "exact": bool(exact), "shuffle": bool(shuffle), "drop_last": bool(drop_last)}
        if dataset is None and (steps is None or global_batch or micro_batch or epochs):
            raise UsageError("steps() needs a data set or its length; or steps=N alone, for a loop without data")
        if exact and not reduce_in_float32:
            raise UsageError("exact=True needs sums in float32; leave out reduce_in_float32=False")
        required = {"number of threads": str(sys.modules["torch"].get_num_threads())} if exact and uses_torch() else {}
        required |= {} if reduce_in_float32 else {"reduce_in_float32": "False"}
        settings = _native.Loop({key: _count(key, n) for key, n in numbers.items() if n is not None}, required)
        options = {
            "num_workers": _count("num_workers", num_workers),
            "prefetch_factor": prefetch_factor,
            "worker_init_fn": worker_init_fn,
            "multiprocessing_context": multiprocessing_context,
            "timeout": timeout,
        }

        def make_loader() -> Loader:
            if is_length:
                return Loader(None, False)
            batches = Batches(dataset, collate_fn)
            return AheadLoader(batches, pin_memory, dict(options)) if num_workers else Loader(batches, pin_memory)

        make, site = None if dataset is None else make_loader, self._site("steps", name)
        return Loop(self, settings, make, exact, bool(reduce_in_float32), site)

    def map(
        self,
        dataset: Any,
        fn: Callable[[Any], Any],
        batch: int = 1,
        *,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        seed: int = 0,
        progress: bool = True,
        name: str | None = None,
    ) -> list[Any] | None:
        """Runs `fn` on each batch, and gives every member the list of its results in order: each once, whoever dies.

        `dataset` is a map-style data set, whose batches are collated as a DataLoader's are, or a length; then a batch
        is a list of indices. `fn` may return whatever `all_gather` takes. Faster workers take more batches.

        Outside a step loop this is one of the job's loops: joiners get the state and help, and one that comes after it
        gets None. Between a loop's steps it runs on the members, and one that is dropped meanwhile gets None.
        `name` is as for `steps`.
        """
        self._check_no_step_forgotten()
        if not callable(fn):
            raise UsageError(f"map() takes a data set and then a function, not {type(fn).__name__}")
        samples = dataset if isinstance(dataset, int | np.integer) else _length("map", dataset)
        settings = _count("samples", samples), _count("batch", batch), bool(progress)
        site = self._site("map", name)
        perform = partial(self._native.map, settings, site, (self._state, self._state.fingerprint()))
        try:
            return _map.run(perform, site, self.world, self._state, dataset, fn, collate_fn, _count("seed", seed))
        finally:
            self._note_search()

    def once(self, fn: Callable[[], T]) -> T | None:
        """Runs `fn` on one member, and on the next if that one dies or raises first. All members must call this.

        They return when it has run. The one that ran it gets its value, and the others None. A worker that dies just
        after `fn` has returned leaves it to be run again. There is no deadline, so two never run it at once.
        """
        self._check_no_step_forgotten()
        value, error, failed = None, None, set[str]()
        with suppress(StepAborted):
            while self.world._native.bind("once") is not None:
                runner = next((member for member in self.world.members if member not in failed), None)
                if runner is None:
                    break
                self._native.attend(runner)
                try:
                    if runner == self.worker:
                        try:
                            value = fn()
                        except Exception as raised:
                            error = raised
                    reports = self.world.all_gather(np.array(error is None), name="once")
                finally:
                    self._native.attend(None)
                if reports is None or (runner in reports.members and reports[reports.members.index(runner)]):
                    break
                failed.add(runner)
        if error is not None:
            raise error
        return value

    def save(self) -> None:
        """Writes a checkpoint now, and returns when it is on disk. All members must call this.

        In a loop, call it last in a step: the job resumes at the next one. Between loops, a resumed job runs the code
        since the last loop again. If it cannot be written, all members get a `reknit.Error`, and can go on.
        """
        self._check_no_step_forgotten()
        with self._state.gradients.predicting(self._state.model(afresh=False) if _map.maps.in_loop else None):
            self._native.save(self._state, self._site("save", None).name)
        self._note_search()

    def drain(self) -> None:
        """Leaves at the next commit with no abort, and then exits with status 0. SIGTERM does the same."""
        self._native.drain()

    def finish(self) -> None:
        """Says now that the program has ended well. Only a process that ends through `os._exit` needs to."""
        self._check_no_step_forgotten(goes_on=False)
        self._native.finish()

    def _site(self, verb: str, name: str | None) -> Site:
        """Where the program has called `verb`, which is this method's caller. Inside a loop that does not matter."""
        site = (
            Site("", "")
            if _map.maps.in_loop and verb != "steps"
            else self._places.site(sys._getframe(2), verb, warns=name is None and verb == "steps")
        )
        return site if name is None else site.named(name)

    def _note_search(self) -> None:
        """Nothing finishes a job of one, so it is checked at the exit that it has come to its checkpoint's loop."""
        global _astray
        if self._native.alone:
            _astray = self._native.astray()

    def _check_no_step_forgotten(self, goes_on: bool = True) -> None:
        """A program that has caught an exception from a loop may go on, if no other member is left in that loop."""
        forgot, self._forgot_a_step = self._forgot_a_step, False
        if forgot and (self._broke_off or not goes_on or self.world.size > 1):
            raise UsageError(FORGOTTEN)
        if forgot:
            print("reknit: the last loop ended in the middle of a step, whose work is dropped", file=sys.stderr)

    def _at_exit(self) -> None:
        """The others need not wait for this process to be torn down if it has failed. A good end is seen natively."""
        if not self._native.is_open():
            return
        if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
            self._native.leave()
        elif self._forgot_a_step:
            self._native.leave()
            _fail(f"reknit.UsageError: {FORGOTTEN}")
