"""Routers of different revisions share traffic. They are real servers, with scripted workers."""

import contextlib
import ssl
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import pytest

import instep
from instep_router.access.config import read_access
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


@pytest.fixture(scope="module")
def pair():
    with (
        member("old", max_jobs_per_worker=1) as old,
        member("new", model_aliases=("n",), max_jobs_per_worker=1) as new,
    ):
        yield old, new


@contextlib.contextmanager
def filled(member):
    """Its queue, of one request."""
    member.worker.hold_after = 1
    headers = {"x-forwarded-by-instep": "1"}
    with member.http.stream(
        "POST", "/v1/completions", json=BODY | {"stream": True}, headers=headers
    ) as reply:
        lines = reply.iter_lines()
        next(lines)
        try:
            yield
        finally:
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
        with instep.Client(old.served.grpc_target, api_key="sk-1", tls_ca=files.ca) as grpc:
            assert grpc.generate("Hi", max_tokens=1).system_fingerprint == new.fingerprint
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
            drained = old.served.submit(old.release.drain(60))
            assert old.post(max_tokens=1).headers["connection"] == "close"
            assert old.http.get("/health").status_code == 503 and not drained.done()
            new.worker.hold_after = None
        assert running.result().is_success
        drained.result(30)
