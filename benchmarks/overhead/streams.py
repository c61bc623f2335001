"""Callers that do as little as they can, since they share the machine."""

import asyncio
import json
import time
from dataclasses import dataclass, field
from itertools import pairwise

import grpc

from instep_proto.v1.generation_pb2 import Options
from instep_proto.v1.inference_pb2 import StreamGenerateRequest
from instep_proto.v1.inference_pb2_grpc import InferenceServiceStub

_PROMPT = "Tell me a story about a lighthouse."


@dataclass
class Stream:
    asked: float = field(default_factory=time.monotonic)
    arrivals: list[float] = field(default_factory=list)

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.asked

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]


async def over_http(port: int, tokens: int) -> Stream:
    body = {"prompt": _PROMPT, "max_tokens": tokens, "ignore_eos": True, "stream": True}
    data = json.dumps(body | {"stream_options": {"include_usage": True}}).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    stream, tail = Stream(), b""
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    writer.write(b"%bContent-Length: %d\r\n\r\n%b" % (head, len(data), data))
    while received := await reader.read(65536):
        if b'"text":' in received:
            stream.arrivals.append(time.monotonic())
        tail = tail[-1000:] + received
    writer.close()
    if b'"completion_tokens":%d,' % tokens not in tail:
        raise RuntimeError(f"A stream did not have {tokens} tokens. It ended: {tail[-300:]!r}")
    return stream


async def over_grpc(channel: grpc.aio.Channel, tokens: int) -> Stream:
    options = Options(max_tokens=tokens, ignore_eos=True)
    stub, stream, received = InferenceServiceStub(channel), Stream(), 0
    async for reply in stub.StreamGenerate(StreamGenerateRequest(prompt=_PROMPT, options=options)):
        for choice in reply.choices:
            stream.arrivals.append(time.monotonic())
            received += len(choice.token_ids)
    if received != tokens:
        raise RuntimeError(f"A stream had {received} tokens; expected {tokens}.")
    return stream
