"""Pins a release: it has that build write checkpoints and etcd records, and lists its public interface.

    python -m pip install --no-deps --target SITE SOURCE
    PYTHONPATH=SITE:tests:python/tests python -m release NAME SOURCE [PART...]

SOURCE is a checkout of the release, and NAME its commit. It needs `cargo`, `helm`, and etcd in `$ETCD`. Then name the
new `items.rs` in `tests/tests/all/release.rs`; the other tests find the folder themselves.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from release import HERE, chart, checkpoints, exact, flags, python_names, records, rust_items, served
from release.etcd import Etcd


def _save_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in sorted(lines)))


def _save_json(path, entries):
    """One entry on each line."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _emptied(path):
    shutil.rmtree(path, ignore_errors=True)
    return path


def pin_rust_checkpoints(target, _, scratch):
    checkpoints.write_rust(folder := _emptied(target / "rust"), scratch / "written")
    for place in checkpoints.RUST_PLACES:
        _save_json(folder / f"{place}.json", checkpoints.resume_rust(folder / place, scratch))


def pin_python_checkpoints(target, _, scratch):
    (scratch / "written").mkdir()
    checkpoints.write_python(folder := _emptied(target / "python"), scratch / "written")
    whole = checkpoints.run_python("run", [scratch / "whole"])["whole"]
    for place, report in checkpoints.resume_python(folder, scratch).items():
        assert "error" not in report, report["error"]
        is_undisturbed = all(report[key] == whole[key] for key in ("result", "plain"))
        assert is_undisturbed and report["trace"] == whole["trace"][-len(report["trace"]) :], place
        _save_json(folder / f"{place}.json", report)


def pin_records(target, _, scratch):
    with Etcd(scratch / "etcd") as etcd:
        records.write(etcd, folder := _emptied(target / "etcd"), scratch / "written")
        for record in folder.glob("*.bin"):
            status, reason = records.status(etcd, record)
            arrival = records.arrive(etcd, record, scratch)
            _save_json(record.with_suffix(".json"), {"status": status, "reason": reason, "arrival": arrival})


def pin_served(target, _, scratch):
    with Etcd(scratch / "etcd") as etcd:
        _save_lines(target / "served.txt", served.describe(etcd, scratch))


PARTS = {
    "rust-checkpoints": pin_rust_checkpoints,
    "python-checkpoints": pin_python_checkpoints,
    "exact": lambda target, *_: _save_json(target / "exact.json", {"gradients": exact.describe()[0]}),
    "records": pin_records,
    "served": pin_served,
    "flags": lambda target, *_: _save_lines(target / "flags.txt", flags.describe()),
    "python-names": lambda target, *_: _save_json(target / "python-names.json", python_names.describe()),
    "chart": lambda target, source, scratch: _save_json(
        target / "chart.json", chart.describe(source / "helm", scratch)
    ),
    "rust-items": lambda target, source, _: rust_items.write(source, target / "items.rs"),
}

if __name__ == "__main__":
    if len(sys.argv) < 3 or not set(sys.argv[3:]) <= set(PARTS):
        sys.exit(f"{__doc__}\nThe parts are {', '.join(PARTS)}.")
    for variable in [name for name in os.environ if name.startswith("REKNIT_") or name == "WORLD_SIZE"]:
        del os.environ[variable]
    (HERE / sys.argv[1]).mkdir(exist_ok=True)
    for part in sys.argv[3:] or PARTS:
        print(part, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[part](HERE / sys.argv[1], Path(sys.argv[2]).resolve(), Path(scratch))
