"""How a framework's trainer joins its job, and where that keeps checkpoints. A process's trainers share one job."""

import atexit
import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from reknit import _native
from reknit._errors import UsageError, checked_count
from reknit._job import Job, join
from reknit._round.membership import given_replica, joined
from reknit._state.checkpoint import load_parts
from reknit._state.resharding import Target

#: Begins the name of a folder whose checkpoints serve only the `reknit run` that has written them.
_OF_ONE_RUN = "_reknit-"
_NEVER = 2**62


class Options(NamedTuple):
    """The arguments that both plug-ins take."""

    global_batch: int | None
    exact: bool
    shard_optimizer: bool
    checkpoint_dir: str | os.PathLike[str] | None

    def checked(self) -> "Options":
        if self.global_batch is not None and checked_count("global_batch", self.global_batch) == 0:
            raise UsageError("global_batch must be at least 1")
        return self


class Joined:
    def __init__(self, options: Options, folder: str | None) -> None:
        """`folder` is where the framework saves its own checkpoints, if it does."""
        if given_replica().size > 1:
            raise UsageError(
                "--replica-size cannot be used with Trainer or Lightning; each worker holds the whole model"
            )
        given, run = options.checkpoint_dir or os.environ.get("REKNIT_CHECKPOINT_DIR"), os.environ.get("REKNIT_RUN_ID")
        self._own = Path(folder, _OF_ONE_RUN + run) if folder is not None and run and not given else None
        self.is_durable = bool(given or self._own)
        #: Whether no training is under way, whether any has begun, and whether this worker has come too late for one.
        self.is_finished = self.has_trained = self.has_missed_training = False
        if self._own is None:
            self.job: Job = join(checkpoint_dir=given or None)
        else:
            self.job = join(checkpoint_dir=self._own, checkpoint_every=_NEVER, checkpoint_keep=1)
            atexit.register(self._remove_own_checkpoints)
        self._directory = os.fspath(given) if given else None
        self._founders: int | None = None

    def founders(self) -> int:
        """How many workers the job has begun with, in its first run."""
        if self._founders is None:
            self._founders, key = self.job._membership.start_workers(), "state['job']"
            if self._directory is not None and _native.can_resume(self._directory):
                saved = load_parts(self._directory, {key}, Target()).get(key, {})
                self._founders = saved.get("founders", self._founders)
        return self._founders

    def keeps_checkpoints_of(self, options: Options) -> bool:
        is_same = os.fspath(options.checkpoint_dir or self._directory or "") == self._directory
        return is_same and self.job._membership.is_open()

    def save(self) -> None:
        self.job.save()
        if self._own is not None and self.job.is_main:
            for earlier in self._own.parent.glob(f"{_OF_ONE_RUN}*"):
                if earlier != self._own:
                    shutil.rmtree(earlier, ignore_errors=True)

    def _remove_own_checkpoints(self) -> None:
        membership = self.job._membership
        is_member = membership.is_open() and membership.own_world.is_member
        if self._own is not None and self.is_finished and is_member and not hasattr(sys, "last_value"):
            shutil.rmtree(self._own, ignore_errors=True)


_shared: Joined | None = None


def join_for(options: Options, folder: str | None) -> Joined:
    global _shared
    if (membership := joined()) is None:
        # In a new job, a script's second trainer would resume from the checkpoint of its first.
        if _shared is None or not _shared.keeps_checkpoints_of(options):
            _shared = Joined(options, folder)
    elif _shared is None or _shared.job._membership is not membership:
        raise UsageError("Trainer and Lightning join the job themselves. Leave out reknit.join, and use their .job")
    return _shared
