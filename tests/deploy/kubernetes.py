"""A real control plane, and a one-node cluster with a kubelet in namespaces of its own."""

import json
import os
import shutil
from pathlib import Path

from harness import ROOT, Command
from shell import reserve_port, sh, until

CHART = ROOT / "helm"
NODE_IP = "10.244.0.1"


class ControlPlane:
    """Its namespace `test` admits only pods that meet the restricted standard."""

    def __init__(self, folder):
        self.folder = folder
        self.enter = []
        self.processes = {}
        self._config = folder / "kubeconfig"

    def __enter__(self):
        try:
            self.start()
        except BaseException as error:
            self.__exit__(error)
            raise
        return self

    def __exit__(self, error, *_):
        for name, process in reversed(self.processes.items()):
            process.stop()
            if error:
                print(f"--- {name}\n{process.output[-3000:]}")

    def spawn(self, program, *arguments):
        self.processes[Path(program).name] = Command(*self.enter, program, *arguments)

    def write(self, name, content):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return self.folder / name

    def start(self):
        host, key = "127.2.0.1", self.folder / "accounts.key"
        etcd, peer, port = (reserve_port(host) for _ in range(3))
        sh("openssl", "genrsa", "-out", key, 2048)
        self.spawn(
            os.environ.get("ETCD", "etcd"),
            f"--data-dir={self.folder}/etcd",
            f"--listen-peer-urls=http://{host}:{peer}",
            *(f"--{kind}-client-urls=http://{host}:{etcd}" for kind in ("listen", "advertise")),
        )
        self.spawn(
            "kube-apiserver",
            f"--etcd-servers=http://{host}:{etcd}",
            f"--bind-address={host}",
            f"--secure-port={port}",
            f"--advertise-address={NODE_IP}",
            f"--cert-dir={self.folder}/certificates",
            f"--token-auth-file={self.write('tokens', 'secret,admin,admin,system:masters')}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-account-issuer=test",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--endpoint-reconciler-type=none",
            "--kubelet-preferred-address-types=InternalIP",
            "--feature-gates=PodTopologyLabelsAdmission=true",
        )
        cluster = {"server": f"https://{host}:{port}", "insecure-skip-tls-verify": True}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": "secret"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "test"}}],
            "current-context": "test",
        }
        self.write("kubeconfig", {"apiVersion": "v1", "kind": "Config", **config}).chmod(0o600)
        until(lambda: self.kubectl("get", "--raw=/readyz"))
        self.spawn("kube-controller-manager", *self._client_options())
        self.kubectl("create", "namespace", "test")
        self.kubectl("label", "namespace", "test", "pod-security.kubernetes.io/enforce=restricted")
        until(lambda: self.kubectl("get", "serviceaccount", "default"))

    def _client_options(self):
        return f"--kubeconfig={self._config}", "--leader-elect=false", "--secure-port=0"

    def kubectl(self, *arguments, **options):
        own = f"--kubeconfig={self._config}", f"--cache-dir={self.folder}/cache"
        return sh(*self.enter, "kubectl", *own, *arguments, **options)

    def helm(self, *arguments, **options):
        return sh(*self.enter, "helm", f"--kubeconfig={self._config}", *arguments, **options)

    def apply(self, manifest):
        self.kubectl("apply", "--filename=-", input=json.dumps(manifest))

    def list(self, kinds, release, component=None):
        labels = f"app.kubernetes.io/instance={release}" + (
            f",app.kubernetes.io/component={component}" * bool(component)
        )
        return json.loads(self.kubectl("get", kinds, f"--selector={labels}", "--output=json"))["items"]


class OneNode(ControlPlane):
    """All of it runs in new network, mount and process namespaces, so that ending their first process ends it all."""

    def __init__(self, folder, images):
        super().__init__(folder)
        self._images = images

    def start(self):
        # The kubelet insists on some kernel settings. It finds them in files, and the machine's own stay as they are.
        settings = {"vm/overcommit_memory": 1, "vm/panic_on_oom": 0, "kernel/panic": 10, "kernel/panic_on_oops": 1}
        settings |= {"kernel/keys/root_maxkeys": 1000000, "kernel/keys/root_maxbytes": 25000000}
        script = [
            *(
                f"mount --bind {self.write(name.replace('/', '.'), str(value))} /proc/sys/{name}"
                for name, value in settings.items()
            ),
            *(f"mount -t tmpfs tmpfs {folder}" for folder in ("/run", "/var/log", "/var/lib")),
            "mount --make-rshared /",
            "ip link set lo up",
            "ip link add pods type bridge",
            f"ip address add {NODE_IP}/24 dev pods",
            "ip link set pods up",
            "echo ready",
            "while :; do sleep 3600 & wait; done",
        ]
        self.spawn("unshare", "--net", "--pid", "--uts", "--mount-proc", "--kill-child", "sh", "-ec", "\n".join(script))
        self.processes["unshare"].line("ready")
        parent = self.processes["unshare"].process.pid
        first = Path(f"/proc/{parent}/task/{parent}/children").read_text().strip()
        self.enter = ["nsenter", f"--target={first}", "--net", "--pid", "--uts", "--mount"]
        self._start_runtime()
        super().start()
        self.spawn("kube-scheduler", *self._client_options())
        zone = f"kubernetes cluster.local {{\nkubeconfig {self._config} test\nttl 1\n}}"
        self.spawn("coredns", "-conf", self.write("Corefile", f".:53 {{\n{zone}\n}}\n"))
        self._start_kubelet()

    def _start_runtime(self):
        bridge = {"type": "bridge", "bridge": "pods", "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}}
        network = self.write("cni/pods.conflist", {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]})
        plugins = next(Path(shutil.which("kubelet")).parents[1].rglob("host-local")).parent
        settings = f"""
            version = 2
            root = "{self.folder}/containerd"
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{self._images["pause"]}"
            restrict_oom_score_adj = true
            disable_apparmor = true
            cni = {{ bin_dir = "{plugins}", conf_dir = "{network.parent}" }}
            [plugins."io.containerd.internal.v1.opt"]
            path = "/run/opt"
        """
        self.spawn("containerd", "--config", self.write("containerd.toml", settings))
        archive = self.folder / "images.tar"
        sh("docker", "save", "--output", archive, *(self._images[name] for name in ("pause", "etcd", "cpu")))
        until(lambda: sh(*self.enter, "ctr", "--namespace=k8s.io", "images", "import", archive))

    def _start_kubelet(self):
        settings = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "clusterDNS": [NODE_IP],
            "clusterDomain": "cluster.local",
            "resolvConf": "",
            "failSwapOn": False,
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "makeIPTablesUtilChains": False,
            "evictionHard": {"memory.available": "1Mi"},
            "imageGCHighThresholdPercent": 100,
            "localStorageCapacityIsolation": False,
        }
        self.spawn(
            "kubelet",
            f"--kubeconfig={self._config}",
            f"--config={self.write('kubelet.json', settings)}",
            f"--root-dir={self.folder}/kubelet",
            f"--node-ip={NODE_IP}",
            "--hostname-override=node",
            "--node-labels=topology.kubernetes.io/zone=north",
        )
        until(lambda: " Ready " in self.kubectl("get", "nodes"))

    def add_volume(self, name, mode):
        path = self.folder / name
        path.mkdir()
        path.chmod(0o777)
        spec = {"capacity": {"storage": "100Gi"}, "accessModes": [mode], "hostPath": {"path": str(path)}}
        self.apply({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec})
        return path

    def get(self, pod, port, route):
        return self.kubectl("get", f"--raw=/api/v1/namespaces/test/pods/{pod}:{port}/proxy{route}")
