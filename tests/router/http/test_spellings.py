"""vLLM's and llama-server's names for our options, and their options that change nothing."""

import json

import pytest

import instep
from instep_core.sampling import Sampling
from tests.support.router_client import CHAT, COMPLETIONS, HELLO, events

ROUTES = {CHAT: {"messages": HELLO}, COMPLETIONS: {"prompt": "Hi"}, "/completion": {"prompt": "Hi"}}
SCHEMA = {"type": "integer"}
# llama-server's other samplers, switched off, and its options for slots and caches.
LLAMA_DEFAULTS = {
    "dynatemp_range": 0.0, "dynatemp_exponent": 1.0, "top_n_sigma": -1.0, "xtc_probability": 0.0,
    "xtc_threshold": 0.1, "typical_p": 1.0, "repeat_last_n": 64, "repeat_penalty": 1.0,
    "dry_multiplier": 0.0, "dry_base": 1.75, "dry_allowed_length": 2, "dry_penalty_last_n": -1,
    "dry_sequence_breakers": ["\n", ":"], "mirostat": 0, "mirostat_tau": 5.0, "mirostat_eta": 0.1,
    "n_keep": 0, "n_discard": 0, "n_probs": 0, "min_keep": 0, "grammar": "", "logit_bias": [],
    "speculative.n_max": 16, "timings_per_token": True, "cache_prompt": False, "lora": [],
}  # fmt: skip
VLLM_DEFAULTS = {
    "use_beam_search": False, "length_penalty": 1.0, "spaces_between_special_tokens": True,
    "include_stop_str_in_output": False, "skip_special_tokens": True, "min_tokens": 0,
    "bad_words": [], "allowed_token_ids": None, "request_id": "r", "include_reasoning": True,
}  # fmt: skip


@pytest.fixture
def sampling_of(client, worker):
    def send(route, **options) -> Sampling:
        if not options.keys() & {"n_predict", "max_completion_tokens"}:
            options.setdefault("max_tokens", 2)
        client.post(route, json=ROUTES[route] | {"seed": 1} | options).raise_for_status()
        return worker.jobs[-1].sampling

    return send


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"n_predict": 3}, {"max_tokens": 3}),
        ({"max_completion_tokens": 3}, {"max_tokens": 3}),
        ({"repeat_penalty": 1.5}, {"repetition_penalty": 1.5}),
        ({"logit_bias": [[5, 2.5], [6, False]]}, {"logit_bias": {"5": 2.5, "6": -100}}),
        ({"json_schema": SCHEMA}, {"structured_outputs": {"json": SCHEMA}}),
        ({"guided_json": json.dumps(SCHEMA)}, {"structured_outputs": {"json": SCHEMA}}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, {"json_schema": SCHEMA}),
        ({"guided_regex": "a+"}, {"structured_outputs": {"regex": "a+"}}),
        ({"guided_choice": ["a"]}, {"structured_outputs": {"choice": ["a"]}}),
        ({"guided_grammar": 'root ::= "a"'}, {"grammar": 'root ::= "a"'}),
    ],
)
def test_each_spelling_makes_the_same_job(sampling_of, route, theirs, ours):
    assert sampling_of(route, **theirs) == sampling_of(route, **ours) != sampling_of(route)


@pytest.mark.parametrize("route", ROUTES)
def test_what_cannot_change_an_answer_is_accepted(sampling_of, route):
    assert sampling_of(route, **LLAMA_DEFAULTS, **VLLM_DEFAULTS, store=True) == sampling_of(route)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"mirostat": 2}, "mirostat"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
        ({"repeat_last_n": 64, "repeat_penalty": 1.1}, "repeat_last_n"),
        ({"logit_bias": [["5", 1]]}, "logit_bias"),
        ({"max_tokens": 2, "n_predict": 3}, "n_predict"),
        ({"n_cmpl": 0}, "n_cmpl"),
        ({"n_probs": 21}, "n_probs"),
        ({"thinking_token_budget": -2}, "thinking_token_budget"),
        ({"reasoning_budget_tokens": -2}, "reasoning_budget_tokens"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
    ],
)
def test_a_refusal_names_the_field_as_it_was_spelled(client, worker, route, options, field):
    refusal = client.post(route, json=ROUTES[route] | options)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, field)


def test_a_fault_in_allowed_tools_is_named_by_its_path(client, worker):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "some", "tools": []}}
    param = client.chat(tool_choice=choice).json()["error"]["param"]
    assert param == "tool_choice.allowed_tools.mode"


@pytest.mark.parametrize("route", ROUTES)
def test_minus_one_asks_for_all_the_room(sampling_of, worker, route):
    sampling = sampling_of(route, max_tokens=-1, stop_token_ids=[worker.script[0]])
    assert sampling.max_tokens == worker.info.max_context - len(worker.jobs[-1].prompt)


def test_min_tokens_raises_the_default_length_of_a_completion(client, worker):
    assert client.complete(min_tokens=20).json()["usage"]["completion_tokens"] == 20


def test_n_probs_gives_llama_servers_probabilities(client, worker):
    body = {"prompt": "Hi", "n_predict": 2, "n_probs": 3}
    whole = client.post("/completion", json=body).json()["completion_probabilities"]
    assert [entry["id"] for entry in whole] == list(worker.script[:2])
    assert all(len(entry["top_logprobs"]) == 3 for entry in whole)
    lines = client.post("/completion", json=body | {"stream": True}).text.split("\n\n")[:-1]
    pieces = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert [e for piece in pieces for e in piece.get("completion_probabilities", ())] == whole


def test_a_stream_has_the_prompts_logprobs_in_its_first_chunk(client, worker):
    options = {"prompt_logprobs": 1, "max_tokens": 2}
    first, *others = events(client.chat(stream=True, **options))
    assert first["prompt_logprobs"] == client.chat(**options).json()["prompt_logprobs"]
    assert not any("prompt_logprobs" in chunk for chunk in others)


def test_the_server_describes_its_tokenizer_and_its_version(client, worker):
    info = client.get("/tokenizer_info").json()
    assert (info["eos_token"], info["model_max_length"]) == ("<|im_end|>", worker.info.max_context)
    assert client.get("/version").json() == {"version": instep.__version__}
