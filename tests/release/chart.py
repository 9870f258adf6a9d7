"""The chart's values: each one's default, and another value that changes what the chart makes."""

import json
import re
import shutil
import subprocess

#: Some values have an effect only beside others.
CONTEXTS = {
    "default": {},
    "features": {
        "worker.gpu": True,
        "checkpoints.enabled": True,
        "etcd.external.endpoints": ["https://etcd.example:2379"],
        "monitoring.serviceMonitor": True,
    },
    "three workers": {"worker.replicas": 3},
}
_OTHERS = {
    "pullPolicy": "Always",
    "gpuResource": "example.com/gpu",
    "shmSize": "3Gi",
    "size": "3Gi",
    "accessMode": "ReadWriteOnce",
    "timeout": "7s",
    "stepTimeout": "7m",
    "interval": "7s",
    "antiAffinity": "hard",
    "level": "debug",
    "format": "json",
    "endpoints": ["https://other.example:2379"],
    "command": ["other"],
    "resources": {"limits": {"cpu": "3"}},
    "tolerations": [{"key": "other"}],
    "envFrom": [{"secretRef": {"name": "other"}}],
    "monitoringFrom": [{"podSelector": {}}],
    "podSecurityContext": {"runAsUser": 7},
    "securityContext": {"runAsUser": 7},
    "affinity": {"nodeAffinity": {}},
}


def _helm(chart, values):
    command = ["helm", "template", "pinned", chart, "--values=-"]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout


def render(chart, settings):
    """What the chart makes of `settings`, whose keys are paths, without the token, which is random."""
    values = {}
    for path, value in settings.items():
        *parents, name = path.split(".")
        level = values
        for parent in parents:
            level = level.setdefault(parent, {})
        level[name] = value
    return re.sub(r"(?m)^ +token: .*", "", _helm(chart, values))


def _leaves(schema, values, prefix=""):
    for name, value in values.items():
        if "properties" in (own := schema["properties"][name]) and "required" in own:
            yield from _leaves(own, value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _other(path, default):
    if (name := path.rsplit(".", 1)[-1]) in _OTHERS:
        return _OTHERS[name]
    if type(default) is int:
        return 3 if default < 3 else default + 1
    return {bool: not default, str: "other", list: [{"name": "other"}], dict: {"other": "other"}}[type(default)]


def describe(chart, scratch):
    printer = shutil.copytree(chart, scratch / "printer", ignore=shutil.ignore_patterns("templates"))
    (printer / "templates").mkdir()
    (printer / "templates/values.yaml").write_text("{{ toJson .Values }}")
    defaults = json.loads(_helm(printer, {}).splitlines()[2])
    plain = {name: render(chart, context) for name, context in CONTEXTS.items()}
    assert plain["default"] == render(chart, {}), "the chart makes something else each time"

    def has_effect(context, path, other):
        try:
            return render(chart, CONTEXTS[context] | {path: other}) != plain[context]
        except AssertionError:
            return False

    found = {}
    for path, default in _leaves(json.loads((chart / "values.schema.json").read_text()), defaults):
        other = _other(path, default)
        context = next((context for context in CONTEXTS if has_effect(context, path, other)), None)
        assert context, f"{path}={other} has no effect; add a value or a context in which it has one"
        found[path] = {"default": default, "other": other, "context": CONTEXTS[context]}
    return found
