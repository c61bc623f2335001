"""Chat templates in each family's format of tool calls, and a tokenizer with their markers."""

import json
from dataclasses import dataclass

from tokenizers import Tokenizer as Pipeline
from tokenizers import models

from instep_core.tokenization.tokenizer import Tokenizer, load_tokenizer
from instep_router.prompts.chat.chat import ChatTemplate
from instep_router.types.deltas import join_deltas
from instep_router.types.messages import Tool
from tests.support.tokenizer_styles import save_tokenizer

SPECIAL_MARKERS = [
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|image|>"),
    *("<|tool_call_start|>", "<|tool_call_end|>"),
]
PLAIN_MARKERS = ["<tool_call>", "</tool_call>"]

WEATHER = Tool(
    "weather",
    "The forecast for a city.",
    {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
            "unit": {"enum": ["C", "F"]},
            "hours": {"type": "array", "items": {"$ref": "#/$defs/hour"}, "maxItems": 2},
        },
        "required": ["days"],
        "additionalProperties": False,
        "$defs": {"hour": {"type": "integer", "minimum": 0, "maximum": 23}},
    },
)
CLOCK = Tool("clock")
TOOLS = (WEATHER, CLOCK)


def marker_tokenizer(folder, style="qwen3"):
    files = save_tokenizer(folder, style)
    plain = load_tokenizer(files)
    pipeline = Pipeline.from_str(plain._pipeline.to_str())
    pipeline.add_special_tokens(SPECIAL_MARKERS)
    pipeline.add_tokens(PLAIN_MARKERS)
    return Tokenizer(pipeline, plain.named_tokens)


def format_of(source):
    """What the server works out from a template, with a tokenizer that has only end tokens."""
    pipeline = Pipeline(models.BPE())
    pipeline.add_special_tokens(["<|im_end|>", "<|eot_id|>", "<SPECIAL_12>", "<|tool_response>"])
    named = {"bos_token": "", "eos_token": "<|im_end|>"}
    return ChatTemplate(source, Tokenizer(pipeline, named, range(4))).reply_format


def _template(calls, head="", opening=""):
    """`calls` writes the calls of the message `m`."""
    return (
        head + "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% if m.tool_calls %}{% set calls = m.tool_calls | map(attribute='function') %}"
        + calls
        + "{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"
    )


_NEW_LINE = "{{ '\\n' }}"
_BETWEEN = "{% if not loop.last %}, {% endif %}"
_LEADING_SYSTEM_ONLY = (
    "{% for m in messages[1:] if m.role == 'system' %}"
    "{{ raise_exception('Only the first message may be a system message.') }}{% endfor %}"
)
_GEMMA_VALUE = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}'
    "{{ '{' }}{% for k, x in v.items() %}{{ k }}:{{ show(x) }}{{ ',' if not loop.last }}"
    "{% endfor %}{{ '}' }}{% elif v is sequence %}[{% for x in v %}{{ show(x) }}"
    "{{ ',' if not loop.last }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
TEMPLATES = {
    "hermes": _template(
        '{% for c in calls %}<tool_call>\n{"name": "{{ c.name }}", "arguments": '
        "{{ c.arguments | tojson }}}\n</tool_call>{{ '\\n' if not loop.last }}{% endfor %}",
        opening="{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
    ),
    "xml": _template(
        "{% for c in calls %}<tool_call>\n<function={{ c.name }}>\n"
        "{% for k, v in c.arguments | items %}<parameter={{ k }}>\n"
        "{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n{% endfor %}"
        "</function>\n</tool_call>{{ '\\n' if not loop.last }}{% endfor %}",
        head=_LEADING_SYSTEM_ONLY,
        opening="<think>\n{% if enable_thinking is false %}"
        + _NEW_LINE
        + "</think>\n\n{% endif %}",
    ),
    "llama": _template(
        '{% for c in calls %}{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}'
        "{{ '; ' if not loop.last }}{% endfor %}",
        head="{# <|start_header_id|> #}",
    ),
    "nemotron": _template(
        '<TOOLCALL>[{% for c in calls %}{"name": "{{ c.name }}", "arguments": '
        "{{ c.arguments | tojson }}}" + _BETWEEN + "{% endfor %}]</TOOLCALL>"
    ),
    "lfm2": _template(
        "<|tool_call_start|>[{% for c in calls %}{{ c.name }}("
        "{% for k, v in c.arguments | items %}{{ k }}={{ v | tojson if v is string else v }}"
        + _BETWEEN
        + "{% endfor %})"
        + _BETWEEN
        + "{% endfor %}]<|tool_call_end|>"
    ),
    "lfm2_raw": _template(
        "<|tool_call_start|>[{% for c in calls %}{{ c.name }}("
        "{% for k, arg_value in c.arguments | items %}{{ k }}="
        """{{ "'" + arg_value + "'" if arg_value is string else arg_value }}"""
        + _BETWEEN
        + "{% endfor %})"
        + _BETWEEN
        + "{% endfor %}]<|tool_call_end|>"
    ),
    "gemma": _template(
        "{% for c in calls %}<|tool_call>call:{{ c.name }}{{ show(c.arguments) }}<tool_call|>"
        "{% endfor %}",
        head=_GEMMA_VALUE,
        opening="{% if enable_thinking is false %}<|channel>thought\n<channel|>{% endif %}",
    ),
}


@dataclass
class Parsed:
    content: str
    reasoning: str
    calls: list
    finish: str

    @property
    def objects(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def parse_tokens(plan, tokens, reason="stop"):
    stream, deltas = plan.processor(), []
    for token in tokens:
        stream.push(token)
        deltas.append(stream.read())
    finish = stream.finish(reason)
    whole = join_deltas([*deltas, stream.read()])
    calls = [(call.name, call.arguments) for call in whole.calls]
    return Parsed(whole.content, whole.reasoning, calls, finish)
