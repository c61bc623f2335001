"""The calls of `instep.v1`. Their errors become statuses in `guard`."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import TypeVar

from instep_proto.v1 import cluster_pb2, cluster_pb2_grpc, inference_pb2_grpc
from instep_proto.v1 import inference_pb2 as pb
from instep_proto.v1.generation_pb2 import Choice
from instep_router.events import Delta
from instep_router.generation import Generation
from instep_router.grpc import replies, requests
from instep_router.request import Request
from instep_router.router import Router

_Reply = TypeVar(
    "_Reply", pb.ChatResponse, pb.StreamChatResponse, pb.GenerateResponse, pb.StreamGenerateResponse
)

# Past this many scores, building a reply on the event loop would delay other streams.
_INLINE_SCORES = 256


class InferenceService(inference_pb2_grpc.InferenceServiceServicer):
    def __init__(self, router: Router) -> None:
        self._router = router

    async def Chat(self, request: pb.ChatRequest, context: object) -> pb.ChatResponse:
        return await self._whole(requests.chat_request(request), pb.ChatResponse)

    def StreamChat(
        self, request: pb.StreamChatRequest, context: object
    ) -> AsyncIterator[pb.StreamChatResponse]:
        return self._stream(requests.chat_request(request), pb.StreamChatResponse)

    async def Generate(self, request: pb.GenerateRequest, context: object) -> pb.GenerateResponse:
        return await self._whole(requests.generate_request(request), pb.GenerateResponse)

    def StreamGenerate(
        self, request: pb.StreamGenerateRequest, context: object
    ) -> AsyncIterator[pb.StreamGenerateResponse]:
        return self._stream(requests.generate_request(request), pb.StreamGenerateResponse)

    async def Tokenize(self, request: pb.TokenizeRequest, context: object) -> pb.TokenizeResponse:
        tokens = await self._router.tokenize(
            requests.tokenize_prompt(request),
            model=request.model,
            add_special_tokens=requests.true_unless_set(request, "add_special_tokens"),
        )
        return pb.TokenizeResponse(tokens=tokens)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: object
    ) -> pb.DetokenizeResponse:
        text = await self._router.detokenize(
            tuple(request.tokens),
            model=request.model,
            skip_special_tokens=request.skip_special_tokens,
        )
        return pb.DetokenizeResponse(text=text)

    async def ListModels(
        self, request: pb.ListModelsRequest, context: object
    ) -> pb.ListModelsResponse:
        return pb.ListModelsResponse(
            models=[
                pb.Model(
                    id=card.name,
                    created=card.created,
                    max_context=card.max_context,
                    system_fingerprint=card.fingerprint,
                )
                for card in self._router.models()
            ]
        )

    async def _whole(self, request: Request, reply_type: type[_Reply]) -> _Reply:
        with await self._router.generate(request) as generation:
            deltas = await generation.collect()
        reply = _reply(reply_type, generation, await self._choices(request, deltas))
        reply.usage.CopyFrom(replies.usage(generation.usage))
        return reply

    async def _stream(self, request: Request, reply_type: type[_Reply]) -> AsyncIterator[_Reply]:
        with await self._router.generate(request) as generation:
            async for deltas in generation:
                yield _reply(reply_type, generation, await self._choices(request, deltas))
        last = _reply(reply_type, generation, ())
        last.usage.CopyFrom(replies.usage(generation.usage))
        yield last

    async def _choices(self, request: Request, deltas: Sequence[Delta]) -> list[Choice]:
        alternatives = request.options.logprobs

        def build() -> list[Choice]:
            tokenizer, scored = self._router.tokenizer, alternatives is not None
            return [replies.choice(delta, tokenizer, scored=scored) for delta in deltas]

        scores = sum(len(d.scores) + (len(d.echo.scores) if d.echo else 0) for d in deltas)
        if scores * (1 + (alternatives or 0)) > _INLINE_SCORES:
            return await asyncio.to_thread(build)
        return build()


class ClusterService(cluster_pb2_grpc.ClusterServiceServicer):
    def __init__(self, router: Router) -> None:
        self._router = router

    async def GetCluster(
        self, request: cluster_pb2.GetClusterRequest, context: object
    ) -> cluster_pb2.GetClusterResponse:
        return cluster_pb2.GetClusterResponse(workers=map(replies.worker, self._router.cluster()))

    async def ResetCache(
        self, request: cluster_pb2.ResetCacheRequest, context: object
    ) -> cluster_pb2.ResetCacheResponse:
        return cluster_pb2.ResetCacheResponse(workers=await self._router.reset_cache())


def _reply(reply_type: type[_Reply], generation: Generation, choices: Sequence[Choice]) -> _Reply:
    return reply_type(
        id=generation.id,
        model=generation.model,
        created=generation.created,
        seed=generation.seed,
        system_fingerprint=generation.fingerprint,
        choices=choices,
    )
