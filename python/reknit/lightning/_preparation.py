"""`prepare_data`, which runs on one worker of each machine while its others wait."""

import fcntl
import os
import tempfile
import zlib
from collections.abc import Callable
from functools import cache, partial
from itertools import count
from typing import Any

from reknit._frameworks.member import Member
from reknit.lightning._package import call_module, find

_call_data_module = find("trainer.call._call_lightning_datamodule_hook")
_is_overridden = find("utilities.model_helpers.is_overridden")
_calls = count()


@cache
def _lock_file() -> int:
    """An empty file for all of a user's jobs. It stays open, since closing it would release this process's locks."""
    path = os.path.join(tempfile.gettempdir(), f"reknit-{os.geteuid()}.lock")
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def _once_on_machine(prepare: Callable[[], object], job: str) -> None:
    """Workers take turns by one byte of the file. Those that are past this call share the next one while they live."""
    file, name = _lock_file(), f"{os.environ.get('REKNIT_COORDINATOR')} {job} {next(_calls)}"
    turn = 2 * zlib.crc32(name.encode())
    fcntl.lockf(file, fcntl.LOCK_EX, 1, turn)
    try:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, turn + 1)
        except (BlockingIOError, PermissionError):
            pass
        else:
            prepare()
        fcntl.lockf(file, fcntl.LOCK_SH, 1, turn + 1)
    finally:
        fcntl.lockf(file, fcntl.LOCK_UN, 1, turn)


def prepare_data(trainer: Any, member: Member) -> None:
    for owner, call in ((trainer.datamodule, _call_data_module), (trainer.lightning_module, call_module)):
        if owner is None or not _is_overridden("prepare_data", owner):
            continue
        prepare = partial(call, trainer, "prepare_data")
        if owner.prepare_data_per_node and not member.membership.is_alone:
            with member.as_main():
                _once_on_machine(prepare, member.job.name)
        else:
            member.save(lambda _: prepare())  # noqa: B023
