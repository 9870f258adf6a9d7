"""The worker's side of a launch: it runs one function, and writes records for the check to read."""

import faulthandler
import functools
import importlib
import json
import os
import pkgutil
import resource
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import reknit

#: Makes a worker write its Python stacks. A process without the handler, such as one that is exiting, ignores it.
STACKS_SIGNAL = signal.SIGURG

#: The state of `job()`. A program fills it before its loop.
state: dict[str, Any] = {}


@functools.cache
def job() -> reknit.Job:
    return reknit.join(state)


def name_of(function: Callable[..., object]) -> str:
    """The name by which a worker finds a function at the top level of a module."""
    return f"{function.__module__}:{function.__qualname__}"


def _own_file(suffix: str) -> Path:
    return Path(sys.argv[1], f"{os.environ['REKNIT_NAME']}.{suffix}")


def report(**record: Any) -> None:
    with _own_file("records").open("a") as file:
        file.write(json.dumps(record | {"time": time.time()}) + "\n")


def die() -> None:
    """A death that is part of the case. Any other fails it."""
    report(killed=True)
    os.kill(os.getpid(), signal.SIGKILL)


def _print_native_stacks_at_a_crash() -> bool:
    """Torch has a handler that has every thread print its stack to stderr, so no debugger is needed."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    enable = getattr(sys.modules.get("torch._C"), "_set_print_stack_traces_on_fatal_signal", None)
    if enable is not None:
        enable(True)
    return enable is not None


def main() -> None:
    faulthandler.enable()
    faulthandler.register(STACKS_SIGNAL, os.open(_own_file("stacks"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666))
    report(pid=os.getpid())
    call = json.loads(Path(sys.argv[1], "call.json").read_text())
    try:
        function = pkgutil.resolve_name(call["function"])
        for module in call["imports"]:
            importlib.import_module(module)
        report(started=True, prints_native_stacks=_print_native_stacks_at_a_crash())
        report(returned=function(**call["arguments"]))
    except Exception as error:
        # The check kills all workers when it reads this record, so the traceback is written first.
        traceback.print_exc()
        report(raised=f"{type(error).__name__}: {error}")
        threading.Event().wait()
