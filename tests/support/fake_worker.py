"""A scripted worker, for testing the router and its frontends without a model."""

import asyncio
import concurrent.futures
import contextlib
import threading
import time
from dataclasses import dataclass, replace

from instep_core.messages import (
    Ack,
    Cancel,
    Isolate,
    Job,
    Load,
    Logprob,
    Progress,
    Release,
    Report,
    Started,
    WorkerInfo,
)
from instep_core.prefixes import prefix_hashes
from instep_router.config import RouterConfig
from instep_router.dispatch.link import WorkerLostError
from instep_router.server import RouterServer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END_TOKEN = 2


def fake_score(token, alternatives):
    """Not a round number, so that any loss of digits on the way shows."""
    logprob = -(token + 1) / 7919
    ranked = tuple((token + rank, logprob - rank) for rank in range(alternatives))
    return Logprob(logprob, ranked)


class FakeWorker:
    """A `WorkerLink` that answers every job with `script`, repeated until the job ends.

    Tests may set its attributes from any thread. `jobs` and `cancelled` record the commands.
    """

    def __init__(self, script=(100, 101, 102), **info):
        self.script = script
        self.tokens_per_report = 1
        self.step_seconds = 0.0
        self.hold_after = None  # Jobs pause at this many tokens; at zero they stay queued.
        self.cached_tokens = 0
        self.drafts_per_report = (0, 0)  # Accepted and rejected.
        self.score = fake_score
        self.error = None  # Ends every live job with this.
        self.lost = False
        self.totals = {}  # Extra fields of each report's `Load`.
        self.jobs = []
        self.cancelled = []
        self.questions = []  # Each `ResetCache` and `Probe`.
        self.answers_questions = True
        self._replies = []
        self._listed = []
        self.live = {}
        self._started = set()
        self._last_load = None
        defaults = {
            "pid": 4242,
            "engine_id": "fake",
            "vocab_size": 49152,
            "max_context": 512,
            "cache_tokens": 65536,
            "threads": 1,
            "kernels": "fake",
        }
        self.info = WorkerInfo(**defaults | info)

    def send(self, commands):
        for command in commands:
            if isinstance(command, Cancel | Release):
                self.cancelled.append(command.id)
                self.live.pop(command.id, None)
            elif isinstance(command, Isolate):
                self._replies.append(Ack(command.id))
            elif not isinstance(command, Job):
                self.questions.append(command)
                self._replies.append(Ack(command.id, self.cached_tokens))
            else:
                self.jobs.append(command)
                self.live[command.id] = (command, list(command.generated))
                found = prefix_hashes(command.prompt, command.images, command.cache_salt)
                self._listed += (name for _, name in found)

    def disconnect(self):
        self.send([Cancel(job_id) for job_id in self.live])

    async def receive(self):
        await asyncio.sleep(self.step_seconds)
        heartbeat = time.monotonic() + 1
        while not self.lost:
            steps = [self._step(job, answer) for job, answer in list(self.live.values())]
            progress = tuple(step for step in steps if step)
            running = len(self._started.intersection(self.live))
            load = Load(
                running=running,
                waiting=len(self.live) - running,
                pages_in_use=running,
                pages_total=self.info.cache_tokens // 16,
                **self.totals,
            )
            replies = ()
            if self.answers_questions:
                replies, self._replies = tuple(self._replies), []
            if progress or replies or load != self._last_load or time.monotonic() > heartbeat:
                listed, self._listed, self._last_load = tuple(self._listed), [], load
                return Report(progress, load, replies, listed)
            await asyncio.sleep(0.002)
        raise WorkerLostError("The fake worker was lost.")

    def _step(self, job, answer):
        sampling, before = job.sampling, len(answer)
        position = len(job.prompt) + before
        if self.error:
            del self.live[job.id]
            return Progress(id=job.id, position=position, error=self.error)
        limit = before + self.tokens_per_report
        if self.hold_after is not None:
            limit = min(limit, self.hold_after)
        if limit <= before:
            return None
        finish = "length" if before >= sampling.max_tokens else None
        while not finish and len(answer) < limit:
            answer.append(self.script[len(answer) % len(self.script)])
            if answer[-1] in sampling.stop_token_ids:
                finish = "stop"
            elif len(answer) == sampling.max_tokens:
                finish = "length"

        def scores(tokens, alternatives):
            if alternatives is None:
                return ()
            return tuple(self.score(token, alternatives) for token in tokens)

        started = None
        if job.id not in self._started:
            self._started.add(job.id)
            scored = job.prompt[1:] if sampling.score_prompt else ()
            prompt_scores = scores(scored, sampling.prompt_alternatives)
            started = Started(self.cached_tokens, 0.001, prompt_scores)
        if finish:
            del self.live[job.id]
        tokens = tuple(answer[before:])
        return Progress(
            id=job.id,
            position=position,
            tokens=tokens,
            scores=scores(tokens, sampling.logprobs),
            started=started,
            finish=finish,
            accepted_drafts=self.drafts_per_report[0],
            rejected_drafts=self.drafts_per_report[1],
        )


@dataclass
class Served:
    server: RouterServer
    loop: asyncio.AbstractEventLoop
    url: str
    grpc_target: str

    def call(self, function, *args):
        """Calls a plain function, such as `server.router.pool.attach`, on the server's loop."""

        async def run():
            return function(*args)

        return self.submit(run()).result(30)

    def submit(self, coroutine) -> concurrent.futures.Future:
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def attach(self, worker_id, worker):
        self.call(self.server.router.pool.attach, worker_id, worker.info, worker)

    def fingerprint(self, worker_id="w0"):
        statuses = self.call(self.server.router.cluster)
        return next(status.fingerprint for status in statuses if status.id == worker_id)


@contextlib.contextmanager
def serve(
    *workers, shared_table=None, shared_responses=None, shared_registries=None, others=(), **config
):
    """A real server on free ports and its own thread, with workers named w0, w1 and so on.

    `others` are further models: each a served name, or the settings in which it differs.
    """
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    defaults = {"model": MODEL, "http_port": 0, "grpc_port": 0}
    first = RouterConfig(**defaults | config)
    changes = (each if isinstance(each, dict) else {"served_model_name": each} for each in others)
    further = [replace(first, **each) for each in changes]
    server = RouterServer(first, shared_table, shared_responses, shared_registries, others=further)
    try:
        ports = asyncio.run_coroutine_threadsafe(server.start(), loop).result(120)
        served = Served(
            server, loop, f"http://127.0.0.1:{ports.http_port}", f"127.0.0.1:{ports.grpc_port}"
        )
        for index, worker in enumerate(workers):
            served.attach(f"w{index}", worker)
        yield served
    finally:
        asyncio.run_coroutine_threadsafe(server.stop(), loop).result(30)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def wait_until(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "The condition never held."
        time.sleep(0.005)
