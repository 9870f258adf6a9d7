"""COCO evaluation from files to result, beside pycocotools and faster-coco-eval, each in a process of its own."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from figures import Section, table

IMAGES, REPEATS = 5000, 3

PEER = """
import json, sys
{imports}
truth = COCO(sys.argv[1])
evaluation = COCOeval(truth, truth.loadRes(sys.argv[2]), "bbox")
evaluation.evaluate(); evaluation.accumulate(); evaluation.summarize()
print(json.dumps({{"stats": list(evaluation.stats[:12])}}))
"""
PEERS = {
    "faster-coco-eval": "from faster_coco_eval import COCO, COCOeval_faster as COCOeval",
    "pycocotools": "from pycocotools.coco import COCO; from pycocotools.cocoeval import COCOeval",
}


def generate(folder: Path, images: int) -> list[str]:
    """Like COCO val: 80 categories, 7 objects with outlines and 100 detections an image. It streams, to stay small."""
    rng, paths = random.Random(0), [folder / "truth.json", folder / "found.json"]

    def box() -> list[float]:
        return [
            round(number, 2)
            for number in (*(rng.uniform(0, 400) for _ in "xy"), *(2 ** rng.uniform(2, 8.3) for _ in "wh"))
        ]

    with paths[0].open("w") as truth, paths[1].open("w") as found:
        lists = {"images": [{"id": n + 1} for n in range(images)], "categories": [{"id": n + 1} for n in range(80)]}
        truth.write(json.dumps(lists)[:-1] + ', "annotations": [')
        count = 0
        for image in range(1, images + 1):
            present = [int(81 ** rng.random()) for _ in range(3)]
            objects = [(rng.choice(present), box()) for _ in range(rng.randint(1, 13))]
            for category, bbox in objects:
                entry = {"id": (count := count + 1), "image_id": image, "category_id": category, "bbox": bbox}
                entry |= {"area": 0.6 * bbox[2] * bbox[3], "iscrowd": int(rng.random() < 0.01)}
                truth.write("," * (count > 1) + json.dumps(entry | {"segmentation": [box() * 12]}))
            for number in range(100):
                near = rng.random() < 0.3
                category, bbox = rng.choice(objects) if near else (rng.randint(1, 80), box())
                bbox = [round(side * rng.gauss(1, 0.04), 2) for side in bbox]
                entry = {
                    "image_id": image,
                    "category_id": category,
                    "bbox": bbox,
                    "score": round(rng.random() ** (1 if near else 4), 5),
                }
                found.write(("[" if (image, number) == (1, 0) else ",") + json.dumps(entry))
        truth.write("]}")
        found.write("]")
    return list(map(str, paths))


def run(command: list[str]) -> tuple[float, float, list[float]]:
    """The median of seconds, the peak MiB, and the twelve numbers."""
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout is not None
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        times.append(time.perf_counter() - start)
        assert status == 0, f"{command[0]} failed"
    return statistics.median(times), usage.ru_maxrss / 1024, json.loads(output.splitlines()[-1])["stats"]


def measure() -> Section:
    own = [sys.executable, "-m", "reknit", "eval-coco", "--json"]
    with tempfile.TemporaryDirectory() as folder:
        paths = generate(Path(folder), IMAGES)
        found = [("Reknit", IMAGES, *run([*own, *paths]))]
        for name, imports in PEERS.items():
            found.append((name, IMAGES, *run([sys.executable, "-c", PEER.format(imports=imports), *paths])))
            assert all(abs(a - b) < 1e-9 for a, b in zip(found[0][-1], found[-1][-1], strict=True)), found
        found.append(("Reknit", 10 * IMAGES, *run([*own, *generate(Path(folder), 10 * IMAGES)])))
    rows = [
        [name, f"{images:,}", f"{seconds:.2f}", f"{peak:.0f}", f"{seconds / found[0][2]:.1f}"]
        for name, images, seconds, peak, _ in found
    ]
    return Section({"coco": table(["evaluator", "images", "seconds", "peak MiB", "time over Reknit's"], rows)}, [])
