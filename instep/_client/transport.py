"""The transport to a server. It goes on at another router when one fails."""

import asyncio
import contextlib
import random
import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from google.protobuf.message import Message

from instep._api.transport import method_of
from instep._client.channels import Channels
from instep._client.connection import ConnectionConfig, Route
from instep._client.status import NotSentError
from instep_core.errors import (
    API_NAMES_HEADER,
    ConflictError,
    InstepError,
    OverloadedError,
    RetryableError,
    UnavailableError,
)

_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 1.0


class RemoteTransport:
    """A `Transport` over gRPC, with failover between routers."""

    def __init__(self, config: ConnectionConfig, channels: Channels) -> None:
        self._config = config
        self._channels = channels
        # Or every short-lived client would begin with the first router.
        self._turn = random.SystemRandom().randrange(len(config.targets))

    async def call(self, request: Message) -> Any:
        attempts = _Attempts(self._config, request, self._routes())
        for route in attempts:
            try:
                return await self._channels.call(route, request, **attempts.arguments())
            except UnavailableError as error:
                attempts.failed(error)
            except ConflictError as error:
                if not _is_pinned(request):
                    raise
                attempts.failed(error)  # Another router may have workers with its fingerprint.
        raise attempts.failure()

    async def stream(self, request: Message) -> AsyncGenerator[Any, None]:
        attempts, resume = _Attempts(self._config, request, self._routes()), _ResumeState(request)
        while True:
            for route in attempts:
                stream = self._channels.stream(route, resume.request(), **attempts.arguments())
                try:
                    async with contextlib.aclosing(stream):
                        async for response in stream:
                            resume.note(response)
                            attempts.advanced()
                            yield response
                    return
                except UnavailableError as error:
                    if resume.complete:
                        return
                    attempts.failed(error)
                except (OverloadedError, ConflictError) as error:
                    # Another router may have room, or workers with the stream's fingerprint.
                    pinned = isinstance(error, ConflictError) and _is_pinned(request)
                    if not (resume.begun or pinned):
                        raise
                    attempts.failed(error)
            if not resume.begun:
                raise attempts.failure()
            await attempts.pause()

    def _routes(self) -> list[Route]:
        """Routers that are not serving come last: they still tokenize, and can say why."""
        targets = self._config.targets
        self._turn = (self._turn + 1) % len(targets)
        turned = targets[self._turn :] + targets[: self._turn]
        return [Route(t, self._config.credentials, only) for only in (True, False) for t in turned]


def _is_pinned(request: Any) -> bool:
    return hasattr(request, "options") and bool(request.options.system_fingerprint)


class _Attempts:
    """The attempts at one call, which share its deadline and its request id."""

    def __init__(self, config: ConnectionConfig, request: Message, routes: list[Route]) -> None:
        service = method_of(request).containing_service.name
        self._config = config
        self._routes = routes
        self._repeatable = service != "ContextService"
        self._deadline = config.timeout and time.monotonic() + config.timeout
        self._metadata = [("x-request-id", uuid.uuid4().hex), (API_NAMES_HEADER, "1")]
        if (
            key := config.admin_authorization
            if service == "ClusterService"
            else config.authorization
        ):
            self._metadata.append(("authorization", key))
        self._errors: list[InstepError] = []
        self._advancing = False
        self._broke_at = 0.0
        self._pause = _FIRST_PAUSE_SECONDS

    def __iter__(self) -> Iterator[Route]:
        self._errors = []
        return iter(self._routes)

    def arguments(self) -> dict[str, Any]:
        timeout = self._deadline and max(self._deadline - time.monotonic(), 0.0)
        return {"timeout": timeout, "metadata": tuple(self._metadata)}

    def advanced(self) -> None:
        self._advancing = True

    def failed(self, error: InstepError) -> None:
        """Raises it, unless the call may be sent again."""
        if not self._repeatable and not isinstance(error, NotSentError):
            raise error
        if self._advancing:
            if not self._config.resume_timeout:
                raise error
            self._advancing, self._errors = False, []
            self._broke_at, self._pause = time.monotonic(), _FIRST_PAUSE_SECONDS
        self._errors.append(error)

    def failure(self) -> InstepError:
        """A router's own refusal is more useful than a failure to reach one."""
        return min(reversed(self._errors), key=lambda error: isinstance(error, NotSentError))

    async def pause(self) -> None:
        """Between two rounds over the routers. Raises when no further round is due."""
        error, now = self.failure(), time.monotonic()
        left = self._broke_at + self._config.resume_timeout - now
        if left <= 0 or not isinstance(error, RetryableError):
            raise error
        if self._deadline:
            left = min(left, self._deadline - now)
        wait = error.retry_after if isinstance(error, OverloadedError) else self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        await asyncio.sleep(min(wait, left))


class _ResumeState:
    """The tokens that a stream has delivered, from which another router can resume it."""

    def __init__(self, request: Any) -> None:
        self.complete = False
        self._request = request
        self._first: Any = None
        self._tokens: dict[int, list[int]] = {}

    @property
    def begun(self) -> bool:
        return self._first is not None

    def note(self, response: Any) -> None:
        if self._first is None:
            self._first = response
        self.complete = response.HasField("usage")
        for choice in response.choices:
            self._tokens.setdefault(choice.index, []).extend(choice.token_ids)

    def request(self) -> Any:
        """For the rest of the stream."""
        if self._first is None:
            return self._request
        request = type(self._request)()
        request.CopyFrom(self._request)
        request.options.seed = self._first.seed
        request.resume.system_fingerprint = self._first.system_fingerprint
        request.resume.prompt_digest = self._first.prompt_digest
        for index, tokens in self._tokens.items():
            request.resume.choices.add(index=index, token_ids=tokens)
        return request
