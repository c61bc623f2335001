import math

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from instep_core.messages import Logprob
from tests.support.fake_worker import END_TOKEN, MODEL, fake_score
from tests.support.router_client import HELLO, events

TEXT = "café 🙂 red green blue"

# The openai client calls its completions method deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture
def script(worker, tokenizer):
    worker.script = (*tokenizer.encode(TEXT), END_TOKEN)
    return worker.script


def test_whole_chat(served, client, worker, script):
    worker.cached_tokens = 5
    reply = client.openai.chat.completions.create(model=MODEL, messages=HELLO, seed=7)

    [choice], [job] = reply.choices, worker.jobs
    assert (choice.message.role, choice.message.content) == ("assistant", TEXT)
    assert choice.finish_reason == "stop"
    assert (reply.model, reply.seed, reply.system_fingerprint) == (MODEL, 7, served.fingerprint())
    assert reply.usage.completion_tokens == len(script)  # The stop token counts.
    assert reply.usage.total_tokens == len(job.prompt) + len(script)
    assert reply.usage.prompt_tokens_details.cached_tokens == 5
    assert job.sampling.max_tokens == 512 - len(job.prompt)
    assert 0 < job.message_ends[-1] < len(job.prompt)
    assert worker.cancelled == []


def test_streamed_chat(served, client, script):
    *chunks, last = client.openai.chat.completions.create(
        model="", messages=HELLO, seed=7, stream=True, stream_options={"include_usage": True}
    )

    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == TEXT
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.choices, last.usage.completion_tokens) == ([], len(script))
    assert {(c.id, c.seed, c.system_fingerprint) for c in chunks} == {
        (last.id, 7, served.fingerprint())
    }


def test_chat_replies_fit_openais_own_types(client, script):
    options = {"logprobs": True, "top_logprobs": 2, "n": 2}
    ChatCompletion.model_validate(client.chat(**options).json(), strict=True)
    chunks = events(client.chat(stream=True, **options))
    assert len(chunks) > 4
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk, strict=True)


@pytest.mark.parametrize("tokens_per_report", [1, 3, 50])
@pytest.mark.parametrize(
    ("stop", "expected"), [(" green blue", "café 🙂 red"), (" green tea", TEXT)]
)
def test_stop_strings_cut_streamed_and_whole_alike(
    client, worker, script, tokens_per_report, stop, expected
):
    worker.tokens_per_report = tokens_per_report
    pieces = [c["choices"][0]["text"] for c in events(client.complete(stop=stop, stream=True))]

    assert "".join(pieces) == expected
    assert client.complete(stop=[stop]).json()["choices"][0]["text"] == expected


def test_what_follows_a_stop_string_is_dropped_and_the_job_cancelled(client, worker, tokenizer):
    worker.script = tokenizer.encode("one two three four five six")
    worker.tokens_per_report = 5
    reply = client.complete(stop=" two", logprobs=0, return_token_ids=True).json()

    [choice] = reply["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("one", "stop")
    assert choice["token_ids"] == worker.script[:2]
    assert len(choice["logprobs"]["token_logprobs"]) == reply["usage"]["completion_tokens"] == 2
    assert worker.cancelled == [worker.jobs[0].id]


def test_stop_token_ids_hold_when_the_end_token_is_ignored(client, worker, tokenizer):
    one, two = tokenizer.encode("one two")
    worker.script = (one, END_TOKEN, one, two)
    reply = client.complete(ignore_eos=True, stop_token_ids=[two]).json()

    assert reply["choices"][0]["text"] == "oneone"
    assert reply["usage"]["completion_tokens"] == 4


def test_chat_logprobs_are_exact_and_carry_bytes(client, script):
    create = client.openai.chat.completions.create
    options = {"model": "", "messages": HELLO, "logprobs": True, "top_logprobs": 3}
    whole = create(**options).choices[0].logprobs.content
    chunks = [chunk.choices[0].logprobs for chunk in create(**options, stream=True)]

    assert [entry for chunk in chunks if chunk for entry in chunk.content] == whole
    assert [entry.logprob for entry in whole] == [fake_score(t, 0).logprob for t in script]
    assert b"".join(bytes(entry.bytes) for entry in whole[:-1]).decode() == TEXT
    assert [top.logprob for top in whole[0].top_logprobs] == [
        logprob for _, logprob in fake_score(script[0], 3).alternatives
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt(client, worker, tokenizer, stream):
    worker.script = tokenizer.encode(" four five")
    prompt = "one two three"
    reply = client.openai.completions.create(
        model="", prompt=prompt, echo=True, logprobs=1, max_tokens=2, stream=stream
    )
    parts = [chunk.choices[0] for chunk in (reply if stream else [reply])]

    def joined(name):
        return [item for part in parts for item in getattr(part.logprobs, name)]

    scored = tokenizer.encode(prompt)[1:] + worker.script
    assert "".join(part.text for part in parts) == "one two three four five"
    assert joined("tokens") == ["one", " two", " three", " four", " five"]
    assert joined("text_offset") == [0, 3, 7, 13, 18]
    assert joined("token_logprobs") == [None] + [fake_score(t, 0).logprob for t in scored]
    assert joined("top_logprobs")[:2] == [None, {" two": fake_score(scored[0], 0).logprob}]


def test_zero_max_tokens_only_scores_a_prompt_that_fills_the_context(client, worker):
    reply = client.complete([100] * 512, echo=True, logprobs=0, max_tokens=0).json()

    assert len(reply["choices"][0]["logprobs"]["token_logprobs"]) == 512
    assert reply["choices"][0]["finish_reason"] == "length"
    assert reply["usage"]["completion_tokens"] == 0


def test_logprobs_are_never_infinite_or_nan(client, worker):
    worker.score = lambda token, _: Logprob(-math.inf, ((token + 1, -0.5), (token + 2, -math.inf)))
    [entry] = client.chat(logprobs=True, max_tokens=1).json()["choices"][0]["logprobs"]["content"]
    assert entry["logprob"] == -9999
    assert [top["logprob"] for top in entry["top_logprobs"]] == [-0.5, -9999]

    worker.score = lambda *_: Logprob(math.nan)
    assert "not a number" in client.chat(logprobs=True).json()["error"]["message"]


def test_several_prompts_with_several_choices(client, worker):
    reply = client.complete([[5, 6, 7], [8]], n=2, return_token_ids=True).json()

    assert [(job.prompt, job.choice) for job in worker.jobs] == [
        ((5, 6, 7), 0),
        ((5, 6, 7), 1),
        ((8,), 0),
        ((8,), 1),
    ]
    assert [c["index"] for c in reply["choices"]] == [0, 1, 2, 3]
    assert [c["prompt_token_ids"] for c in reply["choices"]] == [[5, 6, 7]] * 2 + [[8]] * 2
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (4, 4 * 16)


def test_a_drawn_seed_is_the_one_used(client, worker):
    seeds = [client.complete(max_tokens=1).json()["seed"] for _ in range(3)]

    assert seeds == [job.sampling.seed for job in worker.jobs]
    assert len(set(seeds)) == 3
    assert all(0 <= seed < 2**53 for seed in seeds)


def test_options_reach_the_worker(client, worker):
    options = {
        "temperature": 0.5,
        "top_k": 4,
        "top_p": 0.9,
        "min_p": 0.1,
        "presence_penalty": 1,
        "frequency_penalty": -1,
        "repetition_penalty": 1.2,
        "seed": 2**64 - 1,
    }
    client.chat(max_completion_tokens=3, logit_bias={"9": -100, "4": 2.5}, **options)

    sampling = worker.jobs[0].sampling
    assert {name: getattr(sampling, name) for name in options} == options
    assert (sampling.max_tokens, sampling.logit_bias) == (3, ((4, 2.5), (9, -100)))


def test_what_cannot_change_the_result_is_accepted(client, worker):
    plain = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "a\nb"}]
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    dressed = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": parts, "name": None, "tool_calls": []},
    ]
    client.chat(plain, seed=1, max_tokens=1)
    response = client.chat(
        dressed,
        seed=1,
        max_tokens=1,
        top_k=-1,
        user="someone",
        metadata={"a": "b"},
        store=False,
        tools=[],
        response_format={"type": "text"},
        **dict.fromkeys(["model", "stop", "n", "stream", "stream_options", "logit_bias", "audio"]),
    )

    assert response.status_code == 200
    first, second = worker.jobs
    assert (first.prompt, first.sampling) == (second.prompt, second.sampling)


def test_models(client, worker):
    [card] = client.openai.models.list()
    assert (card.id, card.max_model_len) == (MODEL, 512)
    assert client.openai.models.retrieve(MODEL) == card
    assert client.get(f"/v1/models/{MODEL}").json()["id"] == MODEL
    with pytest.raises(openai.NotFoundError, match=MODEL):
        client.openai.models.retrieve("other/model")
    with pytest.raises(openai.NotFoundError, match="'other' is not served"):
        client.openai.completions.create(model="other", prompt="Hello")


def test_tokenize_and_detokenize(client, worker, tokenizer):
    def tokens(**body):
        return client.post("/tokenize", json=body).json()["tokens"]

    client.chat(max_tokens=1)
    assert tokens(messages=HELLO) == list(worker.jobs[0].prompt)
    assert tokens(prompt=TEXT) == tokens(content=TEXT) == tokenizer.encode(TEXT)
    long_text = f"{TEXT}<|im_end|>" * 1000
    reply = client.post("/detokenize", json={"tokens": tokens(prompt=long_text)}).json()
    assert reply == {"prompt": long_text, "content": long_text}
