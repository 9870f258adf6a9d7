"""A few dozen of the random programs. `random_programs.py` runs any number."""

import ast
import sys
from pathlib import Path

from harness import Command


def test_random_programs_end_with_their_undisturbed_state_or_a_refusal():
    # Forks of this process would share the pipe through which its earlier jobs heard signals, and take each other's.
    output = Command(sys.executable, Path(__file__).with_name("random_programs.py"), 0, 60).wait()
    totals = ast.literal_eval(output.splitlines()[-1])
    assert totals["same"] > 45 and totals["faults"] > 100
