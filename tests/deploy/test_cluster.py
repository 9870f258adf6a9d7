"""The chart's own pods, under a real kubelet."""

import json
import os
import shutil

import pytest
from harness import REKNIT, ROOT
from kubernetes import CHART, OneNode
from shell import sh, until

STEPS = 3000
TRAIN = f"train --steps {STEPS} --exact --hidden 16 --json"


@pytest.fixture(scope="module")
def kube(tmp_path_factory, images):
    if os.geteuid() or not shutil.which("containerd"):
        pytest.skip("a kubelet needs root and containerd, so the chart's pods were NOT run")
    with OneNode(tmp_path_factory.mktemp("node"), images) as kube:
        # One for each etcd member of each release here, since a claim outlives its release.
        for number in range(5):
            kube.add_volume(f"etcd-{number}", "ReadWriteOnce")
        yield kube


class Release:
    def __init__(self, kube, images, name, *options):
        self.kube, self.name = kube, name
        own = f"--set=image.repository=reknit.test/cpu,image.tag={images.tag},etcd.image={images['etcd']}"
        kube.helm("install", name, CHART, own, *options)

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        if error:
            print(self.kube.kubectl("get", "pods"), self.kube.kubectl("get", "events")[-5000:])
            print(self.kube.kubectl("logs", "--prefix", "--ignore-errors", "--selector=app.kubernetes.io/name=reknit"))
        self.kube.helm("uninstall", self.name)
        until(lambda: not self.kube.list("pods", self.name))

    def upgrade(self, *options):
        self.kube.helm("upgrade", self.name, CHART, "--reuse-values", *options)

    def coordinator(self, number):
        return f"{self.name}-reknit-coordinator-{number}"

    def status(self, number=0):
        return json.loads(self.kube.get(self.coordinator(number), 7471, "/api/v1/status"))

    def moves_with(self, count):
        def job():
            job = self.status()["jobs"][0]
            return [member["state"] for member in job["members"]] == ["working"] * count and job["moving"] and job

        step = until(job)["step"]
        return until(lambda: (now := job()) and now["step"] > step + 1 and now)

    def aborts(self):
        texts = (self.kube.get(self.coordinator(number), 7471, "/metrics") for number in range(2))
        return [line.split()[-1] for text in texts for line in text.splitlines() if line.startswith("reknit_aborts")]

    def workers(self):
        return self.kube.list("pods", self.name, "worker")


def test_the_defaults_train(kube, images):
    with Release(kube, images, "plain") as release:
        job = release.moves_with(2)
        labels = sorted((member["labels"] for member in job["members"]), key=str)
        assert labels == [{"index": index, "node": "node", "host": "node", "zone": "north"} for index in "01"]
        assert "moving" in kube.kubectl("exec", release.coordinator(1), "--", "reknit", "status")
        pod = release.workers()[0]["metadata"]
        assert pod["name"] in [member["name"] for member in job["members"]]
        assert "reknit_worker_samples_total" in kube.get(
            pod["name"], pod["annotations"]["prometheus.io/port"], "/metrics"
        )


def test_scaling_losses_and_an_upgrade_end_with_the_undisturbed_weights(kube, images):
    shared = kube.add_volume("shared", "ReadWriteMany")

    def command(pace):
        # Pods' logs go with them, so the commits are kept on the volume.
        line = f"exec reknit {TRAIN} --pace {pace} --data /usr/share/reknit/sample.txt >>/checkpoints/$REKNIT_NAME.log"
        return f"--set-json=worker.command={json.dumps(['sh', '-c', line])}"

    options = "--set=etcd.replicas=3,security.tls=true,checkpoints.enabled=true,logs.format=json"
    # At this pace the job outlasts all that follows, until the last upgrade lets it run.
    with Release(kube, images, "lm", options, "--set=coordinator.minReadySeconds=2", command("300ms")) as release:
        release.moves_with(2)
        release.upgrade("--set=worker.replicas=4")
        release.moves_with(4)
        release.upgrade("--set=worker.replicas=3")
        release.moves_with(3)
        until(lambda: len(release.workers()) == 3)
        kube.kubectl("delete", "pod", release.workers()[0]["metadata"]["name"])
        gone = release.moves_with(3)["members"][1]["name"]
        kube.kubectl("exec", release.coordinator(1), "--", "reknit", "drain", gone)
        until(lambda: gone not in [member["name"] for member in release.status()["jobs"][0]["members"]])
        release.moves_with(3)
        assert release.aborts() == ["0"]

        leader = next(number for number in range(2) if release.status(number)["leader"])
        kube.kubectl("delete", "pod", release.coordinator(leader))
        until(lambda: release.status(1 - leader)["leader"])
        old = {member["name"] for member in release.moves_with(3)["members"]}

        # New coordinators and new workers at once.
        release.upgrade("--set=coordinator.timeout=6s", command("299ms"))
        kube.kubectl("rollout", "status", "statefulset/lm-reknit-coordinator")
        until(lambda: old.isdisjoint(member["name"] for member in release.moves_with(3)["members"]))

        release.upgrade(command("0ms"))
        until(lambda: [pod["status"]["phase"] for pod in release.workers()] == ["Succeeded"] * 3)
        until(lambda: "Complete" in [one["type"] for one in kube.list("jobs", "lm")[0]["status"]["conditions"]])
        assert release.status()["jobs"][0]["summary"] == f"finished, after {STEPS} steps"

        # Workers that come now find the job finished, and complete too.
        release.upgrade(command("1ms"), "--set=worker.replicas=1")
        until(lambda: [pod["status"]["phase"] for pod in release.workers()] == ["Succeeded"])
        logs = kube.kubectl("logs", release.workers()[0]["metadata"]["name"]).splitlines()
        assert "already complete" in json.loads(logs[-1])["message"]

    expected = [json.loads(line) for line in sh(*REKNIT, *TRAIN.split(), "--data", ROOT / "LICENSE").splitlines()]
    events = [json.loads(line) for log in shared.glob("*.log") for line in log.read_text().splitlines()]
    assert {event["digest"] for event in events if event["event"] == "done"} == {expected[-1]["digest"]}
    # No step was run twice, as it would have been from a checkpoint.
    samples = [[] for _ in range(STEPS)]
    for event in events:
        if event["event"] == "commit":
            samples[event["step"]] += event["samples"]
    assert list(map(sorted, samples)) == [sorted(event["samples"]) for event in expected[:-1]]


def test_one_copy_of_sharded_state_survives_a_scale_down_and_an_upgrade(kube, images):
    """There is no checkpoint, so a pod that left before its pieces had moved would end the job."""

    def command(pace):
        line = f"reknit {TRAIN} --copies 1 --pace {pace} --data /usr/share/reknit/sample.txt"
        return f"--set-json=worker.command={json.dumps(line.split())}"

    with Release(kube, images, "sharded", "--set=worker.replicas=3,job.minWorkers=2", command("300ms")) as release:
        release.moves_with(3)
        release.upgrade("--set=worker.replicas=2")
        assert release.moves_with(2)["shards"]["fewest_copies"] == 1
        release.upgrade(command("0ms"))
        until(lambda: [pod["status"]["phase"] for pod in release.workers()] == ["Succeeded"] * 2)
        logs = kube.kubectl("logs", "--tail=5", release.workers()[0]["metadata"]["name"])
    expected = json.loads(sh(*REKNIT, *TRAIN.split(), "--data", ROOT / "LICENSE").splitlines()[-1])
    assert expected["digest"] in logs
