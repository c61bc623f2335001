"""On the real engine, a context gives the bits of one stateless request."""

import base64
import gc
import io
import itertools
import random

import numpy as np
import psutil
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from PIL import Image

from instep_workers.check.models.heads import add_mtp, save_assistant, save_eagle3
from tests.support.contexts import CONTEXTS, SAMPLED, ContextClient, ok, refusal
from tests.support.fake_worker import wait_until
from tests.support.local import serve_local
from tests.support.models import save_random_model
from tests.support.router_client import HELLO, events
from tests.support.vision import save_vision_model

_SALTS = itertools.count()


def bits(reply):
    [choice] = reply["choices"]
    return choice["token_ids"], choice["logprobs"], choice["text"]


def cold(client, tokens, **options):
    reply = ok(client.complete(tokens, cache_salt=f"cold-{next(_SALTS)}", **options))
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    return reply


def wait_until_warm(client, name):
    wait_until(lambda: (reading := client.read(name))["cached_tokens"] == reading["length"], 60)


def save_drafter(kind, folder, model):
    """Returns the value for `--draft`."""
    match kind:
        case "model":
            return model
        case "eagle3":
            return save_eagle3(folder, model)
        case "assistant":
            return save_assistant(folder, model)
        case "mtp":
            add_mtp(model)
    return kind


@pytest.mark.parametrize(
    ("family", "draft"),
    [
        ("llama", None),
        ("mistral", None),
        ("lfm2", None),
        ("qwen3_5", None),
        ("llama", "ngram"),
        ("lfm2", "ngram"),
        ("llama", "model"),
        ("llama", "eagle3"),
        ("lfm2", "eagle3"),
        ("qwen3_5", "mtp"),
        ("gemma4", "assistant"),
    ],
)
def test_a_context_equals_a_stateless_request(tmp_path, family, draft):
    # With tied embeddings, a random Gemma only ever repeats its last token.
    untied = {"tie_word_embeddings": False} if family == "gemma4" else {}
    model = save_random_model(tmp_path / "model", family, **untied)
    engine = {"draft": "none"}
    if draft:
        engine = {"draft": str(save_drafter(draft, tmp_path / "draft", model)), "draft_tokens": 3}
    # Few different tokens, so that n-grams recur.
    words = range(500, 503)
    options = SAMPLED | {"logit_bias": dict.fromkeys(map(str, words), 100), "max_tokens": 24}
    pick = random.Random(1).choices
    checked = []
    with serve_local(model, engine=engine) as served, ContextClient(served) as client:

        def generate(name, seed):
            tokens = client.tokens(name)
            reply = client.do(name, "generate", seed=seed, **options)
            assert client.tokens(name) == tokens + bits(reply)[0]
            checked.append((tokens, seed, reply))
            return len(tokens) - reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        name = client.create(tokens=pick(words, k=101))
        wait_until_warm(client, name)
        assert generate(name, 1) == 1
        fork = client.do(name, "fork")["id"]
        assert generate(fork, 2) == 1
        client.do(name, "append", tokens=pick(words, k=37))
        assert generate(name, 3) <= 38
        client.do(name, "truncate", length=45)
        generate(name, 4)
        generate(fork, 5)
        tokens = client.tokens(fork)
        chunks = events(client.call(fork, "generate", seed=6, stream=True, **options))
        assert client.metric("drafter_failures_total") == 0

    details = [reply["usage"]["completion_tokens_details"] for _, _, reply in checked]
    assert any(counts["accepted_prediction_tokens"] for counts in details) == bool(draft)
    with serve_local(model, engine={"draft": "none"}) as served, ContextClient(served) as plain:
        for prompt, seed, reply in checked:
            assert bits(reply) == bits(cold(plain, prompt, seed=seed, **options))
        streamed = [score for chunk in chunks for score in bits(chunk)[1]["token_logprobs"]]
        assert streamed == bits(cold(plain, tokens, seed=6, **options))[1]["token_logprobs"]


def picture(seed):
    file = io.BytesIO()
    pixels = np.random.default_rng(seed).integers(0, 256, (40, 56, 3), np.uint8)
    Image.fromarray(pixels).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def question_about(seed):
    image = {"type": "image_url", "image_url": {"url": picture(seed)}}
    return {"role": "user", "content": [{"type": "text", "text": "What is this?"}, image]}


@pytest.mark.parametrize("family", ["gemma4", "idefics3"])
def test_images_in_a_context_equal_a_stateless_chat(tmp_path, family):
    model = save_vision_model(tmp_path, family, tokenizer=True)
    messages = [question_about(0), {"role": "assistant", "content": "Noise."}, question_about(1)]
    with serve_local(model) as served, ContextClient(served) as client:
        name = client.create()
        for message in messages:
            client.do(name, "append", messages=[message])
        wait_until_warm(client, name)
        before = client.read(name)
        last = before["images"][-1]
        inside = last["start"] + last["length"] - 1
        assert "inside an image" in refusal(client.call(name, "truncate", length=inside), 400)

        warm = client.do(client.do(name, "fork")["id"], "generate", seed=1, **SAMPLED)
        chat = ok(client.chat(messages, seed=1, cache_salt="cold", **SAMPLED | {"logprobs": True}))
        assert before["tokens"] == chat["prompt_token_ids"]
        assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == before["length"] - 1
        tokens, scores, _ = bits(warm)
        assert tokens == chat["choices"][0]["token_ids"]
        assert scores["token_logprobs"] == [
            entry["logprob"] for entry in chat["choices"][0]["logprobs"]["content"]
        ]

        def about_bare_image(name, seed):
            client.do(name, "append", images=[picture(seed)])
            client.do(name, "append", text="This is")
            return bits(client.do(name, "generate", seed=1, **SAMPLED))

        client.do(name, "truncate", length=3)
        assert client.read(name)["images"] == []
        start = client.tokens(name)
        answer = about_bare_image(name, 2)
        assert answer == about_bare_image(client.create(tokens=start, cache_salt="cold"), 2)
        assert answer != about_bare_image(client.create(tokens=start), 3)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_contexts_behave_as_plain_lists(tmp_path, family):
    which = st.integers(0, 7)
    drift = st.sampled_from([None, 0, 0, 1])
    seen = set()

    class Lists(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.lists = {client.create(tokens=[500] * 20): [500] * 20}

        def pick(self, index):
            name = list(self.lists)[index % len(self.lists)]
            return name, self.lists[name]

        def change(self, name, action, drift, valid=True, **body):
            expected = None if drift is None else len(self.lists[name]) + drift
            response = client.call(name, action, expected_length=expected, **body)
            assert response.status_code == (409 if drift else 200 if valid else 400)
            seen.add((action, response.status_code))
            return response.json() if response.is_success else None

        @rule(index=which, drift=drift, more=st.lists(st.integers(500, 502), max_size=40))
        def append(self, index, drift, more):
            name, tokens = self.pick(index)
            if self.change(name, "append", drift, bool(more) or bool(drift), tokens=more):
                tokens += more

        @rule(index=which, drift=drift, seed=st.integers(0, 9), count=st.integers(1, 9))
        def generate(self, index, drift, seed, count):
            name, tokens = self.pick(index)
            options = SAMPLED | {"seed": seed, "max_tokens": count}
            if reply := self.change(name, "generate", drift, bool(tokens), **options):
                assert bits(reply) == bits(cold(client, tokens, **options))
                tokens += bits(reply)[0]

        @rule(index=which, drift=drift, dropped=st.integers(-2, 20))
        def truncate(self, index, drift, dropped):
            name, tokens = self.pick(index)
            length = len(tokens) - dropped
            if self.change(name, "truncate", drift, 0 <= length <= len(tokens), length=length):
                del tokens[length:]

        @rule(index=which, drift=drift)
        def fork(self, index, drift):
            name, tokens = self.pick(index)
            if copy := self.change(name, "fork", drift):
                self.lists[copy["id"]] = list(tokens)

        @rule(index=which, drift=drift)
        def reset(self, index, drift):
            name, tokens = self.pick(index)
            if self.change(name, "reset", drift):
                tokens.clear()

        @rule(index=which, seed=st.integers(0, 9))
        def cancel(self, index, seed):
            name, tokens = self.pick(index)
            if not tokens:
                return
            options = SAMPLED | {"seed": seed, "ignore_eos": True}
            body = options | {"stream": True, "max_tokens": 400}
            with client.stream("POST", f"{CONTEXTS}/{name}/generate", json=body) as stream:
                next(stream.iter_lines())
            kept = client.tokens(name)[len(tokens) :]
            assert kept == bits(cold(client, tokens, **options | {"max_tokens": len(kept)}))[0]
            seen.add(("cancel", 0 < len(kept) < 400))
            # How much was kept depends on timing, and later steps must not.
            client.do(name, "truncate", length=len(tokens) + 1)
            tokens.append(kept[0])

        @rule()
        def forget_the_cache(self):
            ok(client.post("/v1/cache/reset"))

        @precondition(lambda self: len(self.lists) > 1)
        @rule(index=which)
        def delete(self, index):
            name, _ = self.pick(index)
            ok(client.delete(f"{CONTEXTS}/{name}"))
            del self.lists[name]
            refusal(client.get(f"{CONTEXTS}/{name}"), 404)

        @invariant()
        def reads_agree(self):
            for name, tokens in self.lists.items():
                reading = client.read(name)
                assert (reading["tokens"], reading["length"]) == (tokens, len(tokens))
                assert reading["cached_tokens"] <= len(tokens)

    model = save_random_model(tmp_path, family)
    with serve_local(model) as served, ContextClient(served) as client:
        run_state_machine_as_test(
            Lists,
            settings=settings(
                max_examples=20,
                stateful_step_count=20,
                derandomize=True,
                deadline=None,
                suppress_health_check=list(HealthCheck),
            ),
        )
    actions = ("append", "generate", "truncate", "fork", "reset")
    assert seen >= {("cancel", True), *itertools.product(actions, (200, 409))}


def test_a_reset_leaks_nothing_and_memory_stays_level(tmp_path):
    model = save_random_model(tmp_path, "lfm2")
    options = SAMPLED | {"seed": 1, "max_tokens": 2}
    # Both budgets fill in the first rounds, so that any later growth is a leak.
    engine = {"cache_tokens": 1024, "snapshot_memory": 64 * 1024}
    with serve_local(model, engine=engine) as served, ContextClient(served) as client:

        def ask(name, messages):
            client.do(name, "append", messages=messages, expected_length=0)
            answer = bits(client.do(name, "generate", **options))
            client.do(name, "reset")
            return answer

        def memory():
            gc.collect()
            return len(gc.get_objects()), psutil.Process().memory_info().rss

        name = client.create()
        fresh = ask(name, HELLO)
        for round_ in range(1000):
            if round_ == 200:
                objects, resident = memory()
            secret = [{"role": "user", "content": f"Remember the number {round_ * 7919}."}]
            assert ask(name, secret) != fresh
            assert ask(name, HELLO) == fresh
        objects_after, resident_after = memory()
        assert objects_after - objects < 800  # Less than one for each round.
        assert resident_after - resident < 16 * 2**20
        assert ok(client.get("/v1/cluster"))["workers"][0]["pages_in_use"] == 0
