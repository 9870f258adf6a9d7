"""Checks Reknit on this machine's GPUs, and times it beside torch's own NCCL backend. It needs no network.

With one GPU, four workers share it: that checks results, and its timings say little. With several, it uses them all.
The exit status is 0 only if every case ran and none failed or hung.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import torch

import reknit
from reknit.gpu_check import cuda, runner
from reknit.gpu_check.cases import CASES
from reknit.gpu_check.launch import Machine

#: With the start and the last clean-up, a run stays well within ten minutes.
BUDGET = 520


def _parse() -> argparse.Namespace:
    names = [case.name for case in CASES]
    parser = argparse.ArgumentParser("python -m reknit.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--cpu", action="store_true", help="run the same cases on the CPU, beside Gloo")
    add("--output", type=Path, metavar="DIR", help="a new or empty folder for the logs (default: ./gpu-check-TIME)")
    add("--only", nargs="+", choices=names, default=names, metavar="CASE", help=f"any of: {', '.join(names)}")
    add("--budget", type=float, default=BUDGET, metavar="SECONDS", help="for all cases together (default: %(default)s)")
    add("--workers", type=int, metavar="N", help="at least 2 (default: one for each GPU, or 4 on one GPU or the CPU)")
    options = parser.parse_args()
    if not options.budget > 0:
        parser.error("--budget must be more than 0")
    if options.workers is not None and options.workers < 2:
        parser.error("--workers must be at least 2")
    return options


def _make_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        if any(folder.iterdir()):
            sys.exit(f"error: the output folder {folder} is not empty; name another with --output")
    except OSError as error:
        sys.exit(f"error: cannot write to the output folder {folder}: {error.strerror}; name another with --output")
    return folder.resolve()


def main() -> int:
    options = _parse()
    if not options.cpu and not torch.cuda.is_available():
        sys.exit("error: torch sees no GPU; run `reknit doctor` to find out why")
    gpus = 0 if options.cpu else torch.cuda.device_count()
    workers = options.workers or (gpus if gpus > 1 else 4)
    if 1 < gpus < workers:
        sys.exit(f"error: {gpus} GPUs are too few for {workers} workers; to share one, set CUDA_VISIBLE_DEVICES=0")
    machine = Machine({0: "cpu", 1: "cuda:0"}.get(gpus, "cuda"), workers)
    output = _make_folder(options.output or Path(time.strftime("gpu-check-%Y%m%d-%H%M%S")))
    hardware = cuda.describe() if gpus else "the CPU"
    heading = f"{workers} workers on {hardware}, torch {torch.__version__}, Reknit {reknit.__version__}"
    return runner.run([case for case in CASES if case.name in options.only], machine, output, options.budget, heading)


if __name__ == "__main__":
    sys.exit(main())
