"""Requests to a child process over its standard streams, for a peer that has no server.

A request is the line `[number, route, body]`. Its reply is `[number, pieces]`: the body that
HTTP would have carried, as pairs of a time and a piece. Processes share `time.perf_counter`.
"""

import asyncio
import itertools
import time
from collections.abc import Mapping

import orjson

from instep._bench.endpoint import Endpoint, Response
from instep._bench.errors import BenchmarkError


class PipeEndpoint(Endpoint):
    """Takes the place of an HTTP endpoint, so that the same client drives and checks the peer."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin, "the process was started without pipes"
        assert process.stdout, "the process was started without pipes"
        self._requests, self._replies = process.stdin, process.stdout
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[list[tuple[float, str]]]] = {}
        self._reader = asyncio.create_task(self._read())

    async def send(self, route: str, body: Mapping[str, object] | None = None) -> Response:
        number, sent = next(self._numbers), time.perf_counter()
        reply = self._waiting[number] = asyncio.get_running_loop().create_future()
        if not self._reader.done():
            self._requests.write(orjson.dumps([number, route, body]) + b"\n")
            await asyncio.wait([reply, self._reader], return_when=asyncio.FIRST_COMPLETED)
        if not reply.done():
            self._reader.result()
            raise BenchmarkError(f"It exited before it answered {route}.")
        return Response(sent, 200, [(moment, piece.encode()) for moment, piece in reply.result()])

    async def close(self) -> None:
        self._reader.cancel()
        self._requests.close()

    async def _read(self) -> None:
        async for line in self._replies:
            number, pieces = orjson.loads(line)
            self._waiting.pop(number).set_result(pieces)
