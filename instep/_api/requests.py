"""Turns a call's arguments into the fields of the protocol's requests."""

from collections.abc import Mapping, Sequence
from typing import Any

from instep._api.arguments import build, entries, given_options, json_text, wrong
from instep._api.messages import Messages, read_messages, read_tool_choice, read_tools
from instep._api.options import ChatOptions, Options, TemplateOptions
from instep_core.errors import InvalidRequestError
from instep_proto.v1 import generation_pb2 as pb
from instep_proto.v1 import infill_pb2

Fields = dict[str, Any]

_STRUCTURES = ("json_object", "json_schema", "regex", "choice", "grammar")


def chat_fields(options: Mapping[str, object]) -> Fields:
    """All but the messages, so that a batch reads its options once."""
    given = given_options(options, ChatOptions)
    template = {name: given.pop(name) for name in TemplateOptions.__annotations__ if name in given}
    return {**option_fields(given), **template_fields(template)}


def template_fields(options: Mapping[str, object]) -> Fields:
    fields = given_options(options, TemplateOptions)
    if "tools" in fields:
        fields["tools"] = read_tools(fields["tools"])
    if "tool_choice" in fields:
        fields["tool_choice"] = read_tool_choice(fields["tool_choice"])
    if (name := "chat_template_kwargs") in fields:
        fields[name] = json_text(name, fields[name])
    return fields


def prompt_fields(prompt: str | Sequence[int]) -> Fields:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    try:
        checked = build(pb.EchoedPrompt, token_ids=prompt).token_ids
    except InvalidRequestError:
        raise wrong("prompt", prompt, "a string or a list of token ids") from None
    return {"prompt_token_ids": checked} if checked else {"prompt": ""}


def tokenize_fields(prompt: str | Messages, options: Mapping[str, object]) -> Fields:
    template = template_fields(options)
    if not isinstance(prompt, str):
        return {"messages": read_messages(prompt), **template}
    if template:
        name = next(iter(template))
        raise InvalidRequestError(f"{name} needs messages, but the prompt is a string.", name)
    return {"prompt": prompt}


def infill_fields(
    prefix: str, suffix: str, files: Mapping[str, str] | None, options: Mapping[str, object]
) -> Fields:
    if not isinstance(files, Mapping | None):
        raise wrong("files", files, "a dict from names to texts")
    named = enumerate((files or {}).items())
    return {
        "prefix": prefix,
        "suffix": suffix,
        "files": [
            build(infill_pb2.InfillFile, f"files[{at}].", name=name, text=text)
            for at, (name, text) in named
        ],
        **option_fields(options),
    }


def option_fields(options: Mapping[str, object]) -> Fields:
    """A request's `model` and its `options`."""
    fields = given_options(options, Options)
    return {"model": fields.pop("model", None), "options": read_options(fields)}


def read_options(options: Mapping[str, object]) -> pb.Options:
    fields = given_options(options, Options)
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    if isinstance(seed := fields.get("seed"), int) and 2**63 <= seed < 2**64:
        fields["seed"] = seed - 2**64  # The protocol carries the same bits, signed.
    if fields.get("json_object") is False:
        del fields["json_object"]
    structure = {name: fields.pop(name) for name in _STRUCTURES if name in fields}
    return build(pb.Options, structure=_structure(structure), **fields)


def _structure(given: Fields) -> pb.Structure | None:
    if len(given) > 1:
        raise InvalidRequestError(
            f"{' and '.join(given)} are set; expected at most one of them.", next(iter(given))
        )
    if "json_schema" in given:
        given["json_schema"] = json_text("json_schema", given["json_schema"])
    if "choice" in given:
        texts = [text for _, text in entries("choice", given["choice"])]
        given["choice"] = build(pb.Texts, "choice.", values=texts)
    return build(pb.Structure, **given) if given else None
