"""A worker: one model replica, which routers send commands to and fetch reports from."""

import logging
import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING

from instep_core.checkpoint.model_files import resolve_model
from instep_core.config import EngineConfig
from instep_core.errors import EngineError
from instep_core.kv_messages import BlockOffer, BlockQuery
from instep_core.messages import Command, Load, Report
from instep_core.peers import BlockData, Peers
from instep_core.runtime.deep_thread import deep_thread
from instep_core.runtime.timers import AwakeClock
from instep_core.sampling import Sampling
from instep_core.tokenization.tokenizer import load_tokenizer
from instep_workers.engine.engine import Engine
from instep_workers.engine.grammar import GrammarCompiler
from instep_workers.engine.masks import TokenRules
from instep_workers.engine.sequence import Constraint
from instep_workers.hardware.devices import resolve_device
from instep_workers.hardware.gpu_monitor import GpuReadings
from instep_workers.hardware.host import resident_memory, usable_cores
from instep_workers.kv_transfer.exchange import Exchange
from instep_workers.pooling.engine import PoolingEngine
from instep_workers.service.command_queue import CommandQueue
from instep_workers.service.report_buffer import BRIEF_JOIN_SECONDS, JOIN_SECONDS
from instep_workers.service.router_links import RouterLinks
from instep_workers.startup.build import start_engine
from instep_workers.startup.pooling import is_pooling_model, start_pooling_engine

if TYPE_CHECKING:
    from instep_workers.parallel.rendezvous import Rendezvous

_log = logging.getLogger(__name__)

_QUICK_GRAMMAR_SECONDS = 0.002
_MEMORY_SECONDS = 1.0
# An idle worker looks this often for what others have saved to a shared disk, or removed.
_TIER_SECONDS = 1.0


class Worker:
    """An engine on a thread of its own, with a link for each router.

    Every method is safe from any thread. Once the engine has stopped, reads raise EngineError.

    A link that fetches no report for `lease_seconds` is closed and its jobs are cancelled. Using it
    then raises LinkClosedError. `remote` says that its routers are other processes.
    """

    def __init__(
        self,
        config: EngineConfig,
        rendezvous: "Rendezvous | None" = None,
        lease_seconds: float = 30.0,
        peers: Peers | None = None,
        *,
        remote: bool = False,
    ) -> None:
        lock = threading.RLock()
        self._has_commands = threading.Condition(lock)
        self._has_output = threading.Condition(lock)
        self._closed = False
        self._failure: EngineError | None = None
        self._memory = time.monotonic(), 0
        self._engine: Engine | PoolingEngine
        self._gpus = GpuReadings()
        self._told_of_xid: set[int] = set()
        """The links that have had a report since the engine stopped."""
        try:
            if is_pooling_model(config):
                if rendezvous:
                    rendezvous.close()
                self._engine, self.info = start_pooling_engine(config, gpus=self._gpus)
            else:
                self._engine, self.info = start_engine(
                    config, rendezvous=rendezvous, on_lost=self._fail, peers=peers, gpus=self._gpus
                )
        except BaseException:
            self._gpus.close()
            raise
        transfer = self._engine.transfer
        self._exchange = transfer if isinstance(transfer, Exchange) else None
        if self._exchange:
            self._exchange.wake = self._wake
        if isinstance(self._engine, Engine) and self._engine.adapters:
            self._engine.adapters.wake = self._wake
        self._tokenizer = load_tokenizer(resolve_model(*config.tokenizer_source, weights=False))
        self._grammars = GrammarCompiler(self._tokenizer, self.info.vocab_size)
        self._new_grammars: list[Future[Constraint]] = []
        self._grammar_thread = deep_thread("instep-grammar")
        self._queue = CommandQueue(self._engine, self._constrain)
        # Routers poll at least four times in a lease, and each poll reads the clock.
        self._clock = AwakeClock(lease_seconds / 4)
        costly = remote and _takes_every_core(config, self.info.threads)
        join_seconds = JOIN_SECONDS if costly else BRIEF_JOIN_SECONDS
        self._links = RouterLinks(
            self._engine.load(), lease_seconds, self._clock, self._engine.ops_run, join_seconds
        )
        self._thread = threading.Thread(target=self._serve, name="instep-engine", daemon=True)
        self._thread.start()

    def connect(self) -> int:
        """Opens a link for one router. No number is used twice."""
        with self._has_output:
            return self._links.connect()

    def disconnect(self, link: int) -> None:
        """Cancels the link's jobs."""
        with self._has_output:
            self._links.disconnect(link)
            self._has_commands.notify()
            self._has_output.notify_all()

    def send(self, link: int, commands: Sequence[Command]) -> None:
        """Commands take effect, in order, before the next step."""
        with self._has_commands:
            self._has_commands.notify()
            self._links.post(link, commands)

    def receive(self, link: int, timeout: float) -> Report:
        """Waits until a report is due, for at most `timeout`. Each link may have one reader."""
        deadline = time.monotonic() + timeout
        with self._has_output:
            while not self._failure:
                left = min(deadline - time.monotonic(), self._links.due(link) - self._clock())
                if left <= 0:
                    report = self._take_report(link)
                    if self._links.has_commands:  # Another link may just have been closed.
                        self._has_commands.notify()
                    return report
                self._has_output.wait(left)
            # The error that stopped the engine should still reach the metrics.
            if link not in self._told_of_xid and any(gpu.last_xid for gpu in self._gpus.current()):
                self._told_of_xid.add(link)
                return self._take_report(link)
            raise self._failure

    def load(self) -> Load:
        with self._has_output:
            if self._failure:
                raise self._failure
            return self._links.load(self._memory_bytes(), self._gpus.current())

    def offer_blocks(self, query: BlockQuery) -> BlockOffer:
        """Tells a peer which of a sequence's KV blocks are here. It waits for the running step."""
        if self._failure:
            raise self._failure
        return self._exchange.offer_blocks(query) if self._exchange else BlockOffer()

    def read_blocks(self, keys: Sequence[bytes]) -> list[BlockData | None]:
        """Blocks that `offer_blocks` has offered, or None for each that is gone."""
        if self._failure:
            raise self._failure
        return self._exchange.read_blocks(keys) if self._exchange else [None] * len(keys)

    def close(self) -> None:
        """Stops after the step that is running, and saves the cache to its tiers."""
        with self._has_commands:
            self._closed = True
            self._has_commands.notify()
        self._gpus.close()
        self._thread.join()
        self._grammar_thread.shutdown(wait=False, cancel_futures=True)
        self._engine.close()

    def _serve(self) -> None:
        try:
            self._publish()  # What the disk holds from before.
            while (commands := self._next_commands()) is not None:
                if commands:
                    self._queue.apply(commands)
                    self._await_quick_grammars()
                    if self._queue.has_replies:
                        self._publish()
                self._queue.step()
                self._publish()
        except BaseException as error:  # A panic in a Rust library is no Exception.
            _log.exception("The engine stopped")
            self._fail(error)
        with self._has_output:
            self._failure = self._failure or EngineError("The worker was closed.")
            self._has_output.notify_all()

    def _fail(self, error: BaseException) -> None:
        failure = EngineError(f"The engine stopped: {type(error).__name__}: {error}")
        with self._has_output:
            self._failure = self._failure or failure
            self._has_output.notify_all()

    def _constrain(self, sampling: Sampling) -> Future[Constraint]:
        compiling: Future[Constraint] = Future()
        if sampling.grammar is None:  # It need not wait behind other jobs' grammars.
            compiling.set_result(self._constraint(sampling))
        else:
            compiling = self._grammar_thread.submit(self._constraint, sampling)
            compiling.add_done_callback(self._wake)
            self._new_grammars.append(compiling)
        return compiling

    def _await_quick_grammars(self) -> None:
        """A cached grammar is ready in microseconds, and its job should not miss a whole step."""
        wait(self._new_grammars, _QUICK_GRAMMAR_SECONDS)
        self._new_grammars.clear()

    def _constraint(self, sampling: Sampling) -> Constraint:
        grammar = None if sampling.grammar is None else self._grammars.constraint(sampling.grammar)
        if grammar and not sampling.has_token_rules:
            return grammar
        return TokenRules(sampling, grammar, self._tokenizer, self.info.vocab_size)

    def _wake(self, _: object = None) -> None:
        with self._has_commands:
            self._has_commands.notify()

    def _next_commands(self) -> list[Command] | None:
        with self._has_commands:
            self._has_commands.wait_for(
                lambda: self._links.has_commands or self._queue.busy or self._closed,
                self._longest_sleep(),
            )
            return None if self._closed else self._links.take_commands()

    def _longest_sleep(self) -> float | None:
        if self._exchange is None:
            return None
        seconds = self._exchange.deadline - time.monotonic()
        if self._exchange.holdings.stores:
            seconds = min(seconds, _TIER_SECONDS)
        return None if seconds == math.inf else seconds

    def _publish(self) -> None:
        output = self._queue.take_output()
        with self._has_output:
            if self._links.publish(output):
                self._has_output.notify_all()

    def _take_report(self, link: int) -> Report:
        return self._links.take_report(link, self._memory_bytes(), self._gpus.current())

    def _memory_bytes(self) -> int:
        if (now := time.monotonic()) >= self._memory[0]:
            self._memory = now + _MEMORY_SECONDS, resident_memory()
        return self._memory[1]


def _takes_every_core(config: EngineConfig, threads: int) -> bool:
    """Whether this machine's kernels stop for whatever else runs, such as a report."""
    busy = threads * config.ranks * config.host_workers
    return busy >= usable_cores() and resolve_device(config.device) == "cpu"
