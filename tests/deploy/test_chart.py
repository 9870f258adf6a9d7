"""The chart against a real API server, with no node."""

import json

import pytest
from kubernetes import CHART, ControlPlane
from shell import sh, until

EXTERNAL = [
    "--set=etcd.external.endpoints={https://a.example:2379,https://b.example:2379}",
    "--set=etcd.external.caSecret=ca,etcd.external.clientCertSecret=client,etcd.external.credentialsSecret=login",
    "--set=security.tls=true,coordinator.antiAffinity=hard",
]
VALUES = {"default": [], "gpu": [f"--values={CHART}/values-gpu.yaml", "--set=etcd.replicas=3"], "external": EXTERNAL}


@pytest.fixture(scope="module")
def kube(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("kube")) as kube:
        yield kube


def names(items):
    return sorted(item["metadata"]["name"] for item in items)


@pytest.mark.parametrize("release", VALUES)
def test_install_upgrade_and_uninstall(kube, release):
    def pods(component, count):
        return until(lambda: (found := kube.list("pods", release, component)) and len(found) == count and found)

    def token():
        return kube.list("secrets", release, "token")[0]["data"]["token"]

    sh("helm", "lint", "--strict", CHART, *VALUES[release])
    kube.helm("install", release, CHART, *VALUES[release], "--set=worker.replicas=2")
    # Pods exist only if the restricted standard has admitted them.
    worker, coordinator = pods("worker", 2)[0]["spec"], pods("coordinator", 2)[0]["spec"]["containers"][0]
    gpus = worker["containers"][0]["resources"].get("limits", {}).get("nvidia.com/gpu")
    assert (gpus, "--device=cuda:0" in worker["containers"][0]["args"]) == (
        ("1", True) if release == "gpu" else (None, False)
    )
    if release == "external":
        assert not kube.list("statefulsets", release, "etcd")
        assert {"--etcd=https://a.example:2379,https://b.example:2379", "--tls"} <= set(coordinator["args"])
    else:
        pods("etcd", 3 if release == "gpu" else 1)
        assert "etcd.replicas" in kube.helm(
            "upgrade", release, CHART, f"--set=etcd.replicas={1 if gpus else 3}", status=1
        )

    first, job, before = token(), names(kube.list("jobs", release)), names(pods("worker", 2))
    kube.helm("upgrade", release, CHART, "--reuse-values", "--set=worker.replicas=4")
    assert set(before) < set(names(pods("worker", 4))) and names(kube.list("jobs", release)) == job
    kube.helm("upgrade", release, CHART, "--reuse-values", "--set=worker.command={python,new.py,1000000}")
    until(
        lambda: (
            [pod["spec"]["containers"][0]["args"][-1] for pod in kube.list("pods", release, "worker")]
            == ["1000000"] * 4
        )
    )
    assert token() == first

    kube.helm("uninstall", release)
    kinds = "all,secrets,configmaps,poddisruptionbudgets,networkpolicies,persistentvolumeclaims"
    until(lambda: names(kube.list(kinds, release)) == ["gpu-reknit-checkpoints"] * (release == "gpu"))


def test_the_operators_objects_select_the_releases_own_pods(kube):
    for kind in ("ServiceMonitor", "PodMonitor", "PrometheusRule"):
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        spec = {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        }
        metadata = {"name": f"{kind.lower()}s.monitoring.coreos.com"}
        kube.apply(
            {
                "apiVersion": "apiextensions.k8s.io/v1",
                "kind": "CustomResourceDefinition",
                "metadata": metadata,
                "spec": spec,
            }
        )
    kube.kubectl("wait", "--for=condition=established", "customresourcedefinitions", "--all")
    # A name that is too long for what is made of it, and is no DNS label.
    release = "1." + "x" * 51
    switches = ("serviceMonitor", "podMonitor", "prometheusRule", "grafanaDashboard")
    kube.helm("install", release, CHART, *(f"--set=monitoring.{switch}=true" for switch in switches))

    [services], [pods], [rules] = (
        kube.list(kind, release) for kind in ("servicemonitors", "podmonitors", "prometheusrules")
    )
    [service] = kube.list("services", release, "coordinator")
    worker = until(lambda: kube.list("pods", release, "worker"))[0]
    assert services["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert services["spec"]["endpoints"][0]["port"] in [port["name"] for port in service["spec"]["ports"]]
    assert pods["spec"]["selector"]["matchLabels"].items() <= worker["metadata"]["labels"].items()
    assert pods["spec"]["podMetricsEndpoints"][0]["port"] == worker["spec"]["containers"][0]["ports"][0]["name"]
    sh("promtool", "check", "rules", kube.write("rules.json", rules["spec"]))
    assert all(f'job="{service["metadata"]["name"]}"' in rule["expr"] for rule in rules["spec"]["groups"][0]["rules"])
    assert json.loads(kube.list("configmaps", release, "grafana")[0]["data"]["reknit.json"])["panels"]


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("worker.replica=3", "replica"),
        ("worker.replicas=-1", "replicas"),
        ("worker.replicas=many", "replicas"),
        ("worker.command=python", "command"),
        ("worker.env[0].name=A,worker.env[0].value=1", "env"),
        ("worker.shmSize=lots", "shmSize"),
        ("worker.gracePeriodSeconds=10", "gracePeriodSeconds"),
        ("etcd.replicas=2", "replicas"),
        ("etcd.external.endpoints={etcd:2379}", "endpoints"),
        ("etcd.external.caSecret=ca", "endpoints"),
        ("coordinator.timeout=5", "timeout"),
        ("job.name=../other", "name"),
        ("job.minWorkers=3", "minWorkers"),
        ("job.minWorkers=2,job.maxWorkers=1", "maxWorkers"),
        ("checkpoints.existingClaim=mine", "checkpoints.enabled"),
        ("logs.format=xml", "format"),
    ],
)
def test_bad_values_are_refused_by_name(setting, named):
    assert named in sh("helm", "template", CHART, f"--set={setting}", status=1)
