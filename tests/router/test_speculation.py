"""Through the real router and engine, a drafter changes no reply."""

import itertools
from functools import partial

import pytest

from instep_workers.check.models.heads import save_assistant, save_eagle3
from tests.support.contexts import ok
from tests.support.local import serve_local
from tests.support.models import FAMILIES, REAL_MODEL
from tests.support.pictures import asking, noise
from tests.support.router_client import RouterClient, events
from tests.support.vision import save_vision_model


def replies(model, ask, **engine):
    with serve_local(model, engine=engine) as served, RouterClient(served) as client:
        answers = ask(client)
        assert client.metric("drafter_failures_total") == 0
    return answers


def outcome(reply):
    counts = [reply["usage"][f"{part}_tokens"] for part in ("prompt", "completion", "total")]
    return reply["choices"], counts


def accepted(reply):
    return reply["usage"]["completion_tokens_details"]["accepted_prediction_tokens"]


def test_a_stop_string_among_accepted_drafts_ends_the_reply():
    """The model goes on " b c d a b c d a", which is just what n-grams guess."""
    cases = list(itertools.product([" d", "d a"], range(1, 9)))
    complete = {"prompt": "a b c d a b c d a", "temperature": 0, "return_token_ids": True}

    def ask(client):
        answers = {}
        for stop, length in cases:
            options = complete | {"stop": stop, "max_tokens": length, "logprobs": 1}
            whole = answers[stop, length] = ok(client.complete(**options))
            *chunks, last = events(
                client.complete(**options, stream=True, stream_options={"include_usage": True})
            )
            [choice], pieces = whole["choices"], [chunk["choices"][0] for chunk in chunks]
            assert "".join(piece["text"] for piece in pieces) == choice["text"]
            assert pieces[-1]["finish_reason"] == choice["finish_reason"]
            assert outcome(last)[1] == outcome(whole)[1]
        return answers

    small = {"quantize": "q8_0", "cache_tokens": 256}
    plain = replies(REAL_MODEL, ask, **small, draft="none")
    drafted = replies(REAL_MODEL, ask, **small, draft="ngram", draft_tokens=6)
    for stop, length in cases:
        reply = drafted[stop, length]
        assert outcome(reply) == outcome(plain[stop, length])
        text, tokens = {" d": (" b c", 3), "d a": (" b c ", 4)}[stop]
        [choice] = reply["choices"]
        assert reply["usage"]["completion_tokens"] == min(length, tokens)
        assert choice["finish_reason"] == ("stop" if length >= tokens else "length")
        if length >= tokens:
            assert choice["text"] == text
            assert 0 < accepted(reply) <= tokens


# A bias towards a few tokens, which a random drafter sees too, gives it a fair chance.
FEW_WORDS = {"logit_bias": dict.fromkeys(["500", "501", "503"], 100), "temperature": 1, "seed": 3}


def two_turns(client, **options):
    options |= FEW_WORDS | {"max_tokens": 40, "logprobs": True, "return_token_ids": True}
    messages = [asking(noise())]
    first = ok(client.chat(messages, **options))
    said = {"role": "assistant", "content": first["choices"][0]["message"]["content"]}
    follow_up = [*messages, said, {"role": "user", "content": "Tell me more."}]
    return first, ok(client.chat(follow_up, **options))


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    """A model, a stop string that cuts its first answer short, and its replies with no drafter."""
    # With tied embeddings, a random Gemma only ever repeats its last token.
    untied = {"tie_word_embeddings": False}
    text = FAMILIES["gemma4"] | untied
    folder = tmp_path_factory.mktemp("vision")
    model = save_vision_model(folder, "gemma4", tokenizer=True, text_config=text, **untied)

    def ask(client):
        stop = two_turns(client)[0]["choices"][0]["message"]["content"][-30:-8]
        ok(client.post("/v1/cache/reset"))
        return stop, two_turns(client, stop=stop)

    return model, *replies(model, ask, draft="none")


@pytest.mark.parametrize(
    "save_drafter",
    [
        pytest.param(lambda folder, target: "ngram", id="ngram"),
        pytest.param(save_eagle3, id="eagle3"),
        pytest.param(save_assistant, id="assistant"),
    ],
)
def test_drafting_goes_on_after_an_image_and_in_a_text_follow_up(vision, tmp_path, save_drafter):
    model, stop, plain = vision
    draft = str(save_drafter(tmp_path / "draft", model))
    drafted = replies(model, partial(two_turns, stop=stop), draft=draft, draft_tokens=3)
    assert drafted[0]["choices"][0]["finish_reason"] == "stop"
    for reply, expected in zip(drafted, plain, strict=True):
        assert outcome(reply) == outcome(expected)
        assert accepted(reply) > 0
    cached, without = (
        turns[1]["usage"]["prompt_tokens_details"]["cached_tokens"] for turns in (drafted, plain)
    )
    assert cached >= without - 1 >= plain[0]["usage"]["prompt_tokens"] - 1
