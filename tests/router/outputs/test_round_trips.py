"""Random arguments, written by a template, must come back from the parser as they were."""

import pytest

from instep_router.outputs.format import OutputFormat
from instep_router.prompts.chat.jinja import compile_template
from tests.support import llama_cpp
from tests.support.tool_arguments import check_round_trips, check_slips
from tests.support.tool_templates import TEMPLATES, format_of

PUBLISHED = {
    "Qwen-Qwen2.5-7B-Instruct": "json",
    "Qwen-Qwen3-0.6B": "json",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "json",
    "NVIDIA-Nemotron-Nano-v2": "json",
    "meta-llama-Llama-3.1-8B-Instruct": "json",
    "meta-llama-Llama-3.2-3B-Instruct": "json",
    "Qwen3-Coder": "tags",
    "Qwen3.5-4B": "tags",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "tags",
    "LFM2.5-8B-A1B": "raw_python",
    "google-gemma-4-31B-it": "gemma",
    "google-gemma-4-31B-it-interleaved": "gemma",
}


def writer(source):
    """The layout of a template's replies, and a function that writes calls as it does."""
    reply, render = format_of(source), compile_template(source)[0]
    form = reply.calls

    def write(tools, calls):
        made = [
            {"id": "0", "type": "function", "function": {"name": name, "arguments": arguments}}
            for name, arguments in calls
        ]
        messages = [
            {"role": "user", "content": "QUESTION"},
            {"role": "assistant", "content": "", "tool_calls": made},
        ]
        text = render({"messages": messages, "tools": [], "bos_token": "", "eos_token": ""})
        text = text[text.index(form.open or '{"name"', text.index("QUESTION")) :]
        close = form.close or "}"
        return text[: text.rindex(close) + len(close)]

    return OutputFormat(reasoning=reply.reasoning, calls=form), write


@pytest.mark.parametrize("name", TEMPLATES)
def test_arguments_of_any_text_and_schema_come_back_equal(name):
    check_round_trips(*writer(TEMPLATES[name]), range(300))


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name != "llama"])
def test_a_dropped_or_doubled_tag_never_makes_another_call(name):
    repaired = check_slips(*writer(TEMPLATES[name]), range(25))
    assert repaired > 50


@pytest.mark.peers
@pytest.mark.parametrize(("name", "syntax"), PUBLISHED.items())
def test_published_templates(name, syntax):
    folder = llama_cpp.folder("LLAMA_CPP_SOURCE") / "models" / "templates"
    layout, write = writer((folder / f"{name}.jinja").read_text())
    assert layout.calls.syntax == syntax
    most = 2 if layout.calls.open else 1  # Llama's templates take one call a message.
    check_round_trips(layout, write, range(1000), most)
    assert check_slips(layout, write, range(100), most) or not layout.calls.open
