"""The cases, in the order in which they run.

To add one, write a function that every worker runs and that returns a `Finding`, and list it here as
`Case("name", in_workers(Part(function)))`. A case that kills workers or compares runs is a function of a `Trial`
instead, like those in `faults.py`. Calls that only a GPU has go into `cuda.py`.
"""

from reknit.gpu_check import collectives, faults, memory, planned, replicas, streams, timings, training
from reknit.gpu_check.parts import Part, in_workers
from reknit.gpu_check.runner import Case

CASES = [
    # The first case also pays for reading CUDA's libraries from a cold disk.
    Case("pushed-gather", in_workers(Part(planned.pushed_gather)), limit=100),
    Case("steady-step", in_workers(Part(planned.steady_step))),
    Case("bf16-gradients", in_workers(*training.BF16), limit=70),
    Case("backend", in_workers(*streams.PARTS), limit=70),
    Case("mismatch", in_workers(*planned.MISMATCHES), limit=90),
    Case("allocator", in_workers(*memory.ALLOCATOR), limit=90),
    Case("kill-in-all-reduce", faults.kill_in_all_reduce, limit=100),
    Case("kill-in-subgroup-gather", faults.kill_in_subgroup_gather),
    Case("kill-and-join", training.kill_and_join, limit=130),
    Case("kill-sharded", training.kill_sharded, limit=100),
    Case("replicas", replicas.kill_and_join, limit=130),
    Case("kill-at-start", training.kill_at_start, limit=70),
    Case("kill-in-first-step", training.kill_in_first_step, limit=70),
    Case("joiner-memory", memory.joiner, limit=90),
    Case("other-gpus", memory.other_gpus, limit=80),
    Case("clean-exit", faults.clean_exit, limit=70),
    Case("speed", in_workers(*timings.PARTS), limit=110),
    # With one GPU, this is the only timing that no other process disturbs.
    Case("speed-alone", in_workers(Part(timings.training_step, "training step"), workers=1)),
    # The longest case comes last, where it has all the time that the others have left.
    Case("collectives", in_workers(*collectives.PARTS), limit=240),
]
