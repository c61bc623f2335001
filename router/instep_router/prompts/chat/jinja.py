"""Finds a model's chat template, and compiles it in a sandbox with what transformers offers."""

import json
from collections.abc import Callable, Iterator, Sized
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from instep_core.checkpoint.model_files import ModelFiles
from instep_core.checkpoint.model_folder import read_optional_json, read_text
from instep_core.errors import ConfigError, InvalidRequestError, RequestTooLargeError

MAX_RENDERED_CHARACTERS = 32 * 1024 * 1024
NAMES = ("default", "tool_use")
"""The templates that transformers chooses between. Others, such as `rag`, are never used."""

_GGUF_KEY = "tokenizer.chat_template"


def read_templates(files: ModelFiles) -> dict[str, str]:
    """By name. A model that has only one calls it `default`."""
    if files.gguf:
        keys = {"default": _GGUF_KEY, "tool_use": f"{_GGUF_KEY}.tool_use"}
        return {name: text for name, key in keys.items() if (text := files.gguf.find(key, str))}
    folder = files.folder
    paths = {name: folder / "additional_chat_templates" / f"{name}.jinja" for name in NAMES}
    if not paths["default"].exists():
        paths["default"] = folder / "chat_template.jinja"
    named = {name: read_text(path) for name, path in paths.items() if path.exists()}
    if "default" not in named:
        for path in (folder / "chat_template.json", folder / "tokenizer_config.json"):
            if found := read_optional_json(path).get("chat_template"):
                return _named_templates(found, path) | named
    return named


def read_template_file(path: Path) -> str:
    if not path.is_file():
        raise ConfigError(
            f"--chat-template is {str(path)!r}; expected a file with a Jinja template."
        )
    source = read_text(path)
    if not source.strip():
        raise ConfigError(f"The chat template in {path} is empty; expected a Jinja template.")
    return source


def _named_templates(found: object, path: Path) -> dict[str, str]:
    if isinstance(found, list):
        found = {item.get("name"): item.get("template") for item in found if isinstance(item, dict)}
    listed = found if isinstance(found, dict) else {"default": found}
    named = {name: text for name in NAMES if isinstance(text := listed.get(name), str)}
    if not named:
        raise ConfigError(
            f"chat_template in {path} is neither a template nor a list with one named 'default'. "
            "Put the template to use in chat_template.jinja beside it."
        )
    return named


class _GenerationBlocks(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise InvalidRequestError(
        f"The model's chat template refuses these messages: {message}", "messages"
    )


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    # Jinja's own filter escapes for HTML, which no model was trained on.
    value = list(value) if isinstance(value, Iterator) else value  # As the `map` filter gives.
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class _OwnList(list[Any]):
    """A list that the template made itself. Kimi K2's keeps a queue of ids in one."""


class _MarkOwnLists(NodeTransformer):
    def visit_List(self, node: nodes.List) -> nodes.Node:
        made = nodes.Call(
            nodes.Name("_own_list", "load"), [self.generic_visit(node)], [], None, None
        )
        return made.set_lineno(node.lineno)


class _Sandbox(ImmutableSandboxedEnvironment):
    """A template may change its own lists, but nothing that it is given."""

    intercepted_binops = frozenset({"*"})

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        own = isinstance(obj, _OwnList) and attr in ("append", "pop")
        return own or super().is_safe_attribute(obj, attr, value)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, Sized) and isinstance(times, int):
                _check_length(len(repeated) * times)
        return super().call_binop(context, operator, left, right)


def _check_length(characters: int) -> None:
    if characters > MAX_RENDERED_CHARACTERS:
        raise RequestTooLargeError(
            f"The chat template wrote more than {MAX_RENDERED_CHARACTERS} characters, which is "
            "the limit. Shorten the request.",
            "messages",
        )


# Variables that a few templates read in place of the usual ones, each made from `tools`.
_STAND_INS: dict[str, Callable[[Any], object]] = {
    "xml_tools": lambda tools: tools,  # SmolLM3
    "functions": lambda tools: _to_json(tools or [], indent=2),  # FireFunction
    "datetime": lambda _: _strftime_now("%b %d %Y"),  # FireFunction
}


def compile_template(source: str) -> tuple[Callable[[dict[str, Any]], str], set[str], set[str]]:
    """A function from variables to text, and the strings and attributes that the code mentions."""
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlocks, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    functions: dict[str, Any] = {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
    tree = environment.parse(source)
    strings = {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
    attributes = {node.attr for node in tree.find_all(nodes.Getattr)}
    names = {node.name for node in tree.find_all(nodes.Name)}
    if "append" in attributes:
        functions["_own_list"] = _OwnList
        tree = _MarkOwnLists().visit(tree).set_environment(environment)
    template = environment.from_string(tree, globals=functions)
    stand_ins = {name: make for name, make in _STAND_INS.items() if name in names}

    def render(variables: dict[str, Any]) -> str:
        pieces, length = [], 0
        made = {name: make(variables.get("tools")) for name, make in stand_ins.items()}
        for piece in template.generate(made | variables):
            length += len(piece)
            _check_length(length)
            pieces.append(piece)
        return "".join(pieces)

    return render, strings, attributes
