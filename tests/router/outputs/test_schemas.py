"""Schemas as libraries write them: each compiles, and what its grammar allows is valid.

`zod_schemas.json` holds the output of zod 4.6's `toJSONSchema`, and of zod-to-json-schema for
zod 3, for objects with one property of the type that its key names.
"""

import datetime
import decimal
import enum
import ipaddress
import json
import random
import re
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest

from instep_core.errors import InvalidRequestError
from instep_router.outputs import patterns
from instep_router.outputs.grammar.spec import GrammarSpec
from instep_router.outputs.planner import OutputPlan
from instep_router.types.messages import Tool, ToolCall
from instep_router.types.output_spec import Structure, ToolUse
from tests import support
from tests.support.grammar_walks import accepts, walks
from tests.support.tool_arguments import random_calls

ZOD = json.loads(Path(support.__path__[0], "zod_schemas.json").read_text())
END = '</parameter><|"|>'


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"
    young: list["Dog"] = pydantic.Field(default=[], max_length=1)


PYDANTIC = {
    name: pydantic.create_model("Model", v=(kind, ...), __config__={"extra": "forbid"})
    for name, kind in {
        "datetime": datetime.datetime,
        "time": datetime.time,
        "timedelta": datetime.timedelta,
        "decimal": decimal.Decimal,
        "uuid4": pydantic.UUID4,
        "path": Path,
        "url": pydantic.HttpUrl,
        "ipv6": ipaddress.IPv6Address,
        "address": pydantic.IPvAnyAddress,
        "bytes": bytes,
        "secret": pydantic.SecretStr,
        "tuple": tuple[int, str],
        "dict": dict[str, Any],
        "enum keys": dict[Colour, bool],
        "uuid keys": dict[uuid.UUID, bool],
        "short keys": dict[Annotated[str, pydantic.Field(max_length=3)], bool],
        "optional": Colour | None,
        "union": Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    }.items()
}
SCHEMAS = ZOD | {name: model.model_json_schema() for name, model in PYDANTIC.items()}
SCHEMAS["recursive model"] = Dog.model_json_schema()


@pytest.fixture(scope="module")
def plan_for(families):
    """Writes the grammar in this process, which is quicker for so many."""
    plans = {
        name: family.plan(ToolUse((Tool("f"),), name="f"), enable_thinking=False)
        for name, family in families.items()
    }

    def plan(name, schema):
        base, tools = plans[name], (Tool("f", parameters=schema),)
        special = base.tokenizer.special_tokens
        markers = {text: token for text, token in special.items() if token in base.markers}
        layout = type(base.output_format)(
            calls=base.output_format.calls, tools=tools, one_call=True
        )
        grammar = GrammarSpec(layout, markers, False, ToolUse(tools, name="f"), None).write()
        return OutputPlan(base.tokenizer, layout, base.markers, grammar)

    return plan


def validate(value, schema):
    old = any(isinstance(part.get("items"), list) for part in schema.get("properties", {}).values())
    (jsonschema.Draft7Validator if old else jsonschema.Draft202012Validator)(schema).validate(value)


@pytest.mark.parametrize("name", ["hermes", "xml", "lfm2", "gemma"])
def test_everyday_schemas_compile_and_their_calls_are_valid(plan_for, name):
    finished = set()
    for title, schema in SCHEMAS.items():
        # A random walk seldom finds the end of a pattern such as that of an email address.
        for reply in walks(plan_for(name, schema), 2, give_up_after=200):
            finished.add(title)
            assert reply.finish == "tool_calls", (title, reply)
            if not title.endswith(("emoji", "openapi-3.0 nullable")):  # Python knows neither.
                validate(reply.objects[0][1], schema)
    assert len(finished) > 0.75 * len(SCHEMAS)


def test_a_response_format_takes_them_too(families):
    plan = families["llama"].plan(None, Structure("json_schema", ZOD["zod4 record"], "f"))
    assert accepts(plan, '{"v": {"a": 1}}') and not accepts(plan, '{"v": {"a": "1"}}')


@pytest.mark.parametrize("name", ["hermes", "xml", "gemma"])
def test_the_grammar_takes_any_arguments_as_the_template_writes_them(families, plan_for, name):
    for seed in range(40):
        rng = random.Random(seed)
        (tool, _), [(_, arguments)] = random_calls(rng, [*"a \n\"'\\é", "    ", "\\t"], 1)
        if name != "hermes":
            arguments = dict(rng.sample(list(arguments.items()), len(arguments)))
        text = families[name].written([ToolCall("a", "f", json.dumps(arguments))])
        assert accepts(plan_for(name, tool.parameters), text), (seed, text)


@pytest.mark.parametrize("name", ["xml", "gemma"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "minLength": 3}, "    'use\\tstrict'", "ab"),
        ({"type": ["string", "null"], "maxLength": 2}, '"\n', "abc"),
        ({"type": "string", "maxLength": 9999}, "<p></param>\n<|<parameter", "a" * 9 + END),
        ({"type": ["string", "integer", "array"], "maxLength": 999, "maximum": 9}, "12 a\n", 12),
        ({"type": "string", "pattern": "^a|b$"}, "x\nb", "xa"),
        ({"type": "string", "format": "date"}, "2024-02-29", "2024-13-01"),
        ({"anyOf": [{"enum": ["all"]}, {"type": "integer", "maximum": 9}]}, "all", 10),
    ],
)
def test_bare_text_is_held_to_its_keywords(families, plan_for, name, schema, good, bad):
    plan = plan_for(name, {"properties": {"a": schema}})
    for value in (good, bad):
        text = families[name].written([ToolCall("a", "f", json.dumps({"a": value}))])
        assert accepts(plan, text) == (value == good)


@pytest.mark.parametrize("name", ["hermes", "xml"])
@pytest.mark.parametrize(
    ("schema", "fault"),
    [
        ({"type": "string", "not": {"const": "a"}}, "not"),
        ({"type": "string", "pattern": "^(?!a)"}, "look-around"),
        ({"propertyNames": {"pattern": "a", "maxLength": 3}}, "propertyNames"),
        ({"oneOf": [{"type": "string"}, {"minLength": 2}]}, "oneOf"),
    ],
)
def test_what_excludes_values_and_cannot_be_enforced_is_refused(plan_for, name, schema, fault):
    with pytest.raises(InvalidRequestError, match=fault):
        plan_for(name, {"properties": {"a": schema}})


@pytest.mark.parametrize(
    "pattern",
    [
        *("a", "^a|b$", "^$|^a+$", "(^a$)|(b)", "^(^a|b$)$", r"[$^|]a\$", "^(?=.*a)(?=b|@).{2,}$"),
        r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$",
        r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@a*$",
    ],
)
def test_a_rewritten_pattern_matches_the_same_texts(pattern):
    rng, wholes = (
        random.Random(0),
        list(map(patterns.whole_match, patterns.without_lookahead(pattern))),
    )
    assert not any(map(patterns.looks_around, wholes))
    for _ in range(2000):
        text = "".join(rng.choices("aab$.@1-", k=rng.randrange(5)))
        assert all(re.fullmatch(one, text) for one in wholes) == bool(re.search(pattern, text))
