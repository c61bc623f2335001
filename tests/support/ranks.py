"""Engines of several ranks. Importing torch takes seconds, so one process serves them all."""

import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from instep_core.config import EngineConfig
from instep_core.errors import InstepError
from instep_kernels.cpu.backend import CpuBackend
from instep_workers.parallel.rendezvous import Rendezvous
from instep_workers.startup.build import follow, start_engine
from tests.support.engines import Driver

TENSOR, PIPELINE = {"tensor_parallel": 2}, {"pipeline_parallel": 2}
LAYOUTS = {"tensor": TENSOR, "pipeline": PIPELINE, "both": TENSOR | PIPELINE}

# In the other process, where each rank is a thread.
_threads = []
_errors = []


def _start_rank(config, rank, address, host, backend):
    def serve():
        try:
            follow(config, rank, address, host, backend())
        except InstepError as error:
            _errors.append(error)

    _threads.append(threading.Thread(target=serve, daemon=True))
    _threads[-1].start()


def _join_ranks():
    while _threads:
        (thread := _threads.pop()).join(60)
        assert not thread.is_alive(), "a rank outlived its worker"
    return [_errors.pop() for _ in range(len(_errors))]


class Groups:
    def __init__(self):
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._engines = []
        self.info = None
        """Of the latest engine."""

    def follow(self, config, rank, address, host="127.0.0.1", backend=CpuBackend):
        self._process.submit(_start_rank, config, rank, address, host, backend).result()

    def engine(
        self, model, *, isa=None, draft=None, host="127.0.0.1", backend=None, peers=None, **settings
    ):
        """Like `fresh_engine`, which drafts only if asked. `backend` makes one for each rank."""
        settings = {"threads": 1, "cache_tokens": 4096, "draft": str(draft or "none"), **settings}
        config, rendezvous = EngineConfig(model=str(model), **settings), Rendezvous(host)
        backend = backend or partial(CpuBackend, config.threads, isa)
        for rank in range(1, config.ranks):
            self.follow(config, rank, rendezvous.address, host, backend)
        engine, self.info = start_engine(config, backend(), rendezvous=rendezvous, peers=peers)
        self._engines.append(engine)
        return Driver(engine)

    def close_engines(self):
        """Returns the errors that the other ranks ended with."""
        while self._engines:
            self._engines.pop().close()
        return self._process.submit(_join_ranks).result()

    def close(self):
        self._process.shutdown()
