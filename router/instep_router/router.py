"""What every frontend calls. It validates a request, admits it and dispatches it."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace

from instep_core.checkpoint.model_files import ModelFiles
from instep_core.errors import (
    ModelNotFoundError,
    OverloadedError,
    UnavailableError,
    quote,
)
from instep_core.messages import Probe, ResetCache, WorkerInfo
from instep_core.runtime.timers import awake_timeout
from instep_core.tokenization.tokenizer import load_tokenizer
from instep_router.access.gate import require_caller
from instep_router.access.request_context import RequestContext, current_request
from instep_router.adapters.gauges import AdapterGauges
from instep_router.adapters.roster import Adapter
from instep_router.adapters.service import Adapters
from instep_router.config import RouterConfig
from instep_router.dispatch.admission import Admission
from instep_router.dispatch.control import Control
from instep_router.dispatch.gauges import Gauges
from instep_router.dispatch.pool import WorkerPool
from instep_router.limits.validation import check_token_ids
from instep_router.observability.fingerprint_gauge import FingerprintGauge
from instep_router.observability.metrics import Metrics
from instep_router.outputs.planner import OutputPlanner
from instep_router.prompts.chat.chat import ChatTemplate
from instep_router.prompts.codec import PromptCodec
from instep_router.prompts.images.loader import ImageLoader
from instep_router.prompts.pooling.codec import PoolingCodec
from instep_router.registry.registry import Registry
from instep_router.requests.builder import ChoiceBuilder
from instep_router.requests.choice import ChoiceState
from instep_router.requests.fingerprint import Fingerprints
from instep_router.requests.generation import Generation
from instep_router.requests.meter import Meter
from instep_router.requests.packs import PackBuilder, check_task
from instep_router.requests.sampling import check_priority, check_salt, model_defaults
from instep_router.requests.unread_logprobs import UnreadLogprobs
from instep_router.types.events import ServedModel, WorkerStatus
from instep_router.types.request import Chat, Encoded, Request


class Router:
    """The serving API behind HTTP, gRPC and `LLM`. Requests enter at `generate`.

    Building one reads the tokenizer, so it blocks. All later calls belong on one event loop.
    """

    def __init__(self, config: RouterConfig, files: ModelFiles) -> None:
        self.config = config
        self.files = files
        self.control: Control | None = None
        self.tokenizer = load_tokenizer(files)
        self.metrics = Metrics()
        self._changed = asyncio.Event()
        self._admission = Admission(config)
        self.pool = WorkerPool(config, self.metrics, self._admission, self._changed)
        template = ChatTemplate.load(files, self.tokenizer, config.chat_template)
        images = ImageLoader(config, files, self.tokenizer)
        self.codec = PromptCodec(self.tokenizer, template, images)
        self._planner = OutputPlanner(template, self.tokenizer)
        defaults = model_defaults(files.generation_config, self.tokenizer.end_token_ids)
        self.pooling = files.pooling
        """Set if the model embeds or reranks, and does not generate."""
        self._builder: ChoiceBuilder | PackBuilder
        if self.pooling:
            texts = PoolingCodec(self.pooling, files, self.tokenizer, template.source)
            self._builder = PackBuilder(self.pooling, texts, self.codec, self._planner)
        else:
            self._builder = ChoiceBuilder(self.codec, self._planner, self.tokenizer, defaults)
        self._fingerprints = Fingerprints(
            self.tokenizer, template, defaults, config.infill_window, self.pooling
        )
        self._unread_logprobs = UnreadLogprobs[Generation]()
        self.metrics.registry.register(Gauges(self.pool, self._admission, lambda: self.serving))
        self.metrics.registry.register(FingerprintGauge(self.cluster))
        self._open: dict[Generation, None] = {}
        self.registry = Registry(config.launch)
        self.adapters = Adapters(config, files, self.registry, self.pool, self.metrics)
        self.metrics.registry.register(AdapterGauges(self.adapters, self.pool, self._open))
        self._all_released = asyncio.Event()
        self._draining = False
        self._created = int(time.time())

    @property
    def serving(self) -> bool:
        return not self._draining and bool(self.pool.ready() or self.pool.vacancy.predecessor)

    @property
    def idle(self) -> bool:
        """Whether nothing is left of any request."""
        return not self._open and self._admission.empty and self.pool.dispatcher.idle

    async def watch_health(self) -> AsyncGenerator[bool, None]:
        """Yields `serving` now, and again whenever it changes."""
        last = None
        while True:
            while self.serving == last:
                await self._changed.wait()
            last = self.serving
            yield last

    def require_serving(self) -> list[WorkerInfo]:
        if self._draining:
            raise UnavailableError("The server is shutting down, and takes no new requests.")
        if workers := self.pool.ready():
            return workers
        if predecessor := self.pool.vacancy.predecessor:
            return [predecessor]
        raise UnavailableError(
            "No worker is ready: the model is loading, or a lost worker is being replaced. "
            "Try again shortly."
        )

    def require_task(self, task: str) -> None:
        """Refuses a call that is meant for another kind of model."""
        check_task(self.config.model_name, self.pooling, task)

    def models(self) -> list[ServedModel]:
        adapters = (adapter.name for adapter in self.adapters.roster.all())
        return [self.model(name) for name in (*self.config.model_names, *adapters)]

    def model(self, name: str) -> ServedModel:
        names = self.config.model_names
        adapter = None if name in names else self.adapters.roster.get(name)
        if name and name not in names and not adapter:
            served = " or ".join(map(repr, names))
            raise ModelNotFoundError(
                f"The model {quote(name)} is not served here. Ask for {served}, "
                "or leave the model empty.",
                "model",
            )
        return self.describe(name or names[0], adapter)

    def describe(self, name: str, adapter: Adapter | None) -> ServedModel:
        workers, digest = self.pool.ready(), adapter.digest if adapter else ""
        longest = min((worker.max_context for worker in workers), default=None)
        if longest and self.pooling and self.pooling.max_length:
            longest = min(longest, self.pooling.max_length)
        return ServedModel(
            name=name,
            created=int(adapter.created) if adapter else self._created,
            max_context=longest,
            task=self.pooling.task if self.pooling else "generate",
            fingerprint=self._fingerprints.of(workers[0], digest) if workers else None,
            parent=self.config.model_name if adapter else None,
        )

    def cluster(self) -> list[WorkerStatus]:
        return [
            replace(
                status,
                state="draining" if self._draining and status.state == "ready" else status.state,
                fingerprint=self._fingerprints.of(status.info) if status.info else "",
            )
            for status in self.pool.statuses()
        ]

    async def tokenize(
        self, prompt: str | Chat, *, model: str = "", add_special_tokens: bool | None = None
    ) -> tuple[int, ...]:
        self.model(model)
        return (await self.codec.encode(prompt, add_special_tokens=add_special_tokens)).tokens

    async def reset_cache(self) -> int:
        """Returns how many workers have emptied their prefix cache, once all have."""
        self.require_serving()
        return len(await self.pool.query_all(ResetCache(uuid.uuid4().hex)))

    async def cached_tokens(self, prompt: Encoded, cache_salt: str = "", model: str = "") -> int:
        """The longest beginning of `prompt` that any worker has in its prefix cache."""
        require_caller(self.config.access, current_request().caller)
        check_salt(cache_salt)
        # The cache knows an image by its digest.
        images = tuple(replace(image, pixels=b"") for image in prompt.images)
        adapter = await self.adapters.find(model)
        probe = Probe(
            id=uuid.uuid4().hex,
            prompt=prompt.tokens,
            images=images,
            cache_salt=cache_salt,
            adapter=adapter.digest if adapter else "",
        )
        return max((ack.cached_tokens for ack in await self.pool.query_all(probe)), default=0)

    async def detokenize(
        self, tokens: Sequence[int], *, model: str = "", skip_special_tokens: bool = False
    ) -> str:
        self.model(model)
        vocab_size = max([self.tokenizer.size, *(w.vocab_size for w in self.pool.ready())])
        check_token_ids("tokens", tokens, vocab_size)
        return await self.codec.decode(tokens, skip_special=skip_special_tokens)

    async def generate(self, request: Request) -> Generation:
        """Validates, tokenizes, admits and routes a request. Use the result in `with` at once.

        Every refusal is raised before a worker hears of the request.
        """
        arrived = time.monotonic()
        context = current_request()
        require_caller(self.config.access, context.caller)
        self.model(request.model)
        self.require_task(request.pooling.task if request.pooling else "generate")
        check_priority(request.options.priority)
        caller, meter = context.caller, Meter(context.caller, self.metrics, request.likely_cached)
        priority = caller.terms.priority(request.options.priority)
        try:
            id_ = uuid.uuid4().hex
            workers = await self._await_workers()
            # `_admit` checks again. Checking before tokenizing makes a refusal cheap.
            meter.check()
            self._admission.check(caller.tenant, priority, self.pool.admitting())
            async with self.adapters.holding(request.model) as digest:
                pinned = self._pinned_workers(request, workers, digest)
                choices = await self._builder.build(
                    id_, request, pinned or workers, context, digest
                )
                # Asked again, since workers may have come or gone while the prompt was tokenized.
                pinned = self._pinned_workers(request, await self._await_workers(), digest)
                worker = pinned[0] if pinned else self.pool.dispatcher.choose_engine(choices[0].job)
                n, name = request.options.n or 1, request.model if digest else ""
                return self._admit(id_, choices, n, arrived, worker, context, meter, name)
        except OverloadedError as error:
            meter.refused(error)
            raise
        except UnavailableError:
            self.metrics.rejected.labels("unavailable").inc()
            raise

    async def drain(self, timeout: float) -> None:  # noqa: ASYNC109
        """Reports unhealthy, refuses new requests, and fails those that run past `timeout`."""
        self._draining = True
        self.pool.vacancy.close()
        self._changed.set()
        self._changed.clear()
        if self._open:
            self._all_released.clear()
            with contextlib.suppress(TimeoutError):
                async with awake_timeout(timeout):
                    await self._all_released.wait()
        for generation in self._open:
            error = UnavailableError(
                "The server shut down before this answer ended. Send it again."
            )
            self.pool.dispatcher.fail(generation, error)

    async def close(self) -> None:
        await self.drain(0)
        await self.pool.close()
        await self.adapters.snapshots.close()
        self.codec.close()
        self._planner.close()

    async def _await_workers(self) -> list[WorkerInfo]:
        """Waits only while the one worker is being replaced."""
        self.require_serving()
        await self.pool.vacancy.wait()
        return self.require_serving()

    def _pinned_workers(
        self, request: Request, workers: list[WorkerInfo], adapter: str
    ) -> list[WorkerInfo]:
        """Those with the fingerprint that the request names. Empty if it names none."""
        pinned: list[WorkerInfo] = []
        if named := request.options.system_fingerprint:
            advice = "Leave it out to accept any worker."
            pinned = self._fingerprints.workers_with(
                named, workers, "system_fingerprint", advice, adapter
            )
        if resume := request.resume:
            param, advice = "resume.system_fingerprint", "Start the stream again."
            pinned = self._fingerprints.workers_with(
                resume.fingerprint, pinned or workers, param, advice, adapter
            )
        return pinned

    def _admit(
        self,
        id_: str,
        choices: list[ChoiceState],
        n: int,
        arrived: float,
        worker: WorkerInfo,
        context: RequestContext,
        meter: Meter,
        adapter_name: str = "",
    ) -> Generation:
        jobs = [choice.job for choice in choices]
        # A caller in this process owns its memory, and has no other server to try.
        unread_logprobs = self._unread_logprobs if context.request_id else None
        if unread_logprobs:
            unread_logprobs.check(jobs)
        meter.check()
        self._admission.admit(jobs, self.pool.admitting())
        context.generation = generation = Generation(
            id=id_,
            model=adapter_name or self.config.model_name,
            fingerprint=self._fingerprints.of(worker, jobs[0].adapter),
            choices=choices,
            n=n,
            arrived=arrived,
            metrics=self.metrics,
            meter=meter,
            on_exit=self._release,
            unread_logprobs=unread_logprobs,
        )
        self._open[generation] = None
        if generation.adapter:
            self.adapters.snapshots.retain(generation.adapter)
        self.pool.dispatcher.submit(generation, worker.engine_id)
        return generation

    def _release(self, generation: Generation) -> None:
        self.pool.dispatcher.stop(generation)
        # Its place is kept until now so that unread answers count against the queue's bound.
        del self._open[generation]
        self._admission.release(generation.jobs)
        if generation.adapter:
            self.adapters.snapshots.release(generation.adapter)
        if not self._open:
            self._all_released.set()
