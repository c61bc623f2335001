"""Checks a requested structure, and writes it as a grammar for llguidance."""

import json
import re
from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

from llguidance import LLMatcher, LLParserLimits, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from instep_core.errors import InvalidRequestError, RequestTooLargeError
from instep_router.outputs.grammar.schemas import simplified
from instep_router.prompts.chat.json_data import check_nesting
from instep_router.types.output_spec import Structure

MAX_CHARACTERS = 128 * 1024
MAX_TERMINAL_DEPTH = 100
_LONGEST_REASON = 300
_STOP_ATTRIBUTE = re.compile(r"^[ \t?!]*[\w-]+[ \t]*\[[^\n]{0,200}\bstop[ \t]*=", re.MULTILINE)
_DEFINITION = re.compile(r"^[ \t?!]*([\w-]+)[^:\n\"/]{0,200}:", re.MULTILINE)
_TERMINAL = re.compile(r"(?<![\w-])_?[A-Z][\w-]*")
_LITERAL = re.compile(r'"(?:\\.|[^"\\\n])*+"?|/(?:\\.|[^/\\\n])*+/?')
# Given the freedom, small models write white space until they run out of tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

Grammar = dict[str, Any]  # one entry in llguidance's list of grammars


def structure_grammar(structure: Structure) -> Grammar:
    field, value = structure.field, structure.value
    match structure.kind:
        case "json_object":
            return schema_grammar({"type": "object"})
        case "json_schema":
            return schema_grammar(simplified(checked_schema(field, value)))
        case "regex":
            return {"lark_grammar": f"start: /{regex_to_lark(_text(field, value), 'dw')}/"}
        case "choice":
            return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(_choices(field, value))}"}
        case "grammar":
            return {"lark_grammar": _lark(field, _text(field, value))}


def schema_grammar(schema: Mapping[str, Any], *, free_spacing: bool = False) -> Grammar:
    style = {"whitespace_flexible": True} if free_spacing else _JSON_STYLE
    return {"json_schema": {**schema, "x-guidance": style}}


def literal(text: str) -> str:
    """In Lark."""
    return json.dumps(text, ensure_ascii=False)


def checked_schema(field: str, schema: object) -> Mapping[str, Any]:
    if isinstance(schema, str):
        try:
            schema = json.loads(_text(field, schema))
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(f"{field} is not valid JSON: {error}.", field) from None
    if not isinstance(schema, Mapping):
        raise InvalidRequestError(f"{field} is not a JSON schema; expected an object.", field)
    check_nesting(field, schema)
    _text(field, json.dumps(schema, ensure_ascii=False))
    return schema


def compiled(field: str, grammars: Sequence[Grammar]) -> str:
    """The first grammar is the whole; it refers to the others by name."""
    text = json.dumps({"grammars": grammars})
    try:
        failed, reasons = LLMatcher.validate_grammar_with_warnings(
            text, limits=LLParserLimits(verbose_errors=False)
        )
    except ValueError as error:
        failed, reasons = True, [str(error)]
    if failed:
        raise _unusable(field, reasons[0])
    return text


def _unusable(field: str, reason: str) -> InvalidRequestError:
    reason = " ".join(reason.split()).rstrip(".")
    if len(reason) > _LONGEST_REASON:  # It quotes the grammar, and the fault is at either end.
        reason = f"{reason[: _LONGEST_REASON // 2]} ... {reason[-_LONGEST_REASON // 2 :]}"
    return InvalidRequestError(
        f"{field} is invalid or not supported: {reason}. Correct or simplify it.", field
    )


def _text(field: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise InvalidRequestError(f"{field} is empty or not a string; expected text.", field)
    if len(value) > MAX_CHARACTERS:
        raise RequestTooLargeError(
            f"{field} has {len(value)} characters; the limit is {MAX_CHARACTERS}. Shorten it.",
            field,
        )
    if re.search("[\ud800-\udfff]", value):
        raise InvalidRequestError(
            f"{field} holds half of a surrogate pair; expected whole Unicode characters.", field
        )
    return value


def _choices(field: str, value: object) -> list[str]:
    if not isinstance(value, list | tuple) or not value:
        raise InvalidRequestError(f"{field} has no choices; expected a list of strings.", field)
    choices = [_text(f"{field}[{index}]", choice) for index, choice in enumerate(value)]
    _text(field, "".join(choices))
    return list(map(literal, choices))


def _lark(field: str, text: str) -> str:
    try:
        lark = any_to_lark(text.removeprefix("\ufeff").replace("\r\n", "\n"))
    except Exception as error:  # The converter raises nothing narrower.
        raise _unusable(field, f"it has no Lark rule 'start', and as GBNF: {error}") from None
    if _STOP_ATTRIBUTE.search(lark):
        raise _unusable(field, "stop= would take back text that was sent; use suffix= or lazy")
    if (depth := _terminal_depth(lark)) > MAX_TERMINAL_DEPTH:
        raise RequestTooLargeError(
            f"{field} nests terminals {depth} deep; the limit is {MAX_TERMINAL_DEPTH}. Flatten it.",
            field,
        )
    return lark


def _terminal_depth(lark: str) -> int:
    """Compiling takes more than the square of this, and other grammars wait meanwhile."""
    _, *pieces = _DEFINITION.split(_LITERAL.sub("", lark))
    uses = {
        name: set(_TERMINAL.findall(body))
        for name, body in zip(pieces[::2], pieces[1::2], strict=True)
        if _TERMINAL.fullmatch(name)
    }
    depths: dict[str, int] = {}
    try:
        for name in TopologicalSorter(uses).static_order():
            depths[name] = 1 + max((depths[used] for used in uses.get(name, ())), default=0)
    except CycleError:
        return 0  # llguidance refuses it, and names the terminal.
    return max(depths.values(), default=0)
