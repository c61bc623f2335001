"""An engine on its own thread, behind a mailbox."""

import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace

from instep_core.config import EngineConfig
from instep_core.deep_thread import deep_thread
from instep_core.errors import EngineError, InstepError
from instep_core.messages import (
    Cancel,
    Command,
    Job,
    Probe,
    Progress,
    Reply,
    Report,
    ResetCache,
)
from instep_core.model_files import resolve_model
from instep_core.tokenizer import load_tokenizer
from instep_workers.grammar import GrammarCompiler, GrammarConstraint
from instep_workers.startup import start_engine

_log = logging.getLogger(__name__)

# A report costs Ray and the router about 2 ms of the cores that the kernels need, so tokens of
# short steps travel together. First tokens and endings never wait.
_JOIN_SECONDS = 0.05


class Worker:
    def __init__(self, config: EngineConfig) -> None:
        self._engine, self.info = start_engine(config)
        tokenizer = load_tokenizer(resolve_model(config.model, config.revision))
        self._grammars = GrammarCompiler(tokenizer, self.info.vocab_size)
        self._grammar_thread = deep_thread("instep-grammar")
        self._held: dict[str, tuple[Job, Future[GrammarConstraint]]] = {}
        """Jobs whose grammars are being compiled. Only the engine's thread touches it."""
        lock = threading.Lock()
        self._has_commands = threading.Condition(lock)
        self._has_news = threading.Condition(lock)
        self._commands: list[Command] = []
        self._progress: list[Progress] = []
        self._replies: list[Reply] = []
        self._load = self._engine.load()
        self._report_due: float | None = None
        self._last_report = 0.0
        self._closed = False
        self._failure: EngineError | None = None
        self._thread = threading.Thread(target=self._serve, name="instep-engine", daemon=True)
        self._thread.start()

    def send(self, commands: Sequence[Command]) -> None:
        """Safe from any thread. Commands take effect, in order, before the next step."""
        with self._has_commands:
            self._commands += commands
            self._has_commands.notify()

    def receive(self, timeout: float) -> Report:
        """Waits for news, or returns only the load after `timeout`. For one reader."""
        deadline = time.monotonic() + timeout
        with self._has_news:
            while not self._failure:
                due = deadline if self._report_due is None else min(deadline, self._report_due)
                if (left := due - time.monotonic()) <= 0:
                    report = Report(tuple(self._progress), self._load, tuple(self._replies))
                    self._progress, self._replies = [], []
                    self._report_due, self._last_report = None, time.monotonic()
                    return report
                self._has_news.wait(left)
            raise self._failure

    def close(self) -> None:
        """Stops after the step that is running."""
        with self._has_commands:
            self._closed = True
            self._has_commands.notify()
        self._thread.join()
        self._grammar_thread.shutdown(wait=False, cancel_futures=True)

    def _serve(self) -> None:
        try:
            while (commands := self._next_commands()) is not None:
                if replies := [reply for command in commands if (reply := self._obey(command))]:
                    self._publish([], replies)
                self._publish(self._submit_compiled() + self._engine.step(), [])
            failure = EngineError("The worker was closed.")
        except BaseException as error:  # A panic in a Rust library is no Exception.
            _log.exception("The engine stopped")
            failure = EngineError(f"The engine stopped: {type(error).__name__}: {error}")
        with self._has_news:
            self._failure = failure
            self._has_news.notify()

    def _obey(self, command: Command) -> Reply | None:
        match command:
            case Job():
                self._cancel(command.id)
                self._submit(command)
            case Cancel():
                self._cancel(command.id)
            case ResetCache():
                self._engine.reset_cache()
                return Reply(command.id)
            case Probe():
                return Reply(command.id, self._engine.cached_tokens(command))
        return None

    def _submit(self, job: Job) -> None:
        if job.sampling.grammar is None:
            self._engine.submit(job)
            return
        compiling = self._grammar_thread.submit(self._grammars.constraint, job.sampling.grammar)
        self._held[job.id] = job, compiling
        compiling.add_done_callback(lambda _: self.send(()))

    def _cancel(self, job_id: str) -> None:
        self._engine.cancel(job_id)
        if held := self._held.pop(job_id, None):
            held[1].cancel()

    def _compiled(self) -> list[str]:
        return [job_id for job_id, (_, compiling) in self._held.items() if compiling.done()]

    def _submit_compiled(self) -> list[Progress]:
        """Returns the endings of the jobs whose grammars failed."""
        failures = []
        for job, compiling in map(self._held.pop, self._compiled()):
            error = compiling.exception()
            if error is None:
                self._engine.submit(job, compiling.result())
                continue
            if not isinstance(error, InstepError):
                _log.error("A grammar failed to compile", exc_info=error)
                error = EngineError(f"The grammar failed: {type(error).__name__}: {error}")
            failures.append(Progress(id=job.id, position=0, error=error))
        return failures

    def _next_commands(self) -> list[Command] | None:
        with self._has_commands:
            self._has_commands.wait_for(
                lambda: self._commands or self._engine.busy or self._compiled() or self._closed
            )
            commands, self._commands = self._commands, []
            return None if self._closed else commands

    def _publish(self, progress: list[Progress], replies: list[Reply]) -> None:
        load = self._engine.load()
        load = replace(load, waiting=load.waiting + len(self._held))
        awaited = replies or any(p.started or p.finish or p.error for p in progress)
        urgent = awaited or not self._engine.busy
        with self._has_news:
            self._progress += progress
            self._replies += replies
            self._load = load
            if urgent or self._report_due is None:
                self._report_due = 0.0 if urgent else self._last_report + _JOIN_SECONDS
                self._has_news.notify()
