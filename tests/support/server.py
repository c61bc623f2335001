"""Real `instep serve` processes, for tests."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

INSTEP = (sys.executable, "-P", "-m", "instep")
FREE_PORTS = ("--http-port", "0", "--grpc-port", "0")
READY = re.compile(r"^Ready: serving .+ at http://.+:(\d+)/v1 and gRPC .+:(\d+)$", re.MULTILINE)


def eventually(condition, seconds=60, pause=0.02):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition did not hold within {seconds} s."
        time.sleep(pause)
    return value


@contextlib.contextmanager
def paused(processes):
    def send(number):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    try:
        send(signal.SIGSTOP)
        yield
    finally:
        send(signal.SIGCONT)


def messages(output):
    """What was printed, whichever the log's format."""
    return re.sub(r"(?m)^\{.*\}(?=\n)", lambda line: json.loads(line[0])["message"], output)


def environment(extra=None):
    """This process's environment, without any settings of the developer's own server."""
    inherited = {name: value for name, value in os.environ.items() if "INSTEP_" not in name}
    return inherited | (extra or {})


class Server:
    """One `instep serve` or `instep node`, with a session and a temporary folder of its own."""

    def __init__(self, folder, arguments, env, command, cwd, verb="serve"):
        self.temp = folder / "t"
        self.temp.mkdir()
        self._stdout, self._stderr = folder / "stdout", folder / "stderr"
        # Random models repeat themselves, and drafts would end streams that tests mean to cut.
        env = {"TMPDIR": str(self.temp), "INSTEP_DRAFT": "none", **(env or {})}
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            self.process = subprocess.Popen(
                [*command, verb, *map(str, arguments)],
                env=environment(env),
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        self._sessions = {self.process.pid}
        self.http = httpx.Client(
            timeout=120, trust_env=False, limits=httpx.Limits(max_connections=None)
        )

    def wait_for_line(self, pattern="^Ready: .*"):
        def printed():
            self._note_sessions()
            assert self.process.poll() is None, f"The server ended:\n{self.output()}"
            return re.search(pattern, messages(self.stdout()))

        return eventually(printed, 240)

    def wait_until_ready(self):
        http_port, grpc_port = self.wait_for_line(READY).groups()
        self.url = self.http.base_url = f"http://127.0.0.1:{http_port}"
        self.grpc_target = f"127.0.0.1:{grpc_port}"

    def wait_for_exit(self, seconds=90):
        def ended():
            self._note_sessions()
            return self.process.poll() is not None

        eventually(ended, seconds)
        return self.process.returncode

    def stdout(self):
        return self._stdout.read_text()

    def stderr(self):
        return self._stderr.read_text()

    def output(self):
        return self.stdout() + self.stderr()

    def news(self):
        """The output, without the lines that every request leaves."""
        return "\n".join(line for line in self.output().splitlines() if "request_id" not in line)

    def workers(self):
        return self.http.get("/v1/cluster").raise_for_status().json()["workers"]

    def worker_processes(self):
        return [psutil.Process(worker["pid"]) for worker in self.workers()]

    def settled(self, count, without=()):
        """Waits for exactly `count` workers, all ready and none with an id in `without`."""

        def found():
            workers = self.workers()
            good = [w for w in workers if w["state"] == "ready" and w["id"] not in without]
            return len(good) == len(workers) == count and workers

        return eventually(found, 240, pause=0.2)

    def metrics(self):
        """Each sample by its name, summed over labels, and also by `name{label=value}`."""
        values = defaultdict(float)
        text = self.http.get("/metrics").raise_for_status().text
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                values[sample.name] += sample.value
                for label, value in sample.labels.items():
                    values[f"{sample.name}{{{label}={value}}}"] += sample.value
        return dict(values)

    def processes(self):
        """Every live process that the server started, even one whose parent has gone."""
        self._note_sessions()
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if os.getsid(process.pid) in self._sessions and process.status() != "zombie":
                    found.append(process)
        return found

    def _note_sessions(self):
        if self.process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                for child in psutil.Process(self.process.pid).children():
                    self._sessions.add(os.getsid(child.pid))

    def close(self):
        self.http.close()
        self.process.terminate()
        try:
            self.wait_for_exit()
        finally:
            for process in self.processes():
                with contextlib.suppress(psutil.Error):
                    process.kill()


@contextlib.contextmanager
def launch(*arguments, env=None, command=INSTEP, cwd=None, verb="serve"):
    """Starts `instep VERB ARGUMENTS`, and does not wait for it."""
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder), arguments, env, command, cwd, verb)
        try:
            yield server
        except BaseException:
            print(f"The end of the output of instep {verb}:\n{server.news()[-6000:]}")
            raise
        finally:
            server.close()


@contextlib.contextmanager
def serve(model, *flags, **options):
    """A ready server on free ports."""
    with launch(model, *FREE_PORTS, *flags, **options) as server:
        server.wait_until_ready()
        yield server
