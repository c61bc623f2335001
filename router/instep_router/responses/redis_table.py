"""Stored responses in Redis or Valkey, with the calls and the rules of `ResponseTable`."""

from typing import Any

from redis.exceptions import OutOfMemoryError

from instep_router.contexts.redis_link import EVEN_IF_FULL, UNLESS_FULL, RedisLink
from instep_router.responses.table import CALLS_VERSION, RECORD_BYTES

_KEYS = tuple(f"instep:responses:{CALLS_VERSION}:{name}" for name in ("records", "index"))
_LEAST_FREED_BYTES = 2**20

# One hash holds every record's fields and their total size. The index orders the records by their
# time of expiry, in microseconds. Both keys expire with the last record.
_PRELUDE = """
local records, index = KEYS[1], KEYS[2]
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local function get(field, name) return redis.call('HGET', records, field .. ':' .. name) end
local function drop(name)
  redis.call('ZREM', index, name)
  local size = get('size', name)
  if not size then return 0 end
  redis.call('HDEL', records,
    'size:' .. name, 'parent:' .. name, 'items:' .. name, 'response:' .. name)
  redis.call('HINCRBY', records, 'bytes', '-' .. size)
  return tonumber(size)
end
local function free(bytes)
  local freed = 0
  while freed < bytes do
    local oldest = redis.call('ZRANGE', index, 0, 0)[1]
    if not oldest then break end
    freed = freed + drop(oldest)
  end
  return freed
end
local function use(name, idle)
  local last = redis.call('ZRANGE', index, -1, -1, 'WITHSCORES')[2]
  local expiry = math.max(now + math.ceil(idle * 1000000), tonumber(last or 0))
  local chain, parent = {}, get('parent', name)
  while parent do
    expiry = expiry + 1
    redis.call('ZADD', index, expiry, name)
    chain[#chain + 1] = name
    name, parent = parent, get('parent', parent)
  end
  if #chain > 0 then
    local milliseconds = string.format('%.0f', math.ceil(expiry / 1000))
    redis.call('PEXPIREAT', records, milliseconds)
    redis.call('PEXPIREAT', index, milliseconds)
  end
  return chain, name
end
for _, name in ipairs(redis.call('ZRANGEBYSCORE', index, '-inf', now)) do drop(name) end
"""
_SAVE = f"""
local name, parent, items, response, idle, max_bytes = unpack(ARGV)
local size = {RECORD_BYTES} + #items + #response
local room = max_bytes - size
for _, ancestor in ipairs((use(parent, idle))) do room = room - get('size', ancestor) end
if room < 0 then return 0 end
drop(name)
free((redis.call('HGET', records, 'bytes') or 0) + size - max_bytes)
redis.call('HSET', records, 'size:' .. name, size, 'parent:' .. name, parent,
  'items:' .. name, items, 'response:' .. name, response)
redis.call('HINCRBY', records, 'bytes', size)
use(name, idle)
return 1
"""
_HISTORY = """
local chain, missing = use(ARGV[1], ARGV[2])
local items = {}
if missing == '' then
  for place, name in ipairs(chain) do items[place] = get('items', name) end
end
return {missing, items}
"""
_RESPONSE = "use(ARGV[1], ARGV[2]) return get('response', ARGV[1])"
_DELETE = "return drop(ARGV[1])"
_FREE = "return free(tonumber(ARGV[1]))"


class RedisResponseTable:
    """A `TableCall` whose calls are Lua scripts in Redis."""

    def __init__(self, link: RedisLink) -> None:
        self._link = link

    async def __call__(self, method: str, *arguments: Any) -> Any:
        match method:
            case "save":
                return await self._save(*arguments)
            case "history":
                missing, items = await self._run(_HISTORY, *arguments)
                return missing.decode(), tuple(items)
        return await self._run({"response": _RESPONSE, "delete": _DELETE}[method], *arguments)

    async def make_room(self, size: int) -> bool:
        """Drops the oldest responses from a full Redis. Returns whether there were any."""
        return bool(await self._run(_FREE, max(size, _LEAST_FREED_BYTES)))

    async def _save(self, *arguments: Any) -> bool:
        while True:
            try:
                return bool(await self._run(_SAVE, *arguments, flags=UNLESS_FULL))
            except OutOfMemoryError:
                if not await self.make_room(0):
                    return False

    async def _run(self, script: str, *arguments: Any, flags: str = EVEN_IF_FULL) -> Any:
        return await self._link.run(flags, _PRELUDE + script, _KEYS, arguments)
