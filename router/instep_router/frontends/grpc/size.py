"""Measures a large request before parsing it, as millions of fields would stall every stream."""

from typing import Any

from google.protobuf.message import Message

from instep_router.config import MAX_BYTES_BESIDE_IMAGES
from instep_router.limits.validation import too_much_beside_images

_MAX_FIELDS = 65536
_IMAGE_FIELDS = {
    "instep.v1.ContentPart.image",
    "instep.v1.ContentPart.image_url",
    "instep.v1.ContextContents.images",
}
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def check_size_beside_images(data: bytes, kind: Message) -> None:
    """What cannot be read, or lies past the first `_MAX_FIELDS` fields, counts as no image."""
    size = len(data)
    unread: list[tuple[Any, int, int]] = [(kind.DESCRIPTOR, 0, size)]
    for _ in range(_MAX_FIELDS):
        if size <= MAX_BYTES_BESIDE_IMAGES or not unread:
            break
        message, at, end = unread.pop()
        tag, at = _varint(data, at)
        wire_type = tag & 7
        if wire_type == _VARINT:
            at = _varint(data, at)[1]
        elif wire_type == _SIZED:
            length, start = _varint(data, at)
            at = start + length
            field = message.fields_by_number.get(tag >> 3 & 0x1FFFFFFF)
            if field and length and at <= end:
                if field.full_name in _IMAGE_FIELDS:
                    size -= length
                elif field.message_type:
                    unread.append((field.message_type, start, at))
        else:
            at += _FIXED_BYTES.get(wire_type, end)
        if at < end:
            unread.append((message, at, end))
    if size > MAX_BYTES_BESIDE_IMAGES:
        raise too_much_beside_images(size)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The value, and where the next one starts."""
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    return 0, len(data)
