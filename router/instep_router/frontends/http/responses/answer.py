"""Sends a generation as a response, whole or as events, and stores it before it ends."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence

import orjson
from starlette.types import Send

from instep_core.tokenization.tokenizer import Tokenizer
from instep_router.frontends.error_table import describe
from instep_router.frontends.http.responses.history import serialized, turn_record
from instep_router.frontends.http.responses.items import Item
from instep_router.frontends.http.responses.logprobs import TextLogprobs
from instep_router.frontends.http.responses.output import Output
from instep_router.frontends.http.responses.schemas import ResponseBody
from instep_router.frontends.http.responses.tools import Toolbox
from instep_router.frontends.http.shared.objects import Json
from instep_router.frontends.http.shared.pieces import named_event_pieces, send_json, send_pieces
from instep_router.frontends.http.shared.sending import end_stream, start_stream
from instep_router.requests.generation import Generation
from instep_router.responses.store import ID_PREFIX, ResponseStore
from instep_router.types.events import Usage


class Answer:
    """One response in the making. `given` is its request's input, which is stored with it."""

    def __init__(
        self,
        generation: Generation,
        body: ResponseBody,
        given: Sequence[Item],
        toolbox: Toolbox,
        tokenizer: Tokenizer,
        store: ResponseStore,
    ) -> None:
        self._generation = generation
        self._body = body
        self._given = given
        self._store = store
        self._id = ID_PREFIX + generation.id
        logprobs = TextLogprobs(generation, tokenizer) if body.with_logprobs else None
        pack = "reasoning.encrypted_content" in body.include
        self._output = Output(self._id, toolbox, logprobs, pack=pack)
        self._numbers = itertools.count()
        sampling = generation.choices[0].job.sampling
        self._head = {
            "id": self._id,
            "object": "response",
            "created_at": generation.created,
            "completed_at": None,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "model": generation.model,
            "seed": generation.seed,
            "system_fingerprint": generation.fingerprint,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "background": False,
            "store": body.store,
            "output": (),
            "usage": None,
        }
        # Serialised once, since an agent's tools are long and a stream has them up to four times.
        for name, value in body.repeated().items():
            self._head[name] = orjson.Fragment(serialized(value))

    async def send_whole(self, send: Send) -> None:
        [choice] = await self._generation.collect()
        for _ in itertools.chain(self._output.add(choice), self._output.finish(self._status)):
            pass  # The items are built as their events are taken.
        await send_json(send, await self._finished())

    async def send_stream(self, send: Send) -> None:
        async def emit(events: Iterable[Json]) -> None:
            await send_pieces(send, named_event_pieces(self._numbered(events)))

        await start_stream(send)
        await emit(_event(stage, self._head) for stage in ("created", "in_progress"))
        try:
            async for [delta] in self._generation:
                await emit(self._output.add(delta))
            closing = list(self._output.finish(self._status))
            await emit([*closing, _event(self._status, await self._finished())])
        except Exception as error:
            await emit(self._failure(error))
        await end_stream(send)

    @property
    def _status(self) -> str:
        return "incomplete" if self._generation.choices[0].finish == "length" else "completed"

    def _numbered(self, events: Iterable[Json]) -> Iterator[Json]:
        for event in events:
            event["sequence_number"] = next(self._numbers)
            yield event

    async def _finished(self) -> Json:
        """Stored first, since a client may name it as soon as it has read it."""
        response = self._head | {"status": self._status, "usage": _usage(self._generation.usage)}
        if self._status == "completed":
            response["completed_at"] = int(time.time())
        else:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if self._body.store:
            output = self._output.items(scored=False)
            response["store"] = await self._store.save(
                self._id,
                self._body.previous_response_id,
                turn_record(self._id, self._given, output),
                orjson.dumps(response | {"output": output}),
            )
        return response | {"output": self._output.items(scored=True)}

    def _failure(self, error: Exception) -> Iterator[Json]:
        """The open item is left open: a client would run a call that was said to be done."""
        failure = describe(error)
        cause = {"code": failure.code, "message": failure.message, "param": failure.field}
        code = "rate_limit_exceeded" if failure.http_status == 429 else "server_error"
        ending = {"status": "failed", "error": cause | {"code": code}, "store": False}
        yield _event("failed", self._head | ending)
        # OpenAI's libraries raise only on an event that has `error`.
        yield {"type": "error", **cause, "error": cause | {"type": failure.type}}


def _event(stage: str, response: Json) -> Json:
    return {"type": f"response.{stage}", "response": response}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.total_tokens,
    }
