"""What each call does to a context, with a scripted worker."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from instep_proto.v1 import contexts_pb2 as pb
from instep_proto.v1.contexts_pb2_grpc import ContextServiceStub
from instep_proto.v1.generation_pb2 import Message, Options
from instep_router.contexts import service, warming
from tests.support.contexts import CONTEXTS, ContextClient, ok, refusal
from tests.support.fake_worker import FakeWorker, serve, wait_until
from tests.support.router_client import HELLO, events

CHANGES = {
    "append": {"tokens": [5]},
    "generate": {},
    "truncate": {"length": 1},
    "fork": {},
    "reset": {},
}


@pytest.fixture
def stub(served, worker):
    with grpc.insecure_channel(served.grpc_target, [("grpc.enable_http_proxy", 0)]) as channel:
        yield ContextServiceStub(channel)


def test_calls_without_options_need_no_body(client):
    made = ok(client.post(CONTEXTS))
    assert made == {"id": made["id"], "length": 0}
    client.do(made["id"], "append", tokens=[7, 8])
    copy = ok(client.post(f"{CONTEXTS}/{made['id']}/fork"))
    assert ok(client.post(f"{CONTEXTS}/{made['id']}/reset")) == made
    assert client.tokens(copy["id"]) == [7, 8]


@pytest.mark.parametrize("action", CHANGES)
def test_a_wrong_expected_length_changes_nothing(client, action):
    name = client.create(tokens=[7, 8, 9])
    message = refusal(client.call(name, action, expected_length=0, **CHANGES[action]), 409)
    assert "holds 3 tokens, but expected_length is 0" in message
    assert "Truncate it or read it first" in message
    assert client.tokens(name) == [7, 8, 9]
    client.do(name, action, expected_length=3, **CHANGES[action])


def test_a_delete_may_expect_a_length(client):
    url = f"{CONTEXTS}/{client.create(tokens=[7])}"
    refusal(client.request("DELETE", url, json={"expected_length": 2}), 409)
    assert "parameter 'expected_length'" in refusal(client.delete(f"{url}?expected_length=2"), 400)
    assert ok(client.request("DELETE", url, json={"expected_length": 1}))["deleted"]
    refusal(client.get(url), 404)


@pytest.mark.parametrize("name", ["nobody", "no body", "x" * 200])
def test_an_unknown_context_is_named(client, name):
    replies = [client.call(name, action, **body) for action, body in CHANGES.items()]
    replies += [client.get(f"{CONTEXTS}/{name}"), client.delete(f"{CONTEXTS}/{name}")]
    for reply in replies:
        assert f"There is no context '{name[:20]}" in refusal(reply, 404)


@pytest.mark.parametrize(
    ("action", "body", "status", "words"),
    [
        ("append", {}, 400, "append is empty"),
        ("append", {"text": ""}, 400, "append is empty"),
        ("append", {"tokens": []}, 400, "append is empty"),
        ("append", {"messages": []}, 400, "append is empty"),
        ("append", {"text": "a", "tokens": [1]}, 400, "text and tokens"),
        ("append", {"tokens": [1, 49152]}, 400, "token id 49152"),
        ("append", {"tokens": [-1]}, 400, "token id -1"),
        ("append", {"tokens": [1] * 510}, 400, "would hold 513"),
        ("append", {"tokns": [1]}, 400, "Did you mean 'tokens'"),
        ("append", {"messages": [{"role": "usr", "content": "a"}]}, 400, "messages[0].role"),
        ("append", {"images": ["data:image/png;base64,AAAA"]}, 400, "image"),
        ("truncate", {"length": 4}, 400, "length is 4, but the context holds 3"),
        ("truncate", {"length": -1}, 400, "from 0 to 3"),
        ("truncate", {}, 400, "length is required"),
        ("generate", {"n": 2}, 400, "Fork it"),
        ("generate", {"max_tokens": 510}, 400, "at most 509"),
        ("generate", {"temperature": 9, "stream": True}, 400, "temperature"),
        ("generate", {"cache_salt": "other"}, 400, "cache_salt differs"),
        ("generate", {"model": "other"}, 404, "not served"),
        ("fork", {"id": "a/b"}, 400, "name is 'a/b'"),
    ],
)
def test_bad_input_changes_nothing(client, action, body, status, words):
    name = client.create(tokens=[7, 8, 9])
    assert words in refusal(client.call(name, action, **body), status)
    assert client.tokens(name) == [7, 8, 9]


def test_names_are_not_taken_twice(client):
    client.create(id="taken", tokens=[7])
    assert "exists already" in refusal(client.post(CONTEXTS, json={"id": "taken"}), 409)
    refusal(client.call(client.create(), "fork", id="taken"), 409)
    assert client.tokens("taken") == [7]


def test_refused_first_contents_make_no_context(client):
    refusal(client.post(CONTEXTS, json={"id": "unmade", "tokens": [-1]}), 400)
    refusal(client.get(f"{CONTEXTS}/unmade"), 404)


def test_an_empty_context_cannot_generate(client):
    assert "is empty" in refusal(client.call(client.create(), "generate"), 400)


def test_special_spellings_stay_text_when_asked(client):
    assert client.tokens(client.create(text="<|im_end|>")) == [2]
    assert 2 not in client.tokens(client.create(text="<|im_end|>", parse_special=False))


def test_nothing_after_a_stop_string_is_kept(served, client, worker):
    worker.script = served.server.router.tokenizer.encode(" one two three four")
    worker.tokens_per_report = 8
    name = client.create(tokens=[7])
    reply = client.do(name, "generate", stop=" two")
    assert (reply["choices"][0]["text"], reply["length"]) == (" one", 3)
    assert client.tokens(name) == [7, *worker.script[:2]]


def test_a_stream_ends_with_the_new_length(client):
    name = client.create(tokens=[7])
    chunks = events(client.call(name, "generate", stream=True, max_tokens=3))
    assert (chunks[-1]["choices"][0]["finish_reason"], chunks[-1]["length"]) == ("length", 4)
    assert client.tokens(name) == [7, 100, 101, 102]


def test_a_cancelled_stream_keeps_what_it_sent(client, worker):
    name, sent = client.create(tokens=[7]), []
    worker.hold_after = 5
    body = {"stream": True, "return_token_ids": True}
    with client.stream("POST", f"{CONTEXTS}/{name}/generate", json=body) as stream:
        for line in filter(None, stream.iter_lines()):
            sent += json.loads(line.removeprefix("data: "))["choices"][0]["token_ids"]
            if len(sent) == 5:
                break
    reading = client.read(name)
    assert (reading["tokens"], reading["busy"]) == ([7, *sent], False)
    wait_until(lambda: not worker.live)


def test_a_cancelled_whole_answer_keeps_nothing(client, worker):
    name = client.create(tokens=[7])
    worker.hold_after = 5
    with client.open_request(f"{CONTEXTS}/{name}/generate"):
        wait_until(lambda: any(len(answer) == 5 for _, answer in list(worker.live.values())))
    reading = client.read(name)
    assert (reading["tokens"], reading["busy"]) == ([7], False)


def test_a_second_writer_waits_or_is_refused(client, worker, monkeypatch):
    monkeypatch.setattr(service, "READ_PATIENCE", 0.05)
    name = client.create(tokens=[7])
    worker.hold_after = 2
    with ThreadPoolExecutor() as pool:
        first = pool.submit(client.do, name, "generate", max_tokens=3)
        wait_until(lambda: client.read(name)["busy"])
        with monkeypatch.context() as impatient:
            impatient.setattr(service, "WRITE_PATIENCE", 0.05)
            assert "is busy" in refusal(client.call(name, "reset"), 409)
        second = pool.submit(client.do, name, "append", tokens=[9])
        assert client.tokens(name) == [7]
        worker.hold_after = None
        assert (first.result()["length"], second.result()["length"]) == (4, 5)
    assert client.tokens(name) == [7, 100, 101, 102, 9]


def test_one_of_many_writers_with_one_expected_length_wins(client):
    name = client.create()

    def append(_):
        return client.call(name, "append", text="word " * 450, expected_length=0).status_code

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(append, range(8))) == [200] + [409] * 7


def test_tokens_outlive_their_worker(served, client):
    name = client.create(tokens=[7, 8], cache_salt="tenant")
    served.call(served.server.router.pool.detach, "w0")
    reading = client.read(name)
    assert (reading["tokens"], reading["cached_tokens"]) == ([7, 8], 0)
    refusal(client.call(name, "generate"), 503)
    served.attach("w1", successor := FakeWorker())
    client.do(client.do(name, "fork")["id"], "generate")
    assert (successor.jobs[-1].prompt, successor.jobs[-1].cache_salt) == ((7, 8), "tenant")
    served.call(served.server.router.pool.detach, "w1")


def test_warming_is_bounded(client, worker):
    worker.hold_after = 0
    for token in range(warming.MAX_PENDING + 8):
        client.create(tokens=[token])
    assert len(worker.jobs) == warming.MAX_RUNNING
    worker.hold_after = None
    wait_until(lambda: len(worker.jobs) >= warming.MAX_PENDING and not worker.live)
    assert [job.sampling.max_tokens for job in worker.jobs] == [0] * warming.MAX_PENDING


def test_a_full_store_refuses_and_loses_nothing(monkeypatch):
    with serve(FakeWorker(), max_contexts=2, context_memory=1024) as served:
        client = ContextClient(served)
        first, second = client.create(tokens=[7]), client.create()
        assert "--max-contexts" in refusal(client.call(first, "fork"), 429)
        assert "--context-memory" in refusal(client.call(first, "append", tokens=[1] * 300), 429)
        assert "--context-memory" in refusal(client.call(first, "generate", max_tokens=300), 429)
        monkeypatch.setattr(service, "MAX_CONTEXT_BYTES", 300)
        assert "limit is 300" in refusal(client.call(first, "append", tokens=[1] * 99), 413)
        ok(client.delete(f"{CONTEXTS}/{second}"))
        assert client.tokens(client.do(first, "fork")["id"]) == [7]


def test_every_call_over_grpc(client, stub):
    contents = pb.ContextContents(messages=[Message(**HELLO[0])])
    name = stub.CreateContext(pb.CreateContextRequest(contents=contents)).context.id
    tokens = client.chat_tokens(HELLO)
    options = Options(max_tokens=2)

    whole = stub.GenerateContext(pb.GenerateContextRequest(context_id=name, options=options))
    assert (whole.context.length, whole.usage.completion_tokens) == (len(tokens) + 2, 2)
    *pieces, last = stub.StreamGenerateContext(
        pb.StreamGenerateContextRequest(context_id=name, options=options)
    )
    assert [token for piece in pieces for token in piece.choices[0].token_ids] == [100, 101]
    assert last.context.length == len(tokens) + 4
    stub.TruncateContext(pb.TruncateContextRequest(context_id=name, length=len(tokens) + 3))
    stub.AppendContext(pb.AppendContextRequest(context_id=name, contents={"tokens": [9]}))
    stub.ForkContext(pb.ForkContextRequest(context_id=name, new_context_id="grpc-copy"))
    assert stub.ResetContext(pb.ResetContextRequest(context_id=name)).context.length == 0
    stub.DeleteContext(pb.DeleteContextRequest(context_id=name, expected_length=0))
    copy = stub.GetContext(pb.GetContextRequest(context_id="grpc-copy"))
    assert list(copy.tokens) == [*tokens, 100, 101, 100, 9]

    for call, request, code in [
        (stub.GetContext, pb.GetContextRequest(context_id=name), "NOT_FOUND"),
        (
            stub.TruncateContext,
            pb.TruncateContextRequest(context_id="grpc-copy"),
            "INVALID_ARGUMENT",
        ),
        (
            stub.ResetContext,
            pb.ResetContextRequest(context_id="grpc-copy", expected_length=0),
            "FAILED_PRECONDITION",
        ),
    ]:
        with pytest.raises(grpc.RpcError) as raised:
            call(request)
        assert raised.value.code().name == code
    assert client.tokens("grpc-copy") == list(copy.tokens)


def test_a_cancelled_grpc_stream_keeps_what_it_sent(client, worker, stub):
    name, sent = client.create(tokens=[7]), []
    worker.hold_after = 5
    stream = stub.StreamGenerateContext(pb.StreamGenerateContextRequest(context_id=name))
    while len(sent) < 5:
        sent += next(stream).choices[0].token_ids
    stream.cancel()
    assert list(stub.GetContext(pb.GetContextRequest(context_id=name)).tokens) == [7, *sent]
