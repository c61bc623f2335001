"""Parses a request strictly: within the limits of size, and with no unknown field."""

import itertools
from collections.abc import Callable

from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from instep_core.errors import InvalidRequestError
from instep_router.config import MAX_MESSAGES
from instep_router.frontends.body_memory import BodyClaim
from instep_router.frontends.grpc.size import check_size_beside_images
from instep_router.limits import pacing

# The bytes, the message made of them, and the router's own copy of its text or ids.
_COPIES = 3


async def parse_in_turn(
    deserialize: Callable[[bytes], Message], data: bytes, claim: BodyClaim
) -> Message:
    claim.resize(len(data))
    async with pacing.parsing(len(data)):
        claim.resize(_COPIES * len(data))
        return parse(deserialize, data)


def parse(deserialize: Callable[[bytes], Message], data: bytes) -> Message:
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
