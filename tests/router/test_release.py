"""Routers of different revisions share traffic. They are real servers, with scripted workers."""

import asyncio
import contextlib
import socket
import ssl
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import httpx
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

import instep
from instep_core.errors import UnavailableError
from instep_router.access.config import read_access
from instep_router.contexts.table import ContextTable
from instep_router.contexts.table_backend import own_table
from instep_router.limits.pacing import STARTS
from instep_router.release.card import RouterCard
from instep_router.release.split import Split, shares
from tests.support.fake_worker import FakeWorker, serve, wait_until
from tests.support.shared_ray import free_port
from tests.support.tls import issue_certificates

BODY = {"prompt": "Hello", "max_tokens": 3, "seed": 1}


def card(revision, workers, **more):
    ids = workers if isinstance(workers, tuple) else tuple(f"{revision}{n}" for n in range(workers))
    fields = {"id": revision, "host": "127.0.0.1", "http_port": 1, "grpc_port": 1} | more
    return RouterCard(revision=revision, workers=ids, **fields)


@pytest.mark.parametrize(
    ("own", "others", "expected"),
    [
        (card("a", 3), [card("b", 1)], {"a": 0.75, "b": 0.25}),
        (card("a", 3), [card("b", 1), card("b", 1, id="b2")], {"a": 0.75, "b": 0.25}),
        (card("a", 0), [card("b", 2)], {"b": 1}),
        (card("a", 2), [card("b", 0)], {"a": 1}),
        (card("a", 0), [], {"a": 1}),
        # The worker "same" is of a model that does not change.
        (card("a", ("same", "x")), [card("b", ("same", "y", "z", "w"))], {"a": 0.25, "b": 0.75}),
        (card("a", 1), [card("c", 9, canary_share=0.2)], {"a": 0.8, "c": 0.2}),
        (card("a", 1), [card("c", 0, canary_share=0.2)], {"a": 1}),
        (
            card("a", 1),
            [card("b", 1), card("c", 1, canary_share=0.5)],
            {"a": 0.25, "b": 0.25, "c": 0.5},
        ),
        (card("c", 1, canary_share=0.2), [card("a", 5)], {"c": 1}),
    ],
)
def test_shares_follow_ready_workers_and_the_canarys_setting(own, others, expected):
    assert shares(own, others) == pytest.approx(expected)
    split, turns = Split(), Counter()
    for _ in range(20):
        split.update(own, others)  # News that changes nothing keeps the turns.
        turns[split.next()[0]] += 1
    assert turns == {revision: round(20 * share) for revision, share in expected.items()}


def test_a_card_of_a_later_version_is_read():
    later = card("a", 2).to_json().replace("{", '{"colour": "red", ', 1)
    assert RouterCard.from_json(later) == card("a", 2)


class Member:
    def __init__(self, revision, served, worker, certificate="", **client):
        self.served, self.worker = served, worker
        self.release = served.server.catalog.release
        self.fingerprint = served.fingerprint()
        ports = (int(address.rpartition(":")[2]) for address in (served.url, served.grpc_target))
        self.card = card(
            revision, 1, http_port=next(ports), grpc_port=next(ports), certificate=certificate
        )
        url = served.url.replace("http:", "https:") if certificate else served.url
        self.http = httpx.Client(base_url=url, trust_env=False, timeout=30, **client)

    def sees(self, *others, workers=1):
        own = replace(self.card, workers=card(self.card.revision, workers).workers)
        self.served.call(self.release.update, own, others)

    def post(self, **options):
        return self.http.post("/v1/completions", json=BODY | options)

    def fingerprints(self, count, **options):
        replies = (self.post(**options).raise_for_status() for _ in range(count))
        return Counter(reply.json()["system_fingerprint"] for reply in replies)


@contextlib.contextmanager
def member(revision, client=None, **config):
    worker = FakeWorker(engine_id=revision)
    with serve(worker, served_model_name="m", **config) as served:
        joined = Member(revision, served, worker, **(client or {}))
        with joined.http:
            yield joined


class SharedTable:
    """Of contexts. With `silent`, it saves and its answer is lost."""

    def __init__(self):
        self.silent = False
        self._call = own_table(ContextTable())

    async def __call__(self, method, *arguments):
        result = await self._call(method, *arguments)
        if self.silent and method == "save":
            self.silent = False
            raise UnavailableError("The context store did not answer.")
        return result


@pytest.fixture(scope="module")
def table():
    return SharedTable()


@pytest.fixture(scope="module")
def pair(table):
    common = {"max_jobs_per_worker": 1, "shared_table": table}
    with member("old", **common) as old, member("new", model_aliases=("n",), **common) as new:
        yield old, new


@contextlib.contextmanager
def held_stream(asked, answering, headers=None):
    """Gives the lines after the first, which wait until `answering` lets its worker go on."""
    answering.worker.hold_after = 1
    body = BODY | {"stream": True}
    try:
        with asked.http.stream("POST", "/v1/completions", json=body, headers=headers) as reply:
            next(lines := reply.iter_lines())
            yield reply, lines
    finally:
        answering.worker.hold_after = None


@contextlib.contextmanager
def filled(member):
    """Its queue, of one request."""
    with held_stream(member, member, {"x-forwarded-by-instep": "1"}) as (_, lines):
        yield
        member.worker.hold_after = None
        list(lines)
    wait_until(lambda: member.served.server.router.idle)


def test_http_and_grpc_are_split_and_answered_as_by_the_other_router(pair):
    old, new = pair
    old.sees(new.card, workers=3)
    assert old.fingerprints(8) == {old.fingerprint: 6, new.fingerprint: 2}
    with (
        instep.Client(old.served.grpc_target) as client,
        instep.Client(new.served.grpc_target) as direct,
    ):
        seen = Counter(client.generate("Hello", max_tokens=3).system_fingerprint for _ in range(8))
        assert seen == {old.fingerprint: 6, new.fingerprint: 2}
        old.sees(new.card, workers=0)
        assert client.generate("Hi", seed=1, max_tokens=3) == direct.generate(
            "Hi", seed=1, max_tokens=3
        )
        assert (
            "".join(c.text for c in client.stream_generate("Hi", max_tokens=3))
            == direct.generate("Hi", max_tokens=3).text
        )
        with pytest.raises(instep.InvalidRequestError, match="context"):
            client.generate([1] * 600)
    reply = old.http.post(
        "/v1/completions", json=BODY | {"stream": True}, headers={"x-request-id": "mine"}
    )
    assert reply.headers.get_list("x-request-id") == ["mine"]
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert new.fingerprint in reply.text and reply.text.endswith("data: [DONE]\n\n")
    refusal = old.post(temperature=-1)
    assert (refusal.status_code, refusal.text) == (400, new.post(temperature=-1).text)
    assert (
        'instep_forwarded_requests_total{track="stable"} 0.0' not in old.http.get("/metrics").text
    )


def test_a_pinned_fingerprint_or_a_new_name_finds_its_revision(pair):
    old, new = pair
    old.sees(new.card)
    for each in pair:
        assert old.fingerprints(2, system_fingerprint=each.fingerprint) == {each.fingerprint: 2}
    assert old.fingerprints(2, model="n") == {new.fingerprint: 2}
    assert [old.post(model="x").status_code for _ in range(2)] == [404, 404]
    with instep.Client(old.served.grpc_target) as client:
        for each in (old, old, new, new):
            reply = client.generate("Hi", max_tokens=1, system_fingerprint=each.fingerprint)
            assert reply.system_fingerprint == each.fingerprint


def test_a_request_is_refused_only_if_every_revision_is_full(pair):
    old, new = pair
    old.sees(new.card)
    with filled(old):
        assert old.fingerprints(2) == {new.fingerprint: 2}
    with filled(new):
        assert old.fingerprints(2) == {old.fingerprint: 2}
        with filled(old):
            replies = [old.post() for _ in range(2)]
            assert all(r.status_code == 429 and r.headers["retry-after"] for r in replies)


def test_a_canary_takes_its_share_and_no_overflow(pair):
    old, new = pair
    old.sees(replace(new.card, canary_share=0.25))
    assert old.fingerprints(8) == {old.fingerprint: 6, new.fingerprint: 2}
    with filled(old):
        assert Counter(old.post().status_code for _ in range(4)) == {429: 3, 200: 1}


def test_a_router_that_is_gone_costs_no_request(pair, monkeypatch):
    monkeypatch.setattr("instep_router.release.peer.CONNECT_SECONDS", 0.1)
    old, new = pair
    old.sees(replace(new.card, id="gone", http_port=free_port(), grpc_port=free_port()))
    assert old.fingerprints(2) == {old.fingerprint: 2}
    with instep.Client(old.served.grpc_target, resume_timeout=0) as client:
        for _ in range(2):
            assert client.generate("Hi", max_tokens=1).system_fingerprint == old.fingerprint


def test_a_caller_who_hangs_up_cancels_the_forwarded_work(pair):
    old, new = pair
    old.sees(new.card, workers=0)
    new.worker.hold_after, before = 1, len(new.worker.cancelled)
    with old.http.stream("POST", "/v1/completions", json=BODY | {"stream": True}) as reply:
        next(reply.iter_lines())
    wait_until(lambda: len(new.worker.cancelled) == before + 1 and new.served.server.router.idle)
    with instep.Client(old.served.grpc_target) as client:
        with contextlib.closing(client.stream_generate("Hi", max_tokens=3)) as chunks:
            next(chunks)
        wait_until(lambda: len(new.worker.cancelled) == before + 2)
    new.worker.hold_after = None


def test_with_keys_and_tls_a_router_takes_over_last_and_drains_through_the_next(tmp_path):
    files = issue_certificates(tmp_path)
    access = read_access(api_key=("sk-1",), tls_cert=str(files.cert), tls_key=str(files.key))
    client = {
        "certificate": files.cert.read_text(),
        "verify": ssl.create_default_context(cafile=files.ca),
        "headers": {"authorization": "Bearer sk-1"},
    }
    with member("old", client, access=access) as old, member("new", client, access=access) as new:
        new.served.call(new.release.join)
        new.sees(replace(old.card, in_service=True))
        assert "older routers" in new.http.get("/health").json()["error"]["message"]

        old.served.call(old.served.server.router.pool.detach, "w0", False)
        old.sees(new.card, workers=0)
        new.sees(replace(old.card, in_service=True, workers=()))
        assert old.http.get("/health").is_success and new.http.get("/health").is_success
        with instep.Client(old.served.grpc_target, api_key="sk-1", tls_ca=files.ca) as caller:
            assert caller.generate("Hi", max_tokens=1).system_fingerprint == new.fingerprint
        wrong = old.http.post("/v1/completions", json=BODY, headers={"authorization": "Bearer x"})
        assert wrong.status_code == 401

        stranger = issue_certificates(tmp_path).cert.read_text()
        old.sees(replace(new.card, id="impostor", certificate=stranger), workers=0)
        assert old.post().status_code == 503
        old.sees(new.card, workers=0)

        new.worker.hold_after, jobs = 1, len(new.worker.jobs)
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(old.post)
            wait_until(lambda: len(new.worker.jobs) > jobs)
            drained = old.served.submit(old.served.server.drain(600))
            assert old.post(max_tokens=1).headers["connection"] == "close"
            # This leaves an idle connection, whose client will acknowledge no close.
            assert old.http.get("/health").status_code == 503 and not drained.done()
            new.worker.hold_after = None
        assert running.result().is_success
        drained.result(20)


def listens(member):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", member.card.http_port)) == 0


def test_a_drain_waits_for_a_request_that_was_forwarded_after_it_began(pair):
    _, new = pair
    with member("leaving") as old, held_stream(old, old) as (_, own):
        old.sees(new.card, workers=0)
        drained = old.served.submit(old.served.server.drain(600))
        wait_until(lambda: old.http.get("/health").status_code == 503)
        with held_stream(old, new) as (reply, forwarded):
            assert reply.headers["connection"] == "close"
            old.worker.hold_after = None
            assert "data: [DONE]" in list(own)
            wait_until(lambda: old.served.server.router.idle)
            assert old.http.get("/live").is_success and not drained.done()
            new.worker.hold_after = None
            assert "data: [DONE]" in list(forwarded)
        drained.result(30)
        with pytest.raises(httpx.ConnectError):
            old.post()


def test_a_request_that_arrives_as_a_drain_ends_is_forwarded(pair, monkeypatch):
    _, new = pair
    arrived, turn = threading.Event(), asyncio.Event()

    async def wait():
        arrived.set()
        await turn.wait()

    with member("leaving") as old, ThreadPoolExecutor(1) as pool:
        old.sees(new.card, workers=0)
        with monkeypatch.context() as patch:
            patch.setattr(STARTS, "wait", wait)
            reply = pool.submit(old.post)
            assert arrived.wait(30)
        drained = old.served.submit(old.served.server.drain(600))
        try:
            wait_until(lambda: not listens(old))
        finally:
            old.served.call(turn.set)
        assert reply.result().raise_for_status().json()["system_fingerprint"] == new.fingerprint
        drained.result(30)


def test_a_drain_waits_for_a_forwarded_grpc_call(pair):
    _, new = pair
    with member("leaving") as old, instep.Client(old.served.grpc_target) as client:
        old.sees(new.card, workers=0)
        whole = client.generate("Hi", max_tokens=3).text
        new.worker.hold_after = 1
        first = next(chunks := client.stream_generate("Hi", max_tokens=3))
        drained = old.served.submit(old.served.server.drain(600))
        wait_until(lambda: old.http.get("/health").status_code == 503)
        assert not drained.done()
        new.worker.hold_after = None
        assert "".join(chunk.text for chunk in (first, *chunks)) == whole
        drained.result(30)


def test_a_forwarded_request_is_ended_at_the_drains_limit(pair):
    _, new = pair
    with member("leaving") as old:
        old.sees(new.card, workers=0)
        with held_stream(old, new) as (_, lines):
            old.served.submit(old.served.server.drain(0.1)).result(30)
            with pytest.raises(httpx.RemoteProtocolError):
                list(lines)
            wait_until(lambda: new.served.server.router.idle)


def test_a_request_that_comes_as_a_router_closes_is_refused_as_unavailable(pair):
    _, new = pair
    with member("leaving") as old:
        old.sees(new.card, workers=0)
        assert old.post().is_success
        old.served.submit(old.release.close()).result(30)
        assert old.post().status_code == 503
        old.sees(new.card, workers=0)  # Cards keep coming until the process ends.
        assert old.post().status_code == 503


def test_streams_end_when_their_routers_machine_has_vanished(pair, monkeypatch):
    """Its connections stay open and silent, and only its card goes."""
    monkeypatch.setattr("instep_router.release.release._LINGER_SECONDS", 0)
    old, new = pair
    old.sees(new.card, workers=0)
    monkeypatch.setattr(new.worker, "hold_after", 1)
    with old.http.stream("POST", "/v1/completions", json=BODY | {"stream": True}) as reply:
        next(lines := reply.iter_lines())
        old.sees()
        with pytest.raises(httpx.RemoteProtocolError):
            list(lines)
    wait_until(lambda: new.served.server.router.idle)

    old.sees(new.card, workers=0)
    with instep.Client(old.served.grpc_target, resume_timeout=0, timeout=30) as client:
        next(chunks := client.stream_generate("Hi", max_tokens=3))
        old.sees()
        with pytest.raises(instep.UnavailableError, match="is gone"):
            list(chunks)
    wait_until(lambda: new.served.server.router.idle)


def test_a_change_that_a_context_may_have_got_is_not_made_again(pair, table):
    old, new = pair
    old.sees(new.card)
    with instep.Client(old.served.grpc_target) as client:
        context = client.create_context()
        for _ in range(2):  # Once on each side.
            table.silent = True
            reply = old.http.post(f"/v1/contexts/{context.id}/append", json={"tokens": [7]})
            assert reply.status_code == 503
        for _ in range(2):
            table.silent = True
            with pytest.raises(instep.UnavailableError, match="did not answer"):
                context.append(tokens=[8])
        assert list(context.read().tokens) == [7, 7, 8, 8]


def test_a_canary_creates_only_the_contexts_that_name_its_model(pair):
    old, new = pair
    old.sees(replace(new.card, canary_share=0.9))

    def forwarded():
        counter = "instep_forwarded_requests_total", {"track": "canary"}
        return old.served.server.catalog.registry.get_sample_value(*counter)

    before = forwarded()
    with instep.Client(old.served.grpc_target) as client:
        for _ in range(2):
            client.create_context()
            old.http.post("/v1/contexts", json={}).raise_for_status()
        assert forwarded() == before
        client.create_context(model="n")
        assert forwarded() == before + 1


def test_grpc_health_follows_the_release_as_http_health_does(pair):
    """Our own client leaves out a router that says it does not serve."""
    _, new = pair
    with member("alone") as old, grpc.insecure_channel(old.served.grpc_target) as channel:
        health, request = HealthStub(channel), HealthCheckRequest()
        changes = health.Watch(request, timeout=30)

        def says(status):
            assert next(changes).status == health.Check(request).status == status
            assert old.http.get("/health").is_success == (status == HealthCheckResponse.SERVING)

        says(HealthCheckResponse.SERVING)
        old.served.call(old.served.server.router.pool.detach, "w0", False)
        says(HealthCheckResponse.NOT_SERVING)
        old.sees(new.card, workers=0)
        says(HealthCheckResponse.SERVING)
        old.sees(workers=0)
        says(HealthCheckResponse.NOT_SERVING)
