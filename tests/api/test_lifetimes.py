"""Threads, resets, cancelling, closing and exiting."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import instep
from instep._api.loop import _LoopThread
from instep_router.requests.generation import Generation
from instep_workers.engine.engine import Engine
from instep_workers.worker import Worker
from tests.support.fake_worker import FakeWorker, serve, wait_until
from tests.support.leaks import are_freed, live_blocks
from tests.support.models import save_random_model, save_small_tokenizer

OPTIONS = {"seed": 1, "max_tokens": 8, "logprobs": 1}
# Sampled, since drafts would soon finish a greedy loop.
ENDLESS = {"max_tokens": 8000, "ignore_eos": True, "temperature": 2, "seed": 1}


def small(model, **settings):
    return instep.LLM(model, threads=1, cache_tokens=8192, **settings)


def python(code, *arguments):
    command = [sys.executable, "-X", "dev", "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240)


@pytest.fixture
def commands(monkeypatch):
    """The kinds of the commands that workers get."""
    send, seen = Worker.send, []

    def noting(worker, link, commands):
        send(worker, link, commands)
        seen.extend(type(command).__name__ for command in commands)

    monkeypatch.setattr(Worker, "send", noting)
    return seen


def test_threads_get_the_answers_that_they_get_alone(api):
    prompts = [f"Thread {number} says" for number in range(8)]
    expected = [api.generate(prompt, **OPTIONS).choices[0].logprobs for prompt in prompts]
    together = threading.Barrier(8)

    def ask(prompt):
        together.wait()
        chunks = list(api.stream_generate(prompt, **OPTIONS))
        streamed = tuple(s for chunk in chunks for c in chunk.choices for s in c.logprobs)
        return streamed, api.generate(prompt, **OPTIONS).choices[0].logprobs

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, prompts)) == [(scores, scores) for scores in expected]


def test_after_a_reset_the_answer_is_a_fresh_models_and_memory_is_level(tmp_path, monkeypatch):
    # asyncio lets 100 cancelled timers gather, each with its request's context variables.
    monkeypatch.setattr(asyncio.base_events, "_MIN_SCHEDULED_TIMER_HANDLES", 0)
    monkeypatch.setattr(asyncio.base_events, "_MIN_CANCELLED_TIMER_HANDLES_FRACTION", 0)
    model = save_random_model(tmp_path, "lfm2", vocab_size=1500)
    save_small_tokenizer(model, 1500)
    question, options = list(range(200, 220)), OPTIONS | {"max_tokens": 1}
    with small(model) as fresh:
        expected = fresh.generate(question, **options)

    def memory():
        return live_blocks(), psutil.Process().memory_info().rss

    with small(model) as llm, llm.create_context() as context:
        llm.generate(question, **options)
        assert llm.generate([*question, 1], **options).usage.cached_tokens > 0
        for number in range(1100):
            if number == 100:
                blocks, resident = memory()
            context.append(tokens=[*question, 300 + number])
            context.generate(**options)
            context.reset()
            llm.reset()
            assert llm.generate(question, **options) == expected  # Nothing was cached, either.
        blocks_now, resident_now = memory()
    assert resident_now - resident < 8 * 2**20
    assert blocks_now - blocks < 500  # One object lost in each round would show.


def test_a_timer_that_outlives_a_call_does_not_keep_its_answer(llm, monkeypatch):
    create, generations, timers = Generation.__init__, weakref.WeakSet(), []

    def noting(generation, **fields):
        create(generation, **fields)
        generations.add(generation)
        timers.append(asyncio.get_running_loop().call_later(600, int))

    monkeypatch.setattr(Generation, "__init__", noting)
    llm.generate("Hi", **OPTIONS)
    assert len(timers) == 1
    wait_until(lambda: are_freed(generations))


def test_leaving_a_stream_cancels_it(api, commands):
    for _ in api.stream_generate("Hi", **ENDLESS):
        break
    wait_until(lambda: commands == ["Job", "Cancel"])


@pytest.mark.parametrize("call", ["generate", "stream_generate", "generate_batch"])
def test_ctrl_c_cancels_the_call(api, commands, call):
    def interrupt():
        wait_until(lambda: commands)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    # A shell starts a background job with this signal ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            list(getattr(api, call)([[5, 6]] if "batch" in call else [5, 6], **ENDLESS))
    finally:
        signal.signal(signal.SIGINT, previous)
    wait_until(lambda: commands == ["Job", "Cancel"])
    assert api.generate("Hi", **OPTIONS).usage.completion_tokens == 8


def test_a_context_keeps_what_an_abandoned_stream_showed(llm):
    with llm.create_context() as context:
        context.append(tokens=[5, 6])
        stream = context.stream_generate(**ENDLESS)
        shown = [token for _ in range(2) for token in next(stream).choices[0].token_ids]
        stream.close()
        assert context.read().tokens == (5, 6, *shown)


def test_leaving_a_context_closes_its_open_stream(api, commands):
    with api.create_context() as context:
        context.append(tokens=[5, 6])
        stream = context.stream_generate(**ENDLESS)
        next(stream)
    wait_until(lambda: "Cancel" in commands)
    with pytest.raises(instep.NotFoundError):
        context.read()


def test_cancelling_a_task_or_leaving_an_async_stream_cancels_the_request():
    worker = FakeWorker()
    worker.hold_after = 1

    async def cancel(target):
        async with instep.AsyncClient(target) as client:
            task = asyncio.create_task(client.generate("Hi"))
            await asyncio.to_thread(wait_until, lambda: worker.live)
            task.cancel()
            async for _ in client.stream_generate("Hi"):
                break
            await asyncio.to_thread(wait_until, lambda: len(worker.cancelled) == 2)

    with serve(worker) as served:
        asyncio.run(cancel(served.grpc_target))


@pytest.mark.parametrize("remote", [False, True])
def test_closing_ends_running_calls_and_refuses_new_ones(model, served, commands, remote, caplog):
    api = instep.Client(served.grpc_target) if remote else small(model)
    paused = api.stream_generate("Hi", **ENDLESS)
    next(paused)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(api.generate, "Ho", **ENDLESS)
        wait_until(lambda: commands == ["Job", "Job"])
        api.close()
    api.close()

    for call in (running.result, paused.__next__, api.info):
        with pytest.raises(instep.InstepError, match="is closed"):
            call()
    wait_until(lambda: commands.count("Cancel") == 2)
    assert [record for record in caplog.records if record.name == "asyncio"] == []


@pytest.mark.parametrize("closed", [True, False])
def test_a_closed_or_dropped_llm_frees_its_model_and_threads(model, closed, monkeypatch):
    send, workers = Worker.send, weakref.WeakSet()

    def noting(worker, link, commands):
        workers.add(worker)
        send(worker, link, commands)

    monkeypatch.setattr(Worker, "send", noting)
    threads = set(threading.enumerate())
    llm = small(model)
    llm.generate("Hi", regex="a")
    assert len(workers) == 1
    if closed:
        llm.close()
    else:
        del llm
    wait_until(lambda: set(threading.enumerate()) <= threads, 60)
    wait_until(lambda: are_freed(workers))


def test_a_program_exits_cleanly_without_close_and_uses_no_ray_or_port(model):
    code = """
import sys, threading, psutil, instep
llm = instep.LLM(sys.argv[1], threads=1, cache_tokens=8192)
stream = llm.stream_generate("Hi", max_tokens=8000, ignore_eos=True)
next(stream)
process = psutil.Process()
print("ray" in sys.modules, process.net_connections(), process.children())

def after_the_main_thread():
    threading.main_thread().join()
    print(llm.generate("Ho", ignore_eos=True).usage.completion_tokens)

threading.Thread(target=after_the_main_thread).start()
"""
    ended = python(code, model)
    assert (ended.returncode, ended.stdout) == (0, "False [] []\n16\n"), ended.stderr
    complaints = ("Traceback", "was destroyed", "was never", "ResourceWarning")
    assert not [words for words in complaints if words in ended.stderr], ended.stderr


def test_clients_are_light_and_exit_cleanly(served):
    code = """
import asyncio, sys, instep
print("grpc" in sys.modules)
from instep import *

async def ask():
    async with AsyncClient(sys.argv[1]) as client:
        await client.generate_batch(["Hi"], progress=False)

asyncio.run(ask())
stream = Client(sys.argv[1]).stream_generate("Hi", max_tokens=8000, ignore_eos=True)
next(stream)
print({"torch", "ray", "transformers", "numpy", "fastapi"} & sys.modules.keys())
"""
    ended = python(code, served.grpc_target)
    assert (ended.returncode, ended.stdout) == (0, "False\nset()\n"), ended.stderr
    assert not [word for word in ("Traceback", "Warning") if word in ended.stderr]


def test_a_failed_engine_ends_its_calls(model, monkeypatch):
    with small(model) as llm:
        monkeypatch.setattr(Engine, "step", lambda _: 1 / 0)
        for _ in range(2):
            with pytest.raises(instep.UnavailableError):
                llm.generate("Hi")


def test_a_call_from_another_process_is_refused(client, monkeypatch):
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(instep.InstepError, match="does not survive a fork"):
        client.info()


def test_an_interrupt_while_a_call_is_handed_over_still_cancels_it(llm, commands, monkeypatch):
    submit = _LoopThread.submit

    def interrupted(*arguments):
        submit(*arguments)
        wait_until(lambda: commands)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_LoopThread, "submit", interrupted)
        llm.generate([5, 6], **ENDLESS)
    wait_until(lambda: commands == ["Job", "Cancel"])
