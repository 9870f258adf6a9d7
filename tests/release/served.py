"""What is served over HTTP: one line for each route, key of the status, metric and label.

Many of them exist only once something has happened, so a job is taken through all of that.
"""

import json
import re
import time

import numpy as np
from harness import Cluster, eventually

import reknit
from release.etcd import OWN_HOST, fetch

ROUTES = ["/", "/healthz", "/readyz", "/metrics", "/api/v1/status"]
#: Labels whose values are words that a query may name.
_WORDS = {"state", "cause", "phase", "verdict", "operation", "result", "direction"}
_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}


def _keys(path, value):
    if value is not None:
        yield f"status {path or '.'} is {_TYPES[type(value)]}"
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"status {path}.{key}"
            yield from _keys(f"{path}.{key}", item)
    elif isinstance(value, list):
        for item in value:
            yield from _keys(f"{path}[]", item)


def _metrics(owner, text):
    yield from (f"{owner} metric {name} is {kind}" for name, kind in re.findall(r"^# TYPE (\S+) (\S+)", text, re.M))
    for name, labels in re.findall(r"^(\w+)\{(.*)\}", text, re.M):
        for label, value in re.findall(r'(\w+)="([^"]*)"', labels):
            yield f"{owner} metric {name} has {label}" + (f"={value}" if label in _WORDS else "")


def _program(folder):
    job = reknit.join(state={"weights": np.zeros(4)}, checkpoint_dir=folder / "saved", checkpoint_every=5)
    group = job.group("zone a", where={"zone": "a"})
    for step in job.steps(64, global_batch=6, micro_batch=1, steps=10**9):
        with step:
            for _ in step:
                time.sleep(0.02 if job.worker == "w1" else 0.001)
            while job.worker == "w0" and (folder / "hang").exists():
                time.sleep(0.01)
            job.world.all_gather(np.zeros((2, 4)), name="boxes")
            group.all_reduce(np.ones(1))
        step.commit()


def describe(etcd, folder, wanted=frozenset()):
    """Goes on looking until it has seen all that is `wanted`, for ten seconds at most."""
    facts, options = set(), [*etcd.options(f"/{folder.name}"), "--timeout=2s"]

    def start(number):
        variables = {"LABEL": "zone=a", "MAX_WORKERS": 3, "METRICS": f"{OWN_HOST}:{23810 + number}"}
        return leader.fork(number, lambda _: _program(folder), start=3, **variables)

    def look(cluster):
        status = json.loads(fetch(f"http://{cluster._http}/api/v1/status?history=default")[2])
        facts.update(_keys("", status), _metrics("coordinator", fetch(f"http://{cluster._http}/metrics")[2]))
        for number in range(4):
            if answer := fetch(f"http://{OWN_HOST}:{23810 + number}/metrics"):
                facts.update(_metrics("worker", answer[2]), [f"worker route /metrics gives {answer[0]} {answer[1]}"])
        return next(iter(status["jobs"]), {"members": [], "candidates": [], "step": 0})

    def wait_for(condition):
        eventually(lambda: time.sleep(0.03) or condition(look(leader)))

    def works(name):
        return lambda job: any(one["name"] == name and one.get("time") for one in job["members"])

    with Cluster(*options) as leader:
        workers = [start(number) for number in range(3)]
        wait_for(works("w2"))
        for _ in range(2):
            workers[2].stop()
            wait_for(lambda job: len(job["members"]) == 2)
            workers[2] = start(2)
            wait_for(works("w2"))
        start(3)
        wait_for(lambda job: job["candidates"] and job.get("history") and job["checkpoint_age"] is not None)
        wait_for(lambda job: any("slowness" in one for one in job["members"]))
        (folder / "hang").touch()
        wait_for(lambda job: job["reason"] and any("doing" in one for one in job["members"]))
        (folder / "hang").unlink()
        with Cluster(*options) as standby:
            eventually(lambda: look(standby)["members"])
        for route in ROUTES:
            status, media_type, _ = fetch(f"http://{leader._http}{route}")
            facts.add(f"coordinator route {route} gives {status} {media_type}")
        deadline = time.monotonic() + 10
        wait_for(lambda _: wanted <= facts or time.monotonic() > deadline)
    return facts
