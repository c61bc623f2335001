"""Runs a rendered pod as a local process, unchanged, and treats it as a kubelet would.

The process is number 1 in a sandbox with the pod's user, address, volumes and read-only root.
This checkout and its Python stand in for the image.
"""

import contextlib
import http.client
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from tests.support.deploy.chart import ROLE, command_and_environment
from tests.support.deploy.network import host_on_network
from tests.support.programs import ROOT, program

SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/sys", "/etc/ld.so.cache", "/etc/ssl"]
IMAGE = [*SYSTEM, sys.base_prefix, sys.prefix, str(ROOT)]
POLL_SECONDS = 0.2


class Pod:
    def __init__(self, template, number, folder, hosts, secrets, claims):
        """`secrets` and `claims` are by name: a dict of entries, and a folder."""
        self.labels = template["metadata"]["labels"]
        self.role = self.labels[ROLE]
        self.name = f"{self.role}-{number}"
        self.spec = template["spec"]
        (self.container,) = self.spec["containers"]
        self.ready = False
        self.exits = []
        self._folder = folder / self.name
        self._folder.mkdir()
        self._namespace, self.address = host_on_network(number)
        names = {"localhost": "127.0.0.1", self.name: self.address, **hosts}
        (self._folder / "hosts").write_text("".join(f"{a} {n}\n" for n, a in names.items()))
        command, variables = command_and_environment(self.container, self.address, secrets)
        self._environment = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", **variables}
        self._command = [*self._sandbox(secrets, claims), "--", *command]
        self._ending = threading.Event()
        self._start()
        self._kubelet = threading.Thread(target=self._tend, daemon=True)
        self._kubelet.start()

    def port(self, name):
        return next(p["containerPort"] for p in self.container["ports"] if p["name"] == name)

    def passes(self, probe):
        target = self.container[probe]["httpGet"]
        timeout = self.container[probe]["timeoutSeconds"]
        connection = http.client.HTTPConnection(self.address, self.port(target["port"]), timeout)
        try:
            connection.request("GET", target["path"])
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()

    def log(self):
        return (self._folder / "log").read_text(errors="replace")

    def send(self, number):
        """To the container's first process. When that ends, the kernel kills the others."""
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(self._process.pid).children():
                process.send_signal(number)

    def delete(self):
        """Takes it out of the Services, runs its hook, and sends SIGTERM."""
        self._ending.set()
        self.ready = False
        if hooks := self.container.get("lifecycle"):
            time.sleep(hooks["preStop"]["sleep"]["seconds"])
        self.terminate()

    def terminate(self):
        self._ending.set()
        self.send(signal.SIGTERM)

    def wait(self, seconds=None):
        return self._process.wait(seconds or self.spec.get("terminationGracePeriodSeconds", 30))

    def kill(self):
        self._ending.set()
        self.ready = False
        self.send(signal.SIGKILL)
        self._process.kill()
        self._kubelet.join()
        self._process.wait()
        self._namespace.close()

    def _start(self):
        enter = [program("nsenter"), f"--net=/proc/{os.getpid()}/fd/{self._namespace.fileno()}"]
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                enter + self._command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _tend(self):
        if self.spec.get("restartPolicy") == "Never":
            return
        while True:
            self._probe_until_exit()
            self.ready = False
            # A sandbox dies with the thread that started it, so this one outlasts it.
            status = self._process.wait()
            if self._ending.is_set():
                return
            self.exits.append(status)
            self._start()

    def _probe_until_exit(self):
        """Asks more often than a kubelet, but gives up on a probe only after as long as it does."""
        started = False
        passed = dict.fromkeys(["startupProbe", "readinessProbe", "livenessProbe"], time.time())

        def failed(probe):
            if self.passes(probe):
                passed[probe] = time.time()
            settings = self.container[probe]
            patience = settings["periodSeconds"] * settings["failureThreshold"]
            return time.time() - passed[probe] > patience

        while self._process.poll() is None and not self._ending.wait(POLL_SECONDS):
            if not started:
                passed["livenessProbe"] = time.time()
                started = self.passes("startupProbe")
            elif self.ready:
                self.ready = not failed("readinessProbe") and not self._ending.is_set()
            else:
                self.ready = self.passes("readinessProbe") and not self._ending.is_set()
                passed["readinessProbe"] = time.time()
            if failed("livenessProbe" if started else "startupProbe"):
                self.send(signal.SIGKILL)

    def _sandbox(self, secrets, claims):
        user = self.spec["securityContext"]
        words = [program("bwrap"), "--die-with-parent", "--as-pid-1", "--chdir", "/"]
        words += [f"--unshare-{kind}" for kind in ("user", "pid", "ipc", "uts")]
        words += ["--uid", user["runAsUser"], "--gid", user["runAsGroup"], "--hostname", self.name]
        words += ["--proc", "/proc", "--dev", "/dev"]
        volumes = {volume["name"]: volume for volume in self.spec.get("volumes") or []}
        for mount in self.container.get("volumeMounts") or []:
            words += [*self._volume(volumes[mount["name"]], secrets, claims), mount["mountPath"]]
        for path in IMAGE:
            words += ["--ro-bind-try", path, path]
        words += ["--ro-bind", self._folder / "hosts", "/etc/hosts"]
        if self.container["securityContext"]["readOnlyRootFilesystem"]:
            words += ["--remount-ro", "/"]
        return list(map(str, words))

    def _volume(self, volume, secrets, claims):
        folder = self._folder / volume["name"]
        folder.mkdir()
        match volume:
            case {"emptyDir": {"medium": "Memory", "sizeLimit": size}}:
                return ["--size", int(size[:-2]) << {"Mi": 20, "Gi": 30}[size[-2:]], "--tmpfs"]
            case {"emptyDir": _}:
                return ["--bind", folder]
            case {"persistentVolumeClaim": {"claimName": name}}:
                return ["--ro-bind", claims[name]]
            case {"secret": {"secretName": name, **settings}}:
                entries = secrets[name]
                if "items" in settings:
                    entries = {item["path"]: entries[item["key"]] for item in settings["items"]}
                (folder / "..data").mkdir()
                for key, text in entries.items():
                    (folder / "..data" / key).write_text(text)
                    (folder / key).symlink_to(f"..data/{key}")
                return ["--ro-bind", folder]
        raise AssertionError(f"The tests cannot mount {volume}.")
