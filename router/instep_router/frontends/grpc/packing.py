"""Serializes a large response in pieces. As one message it would take five times the memory.

Serialized messages merge when they are joined, and their repeated fields are appended.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from google.protobuf.message import Message

from instep_core.tokenization.tokenizer import Tokenizer
from instep_proto.v1 import generation_pb2 as pb
from instep_router.frontends.grpc import to_proto
from instep_router.limits.pacing import between_pieces
from instep_router.types.events import Delta

_PIECE_LOGPROBS = 1024
_LENGTH_DELIMITED = 2


@dataclass(frozen=True, slots=True)
class PackedResponse:
    """A response message that is already serialized."""

    data: bytes


def serialize(response: Message | PackedResponse) -> bytes:
    return response.data if isinstance(response, PackedResponse) else response.SerializeToString()


async def pack(
    head: Message, deltas: Sequence[Delta], tokenizer: Tokenizer, alternatives: int | None
) -> PackedResponse:
    """`head` is the response without its choices."""
    number = head.DESCRIPTOR.fields_by_name["choices"].number
    pieces = [head.SerializeToString()]
    for delta in deltas:
        bare = to_proto.choice(replace(delta, echo=None), tokenizer, scored=False)
        choice = [bare.SerializeToString()]
        if alternatives is not None:
            scored = to_proto.logprobs(delta.tokens, delta.logprobs, tokenizer)
            choice += await _pack_logprobs(pb.Choice, scored, alternatives)
        if echo := delta.echo:
            prompt = [pb.EchoedPrompt(text=echo.text, token_ids=echo.tokens).SerializeToString()]
            if echo.alternatives is not None:
                scored = to_proto.echo_logprobs(echo, tokenizer)
                prompt += await _pack_logprobs(pb.EchoedPrompt, scored, echo.alternatives)
            choice += _as_field(pb.Choice.PROMPT_FIELD_NUMBER, prompt)
        pieces += _as_field(number, choice)
        await between_pieces()
    return PackedResponse(b"".join(pieces))


async def _pack_logprobs(
    kind: type[pb.Choice | pb.EchoedPrompt], scored: Iterator[pb.TokenLogprob], alternatives: int
) -> list[bytes]:
    pieces = []
    while batch := list(islice(scored, _PIECE_LOGPROBS // (1 + alternatives))):
        pieces.append(kind(logprobs=batch).SerializeToString())
        await between_pieces()
    return pieces


def _as_field(number: int, pieces: list[bytes]) -> list[bytes]:
    """The pieces of a message, as a field of another."""
    tag, length = number << 3 | _LENGTH_DELIMITED, sum(map(len, pieces))
    return [bytes([*_varint(tag), *_varint(length)]), *pieces]


def _varint(value: int) -> Iterable[int]:
    while value >= 0x80:
        yield value & 0x7F | 0x80
        value >>= 7
    yield value
