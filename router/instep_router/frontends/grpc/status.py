"""Sends an error as the status that the router's table gives it, with the standard details."""

import datetime
import re
from typing import Any

import grpc
from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2  # type: ignore[import-untyped]

from instep_proto.v1.generation_pb2 import Options
from instep_router.access.request_context import current_request
from instep_router.frontends.error_table import describe

# Clients drop trailers past 8 KiB, and these carry the message three times, escaped.
_MAX_TEXT_BYTES = 800


def set_failure(
    context: grpc.aio.ServicerContext[Any, Any],
    error: Exception,
    request: Message | None,
    trailers: tuple[tuple[str, str], ...],
) -> None:
    failure = describe(error)
    message = _shorten(failure.message)
    status = status_pb2.Status(code=failure.grpc_code.value[0], message=message)
    status.details.add().Pack(
        error_details_pb2.ErrorInfo(reason=failure.code.upper(), domain="instep")
    )
    if failure.field is not None:
        violations = error_details_pb2.BadRequest()
        violations.field_violations.add(
            field=_shorten(_field_path(failure.field, request)), description=message
        )
        status.details.add().Pack(violations)
    if failure.retry_after is not None:
        retry = error_details_pb2.RetryInfo()
        retry.retry_delay.FromTimedelta(datetime.timedelta(seconds=failure.retry_after))
        status.details.add().Pack(retry)
    details = ("grpc-status-details-bin", status.SerializeToString())
    context.set_trailing_metadata((*trailers, details))
    context.set_code(failure.grpc_code)
    context.set_details(message)


def _field_path(field: str, request: Message | None) -> str:
    """Where a field that the router names is found in the protocol's request."""
    head = re.split(r"[.\[]", field)[0]
    if head in Options.DESCRIPTOR.fields_by_name:
        return f"options.{field}"
    by_ids = getattr(request, "prompt_token_ids", None)
    return (
        "prompt_token_ids"
        if field == "prompt" and by_ids and current_request().proto_names
        else field
    )


def _shorten(text: str) -> str:
    """Keeps both ends: what was found comes first, and what to do comes last."""
    data = text.encode(errors="backslashreplace")
    if len(data) > _MAX_TEXT_BYTES:
        data = data[: _MAX_TEXT_BYTES // 2] + b" ... " + data[-_MAX_TEXT_BYTES // 2 :]
    return data.decode(errors="ignore")
