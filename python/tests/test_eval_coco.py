"""`reknit eval-coco` beside pycocotools."""

import json
import re

import numpy as np
import pytest
from coco_cases import generate, reference
from harness import REKNIT, ROOT, Command, eventually

SAMPLE = ROOT.parent / "shared/coco"


def write(folder, annotations, detections):
    paths = folder / "truth.json", folder / "found.json"
    for path, content in zip(paths, (annotations, detections), strict=True):
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return paths


def evaluate(paths, *options, launcher=()):
    output = Command(*REKNIT, *launcher, "eval-coco", *paths, "--json", *options).wait()
    (line,) = (line for line in output.splitlines() if line.startswith("{"))
    return json.loads(line)


def close_to(expected):
    return pytest.approx(expected, rel=0, abs=1e-9)


def test_random_data_sets_and_the_sample_where_there_is_one(tmp_path):
    cases = [generate(seed, images=1 + seed) for seed in range(20)]
    if SAMPLE.is_dir():
        cases.append([json.loads(path.read_text()) for path in sorted(SAMPLE.glob("*.json"))])
    for case in cases:
        stats, per_class = reference(*case)
        result = evaluate(write(tmp_path, *case), "--per-class")
        assert result["stats"] == close_to(stats)
        assert {entry["id"]: entry["ap"] for entry in result["per_class"]} == close_to(per_class)


def test_other_settings(tmp_path):
    case, areas = generate(0, 20), [[0, 5000], [0, 64], [64, 1024], [500, 1e9]]
    ious = [0, *(np.arange(1, 20) / 20).tolist(), 1]
    stats, _ = reference(*case, iouThrs=np.array(ious), areaRng=areas, maxDets=[2, 5, 100])
    options = ["--iou-thresholds", ",".join(map(str, ious)), "--max-detections=2,5,100"]
    options += ["--area-ranges", ",".join(f"{least}:{most}" for least, most in areas)]
    assert evaluate(write(tmp_path, *case), *options)["stats"] == close_to(stats)
    assert "needs 3 values" in Command(*REKNIT, "eval-coco", "a", "b", "--max-detections=5").wait(1)


def test_the_table(tmp_path):
    case = generate(1)
    lines, (stats, _) = Command(*REKNIT, "eval-coco", *write(tmp_path, *case)).wait().splitlines(), reference(*case)
    assert lines[1] == f" Average Precision  (AP) @[ IoU=0.50      | area=   all | maxDets=100 ] = {stats[1]:.3f}"
    assert lines[6] == f" Average Recall     (AR) @[ IoU=0.50:0.95 | area=   all | maxDets=  1 ] = {stats[6]:.3f}"
    assert len(lines) == 12


@pytest.mark.parametrize("images", [2, 300])
def test_any_number_of_workers_prints_the_same_once(images, tmp_path):
    paths = write(tmp_path, *generate(2, images))
    results = [evaluate(paths, launcher=["run", f"-n{count}", "--", "reknit"]) for count in (1, 2, 3, 7)]
    assert results == [evaluate(paths)] * 4


def test_the_result_is_printed_though_rank_0_dies(cluster, tmp_path):
    paths = write(tmp_path, *generate(3, 300))
    arguments = ["-m", "reknit", "eval-coco", *paths, "--json"]
    first = cluster.supervise(0, "--start-workers 2", "-c", "import os, reknit; reknit.join(); os.kill(os.getpid(), 9)")
    eventually(cluster.job)
    second = cluster.supervise(1, "--start-workers 2", *arguments)
    first.wait(137)
    assert json.loads(second.line("stats")) == evaluate(paths)


def floats(text):
    return re.sub(r'(id": \d+|iscrowd": \d)', r"\1.0", text).encode()


FORMS = {
    "a byte-order mark and CRLF": lambda text: ("\ufeff" + text.replace(", ", ",\r\n")).encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "Latin-1": lambda text: text.replace("class", "caf\xe9").encode("latin-1"),
    "extra keys": lambda text: text.replace("{", '{"extra": [NaN, {"a": "NaN\\""}, -Infinity], ').encode(),
    "floats": floats,
    "string ids": lambda text: re.sub(r'id": (\d+)', r'id": "\1"', text).encode(),
    "named images": lambda text: re.sub(r'id": (\d+)', lambda id: f'id": "x{int(id[1]):07}"', text).encode(),
    "booleans": lambda text: text.replace('crowd": 1', 'crowd": true').replace(', "iscrowd": 0', "").encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_save_them(form, tmp_path):
    case = generate(4)
    saved = [FORMS[form](json.dumps(content)) for content in case]
    assert evaluate(write(tmp_path, *saved))["stats"] == close_to(reference(*case)[0])


def test_natural_results(tmp_path):
    annotations, detections = generate(4)
    expected = close_to(reference(annotations, detections)[0])
    assert evaluate(write(tmp_path, annotations, []))["stats"] == [0] * 12
    assert evaluate(write(tmp_path, annotations | {"annotations": []}, detections))["stats"] == [-1] * 12
    assert evaluate(write(tmp_path, annotations, annotations | {"annotations": detections}))["stats"] == expected
    paths = write(tmp_path, annotations, [*detections, detections[0] | {"category_id": 999}])
    assert evaluate(paths)["stats"] == expected
    assert "category_id 999 is not listed" in Command(*REKNIT, "eval-coco", *paths).wait()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 0}, "its image_id 0 is not among the images of"),
        ({"image_id": 1.5}, "which is not an id"),
        ({"score": float("nan")}, "its score is NaN"),
        ({"score": None}, 'it has no "score"'),
        ({"bbox": [1, 2, 3]}, '"bbox" has 3 numbers'),
        ({"bbox": [1, 2, -3, 4]}, "negative width"),
        ({"bbox": [1, 2, float("inf"), 4]}, "not finite"),
        ({"bbox": "1,2,3,4"}, "[x, y, width, height]"),
    ],
)
def test_a_bad_detection_is_named(change, message, tmp_path):
    annotations, detections = generate(4)
    detections[7] |= change
    output = Command(*REKNIT, "eval-coco", *write(tmp_path, annotations, detections)).wait(1)
    assert output.startswith(f"error: {tmp_path}/found.json: entry [7]: ") and message in output


def test_bad_files_are_named_once(tmp_path):
    annotations, detections = generate(4)

    def error(*contents):
        return Command(*REKNIT, "run", "-n2", "--", "reknit", "eval-coco", *write(tmp_path, *contents)).wait(1)

    assert re.fullmatch(r"error: \S+truth.json: it is a list.* annotations first.*\n", error(detections, annotations))
    assert "found.json: entry annotations[0]: it has no" in error(annotations, annotations)
    assert "found.json: entry [2]: the JSON is cut off" in error(annotations, json.dumps(detections[:3])[:-9].encode())
    for encoding in ("utf-16-le", "utf-16-be", "utf-32"):
        assert "save it as JSON in UTF-8" in error(annotations, json.dumps(detections).encode(encoding))
    assert "found.json: it is empty" in error(annotations, b"")
