"""Runs a rendered pod as local processes, unchanged, and treats it as a kubelet would.

Each container is process 1 in a sandbox with the pod's user, address, volumes and read-only root.
This checkout and its Python stand in for the image, and the Valkey on PATH for Valkey's.
"""

import contextlib
import http.client
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.deploy.chart import ROLE, command_and_environment
from tests.support.deploy.network import host_on_network
from tests.support.programs import ROOT, program

SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/sys", "/etc/ld.so.cache", "/etc/ssl"]
IMAGE = [*SYSTEM, sys.base_prefix, sys.prefix, str(ROOT)]
POLL_SECONDS = 0.2
READY_POLL_SECONDS = 1.0


@dataclass
class Surroundings:
    folder: Path
    hosts: dict
    secrets: dict
    """The entries of each, by name."""
    claims: dict
    """The folder of each that the user brings, which pods may only read."""
    own_claims: dict
    """The folder of each that the release makes."""


class Pod:
    def __init__(self, template, number, surroundings, group):
        self.labels = template["metadata"]["labels"]
        self.role = self.labels[ROLE]
        self.name = f"{self.role}-{number}"
        self.spec = template["spec"]
        self.exits = []
        self.folder = surroundings.folder / self.name
        self.folder.mkdir()
        self.namespace, self.address = host_on_network(number)
        names = {"localhost": "127.0.0.1", self.name: self.address, **surroundings.hosts}
        (self.folder / "hosts").write_text("".join(f"{a} {n}\n" for n, a in names.items()))
        self.volumes = {
            volume["name"]: self._volume(volume, template["metadata"], surroundings)
            for volume in self.spec.get("volumes") or []
        }
        self.ending = threading.Event()
        self._containers = [
            Container(self, spec, surroundings.secrets, group) for spec in self.spec["containers"]
        ]

    @property
    def ready(self):
        return not self.ending.is_set() and all(each.ready for each in self._containers)

    def port(self, name):
        ports = (port for each in self._containers for port in each.spec["ports"])
        return next(port["containerPort"] for port in ports if port["name"] == name)

    def passes(self, probe):
        return all(each.passes(probe) for each in self._containers)

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def delete(self):
        """Takes it out of the Services, runs its hook, and sends SIGTERM."""
        self.ending.set()
        if hooks := self._containers[0].spec.get("lifecycle"):
            time.sleep(hooks["preStop"]["sleep"]["seconds"])
        self.send(signal.SIGTERM)

    def terminate(self):
        self.ending.set()
        self.send(signal.SIGTERM)

    def send(self, number):
        for each in self._containers:
            each.send(number)

    def running(self):
        return any(each.process.poll() is None for each in self._containers)

    def wait(self, seconds=None):
        seconds = seconds or self.spec.get("terminationGracePeriodSeconds", 30)
        return max((each.process.wait(seconds) for each in self._containers), key=abs)

    def kill(self):
        self.ending.set()
        self.send(signal.SIGKILL)
        for each in self._containers:
            each.kill()
        self.namespace.close()

    def _volume(self, volume, metadata, surroundings):
        """The sandbox's option that mounts it, but for the path."""
        folder = self.folder / volume["name"]
        folder.mkdir()
        match volume:
            case {"emptyDir": {"medium": "Memory", "sizeLimit": size}}:
                return ["--size", int(size[:-2]) << {"Mi": 20, "Gi": 30}[size[-2:]], "--tmpfs"]
            case {"emptyDir": _}:
                return ["--bind", folder]
            case {"persistentVolumeClaim": {"claimName": name}} if name in surroundings.own_claims:
                return ["--bind", surroundings.own_claims[name]]
            case {"persistentVolumeClaim": {"claimName": name}}:
                return ["--ro-bind", surroundings.claims[name]]
            case {"downwardAPI": {"items": items}}:
                fields = {
                    f"metadata.annotations['{k}']": v for k, v in metadata["annotations"].items()
                }
                for item in items:
                    (folder / item["path"]).write_text(fields[item["fieldRef"]["fieldPath"]])
                return ["--ro-bind", folder]
            case {"secret": {"secretName": name, **settings}}:
                entries = surroundings.secrets[name]
                if "items" in settings:
                    entries = {item["path"]: entries[item["key"]] for item in settings["items"]}
                (folder / "..data").mkdir()
                for key, text in entries.items():
                    (folder / "..data" / key).write_text(text)
                    (folder / key).symlink_to(f"..data/{key}")
                return ["--ro-bind", folder]
        raise AssertionError(f"The tests cannot mount {volume}.")


class Container:
    def __init__(self, pod, spec, secrets, group):
        self.spec = spec
        self.ready = False
        self._pod = pod
        command, variables = command_and_environment(spec, pod.address, secrets, group)
        self._image, programs = IMAGE, Path(sys.executable).parent
        if command[0] == "valkey-server":
            programs = Path(program("valkey-server")).resolve().parent
            self._image = [*SYSTEM, programs.parent]
        self._environment = {"PATH": f"{programs}:/usr/bin:/bin", **variables}
        self._enter = [program("nsenter"), f"--net=/proc/{os.getpid()}/fd/{pod.namespace.fileno()}"]
        self._command = [*self._enter, *self._sandbox(), "--", *command]
        self._start()
        self._kubelet = threading.Thread(target=self._tend, daemon=True)
        self._kubelet.start()

    def passes(self, probe):
        settings = self.spec[probe]
        if "exec" in settings:
            command = [*self._enter, *settings["exec"]["command"]]
            options = {"env": self._environment, "timeout": settings["timeoutSeconds"]}
            with contextlib.suppress(subprocess.TimeoutExpired):
                return not subprocess.run(command, capture_output=True, **options).returncode
            return False
        target = settings["httpGet"]
        port = self._pod.port(target["port"])
        connection = http.client.HTTPConnection(self._pod.address, port, settings["timeoutSeconds"])
        try:
            connection.request("GET", target["path"])
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()

    def send(self, number):
        """To the container's first process. When that ends, the kernel kills the others."""
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(self.process.pid).children():
                process.send_signal(number)

    def kill(self):
        self.process.kill()
        self._kubelet.join()
        self.process.wait()

    def _start(self):
        with (self._pod.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                self._command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _tend(self):
        if self._pod.spec.get("restartPolicy") == "Never":
            return
        while True:
            self._probe_until_exit()
            self.ready = False
            # A sandbox dies with the thread that started it, so this one outlasts it.
            status = self.process.wait()
            if self._pod.ending.is_set():
                return
            self._pod.exits.append(status)
            self._start()

    def _probe_until_exit(self):
        """Asks more often than a kubelet, but gives up on a probe only after as long as it does."""
        started = False
        passed = dict.fromkeys(["startupProbe", "readinessProbe", "livenessProbe"], time.time())

        def failed(probe):
            if self.passes(probe):
                passed[probe] = time.time()
            settings = self.spec[probe]
            patience = settings["periodSeconds"] * settings["failureThreshold"]
            return time.time() - passed[probe] > patience

        while self.process.poll() is None:
            if self._pod.ending.wait(READY_POLL_SECONDS if self.ready else POLL_SECONDS):
                return
            if not started:
                passed["livenessProbe"] = time.time()
                started = self.passes("startupProbe")
            elif self.ready:
                self.ready = not failed("readinessProbe")
            else:
                self.ready = self.passes("readinessProbe")
                passed["readinessProbe"] = time.time()
            if failed("livenessProbe" if started else "startupProbe"):
                self.send(signal.SIGKILL)

    def _sandbox(self):
        pod, user = self._pod, self._pod.spec["securityContext"]
        words = [program("bwrap"), "--die-with-parent", "--as-pid-1", "--chdir", "/"]
        words += [f"--unshare-{kind}" for kind in ("user", "pid", "ipc", "uts")]
        words += ["--uid", user["runAsUser"], "--gid", user["runAsGroup"], "--hostname", pod.name]
        words += ["--proc", "/proc", "--dev", "/dev"]
        for mount in self.spec.get("volumeMounts") or []:
            *option, source = pod.volumes[mount["name"]]
            if "subPath" in mount:
                (source := source / mount["subPath"]).mkdir(exist_ok=True)
            words += [*option, source, mount["mountPath"]]
        for path in self._image:
            words += ["--ro-bind-try", path, path]
        words += ["--ro-bind", pod.folder / "hosts", "/etc/hosts"]
        if self.spec["securityContext"]["readOnlyRootFilesystem"]:
            words += ["--remount-ro", "/"]
        return list(map(str, words))
