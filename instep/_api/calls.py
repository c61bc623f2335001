"""Every call on a model, defined once. `blocking.py` gives each its blocking form."""

import os
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from typing import Unpack

from instep._api import pooling
from instep._api.arguments import build, entries
from instep._api.batch import Seeds, answer_all
from instep._api.contexts import AsyncContext
from instep._api.messages import Messages, read_messages
from instep._api.options import (
    ChatOptions,
    EmbedOptions,
    Options,
    RerankOptions,
    TemplateOptions,
    UnseededChatOptions,
    UnseededOptions,
)
from instep._api.replies import chunks, model_info, reply
from instep._api.requests import (
    chat_fields,
    infill_fields,
    option_fields,
    prompt_fields,
    tokenize_fields,
)
from instep._api.results import Chunk, Embeddings, ModelInfo, Ranking, Reply
from instep._api.transport import Transport
from instep_core.errors import ModelNotFoundError
from instep_proto.v1 import cluster_pb2, contexts_pb2, infill_pb2
from instep_proto.v1 import inference_pb2 as pb


class Calls:
    """The async methods of `LLM` and the clients. Each builds a request for a `Transport`."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> Reply:
        """Answers a conversation of OpenAI-style messages."""
        request = build(pb.ChatRequest, **chat_fields(options), messages=read_messages(messages))
        return reply(await self._transport.call(request))

    def stream_chat(
        self, messages: Messages, **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[Chunk, None]:
        """Does what `chat` does, piece by piece. Closing or dropping the stream cancels it."""
        fields = chat_fields(options)
        request = build(pb.StreamChatRequest, **fields, messages=read_messages(messages))
        return chunks(self._transport.stream(request))

    async def chat_batch(
        self,
        conversations: Iterable[Messages],
        *,
        seed: Seeds = None,
        progress: bool = True,
        **options: Unpack[UnseededChatOptions],
    ) -> list[Reply]:
        """Answers any number of conversations, in order. If some fail, raises `BatchError`.

        `seed` is one seed for all, or a list with one for each.
        """
        fields = chat_fields(options)
        return await answer_all(
            self._transport,
            [messages for _, messages in entries("conversations", conversations)],
            lambda messages: build(pb.ChatRequest, **fields, messages=read_messages(messages)),
            seed,
            progress,
        )

    async def generate(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> Reply:
        """Continues text or token ids, with no chat template."""
        request = build(pb.GenerateRequest, **option_fields(options), **prompt_fields(prompt))
        return reply(await self._transport.call(request))

    def stream_generate(
        self, prompt: str | Sequence[int], **options: Unpack[Options]
    ) -> AsyncGenerator[Chunk, None]:
        """Does what `generate` does, piece by piece. Closing or dropping the stream cancels it."""
        chosen = option_fields(options)
        request = build(pb.StreamGenerateRequest, **chosen, **prompt_fields(prompt))
        return chunks(self._transport.stream(request))

    async def generate_batch(
        self,
        prompts: Iterable[str | Sequence[int]],
        *,
        seed: Seeds = None,
        progress: bool = True,
        **options: Unpack[UnseededOptions],
    ) -> list[Reply]:
        """Continues any number of prompts, in order. If some fail, raises `BatchError`.

        `seed` is one seed for all, or a list with one for each.
        """
        chosen = option_fields(options)
        return await answer_all(
            self._transport,
            [prompt for _, prompt in entries("prompts", prompts)],
            lambda prompt: build(pb.GenerateRequest, **chosen, **prompt_fields(prompt)),
            seed,
            progress,
        )

    async def infill(
        self,
        prefix: str,
        suffix: str,
        *,
        files: Mapping[str, str] | None = None,
        **options: Unpack[Options],
    ) -> Reply:
        """Writes what belongs in the gap. `files` has other code by name, the most useful last."""
        request = build(infill_pb2.InfillRequest, **infill_fields(prefix, suffix, files, options))
        return reply(await self._transport.call(request))

    def stream_infill(
        self,
        prefix: str,
        suffix: str,
        *,
        files: Mapping[str, str] | None = None,
        **options: Unpack[Options],
    ) -> AsyncGenerator[Chunk, None]:
        """Does what `infill` does, piece by piece. Closing or dropping the stream cancels it."""
        fields = infill_fields(prefix, suffix, files, options)
        return chunks(self._transport.stream(build(infill_pb2.StreamInfillRequest, **fields)))

    async def embed(self, texts: pooling.Texts, **options: Unpack[EmbedOptions]) -> Embeddings:
        """A vector for each of any number of texts, or lists of token ids."""
        return await pooling.embed(self._transport, texts, options)

    async def rerank(
        self, query: str, documents: Iterable[str], **options: Unpack[RerankOptions]
    ) -> Ranking:
        """Scores any number of documents against a query, and sorts them."""
        return await pooling.rerank(self._transport, query, documents, options)

    async def tokenize(
        self,
        prompt: str | Messages,
        *,
        add_special_tokens: bool = True,
        model: str | None = None,
        **options: Unpack[TemplateOptions],
    ) -> list[int]:
        """The token ids that `generate` would read for a text, or `chat` for messages."""
        fields = tokenize_fields(prompt, options)
        request = build(
            pb.TokenizeRequest, model=model, add_special_tokens=add_special_tokens, **fields
        )
        return list((await self._transport.call(request)).tokens)

    async def detokenize(
        self, tokens: Sequence[int], *, skip_special_tokens: bool = False, model: str | None = None
    ) -> str:
        """The text that token ids spell."""
        request = build(
            pb.DetokenizeRequest,
            model=model,
            tokens=tokens,
            skip_special_tokens=skip_special_tokens,
        )
        return str((await self._transport.call(request)).text)

    async def create_context(
        self, id: str | None = None, *, cache_salt: str = "", model: str | None = None
    ) -> AsyncContext:
        """Makes an empty context for `model`. Without an `id`, it gets a random one."""
        request = build(
            contexts_pb2.CreateContextRequest, context_id=id, cache_salt=cache_salt, model=model
        )
        return self.context((await self._transport.call(request)).context.id)

    def context(self, id: str) -> AsyncContext:
        """A handle on a context that was made earlier. Nothing is checked until it is used."""
        return AsyncContext(self._transport, id)

    async def reset(self, *, model: str | None = None) -> None:
        """Empties the prefix caches of one model, or of all. Requests and contexts are unharmed."""
        await self._transport.call(build(cluster_pb2.ResetCacheRequest, model=model))

    async def load_weights(
        self, source: str | os.PathLike[str], *, adapter: str = "", model: str = ""
    ) -> ModelInfo:
        """Replaces the model's weights, or with `adapter` those of that name, while serving.

        `source` is a folder or a GGUF file where the model runs. Running requests finish on the
        old weights, and every call after this one gets the new. If it fails, the old go on serving.
        `model` chooses one on a server with several.
        """
        request = build(
            cluster_pb2.LoadWeightsRequest,
            source=os.fspath(source) if isinstance(source, os.PathLike) else source,
            adapter=adapter,
            model=model,
        )
        return model_info((await self._transport.call(request)).model)

    async def load_adapter(
        self,
        name: str,
        source: str | os.PathLike[str],
        *,
        load_inplace: bool = False,
        model: str = "",
    ) -> ModelInfo:
        """Loads a LoRA adapter, which calls then choose with `model=name`.

        `source` is a PEFT folder or a GGUF file where the router runs, or a hub name. With
        `load_inplace` it may replace other weights of that name, on which running requests finish.
        `model` is its base, on a server with several.
        """
        request = build(
            cluster_pb2.LoadAdapterRequest,
            lora_name=name,
            lora_path=os.fspath(source) if isinstance(source, os.PathLike) else source,
            load_inplace=load_inplace,
            model=model,
        )
        return model_info((await self._transport.call(request)).model)

    async def unload_adapter(self, name: str) -> None:
        """Forgets an adapter. Its running requests finish."""
        await self._transport.call(build(cluster_pb2.UnloadAdapterRequest, lora_name=name))

    async def info(self, *, model: str | None = None) -> ModelInfo:
        """Describes a model, by default the first."""
        for each in (models := await self.models()):
            if not model or each.name == model:
                return each
        names = " or ".join(repr(each.name) for each in models)
        raise ModelNotFoundError(
            f"The model {model!r} is not served here. Ask for {names}.", "model"
        )

    async def models(self) -> list[ModelInfo]:
        """All that a call may name as its `model`, adapters included."""
        return list(map(model_info, (await self._transport.call(pb.ListModelsRequest())).models))
