"""Real pages in headless Chromium, which decides for itself what to send and what to show."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from instep_router.access.config import read_access
from tests.support.control import RecordedControl
from tests.support.fake_worker import FakeWorker, serve
from tests.support.programs import program

pytestmark = pytest.mark.browser

# It calls the API as a form could, and as OpenAI's client does, and posts back what it could read.
PAGE = b"""<!doctype html><script type="module">
const api = new URLSearchParams(location.search).get("api");
async function call(path, options) {
  try {
    const reply = await fetch(api + path, {method: "POST", ...options});
    return {status: reply.status, id: reply.headers.get("x-request-id"), text: await reply.text()};
  } catch {
    return null;
  }
}
const headers = {
  "content-type": "application/json", authorization: "Bearer ann", "x-stainless-os": "Linux",
};
const body = JSON.stringify({prompt: "Hi", max_tokens: 2, stream: true});
const seen = {
  scale: await call("/v1/cluster/scale", {mode: "no-cors", body: '{"workers": 3}'}),
  stream: await call("/v1/completions", {headers, body}),
  mistake: await call("/v1/completions", {headers, body: "{}"}),
  models: await call("/v1/models", {method: "GET"}),
};
await fetch("/", {method: "POST", body: JSON.stringify(seen)});
</script>"""
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    # The test's names lead to loopback, and no other name leads anywhere.
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Site(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), PageHandler)
        self.reports = queue.Queue()

    def origin(self, host):
        return f"http://{host}:{self.server_port}"


class PageHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()
        self.wfile.write(PAGE)

    def do_POST(self):
        self.server.reports.put(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def site():
    with Site() as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield site
        site.shutdown()


@pytest.fixture
def visit(site, tmp_path):
    """Opens the page under a host name, and returns what it saw of `api`."""

    def visit(host, api):
        command = [program("chromium"), *FLAGS, f"--user-data-dir={tmp_path / 'profile'}"]
        command += ["--no-sandbox"] if os.geteuid() == 0 else []
        command.append(f"{site.origin(host)}/?api={api}")
        with subprocess.Popen(command, start_new_session=True) as browser:
            try:
                return site.reports.get(timeout=120)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(browser.pid, signal.SIGKILL)

    return visit


@contextlib.contextmanager
def server_for(site, **flags):
    worker = FakeWorker()
    access = read_access(allowed_origins=[site.origin("listed.test")], **flags)
    with serve(worker, access=access) as served:
        served.server.router.control = control = RecordedControl()
        yield served, worker.jobs, control.calls


def refusals(served):
    catalog = served.server.catalog
    labels = {"front": "http", "code": "permission_denied", "model": catalog.names[0]}
    return catalog.registry.get_sample_value("instep_front_requests_total", labels)


def test_an_unlisted_page_changes_nothing_and_reads_nothing(site, visit):
    with server_for(site) as (served, jobs, orders):
        seen = visit("other.test", served.url)
        # So it was the server that stopped all four, and not the browser alone.
        assert refusals(served) == 4
    assert (jobs, orders) == ([], [])
    assert [seen[call] for call in ("stream", "mistake", "models")] == [None] * 3


def test_a_listed_page_streams_reads_errors_and_administers(site, visit):
    with server_for(site) as (served, jobs, orders):
        seen = visit("listed.test", served.url)
    assert (len(jobs), orders) == (1, [("scale", 3)])
    assert seen["stream"]["text"].rstrip().endswith("data: [DONE]")
    assert seen["stream"]["id"]
    assert (seen["mistake"]["status"], seen["models"]["status"]) == (400, 200)
    assert "prompt" in seen["mistake"]["text"]


def test_a_listed_page_uses_a_key(site, visit):
    with server_for(site, api_key="ann") as (served, jobs, orders):
        seen = visit("listed.test", served.url)
    assert (len(jobs), orders) == (1, [])
    assert (seen["stream"]["status"], seen["models"]["status"]) == (200, 401)


def test_a_page_is_told_when_the_servers_name_is_not_listed(site, visit):
    with server_for(site) as (served, jobs, orders):
        seen = visit("listed.test", served.url.replace("127.0.0.1", "llm.test"))
    assert (jobs, orders) == ([], [])
    assert seen["stream"]["status"] == 403
    assert "--allowed-hosts" in seen["stream"]["text"]
