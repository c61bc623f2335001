"""Keeps contexts in Redis or Valkey, where they outlive the whole cluster."""

import math
import secrets
from collections.abc import Awaitable, Callable
from typing import Any, cast

from redis import exceptions
from redis.exceptions import RedisError

from instep_router.config import RouterConfig
from instep_router.contexts.redis_link import (
    EVEN_IF_FULL,
    OUTAGE_SECONDS,
    UNLESS_FULL,
    RedisLink,
    evicting_policy,
)
from instep_router.contexts.store import Loss
from instep_router.contexts.table import WriteOutcome

# Each script may run twice, because a broken connection is retried. A write checks the lease in
# the same step, so a router that stalled until its lease ran out cannot overwrite the next writer.
_PRELUDE = """
local context, lease, index, receipt = unpack(KEYS)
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
_RELEASE = "redis.call('DEL', receipt) if holder == owner then redis.call('DEL', lease) end"
_LOAD = "touch() return redis.call('GET', context)"
# A write whose reply was lost may come again after its lease ran out, and finds its own receipt.
_WRITE = f"""
local function done()
  redis.call('SET', receipt, ARGV[#ARGV], 'EX', {2 * OUTAGE_SECONDS:.0f})
  return 'done'
end
if redis.call('GET', receipt) == ARGV[#ARGV] then return 'done' end
if holder ~= owner then return 'lease lost' end
"""
_SAVE = """
if redis.call('EXISTS', context) == 0 then
  redis.call('ZREMRANGEBYSCORE', index, '-inf', now)
  if redis.call('ZCARD', index) >= tonumber(ARGV[3]) then return 'too many' end
end
redis.call('SET', context, ARGV[4])
touch()
return done()
"""
_REFUSE_GROWTH = """
if #ARGV[4] > redis.call('STRLEN', context) then return 'no memory' end
"""
_DELETE = """
redis.call('DEL', context)
redis.call('ZREM', index, context)
return done()
"""


class RedisBackend:
    """A `StoreBackend` whose calls are Lua scripts in Redis."""

    memory_limit = "Redis's maxmemory"

    def __init__(
        self, link: RedisLink, config: RouterConfig, make_room: Callable[[int], Awaitable[bool]]
    ) -> None:
        """`make_room` drops that many bytes of what matters less, and says whether it found any."""
        self._link = link
        self._config = config
        self._make_room = make_room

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
        arguments = (name, owner, self._config.max_contexts, data, secrets.token_hex(8))
        outcome = None
        while outcome is None:
            try:
                outcome = await self._run(_WRITE + _SAVE, *arguments, flags=UNLESS_FULL)
            except exceptions.OutOfMemoryError:
                if not await self._make_room(len(data)):
                    outcome = await self._run(_WRITE + _REFUSE_GROWTH + _SAVE, *arguments)
        return cast(WriteOutcome, outcome.decode())

    async def delete(self, name: str, owner: str) -> WriteOutcome:
        outcome = await self._run(_WRITE + _DELETE, name, owner, secrets.token_hex(8))
        return cast(WriteOutcome, outcome.decode())

    async def recent_loss(self) -> Loss | None:
        try:
            info = await self._link.info()
        except (RedisError, OSError):
            return None
        if (policy := evicting_policy(info)) and info.get("evicted_keys"):
            return Loss(f"Redis evicted keys, under its maxmemory-policy {policy}", certain=False)
        uptime = info.get("uptime_in_seconds", math.inf)
        if uptime < self._config.context_idle_timeout:
            cause = f"Redis started {uptime} s ago, with only what it had saved to disk"
            return Loss(cause, certain=False)
        return None

    async def _run(
        self,
        script: str,
        name: str,
        owner: str,
        *arguments: str | int | bytes,
        flags: str = EVEN_IF_FULL,
    ) -> Any:
        keys = (
            f"instep:context:{name}",
            f"instep:lease:{name}",
            "instep:contexts",
            f"instep:receipt:{owner}",
        )
        idle = _milliseconds(self._config.context_idle_timeout)
        return await self._link.run(flags, _PRELUDE + script, keys, (owner, idle, *arguments))


def _milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)
