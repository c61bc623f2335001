"""What a chat template says that its model writes, found with plain Jinja and none of our code."""

import asyncio
import json
import re
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from itertools import product

import jinja2
from tokenizers import Tokenizer as Pipeline

from instep_core.tokenization.tokenizer import Tokenizer
from instep_router.outputs.planner import OutputPlanner
from instep_router.prompts.chat.chat import ChatTemplate
from instep_router.types.messages import Tool, template_tool
from instep_router.types.output_spec import ToolUse
from tests.support.grammar_walks import accepts
from tests.support.tool_arguments import parse_pieces
from tests.support.tool_templates import parse_tokens

# A model's files list the tokens at which it stops. A template alone does not.
END_TOKENS = """</s> <|im_end|> <seed:eos> <|END_OF_TURN_TOKEN|> <|end_of_msg|> <end_of_sentence>
    [e~[ <SPECIAL_12> <sep> <\uff5cend▁of▁sentence\uff5c> <end_of_turn> <turn|> <|tool_response>
    <|end_of_text|> <|role_end|> <|eot_id|> <|eom_id|> <|eot|> </assistant> <|calls|> <|call|>
    <\uff5chy_eos:opensource\uff5c> <|return|>""".split()  # noqa: SIM905
_SPECIAL = re.compile(
    r'<\|[\w:"]+\|?>|<\w+\|>|<\uff5c[\w▁]+\uff5c>|\uff5cDSML\uff5c|\[/?[A-Z_]{4,}\]|\]<\]minimax\[>\['
)
# These also stand between the messages of one reply, so they end it only where they come last.
_LAST_MARKER = re.compile(r"\s*(<\|message_sep\|>|<\|end\|>)\s*\Z")
_OPEN_THINKING = re.compile(r"(<think>\s*(</think>\s*)?|Here are my reasoning steps:\s*)\Z")

_PROPERTIES = {
    "city": {"type": "string"},
    "code": {"type": "string"},
    "days": {"type": "integer"},
    "exact": {"type": "boolean"},
    "hours": {"type": "array", "items": {"type": "integer"}},
    "place": {
        "type": "object",
        "properties": {"lat": {"type": "number"}},
        "additionalProperties": False,
    },
}
_DESCRIBED = {key: schema | {"description": "One."} for key, schema in _PROPERTIES.items()}
TOOLS = (
    Tool(
        "get_weather", "Looks.", {"type": "object", "properties": _DESCRIBED, "required": ["city"]}
    ),
    Tool("get", "Takes nothing."),
)
_PLAIN = {"city": "San Remo", "code": "12", "days": 3, "exact": True, "hours": [7, 19]}
CALLS = [("get_weather", _PLAIN), ("get", {}), ("get_weather", {"city": "Oslo"})]
AWKWARD_CALLS = [("get_weather", {"city": ' é "b" <c> & {d}\n  e\\n', "place": {"lat": 1.5}})]
QUESTION, THOUGHT, ANSWER = "Will it rain?", "Let me see.", "It will not."


def tokenizer_for(base, source):
    """`base` with the template's markers as special tokens, as its model's tokenizer has them."""
    pipeline = Pipeline.from_str(base._pipeline.to_str())
    ends = [text for text in END_TOKENS if text[:8] in source or text == "</s>"]
    pipeline.add_special_tokens(sorted({*_SPECIAL.findall(source), *ends}))
    named = {"bos_token": "<s>", "eos_token": "</s>"}
    return Tokenizer(pipeline, named, map(pipeline.token_to_id, ends))


def _refuse(message):
    raise ValueError(message)


def _to_json(value, ensure_ascii=False, **options):
    return json.dumps(value, ensure_ascii=ensure_ascii, default=list, **options)


@dataclass
class Reply:
    prompt: str
    text: str
    """Up to the token at which the model stops."""


class Writer:
    """Renders replies with one template."""

    def __init__(self, source):
        environment = jinja2.Environment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=datetime.now().strftime)
        environment.globals.update(bos_token="<s>", eos_token="</s>", functions="", datetime="")
        source = re.sub(r"\{%-? (end)?generation -?%\}", "", source)
        self._template = environment.from_string(source)

    def calls(self, calls, saying=""):
        """None if it does not write them all."""
        for content, encode in product((saying, None), (dict, _to_json)):
            made = [
                {
                    "id": f"abcdefgh{index}",
                    "type": "function",
                    "function": {"name": name, "arguments": encode(arguments)},
                }
                for index, (name, arguments) in enumerate(calls)
            ]
            reply = self._reply({"content": content, "tool_calls": made})
            if reply and all(
                len(re.findall(rf"\b{re.escape(name)}\b", reply.text)) >= count
                for name, count in Counter(name for name, _ in calls).items()
            ):
                return reply
        return None

    def answer(self):
        return self._reply({"content": ANSWER})

    def _reply(self, fields):
        """With reasoning, if the template writes that after its prompt."""
        keys = ("reasoning_content", "reasoning", "thinking")
        thoughts = (dict.fromkeys(keys, THOUGHT), {})
        renderings = []
        for thought, thinking in product(thoughts, (True, False)):
            question = {"role": "user", "content": QUESTION}
            variables = {"enable_thinking": thinking, "tools": list(map(template_tool, TOOLS))}
            try:
                prompt, whole = (
                    self._template.render(messages=chat, add_generation_prompt=more, **variables)
                    for chat, more in (
                        ([question], True),
                        ([question, {"role": "assistant", **fields, **thought}], False),
                    )
                )
            except (ValueError, TypeError, jinja2.TemplateError):
                continue
            left_open = prompt.endswith("<think>\n") and "</think>" not in whole[len(prompt) :]
            if whole.startswith(prompt) and not left_open:
                return Reply(prompt, _until_stop(whole.removeprefix(prompt)))
            renderings.append((prompt, whole))
        return _aligned(*renderings[-1]) if renderings else None


def _aligned(prompt, whole):
    """For a template whose prompt ends in a way that its history does not repeat."""
    if opened := _OPEN_THINKING.search(prompt):
        closing = "</think>" if "<think>" in opened[0] else "[BEGIN FINAL RESPONSE]"
        text = whole[opened.start() :]
        text = text.rpartition(closing)[2].removeprefix("<think>\n")
        return Reply(prompt, ("" if opened[2] else closing) + _until_stop(text))
    header = re.findall(r"<[^<>]+>[^<>]*", prompt)[-1]
    text = whole.partition(QUESTION)[2].partition(header)[2]
    return Reply(prompt, _until_stop(text.partition("<|START_OF_TURN_TOKEN|>")[0]))


def _until_stop(text):
    return _LAST_MARKER.sub("", re.split("|".join(map(re.escape, END_TOKENS)), text)[0])


class Model:
    """One template, as the server reads it and as `Writer` does."""

    def __init__(self, source, base_tokenizer, compiler):
        self.tokenizer = tokenizer_for(base_tokenizer, source)
        self.template = ChatTemplate(source, self.tokenizer)
        self.writer = Writer(source)
        self._planner = OutputPlanner(self.template, self.tokenizer)
        self._planner._compiler = compiler

    def tokens(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def plan(self, prompt, use, **options):
        return asyncio.run(self._planner.plan(self.tokens(prompt), tool_use=use, **options))

    def read(self, reply, tools=TOOLS):
        """Token by token, which must equal reading it at once and character by character."""
        plan = self.plan(reply.prompt, ToolUse(tools))
        parsed = parse_tokens(plan, self.tokens(reply.text))
        for pieces in ([reply.text], reply.text):
            assert parse_pieces(plan.output_format, pieces) == parsed, reply.text
        return parsed

    def accepts(self, reply, use):
        return accepts(self.plan(reply.prompt, use), reply.text)


class InProcessCompiler:
    """Stands in for the pool of processes, which takes a second to start for each planner."""

    async def compile(self, spec):
        return spec.write()
