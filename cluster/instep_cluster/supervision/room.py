"""Decides whether more CPU workers fit in this machine's memory, and with how large a cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from instep_cluster.config import NoRoomError
from instep_core.config import EngineConfig
from instep_core.messages import Load, WorkerInfo

# As for the first workers, the rest is left to activations, the routers and the machine.
_CACHE_SHARE = 0.5
_MIB = 2**20


@dataclass(frozen=True, slots=True)
class LocalWorker:
    """A worker that runs on this machine, or is about to."""

    cache_tokens: int | None
    """None for as many as the first worker has."""
    load: Load | None


def cache_for_new_workers(
    count: int,
    first: WorkerInfo,
    existing: Sequence[LocalWorker],
    config: EngineConfig,
    free_bytes: int,
) -> int | None:
    """The tokens in each new cache, or None for as many as `first` has. Raises NoRoomError.

    A cache takes its memory only as it fills, so some of what is free now is spoken for.
    """
    token_bytes = first.cache_bytes / first.cache_tokens
    host_tier = config.kv_host_memory or 0
    most_bytes = partial(_most_bytes, first, config)
    room = _room(first, existing, config, free_bytes)
    # A cache that held less than one context would shorten the whole server's.
    fewest = (
        first.cache_tokens if config.cache_tokens else min(first.max_context, first.cache_tokens)
    )
    if (needed := count * most_bytes(fewest)) > room:
        fitting = len(existing) + int(room // most_bytes(fewest))
        raise NoRoomError(
            f"Scaling to {len(existing) + count} workers needs {needed / _MIB:.0f} MiB more "
            f"memory, and {room / _MIB:.0f} MiB are free once the present caches are full. Ask for "
            f"at most {fitting}, or start the server with --max-workers or a lower --cache-tokens.",
            "workers",
        )
    if not token_bytes:
        return None
    spare = (room / count - host_tier) / config.ranks - first.fixed_bytes
    tokens = max(int(spare * _CACHE_SHARE / token_bytes), fewest)
    return tokens if tokens < first.cache_tokens else None


def successor_fits(
    old: WorkerInfo,
    first: WorkerInfo,
    others: Sequence[LocalWorker],
    config: EngineConfig,
    free_bytes: int,
) -> bool:
    """Whether a worker like `old` fits beside it. `old` is about to drain, and grows no more."""
    return _most_bytes(old, config, None) <= _room(first, others, config, free_bytes)


def still_to_take(worker: LocalWorker, like: WorkerInfo, config: EngineConfig) -> float:
    resident = config.ranks * worker.load.memory_bytes if worker.load else 0
    return max(_most_bytes(like, config, worker.cache_tokens) - resident, 0)


def _most_bytes(info: WorkerInfo, config: EngineConfig, cache_tokens: int | None) -> float:
    cache_bytes = (cache_tokens or info.cache_tokens) * info.cache_bytes / info.cache_tokens
    return config.ranks * (info.fixed_bytes + cache_bytes) + (config.kv_host_memory or 0)


def _room(
    first: WorkerInfo, existing: Sequence[LocalWorker], config: EngineConfig, free_bytes: int
) -> float:
    """What is free once the caches of `existing` are full."""
    return max(free_bytes - sum(still_to_take(each, first, config) for each in existing), 0)
