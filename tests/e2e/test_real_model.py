"""Two workers with a real model, through the clients that people use."""

import json
import re
import socket
import subprocess

import grpc
import openai
import pytest

from instep_core.checkpoint.model_files import resolve_model
from instep_proto.v1 import generation_pb2, inference_pb2, inference_pb2_grpc
from tests.e2e.api import abandoned, at_once, complete, is_idle, random_prompt
from tests.support.server import INSTEP, environment, eventually, serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = {"role": "user", "content": "What is the capital of France?"}


@pytest.fixture(scope="module")
def hub():
    """Stands where the hub would be, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


@pytest.fixture(scope="module")
def running_server(hub):
    resolve_model(MODEL)
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "INSTEP_DRAFT": ""}
    with serve(MODEL, "--workers", 2, "--threads", 1, "--cache-tokens", 8192, env=env) as server:
        yield server


@pytest.fixture
def server(running_server):
    eventually(lambda: is_idle(running_server))
    return running_server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def tokenize(server, **body):
    return server.http.post("/tokenize", json=body).raise_for_status().json()["tokens"]


def computed_by_worker(server):
    return {worker["id"]: worker["computed_tokens_total"] for worker in server.workers()}


def test_a_cached_model_starts_without_the_hub(server, hub):
    assert server.http.get("/health").status_code == 200
    assert server.stdout().splitlines() == [
        f"Ready: serving {MODEL} at {server.url}/v1 and gRPC {server.grpc_target}"
    ]
    for worker in server.workers():  # Each showed its progress.
        loading = re.compile(rf"{re.escape(worker['id'])}\b.*Loading weights")
        eventually(lambda loading=loading: loading.search(server.stderr()))
    with pytest.raises(BlockingIOError):
        hub.accept()


def test_openai_and_grpc_clients_stream_the_same_sensible_answer(server, client):
    chunks = client.chat.completions.create(
        model=MODEL, messages=[QUESTION], temperature=0, max_tokens=16, logprobs=True, stream=True
    )
    over_http = [chunk.choices[0] for chunk in chunks]
    request = inference_pb2.StreamChatRequest(
        messages=[QUESTION],
        options=generation_pb2.Options(temperature=0, max_tokens=16, logprobs=0),
    )
    with grpc.insecure_channel(server.grpc_target) as channel:
        replies = list(inference_pb2_grpc.InferenceServiceStub(channel).StreamChat(request))
    over_grpc = [choice for reply in replies for choice in reply.choices]

    text = "".join(choice.delta.content or "" for choice in over_http)
    assert "Paris" in text
    assert len(over_grpc) > 1
    assert "".join(choice.text for choice in over_grpc) == text
    scores = [score for choice in over_http if choice.logprobs for score in choice.logprobs.content]
    assert [score.logprob for choice in over_grpc for score in choice.logprobs] == [
        score.logprob for score in scores
    ]


@pytest.mark.grpcurl
def test_grpcurl_streams_a_sensible_answer(server):
    request = json.dumps({"messages": [QUESTION], "options": {"temperature": 0, "max_tokens": 16}})
    method = "instep.v1.InferenceService/StreamChat"
    command = ["grpcurl", "-plaintext", "-d", request, server.grpc_target, method]
    output = subprocess.check_output(command, text=True)

    replies = json.loads("[" + output.replace("\n}\n{", "\n},\n{") + "]")
    choices = [choice for reply in replies for choice in reply.get("choices", [])]
    assert len(replies) > 1
    assert "Paris" in "".join(choice.get("text", "") for choice in choices)


def test_instep_chat_answers(server):
    command = [*INSTEP, "chat", "--url", server.url, "--temperature=0", "--max-tokens=16"]
    answer = subprocess.check_output(
        command, input=QUESTION["content"], text=True, env=environment()
    )
    assert "Paris" in answer


@pytest.mark.parametrize(("first_word", "temperature"), [("Once", 0), ("Twice", 0.9)])
def test_either_worker_a_cache_hit_and_a_crowd_give_the_same_bits(server, first_word, temperature):
    story = " upon a time, in a village between two mountains, there lived an old clockmaker who"
    prompt = tokenize(server, prompt=first_word + story)

    def ask(tokens=prompt):
        return complete(server, tokens, 12, temperature=temperature, seed=7)

    at_start = computed_by_worker(server)
    alone = ask()
    after_alone = computed_by_worker(server)
    (idle_worker,) = [name for name in at_start if after_alone[name] == at_start[name]]
    assert alone.cached_tokens == 0
    assert len(alone.tokens) == len(alone.logprobs) == 12

    cached = ask()
    assert cached.cached_tokens == len(prompt) - 1
    assert cached == alone

    # This goes to the worker that has the prompt, and sends the next request to the other.
    with abandoned(server, prompt, 4000):
        eventually(lambda: server.metrics()["instep_requests_running"] == 1)
        assert computed_by_worker(server)[idle_worker] == at_start[idle_worker]
        elsewhere = ask()
    computed = computed_by_worker(server)[idle_worker] - at_start[idle_worker]
    assert computed == len(prompt) + 11 + elsewhere.rejected_drafts
    assert elsewhere.cached_tokens == 0
    assert elsewhere == alone

    eventually(lambda: is_idle(server))
    steps = server.metrics()["instep_steps_total"]
    others = [random_prompt(seed, 2 + seed) for seed in range(15)]
    crowd = at_once(ask, [*others[:8], prompt, *others[8:]])
    assert server.metrics()["instep_steps_total"] - steps < 16 * 12 / 2  # They shared steps.
    assert crowd[8] == alone


def test_echoing_prompt_and_answer_gives_the_answers_own_logprobs(server):
    prompt = tokenize(server, prompt="The three primary colours are")
    answer = complete(server, prompt, 20)

    echo = complete(server, [*prompt, *answer.tokens], 0, echo=True)

    assert len(answer.logprobs) == 20
    assert echo.logprobs[0] is None
    assert echo.logprobs[len(prompt) :] == answer.logprobs


def test_cached_tokens_of_a_repeat_and_of_later_turns(server, client):
    def chat(*messages):
        reply = client.chat.completions.create(
            model=MODEL,
            messages=messages,
            temperature=0,
            max_tokens=8,
            extra_body={"return_token_ids": True},
        )
        return reply.choices[0], reply.usage.prompt_tokens_details.cached_tokens

    def shared(first, second):
        return next(i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)

    system = {"role": "system", "content": "You answer questions on geography in one sentence."}
    prompt = tokenize(server, messages=[system, QUESTION])
    first, first_cached = chat(system, QUESTION)
    again, again_cached = chat(system, QUESTION)
    assert first_cached < 8
    assert again_cached == len(prompt) - 1
    assert again.token_ids == first.token_ids

    answer = {"role": "assistant", "content": first.message.content}
    _, next_turn_cached = chat(system, QUESTION, answer, {"role": "user", "content": "And Italy?"})
    # An answer's last token is never fed to the model.
    assert next_turn_cached == len(prompt) + len(first.token_ids) - 1

    edited = {"role": "user", "content": "What is the capital of Spain?"}
    _, edited_cached = chat(system, edited)
    assert edited_cached == shared(prompt, tokenize(server, messages=[system, edited]))
