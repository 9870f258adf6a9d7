"""COCO evaluation from files to result, beside pycocotools and faster-coco-eval, each in a process of its own.

pip install pycocotools faster-coco-eval
python bench/coco.py
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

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


def measure(command: list[str], repeats: int) -> tuple[float, float, list[float]]:
    """The median of seconds, the peak MiB, and the twelve numbers."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout is not None
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        times.append(time.perf_counter() - start)
        assert status == 0, f"{command[0]} failed"
    return statistics.median(times), usage.ru_maxrss / 1024, json.loads(output.splitlines()[-1])["stats"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    own = [sys.executable, "-m", "reknit", "eval-coco", "--json"]
    print("| evaluator | images | seconds | peak MiB | time over Reknit's |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        paths = generate(Path(folder), arguments.images)
        seconds, peak, stats = measure([*own, *paths], arguments.repeats)
        print(f"| Reknit | {arguments.images:,} | {seconds:.2f} | {peak:.0f} | 1 |", flush=True)
        for name, imports in PEERS.items():
            theirs, peak, same = measure(
                [sys.executable, "-c", PEER.format(imports=imports), *paths], arguments.repeats
            )
            assert all(abs(a - b) < 1e-9 for a, b in zip(stats, same, strict=True)), f"{name} gives {same}, not {stats}"
            print(f"| {name} | {arguments.images:,} | {theirs:.2f} | {peak:.0f} | {theirs / seconds:.1f} |", flush=True)
        large, peak, _ = measure([*own, *generate(Path(folder), 10 * arguments.images)], arguments.repeats)
        print(f"| Reknit | {10 * arguments.images:,} | {large:.2f} | {peak:.0f} | {large / seconds:.1f} |")


if __name__ == "__main__":
    main()
