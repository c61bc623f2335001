"""Images by address. Every host here is a server of this test's own."""

import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from instep_core.errors import ConfigError
from instep_router.prompts.images.urls import parse_hosts
from tests.support.pictures import asking, noise, saved

FILE = saved(noise())


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        path, _, target = self.path.partition("?")
        self.send_response({"/go": 302, "/absent": 404}.get(path, 200))
        self.send_header("Location", target or "/go")
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(FILE)
            while path in ("/slow", "/endless"):
                self.wfile.write(bytes(1 if path == "/slow" else 65536))
                time.sleep(0.001)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def image_host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.name = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def listed():
    with image_host() as server:
        yield server


@pytest.fixture
def unlisted():
    with image_host() as server:
        yield server


@pytest.fixture(scope="module")
def fetching(folders, make_frontend, listed):
    limits = {"image_timeout": 2, "max_body_bytes": 100_000}
    with make_frontend(folders["gemma4"], image_hosts=(listed.name,), **limits) as frontend:
        yield frontend


def test_nothing_is_fetched_by_default(frontend, unlisted):
    assert "--image-hosts" in frontend.refusal(asking(f"http://{unlisted.name}/a"))["message"]
    assert unlisted.asked == []


@pytest.mark.parametrize("path", ["/a.png", "/go?/a.png"])
def test_a_listed_host_gives_the_same_image(fetching, listed, path):
    fetched = fetching.job_for(asking(f"http://{listed.name}{path}"))
    assert listed.asked[-1] == "/a.png"
    assert fetched.images == fetching.job_for(asking(FILE)).images


@pytest.mark.parametrize(
    "url", ["http://{other}/a", "http://{ours}@{other}/a", "http://{ours}/go?http://{other}/a"]
)
def test_no_address_leads_off_the_list(fetching, listed, unlisted, url):
    error = fetching.refusal(asking(url.format(ours=listed.name, other=unlisted.name)))
    assert f"port {unlisted.server_port}, which this server does not fetch" in error["message"]
    assert unlisted.asked == []


def test_a_file_is_not_read(fetching, tmp_path):
    (tmp_path / "a.png").write_bytes(FILE)
    assert "expected a URL" in fetching.refusal(asking((tmp_path / "a.png").as_uri()))["message"]


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("/absent", "answered 404"),
        ("/go", "redirected more than 3 times"),
        ("/endless", "more than 100000 bytes"),
        ("/slow", "within 2 seconds"),
        ("/a\n", "malformed URL"),
    ],
)
def test_fetching_is_bounded(fetching, listed, path, reason):
    assert reason in fetching.refusal(asking(f"http://{listed.name}{path}"))["message"]


def test_a_host_without_a_port_is_allowed_the_usual_two():
    assert parse_hosts(["A.example", "b.example:80", "[::1]:81"]) == {
        ("a.example", 80),
        ("a.example", 443),
        ("b.example", 80),
        ("::1", 81),
    }


@pytest.mark.parametrize("entry", ["", "*", "*.example", "https://a.example", "a.example:x"])
def test_a_bad_entry_is_refused(entry):
    with pytest.raises(ConfigError, match="--image-hosts"):
        parse_hosts([entry])
