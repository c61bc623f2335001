"""Writes and checks grammars in processes of their own, since only a process can be stopped."""

import asyncio
import contextlib
import hashlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

from instep_core.errors import (
    InstepError,
    InvalidRequestError,
    OverloadedError,
    RequestTooLargeError,
)
from instep_core.runtime.deep_thread import deep_thread
from instep_router.outputs.grammar.spec import GrammarSpec

MAX_SECONDS = 5.0
"""Of processor time for one grammar, so that a busy machine refuses no more than an idle one."""
_PROCESSES = 2
_MAX_WAITING = 256
_GRAMMARS_KEPT, _LONGEST_KEPT = 64, 128 * 1024


class CompilerPool:
    """A pool of child processes that compile grammars under a time limit.

    A process starts when it is first needed, and ends at the latest with this one. The latest
    grammars are kept, since clients send one schema again and again.
    """

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_PROCESSES, "instep-grammar")
        self._lock = threading.Lock()
        self._idle: list[_Process] = []
        self._kept: OrderedDict[bytes, str] = OrderedDict()
        self._closed = False
        self._waiting = 0

    async def compile(self, spec: GrammarSpec) -> str:
        if self._waiting >= _MAX_WAITING:
            raise OverloadedError(
                f"{self._waiting} grammars are waiting to be checked, which is the limit. "
                "Try again shortly."
            )
        self._waiting += 1
        try:
            return await asyncio.wrap_future(self._threads.submit(self._compile, spec))
        finally:
            self._waiting -= 1

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().close()

    def _compile(self, spec: GrammarSpec) -> str:
        question = pickle.dumps((spec, MAX_SECONDS))
        key = hashlib.sha256(question).digest()
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
                return self._kept[key]
        grammar = self._ask(question, spec.field)
        if len(grammar) <= _LONGEST_KEPT:
            with self._lock:
                self._kept[key] = grammar
                if len(self._kept) > _GRAMMARS_KEPT:
                    self._kept.popitem(last=False)
        return grammar

    def _ask(self, question: bytes, field: str) -> str:
        process = self._take()
        try:
            return process.ask(question, field)
        finally:
            with self._lock:
                if self._closed:
                    process.close()
                else:
                    self._idle.append(process)

    def _take(self) -> "_Process":
        with self._lock:
            while self._idle:
                if (process := self._idle.pop()).alive:
                    return process
                process.close()
        return _Process()


class _Process:
    def __init__(self) -> None:
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # A panic there may quote the grammar.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # Ctrl-C is for the owner.
        )

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def ask(self, question: bytes, field: str) -> str:
        assert self._child.stdin and self._child.stdout
        try:
            self._child.stdin.write(question)
            self._child.stdin.flush()
            answer: str | InstepError = pickle.load(self._child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise _ended(field, self._child.wait()) from None
        if isinstance(answer, InstepError):
            raise answer
        return answer

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._child:
            self._child.kill()


def _ended(field: str, status: int) -> InstepError:
    if status == -signal.SIGPROF:
        return RequestTooLargeError(
            f"{field} takes more than {MAX_SECONDS:g} seconds to compile, which is the limit. "
            "Simplify it.",
            field,
        )
    if status in (-signal.SIGSEGV, -signal.SIGABRT):
        return InvalidRequestError(f"{field} is too complex to compile. Simplify it.", field)
    return InstepError(f"The process that compiles grammars ended with status {status}.")


def _serve() -> None:
    # Nothing handles the timer's signal, so it ends this process even inside native code.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    with deep_thread("instep-grammar") as thread, contextlib.suppress(EOFError):
        while True:
            spec, seconds = pickle.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_PROF, seconds)
            try:
                answer = thread.submit(spec.write).result()
            except InstepError as error:
                answer = error
            signal.setitimer(signal.ITIMER_PROF, 0)
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
