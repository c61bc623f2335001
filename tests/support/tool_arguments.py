"""Random tools with arguments that fit them, and the checks that every format must pass."""

import json
import random
import re
from dataclasses import replace

from instep_router.outputs.parsing.parser import OutputParser
from instep_router.types.deltas import join_deltas
from instep_router.types.messages import Tool
from tests.support.tool_templates import Parsed

PLAIN = [
    *"a1 \n\t\"'\\{}[],:=()<>é🙂",
    *("    ", "\\t", "\\n", "'use strict'", "None", "true", "12", "1.10", "[1]", '{"a": 1}'),
    *("</b>", "it's", ", b=", "\r\n", "call:"),
]
TAGS = [
    *("<tool_call>", "</tool_call>", "<function=g>", "</function>", "<parameter=b>"),
    *("</parameter>", "\n</parameter>\n", "<TOOLCALL>", "</TOOLCALL>", '<|"|>', "<|tool_call>"),
    *("<tool_call|>", "<|tool_call_start|>", "<|tool_call_end|>", "<channel|>", "</think>"),
    '<tool_call>{"name": "g", "arguments": {}}</tool_call>',
    "<tool_call>\n<function=g>\n</function>\n</tool_call>",
    "<|tool_call>call:g{}<tool_call|>",
    "<|tool_call_start|>[g()]<|tool_call_end|>",
]
_TAG = re.compile(
    r"</?(tool_call|TOOLCALL|function|parameter)(=\w+)?>|<\|?(tool_call\w*|\")\|?>"
    r"|(?<=CALL>)\[|(?<=start\|>)\[|\](?=</TOOLCALL|<\|tool_call_end)"
)


def random_value(rng, pieces, depth=0):
    """A schema, and a value that it allows."""
    text = "".join(rng.choices(pieces, k=rng.randrange(6)))
    number = rng.choice([rng.randrange(-99, 99), rng.uniform(-9, 9), 1e-7, 2**70])
    kind = rng.randrange(14 if depth < 2 else 9)
    if kind < 9:
        return [
            ({"type": "string"}, text),
            ({"type": "string", "minLength": len(text), "maxLength": 999}, text),
            ({"type": "string", "pattern": "^x"}, "x" + text),
            ({"$ref": "#/$defs/text"}, text),
            ({"type": ["string", "null"]}, rng.choice([text, None])),
            ({"enum": [text, "7", 8]}, rng.choice([text, "7", 8])),
            ({"type": "number"}, number),
            ({"type": "boolean"}, rng.random() < 0.5),
            ({"type": "null"}, None),
        ][kind]
    (first, one), (second, other) = (random_value(rng, pieces, depth + 1) for _ in range(2))
    return [
        ({"anyOf": [first, second]}, one),
        ({"allOf": [first], "description": "A value."}, one),
        ({}, one),
        ({"type": "array", "items": {"anyOf": [first, second]}}, [one, other]),
        ({"type": "object", "properties": {"x": first, "y z": second}}, {"x": one, "y z": other}),
    ][kind - 9]


def random_calls(rng, pieces, most=2):
    """The tools `f` and `g`, and calls to them as pairs of a name and arguments."""
    tools, calls = [], []
    for name in "fg":
        made = {key: random_value(rng, pieces) for key in "abc"[: rng.randrange(4)]}
        properties = {key: schema for key, (schema, _) in made.items()}
        schema = {"type": "object", "properties": properties, "$defs": {"text": {"type": "string"}}}
        tools.append(Tool(name, "A tool.", schema))
        calls.append((name, {key: value for key, (_, value) in made.items()}))
    return tuple(tools), calls[: rng.randint(1, most)]


def parse_pieces(layout, pieces, stop=(), cut=False):
    parser, deltas = OutputParser(layout, stop), []
    for piece in pieces:
        parser.push(piece)
        deltas.append(parser.read())
    parser.finish(cut=cut)
    whole = join_deltas([*deltas, parser.read()])
    calls = [(call.name, call.arguments) for call in whole.calls]
    finish = "tool_calls" if parser.made_calls else "stop"
    return Parsed(whole.content, whole.reasoning, calls, finish)


def _parse_in_chunks(rng, layout, text):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 8, len(text)])))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    reply = parse_pieces(layout, pieces)
    assert reply == parse_pieces(layout, [text]), text
    return reply


def _same(first, second):
    return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)


def check_round_trips(layout, write, seeds, most=2):
    """`write` makes the text of calls. What it writes alike, such as "None" and None, is alike."""
    syntax, returned = layout.calls.syntax, 0
    for seed in seeds:
        rng = random.Random(seed)
        with_tags = seed % 2
        tools, calls = random_calls(rng, PLAIN + TAGS * with_tags, most)
        text = write(tools, calls)
        reply = _parse_in_chunks(rng, replace(layout, tools=tools), text)
        if reply.finish == "tool_calls":
            assert not reply.content, (seed, text)
            assert _same(reply.objects, calls) or write(tools, reply.objects) == text, (seed, text)
            declared = {tool.name: tool.parameters["properties"].keys() for tool in tools}
            for name, arguments in reply.objects:
                assert not declared[name] or arguments.keys() <= declared[name], (seed, text)
            returned += _same(reply.objects, calls)
        else:
            # Without escapes, a string that spells the notation's own delimiters has two readings.
            delimiters = {"tags": "parameter", "gemma": '<|\\"|>', "raw_python": "'"}
            assert delimiters.get(syntax, "\0") in json.dumps(calls), (seed, text)
            assert reply.content, (seed, text)
    assert returned > 0.8 * len(seeds)


def check_slips(layout, write, seeds, most=2):
    """Drops and doubles each tag in turn. Returns how many replies were still calls."""
    repaired = 0
    for seed in seeds:
        rng = random.Random(seed)
        tools, calls = random_calls(rng, PLAIN, most)
        text, own = write(tools, calls), replace(layout, tools=tools)
        meant = parse_pieces(own, [text])
        if meant.finish != "tool_calls":
            continue
        for tag in _TAG.finditer(text):
            before, after = text[: tag.start()], text[tag.end() :]
            slips = ["", tag[0] * 2, f"{tag[0]}\n{tag[0]}"]
            for slipped in [
                *(before + slip + after for slip in slips),
                *([before + after[1:]] if after[:1] == "\n" and "=" in tag[0] else []),
            ]:
                reply = _parse_in_chunks(rng, own, slipped)
                assert all(call in meant.calls for call in reply.calls), (seed, slipped)
                assert reply.calls == meant.calls or reply.content, (seed, slipped)
                repaired += reply == meant
    return repaired
