"""What every call of `instep.v1` passes through: strict parsing, and errors as statuses."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from instep_core.errors import InvalidRequestError
from instep_router.config import MAX_MESSAGES
from instep_router.grpc.size import check_size_beside_images
from instep_router.grpc.status import abort

_Context = grpc.aio.ServicerContext[Any, Any]


class Guard(grpc.aio.ServerInterceptor):
    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None or not handler_call_details.method.startswith("/instep.v1."):
            return handler
        return _guard_stream(handler) if handler.response_streaming else _guard_unary(handler)


def _guard_unary(handler: Any) -> Any:
    async def call(data: bytes, context: _Context) -> Any:
        request = None
        try:
            request = _parse(handler.request_deserializer, data)
            return await handler.unary_unary(request, context)
        except Exception as error:
            await abort(context, error, request)

    return grpc.unary_unary_rpc_method_handler(
        call, response_serializer=handler.response_serializer
    )


def _guard_stream(handler: Any) -> Any:
    async def call(data: bytes, context: _Context) -> None:
        request = None
        try:
            request = _parse(handler.request_deserializer, data)
            # gRPC would leave a cancelled generator to the garbage collector, and its jobs running.
            async with contextlib.aclosing(handler.unary_stream(request, context)) as replies:
                async for reply in replies:
                    try:
                        await context.write(reply)
                    except (grpc.aio.BaseError, asyncio.InvalidStateError):
                        return  # The caller has gone, which is no fault of the server.
        except Exception as error:
            await abort(context, error, request)

    return grpc.unary_stream_rpc_method_handler(
        call, response_serializer=handler.response_serializer
    )


def _parse(deserialize: Callable[[bytes], Message], data: bytes) -> Message:
    check_size_beside_images(data, deserialize(b""))
    try:
        request = deserialize(data)
    except DecodeError as error:
        raise InvalidRequestError(
            f"The request is not valid protobuf, or has text that is not UTF-8 ({error})."
        ) from None
    size = request.ByteSize()
    request.DiscardUnknownFields()
    if request.ByteSize() != size:
        path, number = _find_unknown(deserialize(data), "") or ("", None)
        raise InvalidRequestError(
            f"This server does not know {'a field' if number is None else f'field {number}'} of "
            f"{path or 'the request'}, and ignoring it might change the answer. "
            "Leave it unset, or upgrade the server.",
            path or None,
        )
    return request


def _find_unknown(message: Message, path: str) -> tuple[str, int] | None:
    """The first message that holds an unknown field, and that field's number."""
    if unknown := UnknownFieldSet(message):
        return path, unknown[0].field_number
    for field, value in message.ListFields():
        if field.message_type is None or field.message_type.GetOptions().map_entry:
            continue
        name = f"{path}.{field.name}" if path else field.name
        if isinstance(value, Message):
            children = [(name, value)]
        else:
            # The request is refused either way, so a huge list is not worth a long search.
            searched = itertools.islice(value, MAX_MESSAGES)
            children = [(f"{name}[{index}]", child) for index, child in enumerate(searched)]
        for child_path, child in children:
            if found := _find_unknown(child, child_path):
                return found
    return None
