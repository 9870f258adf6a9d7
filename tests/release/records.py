"""Writing a job's etcd record in each state, and what a coordinator and a worker make of one."""

import shutil

from harness import REKNIT, Cluster, Command, die, eventually

import reknit
from release.checkpoints import TRAIN, events

STATES = ["running", "suspended", "complete", "lost", "failed"]
_TRAIN = [*TRAIN, "--steps=150", "--checkpoint-every=1000"]


def _worker(cluster, number, *options, command):
    place = ["--coordinator", cluster.listen, f"--name=w{number}", "--label=zone=a", "--transport=tcp"]
    return Command(*REKNIT, "worker", *place, *options, "--", *command)


def _poisoned(_):
    for step in reknit.join().steps(12, global_batch=6, micro_batch=2, epochs=1, shuffle=False):
        for samples in step:
            if 7 in samples:
                die()
        step.commit()


def _bring_to(state, cluster, directory):
    """Returns the workers, which must live until the record has been read."""
    if state == "failed":
        cluster.founders(3, _poisoned)
        cluster.wait_for("failed")
        return []
    command = [*_TRAIN, "--checkpoint-dir", directory, "--pace=0s" if state == "complete" else "--pace=20ms"]
    limits = ["--start-workers=2", "--max-workers=3"]
    workers = [_worker(cluster, number, *limits, command=command) for number in range(2)]
    eventually(lambda: cluster.job().get("step", 0) > 3)
    for worker in workers:
        if state == "suspended":
            worker.process.terminate()
            worker.wait()
        elif state == "lost":
            worker.stop()
        elif state == "complete":
            worker.wait()
    cluster.wait_for("failed" if state == "lost" else state)
    return workers


def write(etcd, target, scratch):
    """The suspended job's checkpoint goes with the records."""
    target.mkdir()
    for state in STATES:
        with Cluster(*etcd.options(f"/write/{state}")) as cluster:
            workers = _bring_to(state, cluster, scratch / state)
            (target / f"{state}.bin").write_bytes(etcd.get(f"/write/{state}/jobs/default"))
            for worker in workers:
                worker.stop()
    (checkpoint,) = (scratch / "suspended").glob("loop-*")
    shutil.copytree(checkpoint, target / "checkpoints" / checkpoint.name)


def status(etcd, record):
    """What a new leader says of the job, without the words and the times."""
    prefix = f"/status/{record.parents[1].name}/{record.stem}"
    etcd.put(f"{prefix}/jobs/default", record.read_bytes())
    with Cluster(*etcd.options(prefix), "--timeout=5m") as cluster:
        job = eventually(cluster.job)
    members = [[member["name"], member["labels"]] for member in job["members"]]
    return {key: job[key] for key in ("state", "step", "view", "min_workers")} | {"members": members}, job["reason"]


def arrive(etcd, record, scratch):
    """What becomes of a new worker that has the suspended job's checkpoint."""
    prefix = f"/arrive/{record.parents[1].name}/{record.stem}"
    etcd.put(f"{prefix}/jobs/default", record.read_bytes())
    directory = shutil.copytree(record.parent / "checkpoints", scratch / record.stem)
    with Cluster(*etcd.options(prefix), "--timeout=500ms") as cluster:
        worker = _worker(cluster, 5, command=[*_TRAIN, "--checkpoint-dir", directory])
        eventually(lambda: worker.process.poll() is not None)
        commits = [[event["step"], event["samples"]] for event in events(worker.output) if event["event"] == "commit"]
    return {"exit status": worker.process.returncode, "first commit": commits[:1], "commits": len(commits)}
