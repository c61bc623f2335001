"""The real copier with simulated threads, and copies that come late, damaged or never."""

import asyncio
import contextlib
from collections import deque
from functools import partial

from instep_workers.kv_transfer.copier import ThreadedCopier
from instep_workers.kv_transfer.tasks import LoadTask, SaveTask

_USUAL_SECONDS = (0.001, 0.001, 0.005, 0.02, 0.15)
# Past the shortest wait for a load, and past the longest.
_LATE_SECONDS = (0.8, 0.8, 2.5, 2.5, 2.5, 16)


class Mishaps:
    """Draws what befalls each copy. `rate` is the chance of each kind of mishap."""

    def __init__(self, chance, happened, rate):
        self._chance, self._happened, self._rate = chance, happened, rate

    def strikes(self, mishap, weight=1):
        if struck := self._chance.random() < self._rate * weight:
            self._happened[mishap] += 1
        return struck

    def seconds(self):
        late = self.strikes("late copy", 0.25)
        return self._chance.choice(_LATE_SECONDS if late else _USUAL_SECONDS)

    def spoil(self, data, others=()):
        """A block as it arrives. `others` are those that it may be mistaken for."""
        if data is None or self.strikes("lost copy"):
            return None
        if not self.strikes("damaged copy"):
            return data
        kind, at = self._chance.randrange(4), self._chance.randrange(len(data))
        if kind == 0:
            return data[:at]
        if kind == 1 and (others := [o for o in others if o is not None and o is not data]):
            return self._chance.choice(others)
        data = data.copy()
        data[at] ^= 1 << self._chance.randrange(8)
        return data


class _Unreliable:
    """A store whose blocks may be spoiled as they are read."""

    def __init__(self, store, blocks, mishaps):
        self.tier, self.save = store.tier, store.save
        self.discard, self.clear = store.discard, store.clear
        self.load = lambda key: mishaps.spoil(store.load(key), blocks.values())


class _Blocked(BaseException):
    """Leaves work that has called a peer. The work starts over once `reply` is there."""

    def __init__(self, reply):
        self.reply = reply


class _Lane:
    """Runs each piece of work at one instant, after a delay. A `serial` lane keeps their order."""

    def __init__(self, copier, *, serial=False, delayed=True):
        self._copier, self._serial, self._delayed = copier, serial, delayed
        self._queue = deque()

    def add(self, task, work):
        self._queue.append((task, work))
        if len(self._queue) == 1 or not self._serial:
            self._begin(self._queue[-1])

    def remove(self, task):
        """Work is taken to have begun, and to be past stopping, unless it waits behind other."""
        if self._serial and self._queue:
            first = self._queue.popleft()
            self._queue = deque([first, *(each for each in self._queue if each[0] is not task)])

    def _begin(self, piece):
        seconds = self._copier.mishaps.seconds() if self._delayed else 0
        self._copier.loop.call_later(seconds, self._run, piece)

    def _run(self, piece, reply=None):
        copier = self._copier
        if copier.worker.dead:
            return
        if not copier.worker.thawed.is_set():
            copier.loop.call_later(0.5, self._run, piece, reply)
            return
        try:
            copier.perform(*piece, reply)
        except _Blocked as blocked:
            blocked.reply.add_done_callback(partial(self._run, piece))
            return
        self._queue.remove(piece)
        if self._serial and self._queue:
            self._begin(self._queue[0])


class SimCopier(ThreadedCopier):
    """One worker's copies. It is its own `Peers`, which reach the cluster's other workers."""

    def __init__(self, worker, stores, cluster):
        """`stores` has each store with the dict of its blocks."""
        self.worker, self.mishaps, self._cluster = worker, cluster.mishaps, cluster
        self.loop = asyncio.get_running_loop()
        unreliable = [_Unreliable(store, blocks, self.mishaps) for store, blocks in stores.items()]
        super().__init__(worker.memory, unreliable, self, worker.wake)
        self._loads = {source: _Lane(self, delayed=source != "peer") for source in self._loads}
        self._saves = {tier: _Lane(self, serial=True) for tier in self._saves}
        self._asks = _Lane(self, delayed=False)
        self._began, self._loading_for = {}, {}
        self._resets_before = {}
        self._reply = self._saving = None

    @property
    def tasks(self):
        return list(self._runs)

    def start(self, task):
        self._began[task] = self.loop.time()
        if isinstance(task, LoadTask):
            sequence = self.worker.transfer.loader._tasks[task].sequence
            self._loading_for[task] = self.worker.arrivals[sequence.job.id]
            self._cluster.happened["load after a preemption"] += sequence.admitted_at is not None
        self._resets_before[task] = self.worker.resets
        super().start(task)
        self._cluster.copy_began(self.worker, task)

    def perform(self, task, work, reply):
        self.worker.memory.loading_for, self._reply = self._loading_for.get(task), reply
        self._saving = task if isinstance(task, SaveTask) else None
        try:
            work()
        finally:
            self._saving = None

    def read(self, blocks):
        """A block saved from another tier stands for a page of this worker's own job."""
        for (key, origin), data in zip(blocks, super().read(blocks), strict=True):
            if self._saving and isinstance(origin, str) and data is not None:
                resets = self._resets_before[self._saving]
                yield self._cluster.ledger.reassign(data, key, self.worker.id, resets)
            else:
                yield data

    def offer_blocks(self, address, query, timeout):
        return self._call(address, lambda peer: peer.offer_blocks(query))

    def read_blocks(self, address, keys, timeout):
        blocks = self._call(address, lambda peer: peer.read_blocks(keys))
        return [self.mishaps.spoil(data, blocks) for data in blocks]

    def _call(self, address, method):
        if self._reply is None:
            raise _Blocked(asyncio.create_task(self._exchange(address, method)))
        if self._reply.cancelled() or self._reply.result() is None:
            raise ConnectionError(f"{address} did not answer.")
        return self._reply.result()

    async def _exchange(self, address, method):
        peer = self._cluster.find(address)
        await asyncio.sleep(self.mishaps.seconds())
        await peer.thawed.wait()
        if peer.dead or peer.stopping or self.mishaps.strikes("lost call", 0.5):
            return None
        result = await method(peer)
        await asyncio.sleep(self.mishaps.seconds())
        return None if peer.dead else result

    def _end_if_done(self, task, run):
        super()._end_if_done(task, run)
        if task not in self._runs and task in self._began:
            seconds = self.loop.time() - self._began.pop(task)
            if isinstance(task, LoadTask | SaveTask):
                task.seconds = seconds

    @contextlib.contextmanager
    def _surviving(self, what):
        """The copier would survive a bug too, and so hide it."""
        try:
            yield
        except OSError:
            pass
        except Exception as error:
            self.loop.errors.append(error)
