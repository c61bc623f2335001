"""Calls and reasoning, as the published chat templates that llama.cpp collects write them."""

import json
import random

import pytest

from instep_core.tokenization.tokenizer import load_tokenizer
from instep_router.types.output_spec import Structure, ToolUse
from tests.support import format_checks, llama_cpp
from tests.support.grammar_walks import accepts
from tests.support.tokenizer_styles import save_tokenizer
from tests.support.tool_arguments import PLAIN, random_calls
from tests.support.written_replies import CALLS, THOUGHT, InProcessCompiler, Model, Reply

pytestmark = pytest.mark.peers

# docs/tools.md lists these.
KNOWN_FAULTS = {
    # It leaves out the closing marker after a single call, though not after two.
    format_checks.the_grammars_accept_what_is_written: {"deepseek-ai-DeepSeek-R1-Distill-Llama-8B"},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    base = load_tokenizer(save_tokenizer(tmp_path_factory.mktemp("tokenizer"), "qwen3"))
    paths = sorted((llama_cpp.folder("LLAMA_CPP_SOURCE") / "models/templates").glob("*.jinja"))
    return {path.stem: Model(path.read_text(), base, InProcessCompiler()) for path in paths}


def random_arguments_are_never_read_as_others(model):
    """What a template writes alike, such as "12" and 12, is alike."""
    returned = 0
    for seed in range(20):
        tools, calls = random_calls(random.Random(seed), PLAIN, most=1)
        reply = model.writer.calls(calls)
        parsed = model.read(reply, tools)
        if parsed.finish == "tool_calls":
            same = json.dumps(parsed.objects, sort_keys=True) == json.dumps(calls, sort_keys=True)
            assert same or model.writer.calls(parsed.objects) == reply, (calls, parsed, reply.text)
            returned += same
    assert returned >= 14


@pytest.mark.parametrize(
    "check", [*format_checks.CHECKS, random_arguments_are_never_read_as_others]
)
def test_every_template_that_can_write_a_call(models, check):
    writing = {name for name, model in models.items() if model.writer.calls(CALLS[:1])}
    assert len(writing) > 0.8 * len(models) > 40
    faults = {}
    for name in models if check in format_checks.CHECKS_WITHOUT_CALLS else writing:
        try:
            check(models[name])
        except AssertionError as error:
            faults[name] = error
    assert faults.keys() == KNOWN_FAULTS.get(check, set()), faults


def test_solar_may_reason_under_a_structure(models):
    """Its prompt ends in the marker that also closes reasoning."""
    solar = models["upstage-Solar-Open-100B"]
    reply = solar.writer.answer()
    plan = solar.plan(reply.prompt, ToolUse(), structure=Structure("regex", r"It.*\.", "f"))
    assert THOUGHT in reply.text and accepts(plan, reply.text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Apertus-8B-Instruct", f"<|inner_prefix|>{THOUGHT}<|inner_suffix|>Dry."),
        ("MiniMax-M1", f"<think>\n{THOUGHT}\n</think>\nDry."),
    ],
)
def test_reasoning_that_no_sample_shows(models, name, text):
    parsed = models[name].read(Reply(models[name].writer.answer().prompt, text))
    assert (parsed.reasoning, parsed.content) == (THOUGHT, "Dry.")
