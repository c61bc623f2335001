"""An event loop whose clock jumps to the next timer."""

import asyncio


class _Jumps:
    def __init__(self, errors):
        self.now = 0.0
        self._errors = errors

    def select(self, timeout):
        assert timeout is not None, "Every task waits, and no timer is set."
        if timeout and self._errors:  # At once, or its consequences would hide it.
            errors, self._errors[:] = self._errors[:], ()
            raise AssertionError(errors)
        self.now += timeout
        return []


class VirtualLoop(asyncio.BaseEventLoop):
    """It has no sockets and no threads, so a run depends on nothing but its seed."""

    def __init__(self):
        super().__init__()
        self.errors = []
        self._selector = _Jumps(self.errors)
        self._tasks = set()
        self.set_exception_handler(lambda _, context: self.errors.append(context))

    def time(self):
        return self._selector.now

    def create_task(self, coro, **options):
        # Or the collector would end a task that waits for ever, at a moment of its own choosing.
        self._tasks.add(task := super().create_task(coro, **options))
        task.add_done_callback(self._tasks.discard)
        return task

    def run_in_executor(self, executor, func, *args):
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future

    def _process_events(self, event_list):
        pass

    def _write_to_self(self):
        pass


def run(coroutine):
    """Like `asyncio.run`. An error in any callback or forgotten task fails it too."""
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        loop = runner.get_loop()
        result = loop.run_until_complete(coroutine)
    assert not loop.errors, loop.errors
    return result
