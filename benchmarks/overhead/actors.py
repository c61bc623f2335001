"""The cluster's own actors, with a real engine around a model that only waits."""

import asyncio
import logging
import os
import time
from unittest import mock

from instep_cluster.actors.router_actor import RouterActor
from instep_cluster.actors.worker_actor import WorkerActor
from instep_core.config import EngineConfig
from instep_core.messages import WorkerInfo
from instep_kernels.sampling import SampledToken, SampleRequest
from instep_workers.engine.admission import Limits
from instep_workers.engine.engine import Engine
from instep_workers.engine.model_runner import Runner
from instep_workers.engine.plan import StepPlan
from instep_workers.kv_cache.pool import Pool
from instep_workers.kv_cache.storage import Storage
from instep_workers.worker import Worker

_PAGES = 65536
# Ordinary words, in any large vocabulary.
_TOKENS = range(1000, 3000)
_LOGPROB = -1 / 7
_RANKED = [(token, _LOGPROB - token / 1000) for token in _TOKENS[:20]]


class _FreeModel(Runner):
    def __init__(self) -> None:
        self.step_seconds = 0.0
        self.longest_gap = 0.0
        self._last_end = 0.0

    def run(self, plan: StepPlan, requests: list[SampleRequest]) -> list[SampledToken]:
        """Ends a whole step after the last one did. So a step after a pause ends at once."""
        end = max(self._last_end + self.step_seconds, now := time.monotonic())
        self.longest_gap = max(self.longest_gap, now - self._last_end)
        if end > now:
            time.sleep(end - now)
        self._last_end = end
        return [
            SampledToken(
                _TOKENS[sample.noise_key % len(_TOKENS)],
                _LOGPROB,
                _RANKED[: sample.alternatives or 0],
            )
            for sample in requests
        ]


class FreeWorker(WorkerActor):
    def build_worker(self, config: EngineConfig) -> Worker:
        self._model = _FreeModel()
        storage = Storage(windows=(None,), pages=Pool(_PAGES), copy_page=lambda source, copy: None)
        limits = Limits(
            vocab_size=2**18,
            max_context=config.max_context or 8192,
            step_tokens=4096,
            max_running=config.max_running,
        )
        info = WorkerInfo(
            pid=os.getpid(),
            engine_id="free",
            vocab_size=limits.vocab_size,
            max_context=limits.max_context,
            cache_tokens=_PAGES * 16,
            threads=1,
            kernels="none",
        )
        started = Engine(self._model, storage, limits), info
        with mock.patch("instep_workers.worker.start_engine", return_value=started):
            return super().build_worker(config)

    def log_no_requests(self) -> None:
        logging.disable(logging.INFO)

    def longest_gap(self) -> float:
        """Between two steps, since the last call."""
        longest, self._model.longest_gap = self._model.longest_gap, 0.0
        return longest

    def pace(self, step_seconds: float) -> None:
        self._model.step_seconds = step_seconds


class MeteredRouter(RouterActor):
    _longest_turn: float | None = None

    async def log_no_requests(self) -> None:
        logging.disable(logging.INFO)

    async def pid(self) -> int:
        return os.getpid()

    async def longest_turn(self) -> float:
        """The most processor time that the loop took between two timers, since the last call.

        Unlike a pause, it does not grow when the machine is busy with other things.
        """
        if self._longest_turn is None:
            self._time_turn(time.thread_time())
        longest, self._longest_turn = self._longest_turn or 0.0, 0.0
        return longest

    def _time_turn(self, before: float) -> None:
        now = time.thread_time()
        self._longest_turn = max(self._longest_turn or 0.0, now - before)
        asyncio.get_running_loop().call_later(0.005, self._time_turn, now)

    async def meter(self) -> tuple[float, float, float]:
        """The time, the processor time of all of its threads, and the tokens so far."""
        registry = self._server.router.metrics.registry
        tokens = registry.get_sample_value("instep_generated_tokens_total") or 0.0
        return time.monotonic(), time.process_time(), tokens
