"""A release whose pods and Services run on this machine."""

import contextlib
import functools
import itertools

from tests.support.deploy.network import ServicePort, private_network
from tests.support.deploy.pods import Pod, Surroundings
from tests.support.server import eventually


class LocalRelease:
    def __init__(self, release, folder, secrets, claims, cleanup):
        self.release = release
        self.pods = []
        self.hosts = {}
        self._cleanup = cleanup
        self._numbers = itertools.count()
        own = {
            c["metadata"]["name"]: folder / "claim" for c in release.all("PersistentVolumeClaim")
        }
        for path in own.values():
            path.mkdir()
        self.secrets = release.secrets() | secrets
        self._surroundings = Surroundings(folder, self.hosts, self.secrets, claims, own)
        services = [s for s in release.all("Service") if s["spec"].get("clusterIP") != "None"]
        for number, service in enumerate(services, 1):
            address = self.hosts[service["metadata"]["name"]] = f"10.96.0.{number}"
            for port in service["spec"]["ports"]:
                endpoints = functools.partial(self._endpoints, service["spec"]["selector"], port)
                cleanup.callback(ServicePort(address, port["port"], endpoints).close)

    def start(self, role, release=None, group="a-group"):
        """`release` is another version of this one, and `group` a LeaderWorkerSet's."""
        template = (release or self.release).pods[role]
        pod = Pod(template, next(self._numbers), self._surroundings, group)
        self._cleanup.callback(pod.kill)
        self.pods.append(pod)
        return pod

    def wait_until_ready(self, *pods, restarts=0):
        def ready():
            for pod in pods:
                assert len(pod.exits) <= restarts, f"{pod.name} ended:\n{pod.log()}"
            return all(pod.ready for pod in pods)

        eventually(ready, 240)

    def logs(self):
        return "\n".join(f"--- {pod.name} {pod.exits}\n{pod.log()[-4000:]}" for pod in self.pods)

    def _endpoints(self, selector, port):
        ready = [pod for pod in self.pods if pod.ready and selector.items() <= pod.labels.items()]
        return [(pod.address, pod.port(port["targetPort"])) for pod in ready]


@contextlib.contextmanager
def run_locally(release, folder, secrets, claims):
    """Starts no pod. Meanwhile this thread is on the pods' network, and on no other."""
    with private_network(), contextlib.ExitStack() as cleanup:
        local = LocalRelease(release, folder, secrets, claims, cleanup)
        try:
            yield local
        finally:
            print(local.logs())
