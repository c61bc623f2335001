"""A stream goes on from the seed and the tokens that its caller has."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import pytest
from grpc import StatusCode

import instep
from instep_proto.v1 import inference_pb2 as pb
from instep_proto.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.fake_worker import FakeWorker, serve, wait_until
from tests.support.wire import Wire

HELLO = [{"role": "user", "content": "Hello"}]
PENALISED = {"temperature": 0.9, "frequency_penalty": 0.7, "repetition_penalty": 1.4}
SCHEMA = {"type": "object", "properties": {"day": {"enum": ["né", "日本"]}}, "required": ["day"]}
TOOL = {"name": "rest", "parameters": SCHEMA | {"additionalProperties": False}}


def joined(pieces):
    """All that a stream said, by choice. A piece that came twice, or never, shows."""
    choices = {}
    for choice in (choice for piece in pieces for choice in piece.choices):
        said = choices.setdefault(choice.index, {})
        calls = [(call.index, call.name) for call in choice.tool_calls if call.id]
        for name, gained in {
            "text": choice.text,
            "tokens": choice.token_ids,
            "scores": choice.logprobs,
            "calls": calls,
            "arguments": "".join(call.arguments for call in choice.tool_calls),
            "finish": [choice.finish_reason] if choice.finish_reason else [],
            "echo": choice.prompt.logprobs if choice.prompt else [],
        }.items():
            said.setdefault(name, []).extend(gained)
    usages = [p.usage for p in pieces if p.usage and p.usage.prompt_tokens]
    return choices, [(usage.prompt_tokens, usage.completion_tokens) for usage in usages]


def resumed(request, pieces):
    tokens = {index: said["tokens"] for index, said in joined(pieces)[0].items()}
    again = type(request)(
        resume={
            "system_fingerprint": pieces[0].system_fingerprint,
            "prompt_digest": pieces[0].prompt_digest,
            "choices": [{"index": index, "token_ids": ids} for index, ids in tokens.items()],
        },
        options={"seed": pieces[0].seed},
    )
    again.MergeFrom(request)
    return again


@pytest.fixture(scope="module")
def shared_pair():
    with serve() as one, serve() as other:
        yield one, other


@pytest.fixture
def pair(shared_pair):
    """Two routers, each with a fresh `worker`, a `wire` in front of it, and a `stub`."""
    with contextlib.ExitStack() as stack:
        for router in shared_pair:
            router.worker = FakeWorker()
            router.attach("w0", router.worker)
            router.wire = stack.enter_context(Wire(router.grpc_target))
            channel = stack.enter_context(grpc.insecure_channel(router.grpc_target))
            router.stub = InferenceServiceStub(channel)
        yield shared_pair


def test_a_stream_resumes_after_any_message(pair):
    one, other = pair
    script = one.server.router.tokenizer.encode("a 🦩 STO no STOP b", add_special_tokens=False)
    one.worker.script = other.worker.script = script
    one.worker.step_seconds = 0.01
    options = {"n": 2, "stop": ["STOP"], "logprobs": 1, "echo": True, "max_tokens": 30}
    request = pb.StreamGenerateRequest(prompt="Say so", options=options)
    whole = list(one.stub.StreamGenerate(request))
    assert "".join(joined(whole)[0][1]["text"]) == "a 🦩 STO no "

    for had in range(1, len(whole)):
        rest = list(other.stub.StreamGenerate(resumed(request, whole[:had])))
        assert joined(whole[:had] + rest) == joined(whole), had
    assert any(job.generated for job in other.worker.jobs)
    count = other.server.router.metrics.registry.get_sample_value
    assert count("instep_prompt_tokens_total") == 0


def test_only_the_unfinished_choices_run_again(pair):
    one, _ = pair
    choices = [{"index": 0, "token_ids": [100, 2]}, {"index": 2, "token_ids": [100]}]
    request = pb.StreamGenerateRequest(
        prompt="Hi",
        options={"seed": 1, "n": 3, "max_tokens": 3},
        resume={"system_fingerprint": one.fingerprint(), "choices": choices},
    )
    said, usages = joined(list(one.stub.StreamGenerate(request)))
    assert {i: choice["tokens"] for i, choice in said.items()} == {
        1: [100, 101, 102],
        2: [101, 102],
    }
    assert usages == [(1, 8)]
    assert [(job.choice, job.generated) for job in one.worker.jobs] == [(1, ()), (2, (100,))]


def test_a_resumed_stream_keeps_its_fingerprint_among_others(pair):
    one, _ = pair
    older = FakeWorker(engine_id="older")
    one.attach("w1", older)
    request = pb.StreamGenerateRequest(
        prompt="Hi", options={"seed": 1}, resume={"system_fingerprint": one.fingerprint("w1")}
    )
    try:
        pieces = [piece for _ in range(3) for piece in one.stub.StreamGenerate(request)]
    finally:
        one.call(one.server.router.pool.detach, "w1")
    assert {piece.system_fingerprint for piece in pieces} == {request.resume.system_fingerprint}
    assert (len(older.jobs), one.worker.jobs) == (3, [])


@pytest.mark.parametrize(
    ("resume", "seed", "code", "message"),
    [
        ({"system_fingerprint": "fp_x"}, 1, StatusCode.FAILED_PRECONDITION, "'fp_x'.* have fp_"),
        ({"prompt_digest": "abc"}, 1, StatusCode.FAILED_PRECONDITION, "prompt is not the one"),
        ({}, None, StatusCode.INVALID_ARGUMENT, "seed is required"),
        ({"choices": [{"index": 1}]}, 1, StatusCode.INVALID_ARGUMENT, "index is 1"),
        ({"choices": [{}, {}]}, 1, StatusCode.INVALID_ARGUMENT, "at most once"),
        ({"choices": [{"token_ids": [-1]}]}, 1, StatusCode.INVALID_ARGUMENT, "token_ids"),
        ({"choices": [{"token_ids": [2, 9]}]}, 1, StatusCode.INVALID_ARGUMENT, "ends after 1"),
        ({"choices": [{"token_ids": [9] * 17}]}, 1, StatusCode.INVALID_ARGUMENT, "ends after 16"),
    ],
)
def test_a_stream_that_would_differ_is_refused(pair, resume, seed, code, message):
    resume = {"system_fingerprint": pair[0].fingerprint()} | resume
    request = pb.StreamGenerateRequest(prompt="Hi", options={"seed": seed}, resume=resume)
    with pytest.raises(grpc.RpcError, match=message) as caught:
        next(pair[0].stub.StreamGenerate(request))
    assert caught.value.code() == code
    assert pair[0].worker.jobs == []


@pytest.mark.parametrize(
    ("method", "prompt", "options"),
    [
        ("stream_generate", ["Once"], {"n": 3, "echo": True, "max_tokens": 10, **PENALISED}),
        ("stream_chat", [HELLO], {"regex": "[a-zé]{2}( [0-9日]){8}", "n": 2, **PENALISED}),
        ("stream_chat", [HELLO], {"tools": [{"function": TOOL}], "tool_choice": "required"}),
        ("stream_infill", ["def f(", "):"], {"max_tokens": 30}),
        ("stream_generate", ["<think>"], {"thinking_budget": 12, "min_tokens": 30}),
    ],
    ids=["penalties", "grammar", "tool", "infill", "budget"],
)
def test_a_real_model_gives_the_same_bits_over_a_line_that_keeps_breaking(
    served, client, method, prompt, options
):
    options = options | {"logprobs": 4, "seed": 5}
    whole = list(getattr(client, method)(*prompt, **options))
    with Wire(served.grpc_target, budget=1800) as wire, instep.Client(wire.target) as shaky:
        pieces = list(getattr(shaky, method)(*prompt, **options))
    assert wire.breaks >= 2
    assert joined(pieces) == joined(whole)


def hold_a_stream(client, pair):
    """Returns the stream, its first chunk, the router that it runs on, and the other."""
    for router in pair:
        router.worker.hold_after = 1
    stream = client.stream_generate("Hi", max_tokens=5)
    first = next(stream)
    busy, spare = pair if pair[0].worker.jobs else pair[::-1]
    spare.worker.hold_after = None
    return stream, first, busy, spare


def tokens_of(chunks):
    return [token for chunk in chunks for choice in chunk.choices for token in choice.token_ids]


@pytest.mark.parametrize("one_name", [False, True])
def test_the_client_goes_on_at_another_router(pair, one_name):
    targets = [router.wire.target for router in pair]
    with instep.Client(f"ipv4:{','.join(targets)}" if one_name else targets) as client:
        stream, first, busy, spare = hold_a_stream(client, pair)
        busy.wire.cut()
        assert tokens_of([first, *stream]) == [100, 101, 102, 100, 101]
        (began,), (went_on,) = busy.worker.jobs, spare.worker.jobs
        assert went_on == replace(began, id=went_on.id, generated=(100,))
        wait_until(lambda: busy.worker.cancelled)

        for _ in range(2):
            assert client.generate("Hi", max_tokens=1).usage.completion_tokens == 1
            assert client.create_context().read().length == 0


def test_the_asynchronous_client_goes_on_too(pair):
    async def main():
        async with instep.AsyncClient([router.wire.target for router in pair]) as client:
            stream = client.stream_generate("Hi", max_tokens=3)
            first = await anext(stream)
            busy, spare = pair if pair[0].worker.jobs else pair[::-1]
            spare.worker.hold_after = None
            busy.wire.cut()
            return [first, *[chunk async for chunk in stream]]

    for router in pair:
        router.worker.hold_after = 1
    assert tokens_of(asyncio.run(main())) == [100, 101, 102]


def test_the_client_will_not_go_on_with_other_bits(pair):
    with instep.Client([router.wire.target for router in pair]) as client:
        stream, _, busy, spare = hold_a_stream(client, pair)
        spare.attach("w0", FakeWorker(engine_id="newer"))
        busy.wire.cut()
        with pytest.raises(instep.ConflictError, match=spare.fingerprint()):
            next(stream)


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"resume_timeout": 0}, instep.UnavailableError),
        ({"resume_timeout": 0.2}, instep.UnavailableError),
        ({"timeout": 1}, TimeoutError),
    ],
)
def test_the_client_gives_up_in_the_end(pair, settings, error):
    with instep.Client(pair[0].wire.target, **settings) as client:
        stream, _, busy, _ = hold_a_stream(client, pair)
        busy.wire.cut()
        with pytest.raises(error, match=busy.wire.target):
            next(stream)


def test_a_change_to_a_context_is_never_sent_twice(pair):
    for router in pair:
        with instep.Client(router.grpc_target) as direct:
            direct.create_context("twin").append(tokens=[5])
        router.worker.hold_after = 1

    def answering():
        return [r for r in pair if any(job.sampling.max_tokens == 5 for job in r.worker.jobs)]

    targets = [router.wire.target for router in pair]
    with ThreadPoolExecutor() as threads, instep.Client(targets, timeout=20) as client:
        call = threads.submit(client.context("twin").generate, max_tokens=5)
        wait_until(answering)
        answering()[0].wire.cut()
        with pytest.raises(instep.UnavailableError, match="broke"):
            call.result()
    assert len(answering()) == 1


def test_a_draining_router_gets_no_new_calls_and_hands_its_streams_over(pair):
    spare = pair[0]
    with serve(worker := FakeWorker()) as leaving:
        worker.hold_after = 1
        spare.call(spare.server.router.pool.detach, "w0")
        with instep.Client(f"ipv4:{leaving.grpc_target},{spare.grpc_target}") as client:
            stream = client.stream_generate("Hi", max_tokens=3)
            first = next(stream)
            spare.attach("w0", spare.worker)
            leaving.submit(leaving.server.router.drain(0)).result(30)
            assert tokens_of([first, *stream]) == [100, 101, 102]
            assert len(client.generate_batch(["Hi"] * 20, max_tokens=1, progress=False)) == 20
        assert len(worker.jobs) == 1
