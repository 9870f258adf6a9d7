"""Writing checkpoints, and resuming from copies of them."""

import json
import shutil
import sys

from harness import REKNIT, Command

import reknit
from release import HERE

#: `reknit train`. Any file would do as its data, provided that it never changes.
TRAIN = [*REKNIT, "train", "--data", HERE / "text.txt", "--hidden=1", "--global-batch=24", "--micro-batch=8", "--json"]
RUST_STEPS = 12
RUST_PLACES = {"mid-loop": "loop-0000-step-000000005", "loop-end": "loop-0000-step-000000012"}
PYTHON_PLACES = ["loop-end", "break-and-save", "later-loop"]


def events(output):
    return [json.loads(line) for line in output.splitlines() if line.startswith('{"event"')]


def _train(directory):
    options = [f"--steps={RUST_STEPS}", "--seed=5", "--checkpoint-dir", directory, "--checkpoint-every=5"]
    # The pace lets each checkpoint be written before the next one would replace it.
    return events(Command(*TRAIN, *options, "--pace=20ms").wait())


def _tensors(directory):
    return {name: [str(array.dtype), array.tolist()] for name, array in reknit.load(directory).items()}


def write_rust(target, scratch):
    _train(scratch)
    for place, name in RUST_PLACES.items():
        shutil.copytree(scratch / name, target / place / name)


def resume_rust(checkpoint, scratch):
    """The commits that follow, and a sample of the state at the end."""
    directory = shutil.copytree(checkpoint, scratch / checkpoint.name)
    *commits, done = _train(directory)
    return {
        "commits": [{key: commit[key] for key in ("step", "samples", "loss")} for commit in commits],
        # Without a step there is no arithmetic, so the bits are the same everywhere.
        "digest": None if commits else done["digest"],
        "result": {
            name: [dtype, values[::25] if isinstance(values, list) else values]
            for name, (dtype, values) in _tensors(directory).items()
        },
    }


def run_python(verb, directories):
    Command(sys.executable, HERE / "program.py", verb, *directories).wait()
    reports = [directory.with_suffix(".json") for directory in directories]
    return {report.stem: json.loads(report.read_text()) for report in reports if report.exists()}


def write_python(target, scratch):
    failures = run_python("write", [scratch / place for place in PYTHON_PLACES])
    assert not failures, failures
    for place in PYTHON_PLACES:
        newest = max((scratch / place).glob("loop-*"))
        shutil.copytree(newest, target / place / newest.name)


def resume_python(checkpoints, scratch):
    """The program's report for each place."""
    return run_python("resume", [shutil.copytree(checkpoints / place, scratch / place) for place in PYTHON_PLACES])
