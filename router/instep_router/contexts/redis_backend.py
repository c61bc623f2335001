"""Keeps contexts in Redis or Valkey, where they outlive the whole cluster."""

import asyncio
import logging
import math
import re
from typing import Any, cast
from urllib.parse import urlsplit

from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from instep_core.errors import ConfigError, UnavailableError
from instep_router.config import RouterConfig
from instep_router.contexts.store import Loss
from instep_router.contexts.table import WriteOutcome

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 5.0
_MAX_CONNECTIONS = 32

# At maxmemory Redis runs only scripts with this flag, which here add no more than a lease.
_EVEN_IF_FULL = "#!lua flags=allow-oom"
_UNLESS_FULL = "#!lua"

# Each script may run twice, because a broken connection is retried. A write checks the lease in
# the same step, so a router that stalled until its lease ran out cannot overwrite the next writer.
_PRELUDE = """
local context, lease, index = KEYS[1], KEYS[2], KEYS[3]
local owner, idle_ms = ARGV[1], ARGV[2]
local holder = redis.call('GET', lease)
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local function touch()
  if redis.call('PEXPIRE', context, idle_ms) == 1 then
    redis.call('ZADD', index, now + idle_ms, context)
  end
end
"""
_TAKE = """
if holder and holder ~= owner then return 0 end
redis.call('SET', lease, owner, 'PX', ARGV[3])
touch()
return redis.call('GET', context)
"""
_RENEW = """
if holder ~= owner then
  if holder or ARGV[4] == '' then return 0 end
  if redis.sha1hex(redis.call('GET', context) or '') ~= ARGV[4] then return 0 end
end
redis.call('SET', lease, owner, 'PX', ARGV[3])
touch()
return 1
"""
_RELEASE = "if holder == owner then redis.call('DEL', lease) end"
_LOAD = "touch() return redis.call('GET', context)"
_SAVE = """
if holder ~= owner then return 'lease lost' end
if redis.call('EXISTS', context) == 0 then
  redis.call('ZREMRANGEBYSCORE', index, '-inf', now)
  if redis.call('ZCARD', index) >= tonumber(ARGV[3]) then return 'too many' end
end
redis.call('SET', context, ARGV[4])
touch()
return 'done'
"""
_REFUSE_GROWTH = """
if holder == owner and #ARGV[4] > redis.call('STRLEN', context) then return 'no memory' end
"""
_DELETE = """
if holder ~= owner then return 'lease lost' end
redis.call('DEL', context)
redis.call('ZREM', index, context)
return 'done'
"""


class RedisBackend:
    """A `StoreBackend` whose calls are Lua scripts in Redis."""

    memory_limit = "Redis's maxmemory"

    def __init__(self, url: str, config: RouterConfig) -> None:
        self._config = config
        self._checked = False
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

    async def start(self) -> None:
        """Raises ConfigError if Redis answers and is unfit. One that is away may come later."""
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                await self._check()
        except (RedisError, OSError) as error:
            if not _is_outage(error):
                raise ConfigError(
                    f"Cannot use the context store at {self._address}: {_reason(error)}. "
                    "Correct --context-store, which needs Redis 7 or newer."
                ) from None
            logger.warning(
                "The context store at %s is out of reach: %s. Calls on contexts fail until it "
                "answers.",
                self._address,
                _reason(error),
            )

    async def close(self) -> None:
        await self._redis.aclose()

    async def take(self, name: str, owner: str, seconds: float) -> tuple[bool, bytes | None]:
        data = await self._run(_TAKE, name, owner, _milliseconds(seconds))
        return (False, None) if data == 0 else (True, data)

    async def renew(self, name: str, owner: str, seconds: float, unchanged: str = "") -> bool:
        return bool(await self._run(_RENEW, name, owner, _milliseconds(seconds), unchanged))

    async def release(self, name: str, owner: str) -> None:
        await self._run(_RELEASE, name, owner)

    async def load(self, name: str) -> bytes | None:
        data: bytes | None = await self._run(_LOAD, name, "")
        return data

    async def save(self, name: str, owner: str, data: bytes) -> WriteOutcome:
        arguments = (name, owner, self._config.max_contexts, data)
        try:
            outcome = await self._run(_SAVE, *arguments, flags=_UNLESS_FULL)
        except exceptions.OutOfMemoryError:
            outcome = await self._run(_REFUSE_GROWTH + _SAVE, *arguments)
        return cast(WriteOutcome, outcome.decode())

    async def delete(self, name: str, owner: str) -> WriteOutcome:
        return cast(WriteOutcome, (await self._run(_DELETE, name, owner)).decode())

    async def recent_loss(self) -> Loss | None:
        try:
            info = await self._info()
        except (RedisError, OSError):
            return None
        if (policy := _evicting_policy(info)) and info.get("evicted_keys"):
            return Loss(f"Redis evicted keys, under its maxmemory-policy {policy}", certain=False)
        uptime = info.get("uptime_in_seconds", math.inf)
        if uptime < self._config.context_idle_timeout:
            cause = f"Redis started {uptime} s ago, with only what it had saved to disk"
            return Loss(cause, certain=False)
        return None

    async def _check(self) -> None:
        if policy := _evicting_policy(await self._info()):
            raise ConfigError(
                f"The context store at {self._address} has the maxmemory-policy {policy}, which "
                "drops contexts that are in use; expected noeviction. Set that in Redis."
            )
        await self._redis.eval(f"{_EVEN_IF_FULL}\nreturn 1", 0)
        self._checked = True

    async def _info(self) -> dict[str, Any]:
        """Empty if INFO is forbidden. Hosted services forbid CONFIG far more often."""
        try:
            info: dict[str, Any] = await self._redis.info()
        except exceptions.ResponseError:
            return {}
        return info

    async def _run(
        self,
        script: str,
        name: str,
        owner: str,
        *arguments: str | int | bytes,
        flags: str = _EVEN_IF_FULL,
    ) -> Any:
        keys = (f"instep:context:{name}", f"instep:lease:{name}", "instep:contexts")
        idle = _milliseconds(self._config.context_idle_timeout)
        try:
            if not self._checked:
                await self._check()
            return await self._redis.eval(
                flags + _PRELUDE + script, len(keys), *keys, owner, idle, *arguments
            )
        except ConfigError as error:
            raise UnavailableError(str(error)) from None
        except (RedisError, OSError) as error:
            if isinstance(error, exceptions.OutOfMemoryError) and flags == _UNLESS_FULL:
                raise
            if isinstance(error, exceptions.ReadOnlyError):
                # After a failover, only a new connection finds the new primary.
                await self._redis.connection_pool.disconnect(inuse_connections=False)
            # The one that comes back may have other settings.
            self._checked = False
            raise UnavailableError(
                f"The context store failed: {_reason(error)}. Try again shortly, and read the "
                "context first."
            ) from None


def _evicting_policy(info: dict[str, Any]) -> str | None:
    """Contexts have a time to live, so the volatile policies evict them too."""
    policy: str = info.get("maxmemory_policy", "noeviction")
    return None if policy == "noeviction" else policy


def _is_outage(error: Exception) -> bool:
    """Whether it may pass with no change to our settings."""
    if isinstance(error, exceptions.AuthenticationError):
        return False
    away = (exceptions.ConnectionError, exceptions.TimeoutError, OSError)
    demoted = (exceptions.ReadOnlyError, exceptions.MasterDownError)
    return isinstance(error, away + demoted) or str(error).startswith(("BUSY", "MISCONF"))


def _milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)


def _reason(error: Exception) -> str:
    """One line, without the place in our script that Redis adds."""
    text = re.sub(r" script: [0-9a-f]{40}.*", "", " ".join(str(error).split()))
    return text.rstrip(".") or type(error).__name__
