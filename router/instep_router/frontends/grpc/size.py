"""Enforces the limit on a request's size apart from its images, before the request is parsed.

Parsing first is not an option: 32 MiB of empty messages take seconds and over 2 GiB. So protobuf
reads a large request as a view of its type that knows only the image fields. Repeated messages are
singular in the view, so they merge into one, and only their images accumulate.
"""

from contextlib import suppress
from functools import cache
from typing import Any

from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessages

from instep_router.config import MAX_BYTES_BESIDE_IMAGES, MAX_JSON_CONTAINERS
from instep_router.limits.validation import too_much_beside_images

_IMAGE_FIELDS = {
    "instep.v1.ContentPart.image",
    "instep.v1.ContentPart.image_url",
    "instep.v1.ContextContents.images",
}


def check_size_beside_images(data: bytes, kind: Message) -> None:
    size = len(data)
    if size > MAX_BYTES_BESIDE_IMAGES:
        with suppress(DecodeError):
            size -= _image_bytes(_view(kind.DESCRIPTOR).FromString(data))
    if size > MAX_BYTES_BESIDE_IMAGES:
        raise too_much_beside_images(size)


def _image_bytes(view: Message) -> int:
    return sum(
        _image_bytes(value) if field.message_type else sum(map(len, value[:MAX_JSON_CONTAINERS]))
        for field, value in view.ListFields()
    )


@cache
def _view(descriptor: Any) -> type[Message]:
    file = FileDescriptorProto(name="view.proto", message_type=[_declare("View", descriptor)])
    return GetMessages([file])["View"]


def _declare(name: str, descriptor: Any) -> DescriptorProto:
    view = DescriptorProto(name=name)
    for field in descriptor.fields:
        same = {"name": field.name, "number": field.number}
        if field.full_name in _IMAGE_FIELDS:
            view.field.add(**same, type=Field.TYPE_BYTES, label=Field.LABEL_REPEATED)
        elif field.message_type:
            view.nested_type.append(_declare(field.name.upper(), field.message_type))
            view.field.add(**same, type=Field.TYPE_MESSAGE, type_name=field.name.upper())
    return view
