"""Which pages, host names and callers get in, on servers without keys."""

import socket

import grpc
import httpx
import pytest
from grpc import StatusCode
from prometheus_client import CollectorRegistry

from instep_core.errors import InstepError
from instep_proto.v1.cluster_pb2 import GetClusterRequest, ScaleRequest
from instep_proto.v1.cluster_pb2_grpc import ClusterServiceStub
from instep_router.access.config import read_access
from instep_router.access.sites import Sites
from instep_router.frontends.grpc import interceptor
from instep_router.frontends.http.app import create_app
from instep_router.observability.access_log import AccessLog
from instep_router.types.request import Request, RequestOptions
from tests.support.contexts import ok, refusal
from tests.support.control import RecordedControl
from tests.support.fake_worker import FakeWorker, serve
from tests.support.router_client import COMPLETIONS

PAGE = "https://app.example"
SCALE = "/v1/cluster/scale"
ORDERS = {SCALE: {"workers": 3}, "/v1/cluster/drain": {"worker": "w0"}, "/v1/cache/reset": {}}
PREFLIGHT = {
    "access-control-request-method": "POST",
    "access-control-request-headers": "authorization,content-type,x-stainless-os",
    "access-control-request-private-network": "true",
}


@pytest.fixture(scope="module")
def served():
    access = read_access(
        allowed_hosts=["llm.example", "*.corp.example"], allowed_origins=[PAGE, "null"]
    )
    config = {"served_model_name": "a", "model_aliases": ("b",)}
    with serve(FakeWorker(), access=access, **config) as served:
        yield served


@pytest.fixture
def orders(served):
    served.server.router.control = RecordedControl()
    return served.server.router.control.calls


@pytest.fixture(scope="module")
def http(served):
    with httpx.Client(base_url=served.url, trust_env=False, timeout=30) as client:
        yield client


@pytest.fixture(scope="module")
def cluster(served):
    with grpc.insecure_channel(served.grpc_target) as channel:
        yield ClusterServiceStub(channel)


def scale(http, **headers):
    """As a form, a page's simple request or `curl -d` sends it."""
    return http.post(
        SCALE, content='{"workers": 3}', headers={"content-type": "text/plain", **headers}
    )


@pytest.mark.parametrize(
    "origin",
    [
        "https://example.org",
        "http://app.example",
        "https://app.example:8443",
        "https://app.example.example.org",
        "https://myapp.example",
        "http://127.0.0.1:1",
        "http://localhost",
        "https://llm.example",
        "",
    ],
)
def test_an_unlisted_page_is_refused(http, cluster, orders, origin):
    headers = {"origin": origin}
    for response in (
        scale(http, **headers),
        http.post(COMPLETIONS, json={"prompt": "Hi"}, headers=headers),
        http.get("/metrics", headers=headers),
        http.options(COMPLETIONS, headers=headers | PREFLIGHT),
    ):
        assert "--allowed-origins" in refusal(response, 403)
        assert "access-control-allow-origin" not in response.headers
    call = cluster.GetCluster.future(GetClusterRequest(), metadata=tuple(headers.items()))
    assert call.code() == StatusCode.PERMISSION_DENIED
    assert orders == []


def test_a_listed_page_gets_cors_on_replies_streams_and_errors(http, orders):
    headers = {"origin": PAGE}
    asked = {"prompt": "Hi", "max_tokens": 2, "stream": True}
    responses = [
        http.options(COMPLETIONS, headers=headers | PREFLIGHT),
        scale(http, **headers),
        http.post(COMPLETIONS, json=asked, headers=headers),
        http.post(COMPLETIONS, json={}, headers=headers),
        http.get("/absent", headers=headers),
        http.get("/v1/models", headers=headers | {"host": "example.org"}),
    ]
    assert [response.status_code for response in responses] == [200, 200, 200, 400, 404, 403]
    for response in responses:
        assert response.headers["access-control-allow-origin"] == PAGE
        assert "Origin" in response.headers["vary"]
        assert "access-control-allow-credentials" not in response.headers
    preflight = responses[0].headers
    assert preflight["access-control-allow-headers"] == PREFLIGHT["access-control-request-headers"]
    assert preflight["access-control-allow-private-network"] == "true"
    assert orders == [("scale", 3)]


def test_an_origin_that_any_page_can_have_may_call_but_not_administer(http, orders):
    ok(http.get("/v1/models", headers={"origin": "null"}))
    assert "--admin-key" in refusal(scale(http, origin="null"), 403)
    assert orders == []


@pytest.mark.parametrize(
    ("host", "origin"),
    [
        ("localhost:8000", "http://localhost:8000"),
        ("192.0.2.7:8000", "http://192.0.2.7:8000"),
        ("[::1]:8000", "http://[::1]:8000"),
        ("llm.example", "https://llm.example"),
        ("llm.example:443", "https://llm.example"),
    ],
)
def test_the_servers_own_origin_passes(http, host, origin):
    ok(http.get("/v1/models", headers={"host": host, "origin": origin}))


@pytest.mark.parametrize(
    "host",
    [
        "example.org",
        "example.org:8000",
        "localhost.example.org",
        "127.0.0.1.example.org",
        "notlocalhost",
        "corp.example",
        "mycorp.example",
        "a.llm.example",
        "localhost@example.org",
        "example.org/.localhost",
    ],
)
def test_an_unlisted_host_name_reaches_only_the_probes(http, host):
    for path in ("/v1/models", "/v1/cluster", "/absent"):
        assert "--allowed-hosts" in refusal(http.get(path, headers={"host": host}), 403)
    for path in ("/health", "/live", "/metrics"):
        assert http.get(path, headers={"host": host}).status_code == 200


def test_addresses_local_names_and_listed_names_pass_on_any_port(http):
    local = ["localhost", "LOCALHOST.", "app.localhost", "host.docker.internal"]
    addresses = ["127.0.0.1", "0.0.0.0", "192.0.2.7", "[::1]", "[2001:db8::7]"]
    for host in (*local, socket.gethostname(), *addresses, "LLM.example", "a.b.corp.example"):
        for port in ("", ":18000"):
            ok(http.get("/v1/models", headers={"host": host + port}))


def test_with_api_keys_any_host_name_passes_but_is_no_origin(guarded):
    ok(guarded.http("ann", "GET", "/v1/models", host="example.org"))
    page = {"host": "example.org", "origin": "https://example.org"}
    assert "--allowed-origins" in refusal(guarded.http("ann", "GET", "/v1/models", **page), 403)


def test_with_api_keys_lists_hold_and_a_preflight_needs_no_key():
    access = read_access(api_key="ann", allowed_hosts=["llm.example"], allowed_origins=[PAGE])
    with (
        serve(FakeWorker(), access=access) as served,
        httpx.Client(base_url=served.url, trust_env=False, headers={"origin": PAGE}) as http,
    ):
        assert http.options(COMPLETIONS, headers=PREFLIGHT).status_code == 200
        keyless = http.get("/v1/models")
        assert (keyless.status_code, keyless.headers["access-control-allow-origin"]) == (401, PAGE)
        http.headers["authorization"] = "Bearer ann"
        ok(http.get("/v1/models"))
        refusal(http.get("/v1/models", headers={"host": "example.org"}), 403)
        assert "Administration is off" in refusal(scale(http), 403)

        unowned = Request(prompts=("Hi",), options=RequestOptions(max_tokens=1))
        with pytest.raises(InstepError, match="no known caller"):
            served.submit(served.server.router.generate(unowned)).result(30)


def test_a_local_caller_administers_without_a_key(http, cluster, orders):
    for host in ("127.0.0.1:8000", "localhost:9000", "[::1]"):
        ok(scale(http, host=host))
    cluster.Scale(ScaleRequest(workers=3))
    assert orders == [("scale", 3)] * 4


@pytest.mark.parametrize(
    "header",
    [
        ("host", "llm.example"),
        ("host", "192.0.2.7:8000"),
        ("forwarded", "for=192.0.2.7"),
        ("x-forwarded-for", "127.0.0.1"),
        ("x-forwarded-proto", "https"),
        ("x-real-ip", "192.0.2.7"),
        ("via", "1.1 proxy"),
    ],
    ids="=".join,
)
def test_a_caller_behind_a_local_proxy_does_not_administer(http, cluster, orders, header):
    for path, body in ORDERS.items():
        assert "--admin-key" in refusal(http.post(path, json=body, headers=[header]), 403)
    ok(http.get("/v1/cluster", headers=[header]))
    if header[0] != "host":
        call = cluster.Scale.future(ScaleRequest(workers=3), metadata=[header])
        assert call.code() == StatusCode.PERMISSION_DENIED
    assert orders == []


@pytest.mark.parametrize(
    ("peer", "status"),
    [("192.0.2.7", 403), ("::ffff:192.0.2.7", 403), ("::1", 200), ("::ffff:127.0.0.1", 200)],
)
def test_only_a_loopback_connection_administers(served, orders, peer, status):
    async def ask():
        catalog = served.server.catalog
        log = AccessLog(CollectorRegistry(), None, catalog.names)
        app = create_app(catalog, None, None, log, None)
        transport = httpx.ASGITransport(app, client=(peer, 5000))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return await client.post(SCALE, json={"workers": 3})

    assert served.submit(ask()).result(30).status_code == status
    assert len(orders) == (status == 200)


def test_grpc_refuses_a_remote_administrator(cluster, orders, monkeypatch):
    monkeypatch.setattr(interceptor, "peer_address", lambda _: "192.0.2.7")
    assert "--admin-key" in cluster.Scale.future(ScaleRequest(workers=3)).details()
    assert cluster.GetCluster(GetClusterRequest()).workers
    assert orders == []


def test_both_fronts_know_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("This machine has no IPv6 loopback.")
    with serve(FakeWorker(), host="::1") as served:
        served.server.router.control = control = RecordedControl()
        url, target = (a.replace("127.0.0.1", "[::1]") for a in (served.url, served.grpc_target))
        with httpx.Client(base_url=url, trust_env=False) as http:
            ok(scale(http))
        with grpc.insecure_channel(target) as channel:
            ClusterServiceStub(channel).Scale(ScaleRequest(workers=3))
    assert control.calls == [("scale", 3)] * 2


@pytest.mark.parametrize(
    ("entry", "allowed", "refused"),
    [
        ("HTTPS://App.Example:443/", "https://app.example", "https://app.example:444"),
        ("http://localhost:*", "http://localhost:5173", "http://localhost.example:5173"),
        ("https://*.example", "https://a.b.example", "https://aexample"),
        ("vscode-webview://*", "vscode-webview://1a2b3c", "https://1a2b3c"),
        ("tauri://localhost", "tauri://localhost", "http://localhost"),
        ("file://", "file://", "null"),
        ("https://bücher.example", "https://xn--bcher-kva.example", "https://bucher.example"),
        ("http://[0:0::1]:3000", "http://[::1]:3000", "http://[::1]"),
    ],
)
def test_an_origin_is_matched_as_browsers_write_it(entry, allowed, refused):
    sites = Sites.read(origins=[entry])
    assert sites.allows_origin(allowed)
    assert not sites.allows_origin(refused)


def test_a_star_allows_everything_but_names_no_page():
    sites = Sites.read(hosts=["*"], origins=["*"])
    assert sites.allows_host("example.org")
    assert sites.allows_origin(PAGE)
    assert not sites.names_origin(PAGE)


def test_every_served_name_works(http):
    assert [model["id"] for model in ok(http.get("/v1/models"))["data"]] == ["a", "b"]
    for name in "ab":
        assert ok(http.get(f"/v1/models/{name}"))["id"] == name
        ok(http.post(COMPLETIONS, json={"model": name, "prompt": "Hi", "max_tokens": 1}))
    assert "'a' or 'b'" in refusal(http.post(COMPLETIONS, json={"model": "c", "prompt": "Hi"}), 404)
