"""vLLM's options on a real engine. Each call goes over HTTP, over gRPC and to `LLM`."""

import json
from types import SimpleNamespace

import pytest

import instep
from instep_router.types.messages import template_tool
from tests.support.router_client import HELLO, RouterClient
from tests.support.tool_templates import TOOLS

OFFERED = list(map(template_tool, TOOLS))
THINKING = [*HELLO, {"role": "assistant", "content": "<think>"}]


@pytest.fixture(scope="module")
def http(served):
    with RouterClient(served) as http:
        yield http


@pytest.fixture(scope="module")
def ask(http, client, llm):
    """Returns the reply that all three agree on. A string is a prompt, and a list is a chat."""

    def call(prompt, **options):
        options = {"seed": 3, "max_tokens": 12} | options
        chat = not isinstance(prompt, str)
        remote, local = (
            (api.chat if chat else api.generate)(prompt, **options) for api in (client, llm)
        )
        if "json_schema" in options:
            options["guided_json"] = options.pop("json_schema")
        body = (http.chat if chat else http.complete)(prompt, return_token_ids=True, **options)
        body = body.raise_for_status().json()
        [choice], usage = body["choices"], body["usage"]
        message = choice.get("message", {"content": choice.get("text")})
        ours = SimpleNamespace(
            text=message["content"] or "",
            reasoning=message.get("reasoning_content", ""),
            calls=[call["function"]["name"] for call in message.get("tool_calls", ())],
            tokens=tuple(choice["token_ids"]),
            finish=choice["finish_reason"],
            prompt_length=usage["prompt_tokens"],
            reasoning_tokens=usage["completion_tokens_details"]["reasoning_tokens"],
        )
        for reply in (remote, local):
            [same] = reply.choices
            assert ours == SimpleNamespace(
                text=same.text,
                reasoning=same.reasoning_content,
                calls=[call.name for call in same.tool_calls],
                tokens=same.token_ids,
                finish=same.finish_reason,
                prompt_length=reply.usage.prompt_tokens,
                reasoning_tokens=reply.usage.reasoning_tokens,
            )
        ours.http, ours.choice = body | choice, local.choices[0]
        ours.prompt = llm.detokenize(ours.http["prompt_token_ids"])
        return ours

    return call


@pytest.fixture(scope="module")
def favour(llm):
    def biases(*texts):
        """Each text is one token, far likelier than those after it."""
        tokens = (llm.tokenize(text, add_special_tokens=False) for text in texts)
        return {token: 100 - 30 * rank for rank, [token] in enumerate(tokens)}

    return biases


def test_min_tokens_holds_back_end_tokens_and_stop_strings(ask, favour):
    ending = favour("<|im_end|>", " tea")
    assert ask("Hi", logit_bias=ending).text == ""
    held = ask("Hi", logit_bias=ending, min_tokens=3)
    assert (held.text, held.finish) == (" tea" * 3, "stop")
    assert ask("Hi", logit_bias=favour(" tea"), stop="ea", min_tokens=2).text == " tea tea t"


def test_bad_words_are_banned_with_and_without_a_space(ask, favour):
    biases = favour("red", " red", " cup")
    assert ask("Hi", logit_bias=biases, bad_words=["red"], max_tokens=2).text == " cup cup"
    pairs = ask("Hi", logit_bias=favour(" tea", " cup"), bad_words=["tea tea"], max_tokens=4)
    assert pairs.text == " tea cup tea cup"


def test_stops_and_special_tokens_stay_in_the_text_if_asked(ask, favour):
    kept = {"include_stop_str_in_output": True}
    assert ask(HELLO, logit_bias=favour(" tea"), stop="a t", **kept).text == " tea t"
    assert ask("Hi", logit_bias=favour("<|im_end|>"), **kept).text == ""
    shown = {"skip_special_tokens": False, "max_tokens": 2}
    assert ask("Hi", logit_bias=favour("<|im_end|>"), **kept, **shown).text == "<|im_end|>"
    assert ask("Hi", logit_bias=favour("<|im_end|>"), **shown).text == ""
    assert ask("Hi", logit_bias=favour("<|im_start|>"), **shown).text == "<|im_start|>" * 2


def test_a_budget_closes_the_reasoning_and_the_answer_follows(ask, favour):
    options = {"continue_final_message": True, "logit_bias": favour(" tea"), "max_tokens": 8}
    free = ask(THINKING, **options)
    assert (free.text, free.reasoning_tokens) == ("", 8)
    cut = ask(THINKING, thinking_budget=3, **options)
    assert (cut.reasoning, cut.text, cut.reasoning_tokens) == (" tea tea", " tea tea", 3)
    plain = ask("Hi<think>", thinking_budget=2, logit_bias=favour(" tea"), max_tokens=6)
    assert (plain.text, plain.reasoning_tokens) == (" tea\n</think> tea", 2)


@pytest.mark.parametrize("tokens", [0, 5])
def test_a_budget_works_with_a_schema_and_with_a_forced_call(ask, tokens):
    options = {"continue_final_message": True, "thinking_budget": tokens, "max_tokens": 60}
    answer = ask(THINKING, json_schema={"enum": [[1], [2]]}, **options)
    assert json.loads(answer.text) in ([1], [2]) and answer.reasoning_tokens == tokens
    named = {"type": "function", "function": {"name": "clock"}}
    assert ask(THINKING, tools=OFFERED, tool_choice=named, **options).calls == ["clock"]


def test_a_budget_applies_to_a_context(llm, favour):
    context = llm.create_context()
    context.append("Hi<think>")
    reply = context.generate(thinking_budget=2, logit_bias=favour(" tea"), max_tokens=6)
    assert reply.text == " tea\n</think> tea"
    context.reset()
    context.append(messages=HELLO, reasoning_effort="none")
    assert llm.detokenize(context.read().tokens).endswith("</think>\n\n")


def test_an_effort_of_none_turns_thinking_off(ask):
    assert ask(HELLO, reasoning_effort="none").prompt.endswith("<think>\n\n</think>\n\n")
    assert ask(HELLO, reasoning_effort="high").prompt.endswith("assistant\n")
    by_force = ask(THINKING, reasoning_effort="none", continue_final_message=True)
    assert by_force.text and not by_force.reasoning


def test_a_continued_message_has_the_bits_of_the_equal_completion(ask, favour):
    chat = [*HELLO, {"role": "assistant", "content": "I drink"}]
    answer = ask(chat, continue_final_message=True)
    assert answer.prompt.endswith("<|im_start|>assistant\nI drink")
    assert answer.tokens == ask(answer.prompt).tokens
    spaced = ask(
        chat, continue_final_message=True, logit_bias=favour(" tea"), max_tokens=1, tools=OFFERED
    )
    assert spaced.text == " tea"


@pytest.mark.parametrize("name", ["weather", "clock"])
def test_allowed_tools_limit_the_calls_and_leave_the_prompt_alone(ask, name):
    listed = [{"type": "function", "function": {"name": name}}]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": listed}}
    answer = ask(HELLO, tools=OFFERED, tool_choice=choice, thinking_budget=0, max_tokens=30)
    assert set(answer.calls) == {name}
    assert answer.prompt == ask(HELLO, tools=OFFERED, max_tokens=0).prompt


@pytest.mark.parametrize("prompt", ["One cup of tea", HELLO])
def test_prompt_logprobs_are_those_of_an_echo(ask, llm, prompt):
    answer = ask(prompt, prompt_logprobs=2, max_tokens=1)
    echoed = llm.generate(answer.prompt, echo=True, logprobs=2, max_tokens=0).choices[0].prompt
    assert answer.choice.prompt.logprobs == echoed.logprobs and not answer.choice.logprobs
    assert answer.text == ask(prompt, max_tokens=1).text
    first, *others = answer.http["prompt_logprobs"]
    assert first is None and answer.http["logprobs"] is None
    for by_id, score in zip(others, echoed.logprobs[1:], strict=True):
        assert by_id[str(score.token_id)]["logprob"] == score.logprob
        for rank, other in enumerate(score.alternatives, 1):
            expected = {"logprob": other.logprob, "rank": rank, "decoded_token": other.text}
            assert by_id[str(other.token_id)] == expected


def test_the_prompt_and_the_answer_have_their_own_numbers_of_alternatives(client):
    [choice] = client.generate(" tea" * 600, prompt_logprobs=1, logprobs=3, max_tokens=1).choices
    assert {len(score.alternatives) for score in choice.prompt.logprobs[1:]} == {1}
    assert len(choice.logprobs[0].alternatives) == 3


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
        ({"min_tokens": -1}, "min_tokens"),
        ({"thinking_budget": -2}, "thinking_budget"),
        ({"prompt_logprobs": 21}, "prompt_logprobs"),
        ({"bad_words": [""]}, "bad_words"),
        ({"bad_words": ["a"] * 257}, "bad_words"),
        ({"bad_words": ["a" * 257]}, "bad_words"),
        ({"reasoning_effort": "utmost"}, "reasoning_effort"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        *(
            (
                {
                    "tools": OFFERED[:1],
                    "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed},
                },
                "tool_choice",
            )
            for allowed in (
                {"mode": "auto", "tools": OFFERED[1:]},
                {"mode": "required", "tools": []},
            )
        ),
    ],
)
def test_a_bad_value_is_refused_by_name(http, llm, options, field):
    refusal = http.chat(**options)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, field)
    with pytest.raises(instep.InvalidRequestError, match=field):
        llm.chat(HELLO, **options)
