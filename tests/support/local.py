"""A real router with real workers, all in this process and without Ray."""

import contextlib

from instep._local.link import LocalLink
from instep_core.config import EngineConfig
from instep_workers.worker import Worker
from tests.support.fake_worker import serve


class WorkerPeers(dict):
    """Workers in this process, by their addresses, as one another's `Peers`."""

    def offer_blocks(self, address, query, timeout):
        return self[address].offer_blocks(query)

    def read_blocks(self, address, keys, timeout):
        return self[address].read_blocks(keys)


@contextlib.contextmanager
def serve_local(model, *, workers=1, engine=None, **router):
    """Yields a `Served`. `engine` overrides fields of EngineConfig, and the rest RouterConfig's."""
    defaults = {"model": str(model), "threads": 1, "cache_tokens": 8192}
    config = EngineConfig(**defaults | (engine or {}))
    with contextlib.ExitStack() as stack:
        links = [
            stack.enter_context(contextlib.closing(LocalLink(Worker(config))))
            for _ in range(workers)
        ]
        yield stack.enter_context(serve(*links, model=str(model), **router))
