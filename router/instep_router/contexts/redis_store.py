"""Keeps contexts in Redis or Valkey, across restarts and for several routers."""

import asyncio
import contextlib
import math
import secrets
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from instep_core.errors import ConfigError, ConflictError, UnavailableError
from instep_router.config import RouterConfig
from instep_router.contexts.locks import BusyError
from instep_router.contexts.store import shown_name, too_many_contexts

LEASE_SECONDS = 10.0

_POLL_SECONDS = 0.02
_TIMEOUT_SECONDS = 5.0
_MAX_CONNECTIONS = 32

# Each script may run twice, because a broken connection is retried. A write checks the lease in
# the same step, so a router that stalled until its lease ran out cannot overwrite the next writer.
_PRELUDE = """
local context, lease, index = KEYS[1], KEYS[2], KEYS[3]
local owner, lease_ms, idle_ms = ARGV[1], ARGV[2], ARGV[3]
local holder = redis.call('GET', lease)
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local function touch()
  if redis.call('PEXPIRE', context, idle_ms) == 1 then
    redis.call('ZADD', index, now + idle_ms, context)
  end
end
"""
_HOLD = """
if holder ~= owner and (holder or ARGV[4] == 'renew') then return 'lost' end
redis.call('SET', lease, owner, 'PX', lease_ms)
touch()
return 'done'
"""
_RELEASE = "if holder == owner then redis.call('DEL', lease) end"
_LOAD = "touch() return redis.call('GET', context)"
_SAVE = """
if holder ~= owner then return 'lost' end
if redis.call('EXISTS', context) == 0 then
  redis.call('ZREMRANGEBYSCORE', index, '-inf', now)
  if redis.call('ZCARD', index) >= tonumber(ARGV[4]) then return 'full' end
end
redis.call('SET', context, ARGV[5])
touch()
return 'done'
"""
_DELETE = """
if holder ~= owner then return 'lost' end
redis.call('DEL', context)
redis.call('ZREM', index, context)
return 'done'
"""


class RedisStore:
    def __init__(self, url: str, config: RouterConfig) -> None:
        self._config = config
        self._owners: dict[str, str] = {}
        self._releases: set[asyncio.Task[None]] = set()
        try:
            parts = urlsplit(url)
            if "@" in parts.path + parts.query + parts.fragment:
                raise ValueError("A password ended the host's part early.")
            pool = BlockingConnectionPool.from_url(
                url,
                max_connections=_MAX_CONNECTIONS,
                timeout=_TIMEOUT_SECONDS,
                socket_timeout=_TIMEOUT_SECONDS,
                socket_connect_timeout=_TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 1),
            )
            # Refuses unknown options, and does not connect.
            pool.make_connection()  # type: ignore[no-untyped-call]
        except (ValueError, TypeError, RedisError):
            # The cause may quote the password.
            raise ConfigError(
                "--context-store is not a Redis URL; expected "
                "redis://[[user]:password@]host[:port][/database], with the password "
                "percent-encoded, or the same with rediss:// for TLS."
            ) from None
        self._address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._redis = Redis.from_pool(pool)

    async def check(self) -> None:
        try:
            await self._redis.eval("return 1", 0)
        except (RedisError, OSError) as error:
            raise ConfigError(
                f"Cannot use the context store at {self._address}: {_reason(error)}. "
                "Start it, or correct --context-store."
            ) from None

    async def close(self) -> None:
        await asyncio.gather(*self._releases)
        await self._redis.aclose()

    @contextlib.asynccontextmanager
    async def lease(self, name: str, deadline: float) -> AsyncIterator[None]:
        """It is renewed while held, so it runs out soon after its router dies."""
        owner = self._owners[name] = secrets.token_hex(16)
        renewing = None
        try:
            while await self._run(_HOLD, name, owner, "take") != b"done":
                if asyncio.get_running_loop().time() >= deadline:
                    raise BusyError.of(name)
                await asyncio.sleep(_POLL_SECONDS)
            renewing = asyncio.create_task(self._renew(name, owner))
            yield
        finally:
            del self._owners[name]
            if renewing:
                renewing.cancel()
            # In a task, so that neither a cancellation nor a silent Redis can hold it up.
            release = asyncio.create_task(self._release(name, owner))
            self._releases.add(release)
            release.add_done_callback(self._releases.discard)

    async def load(self, name: str) -> bytes | None:
        data: bytes | None = await self._run(_LOAD, name, "")
        return data

    async def save(self, name: str, data: bytes) -> None:
        await self._write(_SAVE, name, self._config.max_contexts, data)

    async def delete(self, name: str) -> None:
        await self._write(_DELETE, name)

    async def _write(self, script: str, name: str, *arguments: int | bytes) -> None:
        outcome = await self._run(script, name, self._owners[name], *arguments)
        if outcome == b"full":
            raise too_many_contexts(self._config.max_contexts)
        if outcome == b"lost":
            raise ConflictError(
                f"This call lost its hold on the context {shown_name(name)!r}, and changed "
                "nothing. Read the context, and try again."
            )

    async def _renew(self, name: str, owner: str) -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS / 4)
            with contextlib.suppress(UnavailableError):
                await self._run(_HOLD, name, owner, "renew")

    async def _release(self, name: str, owner: str) -> None:
        with contextlib.suppress(UnavailableError):  # Then the lease runs out by itself.
            await self._run(_RELEASE, name, owner)

    async def _run(self, script: str, name: str, owner: str, *arguments: str | int | bytes) -> Any:
        keys = (f"instep:context:{name}", f"instep:lease:{name}", "instep:contexts")
        times = (math.ceil(s * 1000) for s in (LEASE_SECONDS, self._config.context_idle_timeout))
        try:
            return await self._redis.eval(
                _PRELUDE + script, len(keys), *keys, owner, *times, *arguments
            )
        except (RedisError, OSError) as error:
            raise UnavailableError(
                f"The context store failed: {_reason(error)}. Try again shortly, and read the "
                "context first."
            ) from None


def _reason(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__
