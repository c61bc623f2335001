"""Large work is refused early, made in pieces or kept apart, so that it holds up nobody."""

import asyncio
import contextlib
import json
import threading
from itertools import pairwise

import grpc
import pytest

from instep_core.errors import OverloadedError, RequestTooLargeError
from instep_proto.v1 import inference_pb2 as pb
from instep_proto.v1.contexts_pb2 import AppendContextRequest
from instep_proto.v1.inference_pb2_grpc import InferenceServiceStub
from instep_router.frontends import body_memory
from instep_router.frontends.grpc import responses
from instep_router.frontends.grpc.parsing import parse
from instep_router.frontends.http.shared.pieces import LazyArray, json_pieces, send_json
from instep_router.limits import pacing
from instep_router.requests import unread_logprobs
from tests.support.fake_worker import FakeWorker, fake_score, serve, wait_until
from tests.support.router_client import CHAT, HELLO, RouterClient, events

CONTEXT = 32768
# Too few characters to be refused by their number alone.
HOPELESS = "1234567 " * 250_000


@pytest.fixture(scope="module")
def served():
    with serve() as served:
        yield served


@pytest.fixture
def worker(served):
    worker = FakeWorker(max_context=CONTEXT)
    worker.tokens_per_report = 100
    served.attach("w0", worker)
    return worker


@pytest.fixture
def client(served, worker):
    with RouterClient(served) as client:
        yield client


@pytest.fixture
def stub(served, worker):
    with grpc.insecure_channel(served.grpc_target) as channel:
        yield InferenceServiceStub(channel)


@pytest.fixture
def tokenized(served, monkeypatch):
    """The length of each text that reaches the tokenizer."""
    tokenizer, lengths = served.server.router.tokenizer, []
    for name in ("encode", "encode_with_offsets"):

        def note(text, _encode=getattr(tokenizer, name), **options):  # noqa: B008
            lengths.append(len(text))
            return _encode(text, **options)

        monkeypatch.setattr(tokenizer, name, note)
    return lengths


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        ("/v1/completions", "prompt", HOPELESS),
        ("/completion", "prompt", HOPELESS),
        (CHAT, "messages", [{"role": "user", "content": HOPELESS}]),
        ("/v1/contexts", "text", HOPELESS),
        ("/v1/contexts", "messages", [{"role": "user", "content": HOPELESS}]),
        # The length is refused before any id is looked at.
        ("/v1/contexts", "tokens", [-1] * 2 * CONTEXT),
        ("/v1/completions", "prompt", [-1] * 2 * CONTEXT),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_hopeless_input_is_refused_from_a_sample(client, tokenized, path, field, value):
    error = client.post(path, json={field: value}).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", field)
    assert sum(tokenized) < 3 * CONTEXT


def test_a_long_text_that_fits_is_served(served, client):
    text = " responsibilities" * (CONTEXT - 1)
    assert client.complete(text, max_tokens=1).json()["usage"]["prompt_tokens"] == CONTEXT - 1


def test_large_work_does_not_hold_up_small(served, client):
    release, router = threading.Event(), served.server.router
    sizes = [4_000_000] * 3 + [100_000] * 3
    blocked = [served.submit(router.codec.offload(size, release.wait)) for size in sizes]
    try:
        chat = [{"role": "user", "content": "Tell me more. " * 220}]
        assert client.chat(chat, max_tokens=1).status_code == 200
        assert not any(work.done() for work in blocked)
    finally:
        release.set()
    assert all(work.result(30) for work in blocked)


def test_ids_that_spell_too_much_are_refused(served, client):
    tokenizer = served.server.router.tokenizer
    longest = max(range(tokenizer.size), key=lambda token: len(tokenizer.token_bytes(token)))
    assert client.post("/detokenize", json={"tokens": [longest] * 600_000}).status_code == 413


def test_lazy_arrays_are_written_like_lists():
    def document(array):
        rows = ({"text": "\0[", "row": array(range(size), 2)} for size in range(5))
        return {"rows": array(rows, 3), "none": array((), 1), "last": 1}

    written = b"".join(json_pieces(document(LazyArray)))
    assert json.loads(written) == document(lambda items, _: list(items))


def test_a_reply_is_made_no_faster_than_it_is_sent():
    made, made_at_each_send = [], []

    def items():
        for _ in range(1000):
            made.append(None)
            yield "x" * 1024

    async def send(message):
        made_at_each_send.append(len(made))

    asyncio.run(send_json(send, {"items": LazyArray(items())}))
    assert made_at_each_send[-1] == 1000
    assert max(b - a for a, b in pairwise([0, *made_at_each_send])) < 70


def test_a_large_http_reply_has_every_score_and_all_its_text(served, client, worker):
    response = client.chat(max_tokens=700, n=2, logprobs=True, top_logprobs=20)
    assert response.headers["transfer-encoding"] == "chunked"
    tokens = [worker.script[at % 3] for at in range(700)]
    expected = [[logprob for _, logprob in fake_score(token, 20).alternatives] for token in tokens]
    first, second = response.json()["choices"]
    for choice in (first, second):
        entries = choice["logprobs"]["content"]
        assert [[top["logprob"] for top in entry["top_logprobs"]] for entry in entries] == expected
        assert choice["message"]["content"] == served.server.router.tokenizer.decode(tokens)


def test_a_packed_grpc_reply_equals_the_plain_one(stub, monkeypatch):
    options = {"max_tokens": 300, "n": 2, "echo": True, "logprobs": 20, "seed": 1}
    asked = {"prompt_token_ids": range(1000, 1400), "options": options}
    packs, pack = [], responses.pack
    monkeypatch.setattr(responses, "pack", lambda *given: packs.append(None) or pack(*given))
    monkeypatch.setattr(responses, "MEDIUM_BYTES", 0)
    # Each must give back the only slot for a large reply, or the next would wait for ever.
    packed = [stub.Generate(pb.GenerateRequest(**asked), timeout=60) for _ in range(2)]
    assert len(packs) == 2
    streamed = list(stub.StreamGenerate(pb.StreamGenerateRequest(**asked), timeout=60))
    monkeypatch.setattr(responses, "INLINE_BYTES", 2**40)
    plain = stub.Generate(pb.GenerateRequest(**asked))
    for reply in packed:
        assert (reply.choices, reply.usage, reply.seed) == (plain.choices, plain.usage, 1)
    assert streamed[0].choices[0].prompt == plain.choices[0].prompt


def test_unread_scores_are_bounded(client, worker, monkeypatch):
    monkeypatch.setattr(unread_logprobs, "MAX_UNREAD_LOGPROBS", 21 * 1000)
    worker.hold_after = 600
    with client.open_request(prompt="Hi", max_tokens=700, logprobs=20) as largest:
        wait_until(lambda: [len(answer) for _, answer in list(worker.live.values())] == [600])
        assert client.complete([5] * 500, max_tokens=0, echo=True, logprobs=20).status_code == 429
        assert len(worker.jobs) == 1
        assert client.complete(max_tokens=500, logprobs=20).status_code == 200
        assert largest.recv(12) == b"HTTP/1.1 429"
    # Nothing stays counted.
    assert client.complete([5] * 990, max_tokens=0, echo=True, logprobs=20).status_code == 200


def test_scores_that_were_streamed_are_not_counted(stub, worker, monkeypatch):
    monkeypatch.setattr(unread_logprobs, "MAX_UNREAD_LOGPROBS", 21 * 250)
    worker.hold_after, read = 100, 0
    request = pb.StreamGenerateRequest(prompt="Hi", options={"max_tokens": 500, "logprobs": 20})
    for reply in stub.StreamGenerate(request):
        read += sum(len(choice.logprobs) for choice in reply.choices)
        worker.hold_after = read + 100
    assert read == 500


def test_a_crowd_of_grpc_calls_is_not_cancelled(served, stub):
    release = threading.Event()
    stub.ListModels(pb.ListModelsRequest())
    served.loop.call_soon_threadsafe(release.wait, 60)  # So that all of them wait to be taken.
    calls = [stub.ListModels.future(pb.ListModelsRequest()) for _ in range(1600)]
    release.set()
    assert {call.code() for call in calls} == {grpc.StatusCode.OK}


def test_bodies_are_bounded_over_both_frontends(client, stub, worker, monkeypatch):
    monkeypatch.setattr(body_memory, "MAX_BODY_BYTES", 150_000)
    text, worker.hold_after = " responsibilities" * 6000, 0
    with client.open_request(prompt=text):
        wait_until(lambda: worker.jobs, 60)
        assert client.post("/tokenize", json={"prompt": text}).status_code == 429
        with pytest.raises(grpc.RpcError, match="bodies of other requests"):
            stub.Tokenize(pb.TokenizeRequest(prompt=text))
        assert client.post("/tokenize", json={"prompt": "Hello"}).status_code == 200
    wait_until(lambda: worker.cancelled)
    assert len(stub.Tokenize(pb.TokenizeRequest(prompt=text)).tokens) == 6000


def test_large_bodies_leave_room_for_smaller_ones():
    async def fill():
        with contextlib.ExitStack() as held:
            large, another, smaller = (held.enter_context(body_memory.BodyClaim()) for _ in "abc")
            large.resize(body_memory.MAX_BODY_BYTES * 3 // 4)
            with pytest.raises(OverloadedError):
                another.resize(2 * 2**20)
            smaller.resize(2**20)

    asyncio.run(fill())


def test_a_burst_lets_the_loop_turn():
    async def burst():
        turns, gone, gone_at_each_turn = pacing.Pacer(4), [], [0]

        async def go(number):
            await turns.wait()
            gone.append(number)

        crowd = asyncio.gather(*map(go, range(100)))
        while not crowd.done():
            await asyncio.sleep(0)
            gone_at_each_turn.append(len(gone))
        assert gone == list(range(100))
        return max(b - a for a, b in pairwise(gone_at_each_turn))

    assert asyncio.run(burst()) == 4


def test_large_bodies_are_parsed_one_at_a_time_and_smaller_ones_pass_them():
    async def order():
        parsed, release = [], asyncio.Event()

        async def parse(size):
            async with pacing.parsing(size):
                parsed.append(size)
                await release.wait()

        bodies = asyncio.gather(*map(parse, (4_000_000, 3_000_000, 100_000, 1000)))
        await asyncio.sleep(0)
        release.set()
        await bodies
        return parsed

    assert asyncio.run(order()) == [4_000_000, 100_000, 1000, 3_000_000]


@pytest.mark.parametrize("body", [{"messages": HELLO}, {"prompt": "Hello there"}])
def test_continuous_usage_counts_each_choice_so_far(client, worker, body):
    worker.tokens_per_report = 2
    path = CHAT if "messages" in body else "/v1/completions"
    body = body | {"stream": True, "max_tokens": 6, "n": 2, "return_token_ids": True}
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = events(client.post(path, json=body | {"stream_options": options}))
    prompt, sent = last["usage"]["prompt_tokens"], [0, 0]
    for chunk in chunks:
        [choice] = chunk["choices"]
        sent[choice["index"]] += len(choice.get("token_ids", ()))
        count = sent[choice["index"]]
        expected = {"prompt_tokens": prompt, "completion_tokens": count}
        assert chunk["usage"] == expected | {"total_tokens": prompt + count}
    assert (sent, last["choices"], last["usage"]["completion_tokens"]) == ([6, 6], [], 12)


@pytest.mark.parametrize("filler", [b"\x12\x00", b"\xff\xff"], ids=["empty messages", "garbage"])
def test_a_huge_grpc_request_is_refused_unparsed(filler):
    parsed = []

    def deserialize(data):
        parsed.append(len(data))
        return pb.ChatRequest.FromString(data)

    with pytest.raises(RequestTooLargeError, match="apart from its images"):
        parse(deserialize, filler * 2**22)
    assert not any(parsed)


def test_the_images_of_every_message_are_left_out_of_a_grpc_requests_size():
    image = bytes(2**21)
    messages = [{"parts": [{"text": "a"}, {"image": image}]}] * 2
    messages.append({"parts": [{"image_url": "a" * 2**22}]})
    for request in (
        pb.StreamChatRequest(messages=messages),
        pb.TokenizeRequest(messages=messages),
        AppendContextRequest(contents={"messages": messages}),
        AppendContextRequest(contents={"images": [image] * 3}),
    ):
        assert parse(type(request).FromString, request.SerializeToString()) == request


def test_only_a_url_is_left_out_of_a_bodys_size(client):
    response = client.post("/tokenize", json={"prompt": "data:" + "a" * 2**22})
    assert "apart from its images" in response.text
