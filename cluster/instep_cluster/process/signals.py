"""The first signal asks a process to drain, and the second to stop at once."""

import asyncio
import contextlib
import signal
from collections.abc import Iterator

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# `make` and `timeout` pass on a signal that their whole group also got: that is one, not two.
SAME_SIGNAL_SECONDS = 0.2


@contextlib.contextmanager
def stop_signals() -> Iterator[tuple[asyncio.Event, asyncio.Event]]:
    """Gives an event for each of the two. It takes over the process's signals for good."""
    loop = asyncio.get_running_loop()
    first, second = asyncio.Event(), asyncio.Event()
    first_at = 0.0

    def on_signal() -> None:
        nonlocal first_at
        if not first.is_set():
            first_at = loop.time()
            first.set()
        elif loop.time() - first_at > SAME_SIGNAL_SECONDS:
            second.set()

    # Under nohup, SIGHUP is ignored and must stay so.
    nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    signals = [number for number in STOP_SIGNALS if not (nohup and number == signal.SIGHUP)]
    for number in signals:
        loop.add_signal_handler(number, on_signal)
    try:
        yield first, second
    finally:
        # Only cleaning up is left, and a late signal must not cut it short.
        for number in signals:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_IGN)
