"""Servers for real client libraries to call. `make test-clients` runs these tests."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SERVER_ENVIRONMENT = dict(os.environ, OMP_NUM_THREADS="1")
# Libraries read these as they are imported. No client may trace, report or download.
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}
for name in list(os.environ):
    # A developer's own keys, servers and proxies play no part.
    if name.startswith(("ANTHROPIC_", "OPENAI_", "CODEX_")) or name.lower().endswith("_proxy"):
        del os.environ[name]
os.environ |= OFFLINE
_OTHER_HOSTS = []


def _keep_to_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1", None):
        _OTHER_HOSTS.append(arguments[0])
        raise OSError(f"A client looked up {arguments[0]!r}.")


sys.addaudithook(_keep_to_loopback)


@pytest.fixture(autouse=True)
def no_other_host():
    """Libraries hide a failed report or download, so the test is failed here."""
    yield
    hosts, _OTHER_HOSTS[:] = list(_OTHER_HOSTS), []
    assert not hosts


class Server:
    """A process of `tests.clients.server`. `url` has no path, and `model` is the model's name."""

    model = "HuggingFaceTB/SmolLM2-135M-Instruct"

    def __init__(self, process):
        self._process = process
        self.url = self._read()

    def say(self, *answers):
        """Sets the scripted model's next answers, one for each request, and forgets `prompts`."""
        self._ask(answers)

    @property
    def prompts(self):
        """The text of each prompt that the scripted model got since `say`."""
        return self._ask(None)

    def _ask(self, answers):
        print(json.dumps(answers), file=self._process.stdin, flush=True)
        return self._read()

    def _read(self):
        line = self._process.stdout.readline()
        assert line, "The server ended."
        return json.loads(line)


@contextlib.contextmanager
def start(kind):
    command = [ROOT / ".venv/bin/python", "-m", "tests.clients.server", kind]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # Leaving the block closes its input, at which it ends.
    with subprocess.Popen(command, cwd=ROOT, env=SERVER_ENVIRONMENT, **pipes) as process:
        yield Server(process)


@pytest.fixture(scope="session")
def scripted():
    """A real router before a model that says what the test tells it to."""
    with start("scripted") as server:
        yield server


@pytest.fixture(scope="session")
def real():
    """SmolLM2-135M, with its own template."""
    with start("real") as server:
        yield server


@pytest.fixture(scope="module")
def several():
    """`instep serve`, with SmolLM2-135M, an embedder and a reranker."""
    with start("several") as server:
        yield server
