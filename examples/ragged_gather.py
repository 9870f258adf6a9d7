"""Gathers detections of different shapes in a subgroup. It needs NumPy only.

reknit run -n 4 -- python examples/ragged_gather.py
"""

import numpy as np

import reknit

job = reknit.join()
# Every worker runs the same lines. On w0, which is not a member, each call returns None at once.
evaluators = job.group("evaluators", members=["w1", "w2", "w3"])
rank = job.world.rank or 0

# Nobody is told the others' shapes, and nothing is padded.
boxes = evaluators.all_gather(np.full((rank, 4), rank, np.float32))

# Each worker has scores for some classes only. One call joins them, class by class.
scores = evaluators.all_gather({label: np.full(2, rank / 10) for label in ["cat", "dog", "owl"][:rank]}, concat=0)

if not evaluators.is_member:
    print(f"{job.worker} is not an evaluator")
elif evaluators.rank == 0:
    for member, found in zip(boxes.members, boxes, strict=True):
        print(f"boxes of {member}: {found.shape}")
    for label, joined in scores.items():
        print(f"scores of {label}: {joined.tolist()}")
