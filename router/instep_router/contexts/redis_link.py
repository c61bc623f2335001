"""A router's connections to Redis or Valkey, which keeps contexts and stored responses."""

import asyncio
import logging
import math
import re
import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from instep_core.errors import ConfigError, UnavailableError

logger = logging.getLogger(__name__)

OUTAGE_SECONDS = 60.0
"""Calls wait for a Redis that restarts or fails over, until it has been away this long."""

_RETRY_SECONDS = 0.25
_TIMEOUT_SECONDS = 5.0
_MAX_CONNECTIONS = 32

# At maxmemory Redis runs only scripts with this flag, which must then add next to nothing.
EVEN_IF_FULL = "#!lua flags=allow-oom"
UNLESS_FULL = "#!lua"


class RedisLink:
    """A pool of connections that runs Lua scripts, in a Redis that evicts nothing."""

    def __init__(self, url: str) -> None:
        self._checked = False
        self._outage_began = self._last_failure = -math.inf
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

    async def run(
        self, flags: str, script: str, keys: Sequence[str], arguments: Sequence[Any]
    ) -> Any:
        """Raises `UnavailableError`, or `OutOfMemoryError` under the flags `UNLESS_FULL`.

        The script may run more than once.
        """
        while True:
            try:
                if not self._checked:
                    await self._check()
                reply = await self._redis.eval(flags + script, len(keys), *keys, *arguments)
            except ConfigError as error:
                raise UnavailableError(str(error)) from None
            except (RedisError, OSError) as error:
                if isinstance(error, exceptions.OutOfMemoryError) and flags == UNLESS_FULL:
                    raise
                if isinstance(error, exceptions.ReadOnlyError):
                    # After a failover, only a new connection finds the new primary.
                    await self._redis.connection_pool.disconnect(inuse_connections=False)
                # The Redis that answers next may have another eviction policy.
                self._checked = False
                if not (_is_outage(error) and self._outage_age() < OUTAGE_SECONDS):
                    raise UnavailableError(
                        f"The context store failed: {_reason(error)}. Try again shortly, and read "
                        "the context first."
                    ) from None
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self._last_failure = -math.inf
                return reply

    def _outage_age(self) -> float:
        """Notes a failure. One that follows a success, or a long silence, begins a new outage."""
        now = time.monotonic()
        if now - self._last_failure > OUTAGE_SECONDS + 2 * _TIMEOUT_SECONDS:
            self._outage_began = now
        self._last_failure = now
        return now - self._outage_began

    async def _check(self) -> None:
        if policy := evicting_policy(await self.info()):
            raise ConfigError(
                f"The context store at {self._address} has the maxmemory-policy {policy}, which "
                "drops contexts that are in use; expected noeviction. Set that in Redis."
            )
        await self._redis.eval(f"{EVEN_IF_FULL}\nreturn 1", 0)
        self._checked = True

    async def info(self) -> dict[str, Any]:
        """Empty if INFO is forbidden. Hosted services forbid CONFIG far more often."""
        try:
            info: dict[str, Any] = await self._redis.info()
        except exceptions.ResponseError:
            return {}
        return info


def evicting_policy(info: dict[str, Any]) -> str | None:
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


def _reason(error: Exception) -> str:
    """One line, without the place in our script that Redis adds."""
    text = re.sub(r" script: [0-9a-f]{40}.*", "", " ".join(str(error).split()))
    return text.rstrip(".") or type(error).__name__
