"""The heavy requests. They are sent from a process of their own, and their answers are dropped."""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import grpc
import uvloop
from google.protobuf.message import Message

from benchmarks.workloads import source_text
from instep_proto.v1 import contexts_pb2
from instep_proto.v1 import inference_pb2 as pb
from instep_proto.v1.generation_pb2 import Options

CONTEXT = 196_608
CROWD = 5120
OK = "ok"

_TEXT_CHARACTERS = 3_900_000  # Just under 4 MiB with JSON's escapes.
_IDS = 2_000_000
# Each reply has 3.98 million log-probabilities.
_SCORED_PROMPT = 189_500
_SCORED_CHAT = {"n": 128, "max_tokens": 1480, "logprobs": True, "top_logprobs": 20}


@dataclass(frozen=True, slots=True)
class LoadClient:
    """Each call returns how it ended."""

    http_port: int
    channel: grpc.aio.Channel

    async def post(self, path: str, body: object) -> str:
        data = json.dumps(body, separators=(",", ":")).encode()
        reader, writer = await asyncio.open_connection("127.0.0.1", self.http_port)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        writer.write(head.encode() + data)
        try:
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            if "chunked" in head:
                while size := int(await reader.readline(), 16):
                    await reader.readexactly(size + 2)
            else:
                await reader.readexactly(int(head.partition("content-length: ")[2].split()[0]))
        finally:
            writer.close()
        status = head.split()[1]
        return OK if status == "200" else status

    async def call(self, method: str, request: Message) -> str:
        stub: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        stub = self.channel.unary_unary(f"/instep.v1.{method}")
        try:
            await stub(request.SerializeToString())
        except grpc.aio.AioRpcError as error:
            return error.code().name
        return OK


Load = Callable[[LoadClient], list[Awaitable[str]]]


def _texts() -> list[str]:
    """Prose, and digits, which make the most tokens."""
    prose = source_text().encode("ascii", "ignore").decode()
    return [
        (text * (_TEXT_CHARACTERS // len(text) + 1))[:_TEXT_CHARACTERS]
        for text in (prose, "1234567 ")
    ]


def _texts_to_contexts(caller: LoadClient) -> list[Awaitable[str]]:
    prose, digits = _texts()
    request = contexts_pb2.CreateContextRequest(contents=contexts_pb2.ContextContents(text=digits))
    return [
        caller.post("/v1/contexts", {"text": prose}),
        caller.call("ContextService/CreateContext", request),
    ]


def _texts_to_tokenize(caller: LoadClient) -> list[Awaitable[str]]:
    prose, digits = _texts()
    return [
        caller.post("/tokenize", {"messages": [{"role": "user", "content": digits}]}),
        caller.call("InferenceService/Tokenize", pb.TokenizeRequest(prompt=prose)),
    ]


def _scored_chat(caller: LoadClient) -> list[Awaitable[str]]:
    body = {"messages": [{"role": "user", "content": "Hello"}], "ignore_eos": True}
    return [caller.post("/v1/chat/completions", body | _SCORED_CHAT)]


def _scored_prompt(caller: LoadClient) -> list[Awaitable[str]]:
    request = pb.GenerateRequest(
        prompt_token_ids=[1000 + at % 2000 for at in range(_SCORED_PROMPT)],
        options=Options(max_tokens=0, echo=True, logprobs=20),
    )
    return [caller.call("InferenceService/Generate", request)]


def _ids(caller: LoadClient) -> list[Awaitable[str]]:
    ids = [1] * _IDS
    request = pb.GenerateRequest(prompt_token_ids=ids)
    return [
        *(caller.post("/v1/completions", {"prompt": ids}) for _ in range(2)),
        caller.post("/v1/contexts", {"tokens": ids}),
        caller.post("/detokenize", {"tokens": ids}),
        *(caller.call("InferenceService/Generate", request) for _ in range(2)),
    ]


def _http_crowd(caller: LoadClient) -> list[Awaitable[str]]:
    body = {"prompt": "Hello", "max_tokens": 8, "stream": True}
    return [caller.post("/v1/completions", body) for _ in range(CROWD)]


def _grpc_crowd(caller: LoadClient) -> list[Awaitable[str]]:
    request = pb.GenerateRequest(prompt="Hello", options=Options(max_tokens=8))
    return [caller.call("InferenceService/Generate", request) for _ in range(CROWD)]


def _together(caller: LoadClient) -> list[Awaitable[str]]:
    return [
        call for name, (_, load) in LOADS.items() if name != "together" for call in load(caller)
    ]


LOADS: dict[str, tuple[str, Load]] = {
    "contexts": ("Two texts of 4 MiB for contexts, which are refused", _texts_to_contexts),
    "tokenize": ("Two texts of 4 MiB to tokenize", _texts_to_tokenize),
    "chat-scores": ("A chat with 3.98M log-probabilities, HTTP", _scored_chat),
    "prompt-scores": ("A prompt with 3.98M log-probabilities, gRPC", _scored_prompt),
    "ids": ("Six bodies of 2M ids, of which five are refused", _ids),
    "http-crowd": (f"{CROWD:,} requests at once, HTTP", _http_crowd),
    "grpc-crowd": (f"{CROWD:,} requests at once, gRPC", _grpc_crowd),
    "together": ("All of these at once", _together),
}


def send(name: str, http_port: int, grpc_port: int) -> Counter[str]:
    async def run() -> Counter[str]:
        options = [("grpc.max_receive_message_length", -1)]
        async with grpc.aio.insecure_channel(f"127.0.0.1:{grpc_port}", options) as channel:
            return Counter(await asyncio.gather(*LOADS[name][1](LoadClient(http_port, channel))))

    return uvloop.run(run())
