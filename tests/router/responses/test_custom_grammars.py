"""A custom tool's grammar becomes a pattern that allows what llguidance does under the grammar."""

import json
import re

import pytest
from llguidance import LLMatcher, LLTokenizer

from instep_router.frontends.http.responses.grammars import grammar_pattern
from tests.support.answers import call

EDIT = r"""
start: "*** Begin" LF change+ "*** End" LF?  // As coding agents write edits.
change: "Add: " NAME LF line* -> added
      | "Drop: "i NAME [" (" INT ")"] LF
line: ("+" | "-"){1,2} /[^\n]*/ LF
NAME: /[a-z\/]+/ ".py"?
%import common.LF
%import common.INT
"""
TEXTS = {
    '*** Begin\nAdd: a/b.py\n+x = "1"\n--\n*** End': True,
    "*** Begin\nDROP: a (12)\nAdd: b\n*** End\n": True,
    "*** Begin\n*** End": False,
    "*** Begin\nAdd: aXpy\n*** End": False,
    "*** Begin\nAdd: a\nx\n*** End": False,
    "*** Begin\nDrop: a ()\n*** End": False,
}


def allows(grammar, text):
    words = LLTokenizer("byte")
    matcher = LLMatcher(words, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize(("text", "valid"), TEXTS.items())
def test_the_pattern_agrees_with_the_grammar(text, valid):
    schema = {"type": "string", "pattern": grammar_pattern("lark", EDIT)}
    assert allows(LLMatcher.grammar_from_lark(EDIT), text) == valid
    assert allows(LLMatcher.grammar_from_json_schema(schema), json.dumps(text)) == valid


@pytest.mark.parametrize(
    "definition",
    [
        'start: "(" start ")" | "x"',
        'start: "a" "b"\n%ignore " "',
        'start: "a" ~ 3',
        'start: ("a"',
        'start: "a".."z"',
        "start: " + "(" * 2000 + '"a"' + ")" * 2000,
        "start: r0\nr30: /a/\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(30)),
    ],
    ids=range(7),
)
def test_what_no_short_pattern_can_say_has_none(definition):
    assert grammar_pattern("lark", definition) is None


@pytest.mark.parametrize("definition", [r"a|b\$", r"^a|b\$$"])
def test_a_regex_must_match_the_whole_input(definition):
    pattern = grammar_pattern("regex", definition)
    assert [text for text in ("a", "b$", "ab", "ab$") if re.search(pattern, text)] == ["a", "b$"]


def test_only_a_grammar_with_a_pattern_constrains_the_job(script, client):
    for definition in (EDIT, 'start: "(" start ")" | "x"'):
        form = {"type": "grammar", "syntax": "lark", "definition": definition}
        client.respond(tools=[{"type": "custom", "name": "edit", "format": form}])
    held, free = script.jobs
    verdicts = {text: allows(held.sampling.grammar, call("edit", input=text)) for text in TEXTS}
    assert verdicts == TEXTS
    assert not free.sampling.grammar
    assert "lark grammar" in script.prompts[1]
