"""Authentication and authorization, on a server with keys and TLS."""

import re

import grpc
import httpx
import pytest
from google.protobuf.descriptor_pool import Default
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from instep_proto.v1 import cluster_pb2, contexts_pb2
from instep_proto.v1.cluster_pb2_grpc import ClusterServiceStub
from instep_proto.v1.contexts_pb2_grpc import ContextServiceStub
from instep_router.frontends.http.app import create_app
from tests.support.contexts import CONTEXTS, ok, refusal
from tests.support.fake_worker import wait_until
from tests.support.router_client import COMPLETIONS

OPEN = ("/", "/health", "/live", "/metrics")
ADMINISTRATION = [
    ("/v1/cache/reset", "ResetCache", {}),
    ("/v1/cluster/drain", "DrainWorker", {"worker": "w0"}),
    ("/v1/cluster/scale", "Scale", {"workers": 3}),
]


def administer(guarded, who, method, fields):
    request = getattr(cluster_pb2, f"{method}Request")(**fields)
    call = getattr(ClusterServiceStub(guarded.channel), method)
    return call.future(request, metadata=guarded.sign(who))


@pytest.mark.parametrize("who", [None, "wrong"])
def test_every_route_but_the_probes_and_the_page_needs_a_key(guarded, who):
    app = create_app(guarded.served.server.catalog, None, None, None, None)
    paths = {re.sub("{.*}", "x", route.path) for route in app.routes if hasattr(route, "path")}
    assert paths > {*OPEN, COMPLETIONS}
    for path in {*paths, "/v1/cluster", CONTEXTS, "/infill", "/unknown", "/health/"} - {*OPEN}:
        for method in ("GET", "POST"):
            response = guarded.http(who, method, path)
            assert response.status_code == 401, path
            assert response.headers["www-authenticate"] == "Bearer"
            error = response.json()["error"]
            assert error["type"] == "authentication_error"
            assert path.startswith("/v1/messages") or error["code"] == "unauthenticated"
    assert [guarded.http(who, "GET", path).status_code for path in OPEN] == [200] * 4


@pytest.mark.parametrize("who", [None, "wrong"])
def test_every_call_but_health_needs_a_key(guarded, who):
    names = ProtoReflectionDescriptorDatabase(guarded.channel).get_services()
    services = [Default().FindServiceByName(n) for n in names if not n.startswith("grpc.")]
    assert len(services) == 5
    for service in services:
        for method in service.methods:
            call = guarded.channel.unary_stream(f"/{service.full_name}/{method.name}")
            with pytest.raises(grpc.RpcError) as caught:
                next(call(b"", metadata=guarded.sign(who)))
            assert caught.value.code() == StatusCode.UNAUTHENTICATED, method.name
    health = HealthStub(guarded.channel).Check(HealthCheckRequest())
    assert health.status == HealthCheckResponse.SERVING


def test_neither_front_answers_without_tls(guarded):
    with pytest.raises(httpx.TransportError):
        httpx.get(f"{guarded.served.url}/health", trust_env=False, verify=False)
    with grpc.insecure_channel(guarded.served.grpc_target) as plain:
        assert HealthStub(plain).Check.future(HealthCheckRequest()).code() == StatusCode.UNAVAILABLE


def test_only_the_administration_key_changes_the_cluster(guarded):
    for path, method, body in ADMINISTRATION:
        assert "administration key" in refusal(guarded.http("ann", "POST", path, body), 403)
        assert administer(guarded, "ann", method, body).code() == StatusCode.PERMISSION_DENIED
    assert (guarded.control.calls, guarded.worker.questions) == ([], [])

    for path, method, body in ADMINISTRATION:
        ok(guarded.http("admin", "POST", path, body))
        assert administer(guarded, "admin", method, body).code() == StatusCode.OK
    assert guarded.control.calls == [("drain", "w0")] * 2 + [("scale", 3)] * 2
    assert len(guarded.worker.questions) == 2


def test_only_the_administration_key_loads_weights(guarded):
    path, body = "/v1/cluster/weights", {"source": guarded.served.server.router.config.model_name}
    assert "administration key" in refusal(guarded.http("ann", "POST", path, body), 403)
    assert administer(guarded, "ann", "LoadWeights", body).code() == StatusCode.PERMISSION_DENIED
    assert guarded.control.calls == []
    reply = ok(guarded.http("admin", "POST", path, body))
    assert reply["system_fingerprint"] == guarded.served.fingerprint()
    assert administer(guarded, "admin", "LoadWeights", body).code() == StatusCode.OK
    assert guarded.control.calls == [("load_weights", "")] * 2


@pytest.mark.parametrize(
    ("action", "body", "status", "message"),
    [
        ("drain", {"worker": "w9"}, 404, "w9"),
        ("drain", {"worker": ""}, 400, "worker is empty"),
        ("drain", {}, 400, "worker"),
        ("weights", {}, 400, "source"),
        ("weights", {"source": "/no/such/folder"}, 400, "not a folder"),
        ("weights", {"source": "/", "model": "other"}, 404, "other"),
        ("scale", {"workers": 0}, 400, "at least 1"),
        ("scale", {"workers": 10**12}, 400, "out of range"),
        ("scale", {"workers": "two"}, 400, "workers"),
    ],
)
def test_a_bad_order_changes_nothing(guarded, action, body, status, message):
    assert message in refusal(guarded.http("admin", "POST", f"/v1/cluster/{action}", body), status)
    assert guarded.control.calls == []


def test_workers_that_no_cluster_runs_cannot_be_scaled(guarded):
    guarded.served.server.router.control = None
    assert "instep serve" in administer(guarded, "admin", "Scale", {"workers": 2}).details()


def test_a_context_is_visible_only_to_the_key_that_made_it(guarded):
    path = f"{CONTEXTS}/diary"
    ok(guarded.http("ann", "POST", CONTEXTS, {"id": "diary", "tokens": [5, 6]}))
    changes = {"append": {"tokens": [7]}, "truncate": {"length": 0}}
    changes |= {"generate": {}, "fork": {}, "reset": {}}
    stub, read = ContextServiceStub(guarded.channel), contexts_pb2.GetContextRequest
    for who in ("bob", "admin"):
        for action, body in changes.items():
            refusal(guarded.http(who, "POST", f"{path}/{action}", body), 404)
        refusal(guarded.http(who, "GET", path), 404)
        refusal(guarded.http(who, "DELETE", path), 404)
        call = stub.GetContext.future(read(context_id="diary"), metadata=guarded.sign(who))
        assert call.code() == StatusCode.NOT_FOUND

    # Nor does its name give it away.
    ok(guarded.http("bob", "POST", CONTEXTS, {"id": "diary", "tokens": [9]}))
    ok(guarded.http("ann", "POST", f"{path}/generate", {"max_tokens": 1}))
    assert ok(guarded.http("bob", "GET", path))["tokens"] == [9]
    kept = stub.GetContext(read(context_id="diary"), metadata=guarded.sign("ann"))
    assert kept.tokens == [5, 6, 100]


def test_a_key_alone_lets_no_request_draft_from_anothers_answer(guarded):
    for who, salt in (("ann", ""), ("ann", "x"), ("bob", "x")):
        body = {"prompt": "Hi", "max_tokens": 1, "cache_salt": salt}
        ok(guarded.http(who, "POST", COMPLETIONS, body))
    unsalted, anns, bobs = guarded.worker.jobs[-3:]
    assert unsalted.cache_salt and not unsalted.shares_answers
    assert anns.shares_answers and bobs.shares_answers and anns.cache_salt != bobs.cache_salt


def test_keys_share_no_cached_prefix(guarded):
    def salt_of(who, **body):
        ok(guarded.http(who, "POST", COMPLETIONS, {"prompt": "Hi", "max_tokens": 1, **body}))
        return guarded.worker.jobs[-1].cache_salt

    ann = salt_of("ann")
    assert salt_of("ann") == ann
    others = (salt_of("bob"), salt_of("bob", cache_salt=ann), salt_of("ann", cache_salt="x"))
    assert len({ann, *others}) == 4

    guarded.worker.jobs.clear()
    name = ok(guarded.http("ann", "POST", CONTEXTS, {"text": "Hi"}))["id"]
    wait_until(lambda: guarded.worker.jobs)
    ok(guarded.http("ann", "GET", f"{CONTEXTS}/{name}"))
    assert guarded.worker.jobs[0].cache_salt == guarded.worker.questions[0].cache_salt == ann
