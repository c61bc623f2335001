"""A block's bytes as they travel: a header with its key and checksum, then its pages."""

import struct
import zlib
from collections.abc import Callable
from contextlib import suppress

from instep_core.peers import BlockData
from instep_workers.kv_stores.buffers import block_buffer

_MAGIC = b"instepKV"
# The magic, the key, the payload's size, the kind of checksum, and the checksum.
_HEADER = struct.Struct("<8s32sQ8sQ")
HEADER_BYTES = _HEADER.size

_CHECKSUMS: dict[bytes, Callable[[memoryview], int]] = {b"crc32\0\0\0": zlib.crc32}
# Several times faster, but the engine must run without it.
with suppress(ImportError):
    import xxhash

    _CHECKSUMS[b"xxh3-64\0"] = xxhash.xxh3_64_intdigest


def blank(size: int) -> tuple[BlockData, BlockData]:
    """A block to be filled and sealed, and its payload."""
    data = block_buffer(HEADER_BYTES + size)
    return data, data[HEADER_BYTES:]


def seal(data: BlockData, key: bytes) -> None:
    kind, payload = next(reversed(_CHECKSUMS)), data[HEADER_BYTES:]
    _HEADER.pack_into(data.data, 0, _MAGIC, key, len(payload), kind, _CHECKSUMS[kind](payload.data))


def payload_of(data: BlockData, key: bytes) -> BlockData | None:
    """None if the block is damaged, cut off, or not the one with this key."""
    if len(data) < HEADER_BYTES:
        return None
    magic, own_key, size, kind, checksum = _HEADER.unpack_from(data.data)
    payload = data[HEADER_BYTES:]
    if (magic, own_key, size) != (_MAGIC, key, len(payload)) or kind not in _CHECKSUMS:
        return None
    return payload if _CHECKSUMS[kind](payload.data) == checksum else None
