import ssl

import grpc
import httpx
import pytest

from instep_router.access.config import read_access
from tests.support.control import RecordedControl
from tests.support.fake_worker import FakeWorker, serve
from tests.support.tls import issue_certificates

KEYS = {"ann": "sk-ann-7f3a", "bob": "sk-bob-91cc", "admin": "sk-root-55e0", "wrong": "sk-no-0d1b"}


class Guarded:
    """A server with keys and TLS. `who` is a name in `keys`, or None for no key."""

    keys = KEYS

    def __init__(self, served, files, http, channel):
        self.served, self.files, self.channel, self._http = served, files, channel, http
        self.url = str(http.base_url)

    def http(self, who, method, path, body=None, **headers):
        return self._http.request(method, path, json=body, headers=dict(self.sign(who)) | headers)

    def sign(self, who):
        return (("authorization", f"Bearer {KEYS[who]}"),) if who else ()


@pytest.fixture(scope="package")
def shared_guarded(tmp_path_factory):
    files = issue_certificates(tmp_path_factory.mktemp("tls"))
    access = read_access(
        api_key=f"{KEYS['ann']},{KEYS['bob']}",
        admin_key=KEYS["admin"],
        tls_cert=str(files.cert),
        tls_key=str(files.key),
    )
    trust = ssl.create_default_context(cafile=files.ca)
    credentials = grpc.ssl_channel_credentials(files.ca.read_bytes())
    with serve(access=access) as served:
        url = served.url.replace("http:", "https:")
        with (
            httpx.Client(base_url=url, verify=trust, trust_env=False, timeout=30) as http,
            grpc.secure_channel(served.grpc_target, credentials) as channel,
        ):
            yield Guarded(served, files, http, channel)


@pytest.fixture
def guarded(shared_guarded):
    shared_guarded.worker = FakeWorker()
    shared_guarded.served.attach("w0", shared_guarded.worker)
    shared_guarded.control = shared_guarded.served.server.router.control = RecordedControl()
    return shared_guarded
