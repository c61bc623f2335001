"""Parses a GGUF header. No count or size is trusted before it is checked against the file.

The `gguf` package's own reader takes many seconds on a large vocabulary.
"""

import math
import mmap
import struct
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from instep_core.checkpoint.gguf.file import GgufFile, StoredTensor
from instep_core.checkpoint.model_folder import one_line, refuse_lfs_pointer
from instep_core.errors import ConfigError

MAGIC = b"GGUF"
# Each is at least ten times what the largest published models need.
MAX_HEADER_BYTES = 256 * 2**20
MAX_ENTRIES = 2**24
MAX_TENSORS = MAX_SETTINGS = 2**16

_VERSIONS = (2, 3)
_MAX_DIMENSIONS = 4
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LENGTH = struct.Struct("<Q")


def read_header(path: Path) -> GgufFile:
    try:
        refuse_lfs_pointer(path)
        with path.open("rb") as file:
            if (start := file.read(len(MAGIC))) != MAGIC:
                found = f"starts with {start!r}" if start else "is empty"
                raise ConfigError(
                    f"{path} is not a GGUF file: it {found}, where {MAGIC!r} is expected. "
                    "Fetch it again, or name another file."
                )
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).parse()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror or one_line(error)}.") from error


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data = path, data
        self._at = len(MAGIC)
        self._entries = 0

    def parse(self) -> GgufFile:
        if (version := self._number("I")) not in _VERSIONS:
            big_endian = int.from_bytes(version.to_bytes(4, "little"), "big") in _VERSIONS
            found = "big-endian GGUF" if big_endian else f"GGUF version {version}"
            raise ConfigError(
                f"{self._path} is {found}; expected little-endian version 2 or 3. "
                "Convert the model again."
            )
        tensor_count = self._count("tensors", MAX_TENSORS)
        metadata: dict[str, Any] = {}
        for _ in range(self._count("settings", MAX_SETTINGS)):
            key = self._new_name(metadata)
            metadata[key] = self._value(self._number("I"))
        listed: dict[str, tuple[list[int], int, int]] = {}
        for _ in range(tensor_count):
            name = self._new_name(listed)
            if (dimensions := self._number("I")) > _MAX_DIMENSIONS:
                raise self._damaged(f"tensor {name} has {dimensions} dimensions")
            shape = [self._number("Q") for _ in range(dimensions)]
            listed[name] = shape[::-1] or [1], self._number("I"), self._number("Q")

        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 4 or alignment.bit_count() != 1:
            raise self._damaged("its alignment is not a power of two from 4 up")
        start = self._at + -self._at % alignment
        tensors = {
            name: self._tensor(name, shape, kind, start + offset)
            for name, (shape, kind, offset) in listed.items()
        }
        self._check_places(tensors, alignment)
        return GgufFile(self._path, metadata, tensors)

    def _tensor(self, name: str, shape: list[int], number: int, offset: int) -> StoredTensor:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType  # A bare GPU host lacks it.

        try:
            kind = GGMLQuantizationType(number)
        except ValueError:
            raise ConfigError(
                f"{self._path} stores {name} in the unknown type {number}. "
                "Use another quantisation, such as Q4_K_M or Q8_0."
            ) from None
        weights, block_bytes = GGML_QUANT_SIZES[kind]
        if 0 in shape or shape[-1] % weights:
            raise self._damaged(f"tensor {name} of type {kind.name} has the shape {shape}")
        size = math.prod(shape) // weights * block_bytes
        return StoredTensor(kind.name, tuple(shape), self._path, offset, size)

    def _check_places(self, tensors: dict[str, StoredTensor], alignment: int) -> None:
        places = sorted((t.offset, t.offset + t.size, name) for name, t in tensors.items())
        for (_, end, first), (start, _, second) in pairwise(places):
            if start < end:
                raise self._damaged(f"tensors {first} and {second} overlap")
        for start, _, name in places:
            if start % alignment:
                raise self._damaged(f"tensor {name} is not aligned")
        if places and (needed := places[-1][1]) > len(self._data):
            raise self._damaged(f"it has {len(self._data)} bytes, and its tensors need {needed}")

    def _value(self, kind: int) -> object:
        if kind == _STRING:
            return self._strings(1)[0]
        if kind == _FLOAT32:
            # The shortest decimal that rounds to it: 0.7 was meant, not 0.699999988.
            return float(str(np.float32(self._number("f"))))
        if kind != _ARRAY:
            return self._number(self._code(kind))
        kind = self._number("I")
        count = self._count("list entries", MAX_ENTRIES - self._entries)
        self._entries += count
        if kind == _STRING:
            self._require(count * _LENGTH.size)
            return self._strings(count)
        dtype = np.dtype(f"<{self._code(kind)}")
        return np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self._damaged(f"a setting before byte {self._at} has the unknown type {kind}")
        return _NUMBERS[kind]

    def _strings(self, count: int) -> list[str]:
        # A vocabulary and its merges come near a million strings, so this loop calls little.
        data, at, strings = self._data, self._at, []
        limit = min(len(data), MAX_HEADER_BYTES)
        for _ in range(count):
            start = at + _LENGTH.size
            at = start + _LENGTH.unpack_from(data, at)[0] if start <= limit else start
            if at > limit:
                self._require(at - self._at)
            strings.append(data[start:at].decode(errors="replace"))
        self._at = at
        return strings

    def _new_name(self, known: dict[str, Any]) -> str:
        (name,) = self._strings(1)
        if not name.isprintable() or not 0 < len(name) <= 256 or name in known:
            raise self._damaged(f"the name {name[:64]!r} is malformed or repeated")
        return name

    def _count(self, things: str, limit: int) -> int:
        count: int = self._number("Q")
        if count > limit:
            raise self._damaged(f"it claims {count} {things}, and the limit is {limit}")
        self._require(count)
        return count

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def _take(self, size: int) -> bytes:
        self._require(size)
        self._at += size
        return self._data[self._at - size : self._at]

    def _require(self, size: int) -> None:
        end = self._at + size
        if end > len(self._data):
            raise self._damaged(f"it has {len(self._data)} bytes, and its header needs {end}")
        if end > MAX_HEADER_BYTES:
            raise self._damaged(f"its header is longer than the limit of {MAX_HEADER_BYTES} bytes")

    def _damaged(self, reason: str) -> ConfigError:
        return ConfigError(
            f"{self._path} is damaged or cut off: {reason}. Delete it and fetch it again."
        )
