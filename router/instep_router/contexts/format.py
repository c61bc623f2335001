"""A context as stored bytes. docs/contexts.md describes the format; change both together."""

import hashlib
import re
import struct
from dataclasses import asdict

import orjson

from instep_core.errors import ConflictError
from instep_core.messages import ImageSpan
from instep_core.tokenization.tokenizer import Tokenizer
from instep_router.contexts.context import StoredContext, TurnSpan

VERSION = 1

_FIRST_LINE = re.compile(rb"instep-context/([1-9][0-9]{0,8})\n")
_BYTES_PER_PIXEL = 3


def vocabulary_digest(tokenizer: Tokenizer) -> str:
    """Equal for tokenizers whose ids spell the same bytes."""
    digest = hashlib.sha256()
    for token in range(tokenizer.size):
        spelling = tokenizer.token_bytes(token)
        digest.update(len(spelling).to_bytes(4, "little") + spelling)
    return digest.hexdigest()


def dump(context: StoredContext, vocabulary: str) -> bytes:
    header = {
        "vocabulary": vocabulary,
        "model": context.model,
        "adapter": context.adapter,
        "cache_salt": context.cache_salt,
        "length": context.length,
        "message_ends": context.message_ends,
        "turns": [asdict(turn) for turn in context.turns],
        "images": [
            {
                "start": image.start,
                "length": image.length,
                "width": image.width,
                "height": image.height,
                "digest": image.digest.hex(),
            }
            for image in context.images
        ],
    }
    return b"".join(
        [
            b"instep-context/%d\n%b\n" % (VERSION, orjson.dumps(header)),
            struct.pack(f"<{context.length}I", *context.tokens),
            *(image.pixels for image in context.images),
        ]
    )


def load(name: str, data: bytes) -> tuple[str, StoredContext]:
    """Returns the digest of the vocabulary that it was written for, and the context."""

    def refuse(problem: str) -> ConflictError:
        return ConflictError(f"The stored context {name!r} {problem}")

    damaged = refuse("is damaged, or was not written by instep. Delete it.")
    if not (first := _FIRST_LINE.match(data)):
        raise damaged
    if (version := int(first[1])) > VERSION:
        raise refuse(
            f"has format version {version}, and this server reads up to version {VERSION}. "
            "Upgrade the server."
        )
    try:
        return _parse(data, first.end())
    except (ValueError, KeyError, TypeError, struct.error):
        raise damaged from None


def _parse(data: bytes, start: int) -> tuple[str, StoredContext]:
    position = data.index(b"\n", start) + 1
    header = orjson.loads(data[start:position])
    tokens = struct.unpack_from(f"<{header['length']:d}I", data, position)
    position += 4 * len(tokens)
    images = []
    for image in header["images"]:
        end = position + image["width"] * image["height"] * _BYTES_PER_PIXEL
        digest = bytes.fromhex(image.pop("digest"))
        images.append(ImageSpan(**image, digest=digest, pixels=data[position:end]))
        position = end
    if position != len(data):
        raise ValueError("The size disagrees with the header.")
    return header["vocabulary"], StoredContext(
        tokens=tokens,
        message_ends=tuple(header["message_ends"]),
        images=tuple(images),
        turns=tuple(TurnSpan(**turn) for turn in header["turns"]),
        cache_salt=header["cache_salt"],
        model=header.get("model", ""),
        adapter=header.get("adapter", ""),
    )
