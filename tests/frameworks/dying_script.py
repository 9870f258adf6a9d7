"""Runs a script in which some workers die once, in an optimizer's step: `dying_script.py w0,w1 STEPS SCRIPT …`."""

import os
import runpy
import signal
import sys
from itertools import count
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_pre_hook

_, victims, steps, *sys.argv = sys.argv
name, taken = os.environ["REKNIT_NAME"], count()


def die_once(*_):
    if name in victims.split(",") and next(taken) == int(steps) and not Path(f"{name}.died").exists():
        Path(f"{name}.died").touch()
        os.kill(os.getpid(), signal.SIGKILL)


register_optimizer_step_pre_hook(die_once)
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name="__main__")
