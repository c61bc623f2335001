"""Runs helm on the chart, and reads what it renders as Kubernetes would."""

import base64
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import yaml

from tests.support.programs import ROOT, program

CHART = ROOT / "helm"
EXAMPLES = {path.stem: path for path in sorted((CHART / "examples").glob("*.yaml"))}
REQUIRED = {"image": {"repository": "registry.test/instep"}, "model": {"name": "owner/model"}}
ROLE = "app.kubernetes.io/component"
# The LeaderWorkerSet operator gives each group's pods a value of their own.
GROUP_KEY = "metadata.labels['leaderworkerset.sigs.k8s.io/group-key']"

# Every value that adds to a pod or to the release, but KubeRay.
EVERYTHING = {
    "image": {"tag": "1", "pullSecrets": ["registry"]},
    "model": {
        "revision": "main",
        "servedName": "served",
        "dtype": "float32",
        "quantize": "q8_0",
        "maxContext": 1_000_000,
    },
    "draft": {"source": "ngram", "tokens": 3},
    "modelCache": {"persistentVolumeClaim": {"claimName": "models"}},
    "secrets": {
        "hubToken": {"name": "hub"},
        "apiKeys": {"name": "api-keys"},
        "adminKey": {"name": "admin"},
        "tls": {"name": "tls"},
        "rayToken": {"name": "ray"},
        "contextStore": {"name": "redis"},
        "headRedis": {"name": "redis"},
    },
    "allowedHosts": ["*.corp.test"],
    "allowedOrigins": ["https://app.test", "vscode-webview://*"],
    "extraArgs": ["--cache-tokens=4096"],
    "extraEnv": [{"name": "TZ", "value": "UTC"}],
    "extraVolumes": [{"name": "extra", "emptyDir": {}}],
    "extraVolumeMounts": [{"name": "extra", "mountPath": "/extra"}],
    "worker": {
        "tensorParallel": 2,
        "pipelineParallel": 3,
        "podAnnotations": {"a": "b"},
        "nodeSelector": {"pool": "gpu"},
        "podLabels": {"team": "a"},
        "rdma": {"resource": "rdma/hca"},
        "topologySpreadConstraints": [
            {"topologyKey": "zone", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
        ],
        "initContainers": [{"name": "fetch", "image": "registry.test/fetch"}],
        "sidecars": [{"name": "logs", "image": "registry.test/logs"}],
    },
    "adapters": {"sql": "owner/adapter"},
    "gateway": {"enabled": True, "parentRefs": [{"name": "a"}], "hostnames": ["gate.test"]},
    "networkPolicy": {"clients": [{"namespaceSelector": {"matchLabels": {"team": "a"}}}]},
    "ingress": {"enabled": True, "host": "llm.test", "className": "a", "tlsSecretName": "tls"},
    "serviceMonitor": {"enabled": True, "labels": {"a": "b"}, "tlsConfig": {"serverName": "a"}},
    "prometheusRule": {"enabled": True, "labels": {"a": "b"}},
    "dashboards": {"enabled": True},
}


def helm(*arguments, values=(), kubeconfig=None):
    """Each of `values` is a file or a dict. The developer's own clusters are out of its reach."""
    with tempfile.TemporaryDirectory() as home:
        command = [program("helm"), *map(str, arguments)]
        for number, layer in enumerate(values):
            path = layer if isinstance(layer, Path) else Path(home, f"{number}.yaml")
            if path is not layer:
                path.write_text(json.dumps(layer, ensure_ascii=False), "utf-8")
            command.append(f"--values={path}")
        if kubeconfig is None:
            kubeconfig = Path(home, "no-cluster")
            kubeconfig.touch(0o600)
        environment = {"HOME": home, "PATH": os.environ["PATH"], "KUBECONFIG": str(kubeconfig)}
        return subprocess.run(command, env=environment, capture_output=True, text=True)


def succeeded(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Release:
    """The objects of a release, rendered with no cluster."""

    def __init__(self, *values, name="llm"):
        result = helm("template", name, CHART, "--namespace=team", values=[REQUIRED, *values])
        self.objects = [item for item in yaml.load_all(succeeded(result), yaml.CSafeLoader) if item]

    def all(self, kind):
        return [item for item in self.objects if item["kind"] == kind]

    def one(self, kind, suffix=""):
        (found,) = [item for item in self.all(kind) if item["metadata"]["name"].endswith(suffix)]
        return found

    @property
    def pods(self):
        """Each pod or pod template, by its role."""
        found = self.all("Pod")
        for kind in ("Deployment", "ReplicaSet", "StatefulSet"):
            found += [item["spec"]["template"] for item in self.all(kind)]
        for item in self.objects:
            found += operators_pods(item)
        return {pod["metadata"]["labels"][ROLE]: pod for pod in found}

    def container(self, role):
        (container,) = self.pods[role]["spec"]["containers"]
        return container

    def secrets(self):
        return {
            secret["metadata"]["name"]: {
                key: base64.b64decode(value).decode() for key, value in secret["data"].items()
            }
            for secret in self.all("Secret")
        }


def operators_pods(item):
    """The templates of the pods that an operator would make for this object."""
    match item:
        case {"kind": "RayCluster", "spec": spec}:
            return [g["template"] for g in (spec["headGroupSpec"], *spec["workerGroupSpecs"])]
        case {"kind": "LeaderWorkerSet", "spec": {"leaderWorkerTemplate": group}}:
            return [group["leaderTemplate"], group["workerTemplate"]]
    return []


def expand(text, variables):
    """As the kubelet does: $(NAME) is a variable, if there is one, and $$ is one $."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)",
        lambda found: "$" if found[0] == "$$" else variables.get(found[1], found[0]),
        text,
    )


def command_and_environment(container, address, secrets, group="a-group"):
    variables = {}
    for entry in container.get("env", []):
        match entry:
            case {"value": value}:
                variables[entry["name"]] = expand(value, variables)
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                variables[entry["name"]] = address
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}} if path == GROUP_KEY:
                variables[entry["name"]] = group
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                variables[entry["name"]] = secrets[name][key]
            case _:
                raise AssertionError(f"The tests cannot read {entry}.")
    words = container["command"] + container["args"]
    return [expand(word, variables) for word in words], variables


def selects(selector, labels):
    wanted = selector.get("matchLabels", {}).items()
    rules = selector.get("matchExpressions", [])
    assert all(rule["operator"] == "In" for rule in rules)
    return wanted <= labels.items() and all(labels.get(r["key"]) in r["values"] for r in rules)
