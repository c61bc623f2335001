"""Writes the grammar of arguments in tags, where a string is bare text."""

import json
import re

from instep_core.errors import InvalidRequestError
from instep_router.outputs.grammar.lark import NOTHING, Rules, either, regex, without
from instep_router.outputs.grammar.notation import Notation, text_terminals, types_of, word_literals
from instep_router.outputs.parameters import Branch, Schema
from instep_router.outputs.parsing.bare_text import WORDS
from instep_router.prompts.chat.formats.description import KEY, ArgumentTags

_INTEGER = "-?(0|[1-9][0-9]*)"
_NUMBER = rf"{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?"
_CONTAINERS = {"array", "object"}
_PLAIN_KEYWORDS = {"type", "allOf", "anyOf", "$ref"}


class Tags(Notation):
    separator = ""

    def __init__(self, rules: Rules, root: Schema, tags: ArgumentTags) -> None:
        super().__init__(rules, root)
        self._tags = tags
        self._bare = without(tags.before_key.strip(), tags.after_value.strip())
        self._any_key = regex(rf'[^<>\n"/][^<>\n{re.escape(tags.after_key.lstrip()[0])}]*')
        self._written: dict[str, str] = {}

    def _member(self, key: str | None, schema: Schema, options: list[Branch]) -> str:
        text = json.dumps([key, schema])
        if text not in self._written:
            self._written[text] = self._rules.new_name()  # First, since it may refer to itself.
            start = self._with_key(self._tags.before_key + KEY, key)
            self._rules.define(self._written[text], f"{start} {self._value(key, schema, options)}")
        return self._written[text]

    def _value(self, key: str | None, schema: Schema, options: list[Branch]) -> str:
        """From the key's end through the closing tag."""
        rules, tags = self._rules, self._tags
        end, types = self._with_key(tags.after_value, key), types_of(options)
        marked = dict(tags.typed)
        found = []
        for text in dict.fromkeys(marked.values()):
            if own := {name for name in types if marked.get(name) == text}:
                found.append(f"{rules.marker(text)} {self._json(schema, own)} {end}")
        types -= marked.keys()
        plain = [f"{nested} {end}" for nested in self._nested(options)] if tags.item else []
        plain += self._flat(key, schema, options, types - _CONTAINERS if tags.item else types)
        if plain:
            found.append(f"{rules.marker(tags.after_key)} {either(plain)}")
        return either(found)

    def _flat(
        self, key: str | None, schema: Schema, options: list[Branch], allowed: set[str]
    ) -> list[str]:
        """The values of the `allowed` types that are text or JSON, each with the closing tag."""
        tags, bare = self._tags, self._bare
        types, found = allowed - {"string", *WORDS}, []
        if tags.quotes and any(one.any_text for one in options):
            opening, closing = tags.quotes
            rest = self._text_then(
                without(tags.after_value.strip()), closing + tags.after_value, key
            )
            found.append(f"{self._rules.marker(opening)} {rest}")
            bare += " & /([^<](?s:.*))?/"
        limited = [one for one in options if any(p.keys() - _PLAIN_KEYWORDS for p in one.parts)]
        if any(one.any_text for one in options) and not types_of(limited) & types:
            return [*found, self._text_then(bare, tags.after_value.lstrip(), key)]
        # The lexer follows the longest match, so text must not start as another value does.
        if brackets := r"\[" * ("array" in types) + r"\{" * ("object" in types):
            bare += f" & /([^{brackets}](?s:.*))?/"
        if types & {"integer", "number"}:
            number = regex(_NUMBER if "number" in types else _INTEGER)
            stop = re.escape(tags.after_value[0]).replace("\n", "n")
            bare += f" & ((/[^{stop}]*/ & ~{number}) /({stop}(?s:.*))?/)"
        if types:
            found.append(f"{self._json(schema, types)} {self._with_key(tags.after_value, key)}")
        words = word_literals(options) if allowed & WORDS.keys() else []
        if spelled := words + text_terminals(options, bare):
            found.append(self._text_then(either(spelled), tags.after_value, key))
        return found

    def _nested(self, options: list[Branch]) -> list[str]:
        written = [self._array(one) for one in options if "array" in one.types]
        written += [self._object_members(one) for one in options if "object" in one.types]
        if None in written:
            raise InvalidRequestError(
                "A tool's parameter has a tuple, a list of whole values or a pattern for keys, "
                "which cannot be enforced in this model's format of calls. Simplify it.",
                "tools",
            )
        return list(filter(None, written))

    def _array(self, option: Branch) -> str | None:
        if (items := self._items(option)) is None:
            return None
        schema, options, least, most = items
        if most == 0:
            return NOTHING
        return f"{self._member(self._tags.item, schema, options)}{{{least},{most or ''}}}"

    def _with_key(self, text: str, key: str | None) -> str:
        if key is not None:
            return self._rules.marker(text.replace(KEY, key))
        return f" {self._any_key} ".join(map(self._rules.marker, text.split(KEY)))

    def _text_then(self, text: str, end: str, key: str | None) -> str:
        fixed, slot, rest = end.partition(KEY)
        return f"{self._rules.text_then(f'({text})', fixed)} {self._with_key(slot + rest, key)}"
