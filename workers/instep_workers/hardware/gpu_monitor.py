"""Watches each rank's GPU from a thread of its own, so that no step or report waits for NVML."""

import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

from instep_core.gpu_messages import GpuLoad

_log = logging.getLogger(__name__)

READ_SECONDS = 2.0
# A GPU with no reading for this long counts as not responding.
STALE_SECONDS = 30.0


class GpuMonitor:
    """Gives `deliver` a reading every few seconds, and at once after an Xid error."""

    def __init__(self, ordinal: int, rank: int, deliver: Callable[[GpuLoad | None], None]) -> None:
        """`ordinal` is CUDA's. If NVML cannot be used, the last delivery is None."""
        self._ordinal, self._deliver = ordinal, deliver
        self._blank = GpuLoad(rank=rank, host=socket.gethostname())
        self._closed = threading.Event()
        # It goes stale if even NVML's first call hangs.
        deliver(self._blank)
        self.thread = threading.Thread(target=self._run, name="instep-nvml", daemon=True)
        self.thread.start()

    def close(self) -> None:
        """Does not wait for the thread, which may be in a call that never returns."""
        self._closed.set()

    def _run(self) -> None:
        try:
            self._watch()
        except Exception as error:
            missing = isinstance(error, ImportError)
            cause = "nvidia-ml-py is not installed" if missing else f"NVML failed: {error}"
            _log.warning("Rank %d's GPU is not in the metrics, since %s", self._blank.rank, cause)
            self._deliver(None)

    def _watch(self) -> None:
        # A bare host may lack the package.
        from instep_workers.hardware.nvml import NvmlGpu

        with closing(NvmlGpu(self._ordinal, self._blank)) as gpu:
            while not self._closed.is_set():
                self._deliver(reading := gpu.read())
                due = time.monotonic() + READ_SECONDS
                while (left := due - time.monotonic()) > 0:
                    if gpu.await_xid(left):
                        self._deliver(gpu.with_xids(reading))


class GpuReadings:
    """The latest reading of each rank's GPU, on rank 0. Safe from any thread."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._latest: dict[int, tuple[float, GpuLoad]] = {}
        self.monitor: GpuMonitor | None = None

    def watch(self, ordinal: int | None) -> None:
        """Starts reading rank 0's own GPU, if it has one."""
        if ordinal is not None:
            self.monitor = GpuMonitor(ordinal, 0, partial(self.record, 0))

    def record(self, rank: int, reading: GpuLoad | None) -> None:
        with self._lock:
            if reading is None:
                self._latest.pop(rank, None)
            else:
                self._latest[rank] = self._clock(), reading

    def current(self) -> tuple[GpuLoad, ...]:
        with self._lock:
            latest = sorted(self._latest.items())
        oldest = self._clock() - STALE_SECONDS
        return tuple(gpu if at >= oldest else _silent(gpu) for _, (at, gpu) in latest)

    def close(self) -> None:
        if self.monitor:
            self.monitor.close()


def _silent(last: GpuLoad) -> GpuLoad:
    """Keeps the errors, and drops the values that are out of date."""
    return GpuLoad(
        rank=last.rank,
        host=last.host,
        uuid=last.uuid,
        responding=False,
        uncorrected_ecc_errors=last.uncorrected_ecc_errors,
        last_xid=last.last_xid,
        errors_total=last.errors_total,
    )
