"""Runs a script whose process kills itself: `dying.py STEP forward|backward|commit SCRIPT ARGUMENTS...`."""

import os
import runpy
import signal
import sys

import reknit

_, index, moment, *sys.argv = sys.argv


def patch(name, is_due):
    method = getattr(reknit.Step, name)

    def patched(step):
        if step.index >= int(index) and is_due("before"):
            os.kill(os.getpid(), signal.SIGKILL)
        result = method(step)
        if step.index >= int(index) and is_due("after"):
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(reknit.Step, name, patched)


patch("__next__", lambda when: (moment, when) == ("forward", "after"))
patch("commit", lambda when: (moment, when) in [("backward", "before"), ("commit", "after")])
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name="__main__")
