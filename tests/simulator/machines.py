"""Real routers and real engines, with simulated threads and a simulated network between them."""

import asyncio
import contextlib
import math
from collections import deque
from concurrent.futures import Future
from types import SimpleNamespace
from unittest import mock

from instep_core.errors import DeviceFaultError
from instep_core.messages import Isolate, Job, LinkClosedError, WorkerInfo
from instep_core.tokenization.tokenizer import load_tokenizer
from instep_router import router as router_module
from instep_router.config import RouterConfig
from instep_router.dispatch.link import WorkerLostError
from instep_router.observability import metrics
from instep_router.outputs import planner
from instep_router.prompts.chat.chat import ChatTemplate
from instep_router.router import Router
from instep_workers.engine.admission import Limits
from instep_workers.engine.engine import Engine
from instep_workers.service.command_queue import CommandQueue
from instep_workers.service.router_links import RouterLinks
from instep_workers.speculation.speculator import Speculator
from instep_workers.speculation.suffix import SuffixDrafter
from tests.simulator.model import VOCAB_SIZE, NoRepeats

STALL_SECONDS = 4.0
_MAX_EMPTY_STEPS = 100
_loaded = {}


class _ToyGrammars:
    """Stands for the process in which a router checks grammars."""

    async def compile(self, order):
        return order.structure.value

    def close(self):
        pass


class _ToyMetric:
    """A counter or a histogram as one number. Prometheus's take long to make and to collect."""

    def __init__(self, *arguments, **options):
        self._total = 0

    def labels(self, *values):
        return self

    def inc(self, amount=1):
        self._total += amount

    observe = inc

    def collect(self):
        return [SimpleNamespace(samples=[SimpleNamespace(value=self._total)])]


def toy_metrics():
    """For the routers that are made inside this context."""
    return mock.patch.multiple(metrics, Counter=_ToyMetric, Histogram=_ToyMetric)


def make_router(files, **config):
    defaults = {"model": "toy", "stall_timeout": STALL_SECONDS, "replacement_timeout": 600}
    # Loading these would take longer than most seeds do.
    if _loaded.get("files") is not files:
        tokenizer = load_tokenizer(files)
        template = ChatTemplate.load(files, tokenizer, None)
        _loaded.update(files=files, tokenizer=tokenizer, template=template)
    with (
        mock.patch.object(planner, "CompilerPool", _ToyGrammars),
        mock.patch.multiple(
            router_module,
            load_tokenizer=lambda _: _loaded["tokenizer"],
            ChatTemplate=SimpleNamespace(load=lambda *_: _loaded["template"]),
        ),
    ):
        return Router(RouterConfig(**defaults | config), files)


def opened():
    event = asyncio.Event()
    event.set()
    return event


class SimWorker:
    """What `Worker` does with threads. Clearing `thawed` or `stepping` hangs it, or its engine."""

    def __init__(
        self,
        id,
        model,
        *,
        max_context=160,
        step_tokens=64,
        max_running=8,
        drafts=0,
        lease_seconds=STALL_SECONDS,
        heartbeat_seconds=STALL_SECONDS / 4,
        step_seconds=lambda tokens: 0.02 + 0.001 * tokens,
    ):
        self.id = id
        self.model = model
        self.died = asyncio.Event()
        self.poisoned = False
        self.thawed, self.stepping = opened(), opened()
        self._loop = asyncio.get_running_loop()
        self._step_seconds, self._heartbeat_seconds = step_seconds, heartbeat_seconds
        clock = self._loop.time
        limits = Limits(
            vocab_size=VOCAB_SIZE,
            max_context=max_context,
            step_tokens=step_tokens,
            max_running=max_running,
        )
        speculator = None
        if drafts:
            speculator = Speculator(
                SuffixDrafter(), fixed_depth=drafts, drafts_per_step=8, clock=clock
            )
        self.engine = Engine(model, model.storage, limits, speculator, clock)
        self.intake = CommandQueue(self.engine, self._compile, clock)
        self.board = RouterLinks(self.engine.load(), lease_seconds, clock)
        self.info = WorkerInfo(
            pid=0,
            engine_id=str(model.weights),
            vocab_size=VOCAB_SIZE,
            max_context=max_context,
            cache_tokens=model.storage.pages.size * 16 // max(len(model.storage.windows), 1),
            threads=1,
            kernels="toy",
        )
        self.has_commands = asyncio.Event()
        self._woken = False
        self._readers = []
        self._task = asyncio.create_task(self._serve())

    @property
    def dead(self):
        return self.died.is_set()

    def kill(self):
        self.died.set()
        self._task.cancel()
        self.thawed.set()
        self.wake_readers()

    def wake(self):
        """Makes it step and report, even with nothing to compute."""
        self._woken = True
        self.has_commands.set()

    def wake_readers(self):
        readers, self._readers = self._readers, []
        for reader in readers:
            resolve(reader)

    async def receive(self, link):
        deadline = self._loop.time() + self._heartbeat_seconds
        while True:
            await self.thawed.wait()
            if self.dead:
                raise WorkerLostError(f"{self.id} died.")
            due = min(deadline, self.board.due(link))
            if due <= self._loop.time() + 1e-9:
                report = self.board.take_report(link)
                if self.board.has_commands:
                    self.has_commands.set()
                return report
            self._readers.append(woken := self._loop.create_future())
            timer = self._loop.call_at(due, resolve, woken)
            await woken
            timer.cancel()

    def _compile(self, sampling):
        def finish():
            if not future.cancelled():
                future.set_result(NoRepeats(int(sampling.grammar)))
                self.has_commands.set()

        future = Future()
        self._loop.call_later(0.03, finish)
        return future

    async def _sleep(self):
        self.has_commands.clear()
        deadline = self.engine.transfer.deadline if self.engine.transfer else math.inf
        timer = self._loop.call_at(deadline, self.wake) if deadline < math.inf else None
        await self.has_commands.wait()
        if timer:
            timer.cancel()

    async def _serve(self):
        computed = empty_steps = 0
        while True:
            while not (self._woken or self.board.has_commands or self.intake.busy):
                empty_steps = 0
                await self._sleep()
            await self.thawed.wait()
            self._woken = False
            self.intake.apply(self.board.take_commands())
            if self.intake.has_replies and self.board.publish(self.intake.take_output()):
                self.wake_readers()
            try:
                self.intake.step()
            except DeviceFaultError:
                self.poisoned = True
                self.kill()
                return
            except Exception as error:
                self._loop.errors.append(error)
                raise
            news = self.intake.take_output()
            tokens = news.load.computed_tokens_total - computed
            computed += tokens
            empty_steps = 0 if tokens else empty_steps + 1
            if empty_steps == _MAX_EMPTY_STEPS:
                self._loop.errors.append(f"{self.id} spins, and computes nothing.")
            await asyncio.sleep(self._step_seconds(tokens) if tokens else 0.001)
            await self.stepping.wait()
            await self.thawed.wait()
            if self.board.publish(news):
                self.wake_readers()


def resolve(future, result=None):
    if not future.done():
        future.set_result(result)


class SimLink:
    """While `reachable` is clear nothing passes, and what was sent arrives late."""

    def __init__(self, worker, reachable=None, latency=lambda: 0.001):
        self.worker = worker
        self.alone = set()
        """The jobs that were sent to run alone."""
        self.lost_to_poison = False
        self._reachable = reachable or opened()
        self._latency = latency
        self._number = worker.board.connect()
        self._reserved = set()
        self._unsent = deque()
        self._sender = None

    def send(self, commands):
        for command in commands:
            if isinstance(command, Isolate):
                self._reserved.add(command.id)
            elif isinstance(command, Job) and command.id in self._reserved:
                self.alone.add(command.id)
        self._queue(commands)

    def disconnect(self):
        self.lost_to_poison = self.worker.poisoned
        self._queue(None)

    async def receive(self):
        await self._reachable.wait()
        try:
            report = await self.worker.receive(self._number)
        except LinkClosedError as error:
            raise WorkerLostError(str(error), crashed=False) from error
        finally:
            if not asyncio.current_task().cancelling():
                await self._travel()
        return report

    async def _travel(self):
        await asyncio.sleep(self._latency())
        await self._reachable.wait()

    def _queue(self, commands):
        self._unsent.append(commands)
        self._sender = self._sender or asyncio.create_task(self._deliver())

    async def _deliver(self):
        while self._unsent:
            batches, self._unsent = self._unsent, deque()
            await self._travel()
            await self.worker.thawed.wait()
            for commands in batches:
                if commands is None:
                    self.worker.board.disconnect(self._number)
                    continue
                with contextlib.suppress(LinkClosedError):
                    self.worker.board.post(self._number, commands)
            self.worker.has_commands.set()
        self._sender = None


def total(routers, name, **labels):
    """A metric's sum over routers, and over the labels that are not given."""
    return math.fsum(
        sample.value
        for router in routers
        for family in router.metrics.registry.collect()
        for sample in family.samples
        if sample.name == f"instep_{name}" and labels.items() <= sample.labels.items()
    )
