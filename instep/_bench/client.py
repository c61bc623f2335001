"""Streams answers from one model, in the dialect that its server accepts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import orjson

from instep._bench.endpoint import Endpoint
from instep._bench.errors import BenchmarkError, RequestError
from instep._bench.replies import TimedReply, read_reply

Messages = Sequence[Mapping[str, str]]

_LISTED_MODELS = 10
# How servers refuse a field, a route, or a chat with a model that has no template.
_REFUSALS = (400, 404, 405, 422, 500, 501)


def question(text: str) -> Messages:
    return [{"role": "user", "content": text}]


@dataclass(frozen=True, slots=True)
class BenchClient:
    """A client of one model's OpenAI-compatible API, with the fields that its server accepts."""

    endpoint: Endpoint
    model: str
    chats: bool = True
    """If not, a chat's texts are joined into a plain prompt."""
    ignores_end: bool = False
    asks_usage: bool = True
    limit_field: str = "max_tokens"

    async def chat(self, messages: Messages, max_tokens: int, **fields: object) -> TimedReply:
        fields[self.limit_field] = max_tokens
        if self.ignores_end:
            fields["ignore_eos"] = True
        if self.chats:
            return await self._stream("chat/completions", {"messages": messages, **fields})
        prompt = "\n\n".join(message["content"] for message in messages)
        return await self._stream("completions", {"prompt": prompt, **fields})

    async def complete(
        self, prompt: Sequence[int], max_tokens: int, **fields: object
    ) -> TimedReply:
        """Streams exactly `max_tokens`, greedy by default, and checks that they were computed."""
        exact = {"prompt": list(prompt), "max_tokens": max_tokens, "ignore_eos": True}
        reply = await self._stream("completions", {"temperature": 0, **exact, **fields})
        if (reply.prompt_tokens, reply.completion_tokens) != (len(prompt), max_tokens):
            raise BenchmarkError(
                f"The server counted {reply.prompt_tokens} tokens in and "
                f"{reply.completion_tokens} out; expected {len(prompt)} and {max_tokens}."
            )
        return reply

    async def adapted(self, messages: Messages, max_tokens: int) -> tuple[Self, TimedReply]:
        """Drops what the server refuses until it answers. Otherwise raises the chat's refusal."""
        try:
            return self, await self.chat(messages, max_tokens)
        except RequestError as error:
            if error.kind not in _REFUSALS:
                raise
            if plainer := self._without_field_named_in(str(error)):
                return await plainer.adapted(messages, max_tokens)
            if not self.chats:
                raise
            try:
                return await replace(self, chats=False).adapted(messages, max_tokens)
            except RequestError:
                raise error from None

    def _without_field_named_in(self, refusal: str) -> Self | None:
        if self.ignores_end and "ignore_eos" in refusal:
            return replace(self, ignores_end=False)
        if self.asks_usage and "stream_options" in refusal:
            return replace(self, asks_usage=False)
        if self.limit_field == "max_tokens" and "max_completion_tokens" in refusal:
            return replace(self, limit_field="max_completion_tokens")
        return None

    async def _stream(self, route: str, fields: Mapping[str, object]) -> TimedReply:
        body = {"model": self.model, "stream": True, **fields}
        if self.asks_usage:
            body["stream_options"] = {"include_usage": True}
        return read_reply(await self.endpoint.send(route, body))


async def only_model(endpoint: Endpoint) -> str:
    listing = await endpoint.send("models")
    try:
        listed_models = orjson.loads(listing.body)["data"]
        # One with a parent is an adapter.
        names = [str(model["id"]) for model in listed_models if not model.get("parent")]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise RequestError("bad_reply", f"{endpoint.url}/models is not a list of models.") from None
    if len(names) != 1:
        listed = "".join(f" {name!r}" for name in names[:_LISTED_MODELS])
        raise BenchmarkError(
            f"The server lists {len(names)} models{':' * bool(names)}{listed}. "
            "Name one with --model."
        )
    return names[0]
