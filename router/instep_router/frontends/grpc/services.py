"""The calls of `instep.v1`. The interceptor turns their errors into statuses."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import TypeVar

from instep_proto.v1 import cluster_pb2, cluster_pb2_grpc, inference_pb2_grpc
from instep_proto.v1 import inference_pb2 as pb
from instep_router.catalog import Catalog
from instep_router.frontends.administration import Administration
from instep_router.frontends.grpc import requests, to_proto
from instep_router.frontends.grpc.responses import stream_responses, unary_response
from instep_router.types.events import ServedModel
from instep_router.types.request import Request

T = TypeVar("T", pb.StreamChatResponse, pb.StreamGenerateResponse)


class InferenceService(inference_pb2_grpc.InferenceServiceServicer):
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    async def Chat(self, request: pb.ChatRequest, context: object) -> pb.ChatResponse:
        router = await self._catalog.find(request.model)
        return await unary_response(router, requests.chat_request(request), pb.ChatResponse)

    def StreamChat(
        self, request: pb.StreamChatRequest, context: object
    ) -> AsyncIterator[pb.StreamChatResponse]:
        return self._stream(requests.chat_request(request), pb.StreamChatResponse)

    async def Generate(self, request: pb.GenerateRequest, context: object) -> pb.GenerateResponse:
        asked = requests.generate_request(request)
        router = await self._catalog.find(request.model)
        return await unary_response(router, asked, pb.GenerateResponse)

    def StreamGenerate(
        self, request: pb.StreamGenerateRequest, context: object
    ) -> AsyncIterator[pb.StreamGenerateResponse]:
        return self._stream(requests.generate_request(request), pb.StreamGenerateResponse)

    async def Tokenize(self, request: pb.TokenizeRequest, context: object) -> pb.TokenizeResponse:
        prompt = requests.tokenize_prompt(request)
        # The field is for text alone, and clients set it beside messages too.
        adds = isinstance(prompt, str) and requests.true_unless_set(request, "add_special_tokens")
        router = await self._catalog.find(request.model)
        tokens = await router.tokenize(prompt, model=request.model, add_special_tokens=adds)
        return pb.TokenizeResponse(tokens=tokens)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: object
    ) -> pb.DetokenizeResponse:
        router = await self._catalog.find(request.model)
        text = await router.detokenize(
            tuple(request.tokens),
            model=request.model,
            skip_special_tokens=request.skip_special_tokens,
        )
        return pb.DetokenizeResponse(text=text)

    async def ListModels(
        self, request: pb.ListModelsRequest, context: object
    ) -> pb.ListModelsResponse:
        return pb.ListModelsResponse(models=map(_model, await self._catalog.models()))

    async def _stream(self, request: Request, kind: Callable[..., T]) -> AsyncIterator[T]:
        router = await self._catalog.find(request.model)
        async with aclosing(stream_responses(router, request, kind)) as responses:
            async for response in responses:
                yield response


class ClusterService(cluster_pb2_grpc.ClusterServiceServicer):
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    async def GetCluster(
        self, request: cluster_pb2.GetClusterRequest, context: object
    ) -> cluster_pb2.GetClusterResponse:
        models = await self._catalog.statuses(request.model)
        return cluster_pb2.GetClusterResponse(
            workers=[to_proto.worker(w, m.name) for m in models for w in m.workers]
        )

    async def ResetCache(
        self, request: cluster_pb2.ResetCacheRequest, context: object
    ) -> cluster_pb2.ResetCacheResponse:
        workers = await Administration(self._catalog).reset_cache(request.model)
        return cluster_pb2.ResetCacheResponse(workers=workers)

    async def LoadAdapter(
        self, request: cluster_pb2.LoadAdapterRequest, context: object
    ) -> cluster_pb2.LoadAdapterResponse:
        loaded = await Administration(self._catalog).load_adapter(
            request.lora_name, request.lora_path, in_place=request.load_inplace, model=request.model
        )
        return cluster_pb2.LoadAdapterResponse(model=_model(loaded))

    async def LoadWeights(
        self, request: cluster_pb2.LoadWeightsRequest, context: object
    ) -> cluster_pb2.LoadWeightsResponse:
        loaded = await Administration(self._catalog).load_weights(
            request.source, model=request.model, adapter=request.adapter
        )
        return cluster_pb2.LoadWeightsResponse(model=_model(loaded))

    async def UnloadAdapter(
        self, request: cluster_pb2.UnloadAdapterRequest, context: object
    ) -> cluster_pb2.UnloadAdapterResponse:
        await Administration(self._catalog).unload_adapter(request.lora_name)
        return cluster_pb2.UnloadAdapterResponse()

    async def DrainWorker(
        self, request: cluster_pb2.DrainWorkerRequest, context: object
    ) -> cluster_pb2.DrainWorkerResponse:
        await Administration(self._catalog).drain(request.worker)
        return cluster_pb2.DrainWorkerResponse()

    async def Scale(
        self, request: cluster_pb2.ScaleRequest, context: object
    ) -> cluster_pb2.ScaleResponse:
        await Administration(self._catalog).scale(request.workers, request.model)
        return cluster_pb2.ScaleResponse()


def _model(model: ServedModel) -> pb.Model:
    return pb.Model(
        id=model.name,
        created=model.created,
        max_context=model.max_context,
        system_fingerprint=model.fingerprint,
        parent=model.parent,
    )
