"""The calls on contexts, the same for every frontend."""

import logging
import re
import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial

from instep_core.errors import (
    ConflictError,
    InstepError,
    InvalidRequestError,
    ModelNotFoundError,
    NotFoundError,
    RequestTooLargeError,
    quote,
)
from instep_router.access.request_context import current_request
from instep_router.catalog import Catalog
from instep_router.contexts.contents import Contents, append_contents
from instep_router.contexts.context import StoredContext
from instep_router.contexts.generation import ContextGeneration
from instep_router.contexts.locks import Locks
from instep_router.contexts.models import ContextModels
from instep_router.contexts.store import BusyError, LeaseLostError, Store, StoreBackend, stored_name
from instep_router.contexts.table import ContextTable
from instep_router.contexts.table_backend import TableBackend, own_table
from instep_router.contexts.warming import Warmer
from instep_router.requests.sampling import check_salt
from instep_router.types.request import Request

logger = logging.getLogger(__name__)

MAX_CONTEXT_BYTES = 64 * 2**20
WRITE_PATIENCE = 15.0
"""Seconds that a change waits for the one before it. This outlasts a dead router's lease."""
READ_PATIENCE = 2.0
"""Seconds that a read waits for a change, so that it sees what a cancelled one has kept."""

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}")


@dataclass(frozen=True, slots=True)
class ContextSummary:
    id: str
    length: int


@dataclass(frozen=True, slots=True)
class ContextStatus:
    context: StoredContext
    model: str
    cached_tokens: int
    busy: bool
    """A change is running, and `context` is the state before it."""


class Contexts:
    """The context API: create, read, append, generate, truncate, fork and delete.

    A name means the context of that name among the caller's own.

    With `expected_length`, a call is refused unless the context has that many tokens.
    """

    def __init__(self, catalog: Catalog, store: Store) -> None:
        self._catalog = catalog
        self._models = ContextModels(catalog)
        self._store = store
        self._locks = Locks(store)
        self._warmer = Warmer()

    async def create(
        self,
        name: str | None = None,
        contents: Contents | None = None,
        *,
        cache_salt: str = "",
        model: str = "",
    ) -> ContextSummary:
        context = await self._models.new(model, cache_salt)
        router = await self._models.router(context)
        router.require_task("generate")
        name = _new_name(name)
        check_salt(cache_salt)
        if contents and (contents.kinds or contents.tools or contents.template_kwargs):
            context = await append_contents(router, context, contents)
        await self._add(name, context)
        self._warmer.warm(stored_name(name), router, context)
        return ContextSummary(name, context.length)

    async def read(self, name: str) -> ContextStatus:
        try:
            async with self._hold(name, None, READ_PATIENCE) as context:
                busy = False
        except BusyError:
            context = await self._open(name, await self._store.load(stored_name(name)))
            busy = True
        router, cached = await self._models.router(context), 0
        if context.tokens:
            salt = current_request().caller.private_salt(context.cache_salt)
            cached = await router.cached_tokens(context.prompt(), salt, context.adapter)
        return ContextStatus(context, context.adapter or router.config.model_name, cached, busy)

    async def append(
        self, name: str, contents: Contents, expected_length: int | None = None
    ) -> ContextSummary:
        async with self._hold(name, expected_length) as context:
            router = await self._models.router(context)
            longer = await append_contents(router, context, contents)
            await self._save(name, longer)
            self._warmer.warm(stored_name(name), router, longer, len(context.tokens))
        return ContextSummary(name, longer.length)

    @asynccontextmanager
    async def generate(
        self, name: str, request: Request, expected_length: int | None = None
    ) -> AsyncIterator[ContextGeneration]:
        """The context is the request's prompt. Leaving early keeps the tokens read so far."""
        options = request.options
        if options.n not in (None, 1):
            raise InvalidRequestError(
                f"n is {options.n}, but a context takes one answer. Fork it for more.", "n"
            )
        async with self._hold(name, expected_length) as context:
            if not context.tokens:
                raise InvalidRequestError(f"The context {name!r} is empty. Append to it first.")
            if options.cache_salt not in ("", context.cache_salt):
                raise InvalidRequestError(
                    "cache_salt differs from the one that the context was created with. Remove it.",
                    "cache_salt",
                )
            options = replace(options, cache_salt=context.cache_salt)
            router = await self._models.router(context)
            model = request.model or context.adapter
            if model and not request.model and not await router.adapters.find(model):
                raise ModelNotFoundError(
                    f"The context {name!r} was created for the adapter {model!r}, which has been "
                    f"unloaded. Load it again, or set model to {router.config.model_name!r}.",
                    "model",
                )
            if model and await self._catalog.find(model) is not router:
                raise InvalidRequestError(
                    f"model is {quote(model)}, but the context {name!r} belongs to "
                    f"{router.config.model_name!r}. Remove it.",
                    "model",
                )
            request = replace(request, prompts=(context.prompt(),), options=options, model=model)
            self._warmer.stop(stored_name(name))
            generation = await router.generate(request)
            answer = ContextGeneration(
                generation, router.tokenizer, context, partial(self._save, name)
            )
            try:
                with generation:
                    yield answer
            finally:
                try:
                    await answer.keep_read_tokens()
                except InstepError as error:
                    kind = type(error).__name__
                    logger.warning("A context did not keep an unfinished answer: %s", kind)

    async def truncate(
        self, name: str, length: int, expected_length: int | None = None
    ) -> ContextSummary:
        async with self._hold(name, expected_length) as context:
            await self._save(name, context.truncated(length))
            if length < context.length:
                self._warmer.stop(stored_name(name))
        return ContextSummary(name, length)

    async def reset(self, name: str, expected_length: int | None = None) -> ContextSummary:
        return await self.truncate(name, 0, expected_length)

    async def fork(
        self, name: str, new_name: str | None = None, expected_length: int | None = None
    ) -> ContextSummary:
        new_name = _new_name(new_name)
        async with self._hold(name, expected_length) as context:
            pass  # Holding both names at once could deadlock with a fork in the other direction.
        await self._add(new_name, context)
        return ContextSummary(new_name, context.length)

    async def delete(self, name: str, expected_length: int | None = None) -> None:
        async with self._locks.hold(stored_name(self._possible(name)), WRITE_PATIENCE) as data:
            # Read only if it must be, so that one which cannot be read can still be deleted.
            if expected_length is not None:
                _check_length(name, await self._open(name, data), expected_length)
            elif data is None:
                raise await self._missing(name)
            await self._store.delete(stored_name(name))
            self._warmer.stop(stored_name(name))

    async def close(self) -> None:
        await self._warmer.close()

    @asynccontextmanager
    async def _hold(
        self, name: str, expected_length: int | None, wait_seconds: float | None = None
    ) -> AsyncIterator[StoredContext]:
        stored = stored_name(self._possible(name))
        async with self._locks.hold(stored, wait_seconds or WRITE_PATIENCE) as data:
            context = await self._open(name, data)
            _check_length(name, context, expected_length)
            try:
                yield context
            except LeaseLostError:
                if await self._store.load(stored) is None:
                    raise await self._missing(name) from None
                raise

    async def _add(self, name: str, context: StoredContext) -> None:
        async with self._locks.hold(stored_name(name), WRITE_PATIENCE) as data:
            if data is not None:
                raise ConflictError(
                    f"The context {name!r} exists already. Choose another name, or delete it first."
                )
            await self._save(name, context)

    async def _open(self, name: str, data: bytes | None) -> StoredContext:
        if data is None:
            raise await self._missing(name)
        return await self._models.load(name, data)

    async def _save(self, name: str, context: StoredContext) -> None:
        data = await self._models.dump(context)
        if len(data) > MAX_CONTEXT_BYTES:
            raise RequestTooLargeError(
                f"The context {name!r} would take {len(data)} bytes with its images; the limit is "
                f"{MAX_CONTEXT_BYTES}. Truncate it, or send fewer images."
            )
        await self._store.save(stored_name(name), data)

    def _possible(self, name: str) -> str:
        if not _NAME.fullmatch(name):
            raise NotFoundError(
                f"There is no context {quote(name)}, since none can have that name."
            )
        return name

    async def _missing(self, name: str) -> NotFoundError:
        idle = self._catalog.config.context_idle_timeout
        usual = f"was never created, was deleted, or expired after {idle:g} idle seconds"
        if (loss := await self._store.recent_loss()) is None:
            why = f"It {usual}."
        elif loss.certain:
            why = f"All contexts were lost when {loss.cause}."
        else:
            why = f"It {usual}. Or it was lost when {loss.cause}."
        return NotFoundError(f"There is no context {quote(name)}. {why} Create it again.")


async def open_contexts(
    catalog: Catalog, cleanup: AsyncExitStack, backend: StoreBackend | None = None
) -> Contexts:
    """Without a `backend`, they are kept in this process."""
    config = catalog.config
    store = Store(backend or TableBackend(own_table(ContextTable()), config), config)
    cleanup.push_async_callback(store.close)
    contexts = Contexts(catalog, store)
    cleanup.push_async_callback(contexts.close)
    return contexts


def _new_name(name: str | None) -> str:
    if name is None:
        return f"ctx-{secrets.token_hex(16)}"
    if not _NAME.fullmatch(name):
        raise InvalidRequestError(
            f"The context's name is {quote(name)}; expected up to 128 letters, digits and -_.: "
            "that start with a letter or digit."
        )
    return name


def _check_length(name: str, context: StoredContext, expected: int | None) -> None:
    if expected is not None and expected != context.length:
        raise ConflictError(
            f"The context {name!r} holds {context.length} tokens, but expected_length is "
            f"{quote(expected)}. Nothing was changed. Truncate it or read it first.",
            "expected_length",
        )
