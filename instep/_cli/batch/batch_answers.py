"""Answers a batch file's lines through the HTTP routes, without a socket."""

import collections
import contextlib
from collections.abc import AsyncIterator, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

import httpx

from instep._api.limiter import MAX_AT_ONCE, AdaptiveLimiter
from instep._api.loop import Loop
from instep._cli.batch.batch_file import BatchLine
from instep_core.errors import OverloadedError
from instep_router.catalog import Catalog
from instep_router.frontends.error_table import describe
from instep_router.frontends.http.app import create_app
from instep_router.frontends.http.shared.errors import error_object
from instep_router.router import Router
from instep_router.services import open_services

Result = dict[str, Any]

# Reading goes on past a slow request, so that the worker stays busy, but only this far.
MAX_LINES_AHEAD = 4 * MAX_AT_ONCE
_MAX_BYTES_AHEAD = 128 * 2**20


def answer_lines(loop: Loop, router: Router, lines: Iterable[BatchLine]) -> Iterator[Result]:
    """One result for each line, in order, in the format of OpenAI's batch output."""
    http, limiter = loop.enter(_connected(router)), AdaptiveLimiter()
    ahead: collections.deque[tuple[int, Future[Result]]] = collections.deque()
    held = 0
    for line in lines:
        ahead.append((len(line.body), loop.submit(_answer(http, limiter, line))))
        held += len(line.body)
        while ahead and (
            len(ahead) >= MAX_LINES_AHEAD or held > _MAX_BYTES_AHEAD or ahead[0][1].done()
        ):
            size, result = ahead.popleft()
            held -= size
            yield result.result()
    while ahead:
        yield ahead.popleft()[1].result()


@contextlib.asynccontextmanager
async def _connected(router: Router) -> AsyncIterator[httpx.AsyncClient]:
    async with contextlib.AsyncExitStack() as cleanup:
        catalog = Catalog(router)
        app = create_app(catalog, *await open_services(catalog, cleanup))
        transport = httpx.ASGITransport(app, raise_app_exceptions=False)
        yield await cleanup.enter_async_context(
            httpx.AsyncClient(transport=transport, base_url="http://localhost", trust_env=False)
        )


async def _answer(http: httpx.AsyncClient, limiter: AdaptiveLimiter, line: BatchLine) -> Result:
    async def post() -> tuple[int, Any]:
        response = await http.post(line.route, content=line.body)
        if response.status_code == httpx.codes.TOO_MANY_REQUESTS:
            raise OverloadedError(response.text)
        return response.status_code, response.json()

    if line.error:
        failure = describe(line.error)
        status, body = failure.http_status, error_object(failure)
    else:
        status, body = await limiter.run(post)
    return {
        "line": line.number,
        "custom_id": line.custom_id,
        "response": {"status_code": status, "body": body},
        "error": body.get("error"),
    }
