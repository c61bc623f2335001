"""Reads a file of chat prompts: one a line, as plain text or as JSON, or else one JSON list."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from instep_core.errors import ConfigError, InvalidRequestError
from instep_router.prompts.chat.client_messages import standard_message
from instep_router.types.messages import Message

MAX_FILE_BYTES = 64 * 2**20
MAX_LINE_BYTES = 64 * 2**10
MAX_PROMPT_TOKENS = 2048

_LISTED_PROBLEMS = 5
_JSON_OBJECT = re.compile(r'\{\s*["}]')
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_UTF8_BOM = b"\xef\xbb\xbf"

Render = Callable[[Sequence[Message]], tuple[int, ...]]
T = TypeVar("T")


def read_prompts(path: Path, render: Render, max_tokens: int) -> list[tuple[int, ...]]:
    """The tokens of each prompt, rendered by the chat template."""
    limit = min(max_tokens, MAX_PROMPT_TOKENS)

    def tokens_of(messages: Sequence[Message]) -> tuple[int, ...]:
        if len(tokens := render(messages)) > limit:
            raise ValueError(f"it has {len(tokens):,} tokens; expected at most {limit:,}")
        return tokens

    return read_chats(path, tokens_of, MAX_LINE_BYTES)


def read_chats(path: Path, convert: Callable[[Sequence[Message]], T], line_bytes: int) -> list[T]:
    """Each chat, after `convert`. A file with bad lines is refused, naming the first few."""
    prompts, problems = [], []
    only_json = path.suffix.lower() in _JSON_SUFFIXES
    for place, entry in _entries(_content(path)):
        try:
            prompts.append(convert(_messages(entry, line_bytes, only_json)))
        except (InvalidRequestError, ValueError) as error:
            problems.append(f"{place}: {str(error).rstrip('.')}.")
        if len(problems) == _LISTED_PROBLEMS:
            problems.append("Later lines were not checked.")
            break
    if problems:
        raise ConfigError(f"Mend or remove the bad lines in {path}. {' '.join(problems)}")
    return prompts


def _content(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the prompts in {path}: {error.strerror}.") from error
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(
            f"{path} is larger than {MAX_FILE_BYTES // 2**20} MiB. Use a part of it: "
            "a few thousand prompts are enough."
        )
    encoding = json.detect_encoding(content)
    try:
        # Bad bytes are kept, so that their lines can be named.
        return content.decode(encoding, "surrogateescape").encode(errors="surrogateescape")
    except UnicodeError as error:
        raise ConfigError(f"{path} is not valid {encoding.upper()}. Save it as UTF-8.") from error


def _entries(content: bytes) -> Iterator[tuple[str, bytes]]:
    """Where each prompt is in the file, for errors, and the prompt as one line."""
    if (items := _as_list(content)) is not None:
        for number, item in enumerate(items, 1):
            record = item if isinstance(item, dict) else {"prompt": item}
            text = json.dumps(record, ensure_ascii=False)
            yield f"Item {number}", text.encode(errors="backslashreplace")
        return
    for number, line in enumerate(content.splitlines(), 1):
        # Files that were joined have a byte order mark in the middle too.
        if line := line.removeprefix(_UTF8_BOM).strip():
            yield f"Line {number}", line


def _as_list(content: bytes) -> list[object] | None:
    if not content.lstrip().startswith(b"["):
        return None
    try:
        return list(json.loads(content))
    except (ValueError, RecursionError):
        return None


def _messages(line: bytes, max_bytes: int, only_json: bool) -> list[Message]:
    if len(line) > max_bytes:
        raise ValueError(f"it has {len(line):,} bytes; expected at most {max_bytes:,}")
    try:
        text = line.decode()
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text") from None
    if _JSON_OBJECT.match(text):
        return _from_json(text)
    if only_json:
        raise ValueError("it is not a whole JSON object, as the file's name says it should be")
    return [Message("user", text)]


def _from_json(text: str) -> list[Message]:
    try:
        record = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON (column {error.colno}: {error.msg})") from None
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    match record["body"] if isinstance(record.get("body"), dict) else record:
        case {"messages": [_, *_] as listed}:
            messages = [_message(message) for message in listed]
            # A data set's own answer is dropped, since this model is to give its own.
            while messages and messages[-1].role == "assistant":
                messages.pop()
            if messages:
                return messages
            raise ValueError("all its messages are the assistant's; expected a question")
        case {"prompt": str(prompt)} if prompt.strip():
            return [Message("user", prompt)]
    raise ValueError('expected "prompt" with some text, or "messages" with a list of messages')


def _message(message: object) -> Message:
    match standard_message(message) if isinstance(message, dict) else None:
        case {"role": str(role), "content": str(content)}:
            return Message(role, content)
        case {"role": str(role), "content": [*parts]} if all(map(_is_text, parts)):
            return Message(role, tuple(part["text"] for part in parts))
    raise ValueError('expected each message to have a "role" and a "content", both text')


def _is_text(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str
