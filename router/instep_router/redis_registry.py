"""A registry in Redis or Valkey, with the calls and the rules of `RegistryTable`."""

from collections.abc import Sequence
from typing import Any

import orjson
from redis.exceptions import OutOfMemoryError

from instep_router.adapters.names import registry_name
from instep_router.config import RouterConfig
from instep_router.contexts.redis_link import EVEN_IF_FULL, UNLESS_FULL, RedisLink
from instep_router.registry.table import CALLS_VERSION, UPLOAD_SECONDS

# One hash holds the document, the chunks, and each blob's size and count of chunks. Two sorted sets
# order the uploads and the leases by their time of expiry. All three keys expire together.
_PRELUDE = """
local records, uploads, leases = KEYS[1], KEYS[2], KEYS[3]
local time = redis.call('TIME')
local now = time[1] + time[2] / 1000000
local function get(field) return redis.call('HGET', records, field) end
local function drop(blob)
  redis.call('ZREM', uploads, blob)
  local size = get('size:' .. blob)
  if not size then return end
  for number = 0, get('last:' .. blob) do
    redis.call('HDEL', records, 'chunk:' .. blob .. ':' .. number)
  end
  redis.call('HDEL', records, 'size:' .. blob, 'last:' .. blob)
  redis.call('HINCRBY', records, 'bytes', '-' .. size)
end
local function keep(seconds)
  local milliseconds = math.max(math.ceil(seconds * 1000), redis.call('PTTL', records))
  for _, key in ipairs(KEYS) do redis.call('PEXPIRE', key, milliseconds) end
end
for _, blob in ipairs(redis.call('ZRANGEBYSCORE', uploads, '-inf', now)) do drop(blob) end
"""
_READ = """
local known, holder, lease, seconds = unpack(ARGV)
redis.call('ZREMRANGEBYSCORE', leases, '-inf', now)
if holder ~= '' then redis.call('ZADD', leases, now + lease, holder) end
keep(seconds)
local version = get('version') or ''
return {version, version ~= known and (get('document') or ''), redis.call('ZRANGE', leases, 0, -1)}
"""
_WRITE = """
local known, version, document, added, removed, seconds = unpack(ARGV)
local stored = get('version') or ''
if stored == version then return 'written' end
if stored ~= known then return 'changed' end
added = cjson.decode(added)
for _, blob in ipairs(added) do
  if tonumber(get('size:' .. blob[1]) or -1) ~= blob[2] then return 'incomplete' end
end
redis.call('HSET', records, 'version', version, 'document', document)
for _, blob in ipairs(added) do redis.call('ZREM', uploads, blob[1]) end
for _, blob in ipairs(cjson.decode(removed)) do drop(blob) end
keep(seconds)
return 'written'
"""
_PUT = f"""
local blob, number, chunk, max_bytes = unpack(ARGV)
local field = 'chunk:' .. blob .. ':' .. number
local new = redis.call('HEXISTS', records, field) == 0
if new and (get('bytes') or 0) + #chunk > tonumber(max_bytes) then return 0 end
if redis.call('ZSCORE', uploads, blob) or not get('size:' .. blob) then
  redis.call('ZADD', uploads, now + {UPLOAD_SECONDS}, blob)
end
if new then
  local last = math.max(number, get('last:' .. blob) or 0)
  redis.call('HSET', records, field, chunk, 'last:' .. blob, last)
  redis.call('HINCRBY', records, 'size:' .. blob, #chunk)
  redis.call('HINCRBY', records, 'bytes', #chunk)
end
keep({UPLOAD_SECONDS})
return 1
"""
_GET = "return get('chunk:' .. ARGV[1] .. ':' .. ARGV[2])"
_ABANDON = "if redis.call('ZSCORE', uploads, ARGV[1]) then drop(ARGV[1]) end"


class RedisRegistryTable:
    """A `TableCall` whose calls are Lua scripts in Redis. Each model has its own."""

    def __init__(self, link: RedisLink, config: RouterConfig) -> None:
        self._link = link
        self._keys = [
            f"instep:registry:{CALLS_VERSION}:{registry_name(config)}:{part}"
            for part in ("records", "uploads", "leases")
        ]

    async def __call__(self, method: str, *arguments: Any) -> Any:
        match method:
            case "read":
                version, document, holders = await self._run(_READ, arguments)
                return version.decode(), document, tuple(holder.decode() for holder in holders)
            case "write":
                known, version, document, added, removed, keep = arguments
                lists = map(orjson.dumps, (added, removed))
                return (await self._run(_WRITE, (known, version, document, *lists, keep))).decode()
            case "put":
                try:
                    return bool(await self._run(_PUT, arguments, UNLESS_FULL))
                except OutOfMemoryError:
                    return False
        return await self._run({"get": _GET, "abandon": _ABANDON}[method], arguments)

    async def _run(self, script: str, arguments: Sequence[Any], flags: str = EVEN_IF_FULL) -> Any:
        return await self._link.run(flags, _PRELUDE + script, self._keys, arguments)
