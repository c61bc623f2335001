import contextlib
import io
import json
import logging

import grpc
import pytest

from instep_core.runtime.logs import _PACKAGES, set_up_logging
from instep_proto.v1 import inference_pb2 as pb
from instep_proto.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.contexts import CONTEXTS, ok
from tests.support.fake_worker import wait_until
from tests.support.router_client import CHAT, COMPLETIONS

PRIVATE = "marzipan"


@contextlib.contextmanager
def logging_to_text(log_format):
    loggers = [logging.getLogger(name) for name in ("", "httpx", *_PACKAGES)]
    before = [(logger, logger.level, list(logger.handlers)) for logger in loggers]
    loggers[0].handlers.clear()  # Or pytest's own would be closed.
    with contextlib.redirect_stderr(io.StringIO()) as text:
        set_up_logging(log_format, "router-0")
    try:
        yield text
    finally:
        logging.captureWarnings(False)
        for logger, level, handlers in before:
            logger.setLevel(level)
            logger.handlers[:] = handlers


@pytest.fixture
def log():
    with logging_to_text("json") as text:
        yield text


def finished(log, request_id):
    def found():
        lines = map(json.loads, log.getvalue().splitlines())
        return [x for x in lines if x.get("request_id") == request_id and "route" in x]

    wait_until(found)
    (line,) = found()
    return line


def generate(guarded, who, *metadata, **fields):
    call = InferenceServiceStub(guarded.channel).Generate
    return call.future(pb.GenerateRequest(**fields), metadata=(*guarded.sign(who), *metadata))


def test_a_request_id_reaches_the_reply_the_log_and_the_worker(guarded, log):
    body = {"prompt": [5, 6], "max_tokens": 3, "priority": -4}
    response = guarded.http("ann", "POST", COMPLETIONS, body, **{"X-Request-Id": "order-1"})
    options = {"max_tokens": 3, "priority": -4}
    named = ("x-request-id", "order-2")
    call = generate(guarded, "ann", named, prompt_token_ids=[5, 6], options=options)

    assert response.headers["x-request-id"] == "order-1"
    assert named in call.trailing_metadata()
    jobs = [(job.request_id, job.priority) for job in guarded.worker.jobs]
    assert jobs == [("order-1", -4), ("order-2", -4)]
    http, rpc = finished(log, "order-1"), finished(log, "order-2")
    shared = {"process": "router-0", "level": "info", "code": "ok", "workers": "w0"}
    shared |= {"prompt_tokens": 2, "completion_tokens": 3, "key_id": http["key_id"]}
    assert http.items() >= (shared | {"front": "http", "route": f"POST {COMPLETIONS}"}).items()
    assert rpc.items() >= (shared | {"route": "instep.v1.InferenceService/Generate"}).items()


def test_the_log_names_a_route_by_its_pattern(guarded, log):
    guarded.http("ann", "GET", f"{CONTEXTS}/mine", **{"X-Request-Id": "read"})
    assert finished(log, "read")["route"].startswith(f"GET {CONTEXTS}/{{")


@pytest.mark.parametrize("given", ["", "two words", 'a"b', "x" * 129])
def test_an_unfit_request_id_is_replaced(guarded, log, given):
    response = guarded.http(None, "GET", "/v1/models", **{"X-Request-Id": given})
    assert len(response.headers["x-request-id"]) == 32
    assert finished(log, response.headers["x-request-id"])["code"] == "unauthenticated"


def test_keys_and_prompts_stay_out_of_the_log(guarded, log, monkeypatch, capfd):
    logging.getLogger("instep_router").setLevel(logging.DEBUG)
    messages = [{"role": "user", "content": PRIVATE}]
    requests = [
        (CHAT, {"messages": messages, "max_tokens": 2, "user": PRIVATE, "cache_salt": PRIVATE}),
        (CHAT, {"messages": messages, "max_tokens": 2, "stream": True, "stop": PRIVATE}),
        (CHAT, {"messages": [{"role": PRIVATE}]}),
        (COMPLETIONS, {"prompt": PRIVATE, "model": PRIVATE}),
        (COMPLETIONS, {"prompt": PRIVATE, "grammar": PRIVATE}),
        (f"{CONTEXTS}/{PRIVATE}/append", {"text": PRIVATE}),
        (f"/{PRIVATE}?key={guarded.keys['ann']}", {}),
    ]
    for who in guarded.keys:
        for path, body in requests:
            guarded.http(who, "POST", path, body)
        generate(guarded, who, prompt=PRIVATE).code()

    async def crash(request):
        raise ValueError(request)

    monkeypatch.setattr(guarded.served.server.router, "generate", crash)
    assert guarded.http("ann", "POST", COMPLETIONS, {"prompt": PRIVATE}).status_code == 500
    last = generate(guarded, "ann", ("x-request-id", "last"), prompt=PRIVATE)
    assert last.code() == grpc.StatusCode.INTERNAL

    assert finished(log, "last")["code"] == "internal_error"
    written = log.getvalue() + "".join(capfd.readouterr())
    assert written.count("Finished a request") >= len(guarded.keys) * (len(requests) + 1) + 2
    assert written.count("failed unexpectedly with ValueError") == 2
    for secret in (PRIVATE, *guarded.keys.values()):
        assert secret not in written


def test_requests_are_counted_by_front_and_ending(guarded):
    catalog = guarded.served.server.catalog

    def counts():
        endings = [("http", "ok"), ("http", "invalid_request"), ("grpc", "unauthenticated")]
        name = "instep_front_requests_total"
        return [
            catalog.registry.get_sample_value(
                name, {"front": f, "code": c, "model": catalog.names[0]}
            )
            for f, c in endings
        ]

    before = guarded.served.call(counts)
    ok(guarded.http("ann", "GET", "/v1/models"))
    ok(guarded.http("ann", "GET", "/health"))
    guarded.http("ann", "GET", f"{CONTEXTS}/none")
    generate(guarded, "wrong", prompt="Hi").code()
    assert guarded.served.call(counts) == [count + 1 for count in before]


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_no_message_can_pass_for_a_line_of_its_own(log_format):
    with logging_to_text(log_format) as text:
        logging.getLogger("instep_router").info("one\ntwo", extra={"worker": "a\rb c"})
    assert len([line for line in text.getvalue().splitlines() if line[0] != " "]) == 1
