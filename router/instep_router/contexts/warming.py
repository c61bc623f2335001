"""Prefills a context after an append, so that the next generation starts at once."""

import asyncio
import contextlib
from dataclasses import replace

from instep_core.errors import InstepError
from instep_router.access.request_context import current_request, serving
from instep_router.contexts.context import StoredContext
from instep_router.router import Router
from instep_router.types.request import Request, RequestOptions

MAX_RUNNING = 2
MAX_PENDING = 32


class Warmer:
    """Prefills appended tokens in the background, into the prefix cache.

    Warming only saves time, so one that is skipped or fails is no error.
    """

    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(MAX_RUNNING)
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def warm(self, name: str, router: Router, context: StoredContext, earlier: int = 0) -> None:
        """`earlier` tokens were there before the append.

        The next call often cancels this work before a worker has told of its cache hit, and the
        key must not pay for the whole context each time.
        """
        self.stop(name)
        if context.tokens and len(self._tasks) < MAX_PENDING:
            options = RequestOptions(max_tokens=0, cache_salt=context.cache_salt)
            request = Request(
                prompts=(context.prompt(),),
                options=options,
                model=context.adapter,
                likely_cached=min(earlier, len(context.tokens)),
            )
            # A copy of the request context, so that the access log does not count this work.
            with serving(replace(current_request())):
                self._tasks[name] = asyncio.create_task(self._compute(name, router, request))

    def stop(self, name: str) -> None:
        """What has been computed so far stays in the cache."""
        if task := self._tasks.pop(name, None):
            task.cancel()

    async def close(self) -> None:
        tasks = list(self._tasks.values())
        for name in list(self._tasks):
            self.stop(name)
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _compute(self, name: str, router: Router, request: Request) -> None:
        try:
            async with self._slots:
                with (
                    contextlib.suppress(InstepError),
                    await router.generate(request) as generation,
                ):
                    await generation.collect()
        finally:
            if self._tasks.get(name) is asyncio.current_task():
                del self._tasks[name]
