"""`instep.v1.ContextService`."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Any

from google.protobuf.message import Message as Protobuf

from instep_core.errors import InvalidRequestError
from instep_proto.v1 import contexts_pb2 as pb
from instep_proto.v1.contexts_pb2_grpc import ContextServiceServicer
from instep_proto.v1.inference_pb2 import ChatRequest
from instep_router.contexts.contents import Contents
from instep_router.contexts.generation import ContextGeneration
from instep_router.contexts.service import Contexts, ContextSummary
from instep_router.frontends.grpc.output_spec import read_template_kwargs, read_tool_use
from instep_router.frontends.grpc.requests import (
    optional_field,
    read_messages,
    read_options,
    true_unless_set,
)
from instep_router.frontends.grpc.responses import ResponseBuilder
from instep_router.limits.validation import check_count
from instep_router.types.output_spec import MAX_TOOLS
from instep_router.types.request import Request


class ContextService(ContextServiceServicer):
    def __init__(self, contexts: Contexts) -> None:
        self._contexts = contexts

    async def CreateContext(
        self, request: pb.CreateContextRequest, context: object
    ) -> pb.CreateContextResponse:
        made = await self._contexts.create(
            optional_field(request, "context_id"),
            _contents(request.contents),
            cache_salt=request.cache_salt,
            model=request.model,
        )
        return pb.CreateContextResponse(context=_summary(made))

    async def GetContext(
        self, request: pb.GetContextRequest, context: object
    ) -> pb.GetContextResponse:
        reading = await self._contexts.read(request.context_id)
        stored = reading.context
        return pb.GetContextResponse(
            context=pb.Context(id=request.context_id, length=stored.length),
            tokens=stored.tokens,
            cached_tokens=reading.cached_tokens,
            images=[
                pb.ContextImage(start=span.start, length=span.length) for span in stored.images
            ],
            busy=reading.busy,
            model=reading.model,
        )

    async def AppendContext(
        self, request: pb.AppendContextRequest, context: object
    ) -> pb.AppendContextResponse:
        contents = _contents(request.contents)
        longer = await self._contexts.append(request.context_id, contents, _expected(request))
        return pb.AppendContextResponse(context=_summary(longer))

    async def GenerateContext(
        self, request: pb.GenerateContextRequest, context: object
    ) -> pb.GenerateContextResponse:
        async with self._generate(request) as answer:
            deltas = await answer.collect()
        stored = pb.Context(id=request.context_id, length=answer.context.length)
        builder = ResponseBuilder(answer.generation, answer.tokenizer)
        return await builder.build(pb.GenerateContextResponse, deltas, last=True, context=stored)

    async def StreamGenerateContext(
        self, request: pb.StreamGenerateContextRequest, context: object
    ) -> AsyncIterator[pb.StreamGenerateContextResponse]:
        async with self._generate(request) as answer:
            builder = ResponseBuilder(answer.generation, answer.tokenizer)
            async for deltas in answer:
                yield await builder.build(pb.StreamGenerateContextResponse, deltas)
                builder.sent()
        stored = pb.Context(id=request.context_id, length=answer.context.length)
        yield await builder.build(pb.StreamGenerateContextResponse, (), last=True, context=stored)

    async def TruncateContext(
        self, request: pb.TruncateContextRequest, context: object
    ) -> pb.TruncateContextResponse:
        if not request.HasField("length"):
            raise InvalidRequestError("length is required.", "length")
        name, length = request.context_id, request.length
        shorter = await self._contexts.truncate(name, length, _expected(request))
        return pb.TruncateContextResponse(context=_summary(shorter))

    async def ForkContext(
        self, request: pb.ForkContextRequest, context: object
    ) -> pb.ForkContextResponse:
        new_name = optional_field(request, "new_context_id")
        copy = await self._contexts.fork(request.context_id, new_name, _expected(request))
        return pb.ForkContextResponse(context=_summary(copy))

    async def ResetContext(
        self, request: pb.ResetContextRequest, context: object
    ) -> pb.ResetContextResponse:
        empty = await self._contexts.reset(request.context_id, _expected(request))
        return pb.ResetContextResponse(context=_summary(empty))

    async def DeleteContext(
        self, request: pb.DeleteContextRequest, context: object
    ) -> pb.DeleteContextResponse:
        await self._contexts.delete(request.context_id, _expected(request))
        return pb.DeleteContextResponse()

    def _generate(
        self, request: pb.GenerateContextRequest | pb.StreamGenerateContextRequest
    ) -> AbstractAsyncContextManager[ContextGeneration]:
        asked = Request(prompts=(), options=read_options(request.options), model=request.model)
        return self._contexts.generate(request.context_id, asked, _expected(request))


def _contents(contents: pb.ContextContents) -> Contents:
    check_count("tools", len(contents.tools), MAX_TOOLS)
    chat = ChatRequest(tools=contents.tools, chat_template_kwargs=contents.chat_template_kwargs)
    return Contents(
        tools=read_tool_use(chat).tools,
        template_kwargs=read_template_kwargs(chat),
        text=contents.text,
        tokens=tuple(contents.tokens),
        messages=read_messages(contents.messages),
        images=tuple(contents.images),
        parse_special=true_unless_set(contents, "parse_special"),
        add_generation_prompt=optional_field(contents, "add_generation_prompt"),
        reasoning_effort=optional_field(contents, "reasoning_effort"),
    )


def _summary(summary: ContextSummary) -> pb.Context:
    return pb.Context(id=summary.id, length=summary.length)


def _expected(request: Protobuf) -> Any:
    return optional_field(request, "expected_length")
