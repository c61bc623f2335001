"""A real Kubernetes control plane on loopback. It has no nodes, so no pod ever runs."""

import contextlib
import json
import os
import secrets
import ssl
import subprocess

import httpx

from tests.support.deploy.chart import helm
from tests.support.deploy.definitions import definitions
from tests.support.programs import program
from tests.support.server import eventually
from tests.support.shared_ray import free_port

CONTROLLERS = (
    "deployment,replicaset,statefulset,serviceaccount,garbagecollector,disruption,pvc-protection"
)


def make_certificate(folder, names="IP:127.0.0.1"):
    """Returns the paths of a self-signed certificate and of its key."""
    certificate, key = folder / "tls.crt", folder / "tls.key"
    request = "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext"
    command = [program("openssl"), *request.split(), f"subjectAltName={names}"]
    subprocess.run([*command, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return certificate, key


class ControlPlane:
    def __init__(self, folder):
        self._folder = folder
        self._processes = {}
        self.kubeconfig = folder / "kubeconfig"

    def start(self):
        etcd, peer, port = (f"127.0.0.1:{free_port()}" for _ in range(3))
        certificate, key = make_certificate(self._folder)
        token = secrets.token_hex()
        tokens = self._folder / "tokens.csv"
        tokens.write_text(f"{token},test,test,system:masters\n")
        self._write_kubeconfig(f"https://{port}", certificate, token)
        self._run(
            "etcd",
            data_dir=self._folder / "etcd",
            listen_client_urls=f"http://{etcd}",
            advertise_client_urls=f"http://{etcd}",
            listen_peer_urls=f"http://{peer}",
            initial_advertise_peer_urls=f"http://{peer}",
            initial_cluster=f"default=http://{peer}",
        )
        self._run(
            "kube-apiserver",
            etcd_servers=f"http://{etcd}",
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            secure_port=port.partition(":")[2],
            tls_cert_file=certificate,
            tls_private_key_file=key,
            token_auth_file=tokens,
            authorization_mode="RBAC",
            service_account_issuer="test",
            service_account_key_file=key,
            service_account_signing_key_file=key,
            service_cluster_ip_range="10.96.0.0/16",
        )
        self.http = httpx.Client(
            base_url=f"https://{port}",
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=certificate),
            trust_env=False,
            timeout=60,
        )
        eventually(self._ready, 180)
        for definition in definitions():
            self._define(definition)
        self._run(
            "kube-controller-manager",
            kubeconfig=self.kubeconfig,
            controllers=CONTROLLERS,
            leader_elect="false",
            secure_port=0,
            kube_api_qps=200,
            flex_volume_plugin_dir=self._folder,
        )

    def stop(self):
        for process in reversed(self._processes.values()):
            process.kill()
            process.wait()

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def create(self, path, body):
        response = self.http.post(path, json=body)
        assert response.status_code == 201, response.text
        return response.json()

    def namespace(self):
        """A new one, which enforces the restricted level and warns of templates that break it."""
        name = f"team-{secrets.token_hex(4)}"
        labels = {f"pod-security.kubernetes.io/{m}": "restricted" for m in ("enforce", "warn")}
        self.create("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        account = f"/api/v1/namespaces/{name}/serviceaccounts/default"
        eventually(lambda: self.http.get(account).is_success, 120)
        return Namespace(self, name)

    def _run(self, name, **flags):
        words = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
        with (self._folder / f"{name}.log").open("w") as log:
            self._processes[name] = subprocess.Popen(
                [program(name), *words],
                env={"PATH": os.environ["PATH"]},
                stdout=log,
                stderr=log,
            )

    def _ready(self):
        for name, process in self._processes.items():
            assert process.poll() is None, (self._folder / f"{name}.log").read_text()[-3000:]
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/readyz").is_success

    def _write_kubeconfig(self, url, certificate, token):
        cluster = {"server": url, "certificate-authority": str(certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))

    def _define(self, definition):
        self.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        spec = definition["spec"]
        path = f"/apis/{spec['group']}/{spec['versions'][0]['name']}/{spec['names']['plural']}"
        eventually(lambda: self.http.get(path).is_success)


class Namespace:
    def __init__(self, plane, name):
        self.plane = plane
        self.name = name

    def helm(self, *arguments, values=()):
        place = f"--namespace={self.name}"
        return helm(*arguments, place, values=values, kubeconfig=self.plane.kubeconfig)

    def path(self, plural, version="v1"):
        return f"/{'apis' if '/' in version else 'api'}/{version}/namespaces/{self.name}/{plural}"

    def list(self, plural, version="v1"):
        return self.plane.get(self.path(plural, version))["items"]

    def patch(self, path, changes, manager):
        """A JSON patch, as another controller would send it."""
        self.plane.http.patch(
            path,
            params={"fieldManager": manager},
            headers={"Content-Type": "application/json-patch+json"},
            content=json.dumps([{"op": "add", "path": p, "value": v} for p, v in changes.items()]),
        ).raise_for_status()

    def offer(self, pod):
        """Asks whether the pod would be admitted, and stores nothing."""
        body = {"metadata": pod["metadata"] | {"name": "offered"}, "spec": pod["spec"]}
        body["metadata"].pop("namespace", None)
        options = {"dryRun": "All", "fieldValidation": "Strict"}
        return self.plane.http.post(self.path("pods"), params=options, json=body)

    def mark_ready(self, pod):
        """What a kubelet would report of a pod that has long been ready."""
        ready = {"type": "Ready", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"}
        self.plane.http.patch(
            f"{self.path('pods')}/{pod['metadata']['name']}/status",
            headers={"Content-Type": "application/merge-patch+json"},
            content=json.dumps({"status": {"phase": "Running", "conditions": [ready]}}),
        ).raise_for_status()
