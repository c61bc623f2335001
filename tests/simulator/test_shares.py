"""Fair shares between keys, with real routers and schedulers on the virtual clock."""

import asyncio
from collections import Counter
from dataclasses import replace
from itertools import count

import pytest

from instep_core.errors import OverloadedError
from instep_router.access.config import read_access
from instep_router.access.gate import identify
from instep_router.access.request_context import Caller, RequestContext, serving
from instep_router.types.request import Resume
from instep_workers.speculation.drafter import Drafter, DraftToken
from instep_workers.speculation.speculator import Speculator
from tests.simulator.callers import Call
from tests.simulator.machines import make_router, total
from tests.simulator.model import Layout
from tests.simulator.stage import add_worker, now, request, simulated

KEYS = """
k1 name=flood
k2 name=quiet
k3 name=triple weight=3
k4 name=capped requests_per_minute=6
k5 name=thrifty tokens_per_minute=600
k6 name=modest min_priority=1
"""


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "keys").write_text(KEYS)
    access = read_access(api_key_file=str(tmp_path / "keys"))
    callers = (identify(access, f"Bearer k{number}") for number in range(1, 7))
    return {caller.terms.name: caller for caller in callers}


def add_timed_worker(*routers, **options):
    """The virtual clock stands still inside a step, so its scheduler is told what one takes."""

    def seconds(rows):
        return 0.02 + 0.001 * rows

    engine = add_worker("only", *routers, step_seconds=seconds, **options).engine
    record = engine.scheduler.record
    engine.scheduler.record = lambda rows, _: record(rows, seconds(rows))
    return engine


def prompt(number, length):
    """No two begin alike, so the prefix cache saves nothing."""
    return [number // 8**place % 8 for place in range(6)] + [1] * (length - 6)


async def generate(router, caller, asked):
    with serving(RequestContext(request_id="", caller=caller)):
        return await router.generate(asked)


class Flood:
    """Sends at a fixed rate, to the routers in turn, whatever the answers."""

    def __init__(self, routers, caller, per_second, length, tokens, **options):
        self.outcomes = Counter()
        self._calls = set()

        async def call(number):
            asked = request(prompt(number, length), tokens, **options)
            try:
                with await generate(routers[number % len(routers)], caller, asked) as generation:
                    await generation.collect()
                self.outcomes["answered"] += 1
            except OverloadedError:
                self.outcomes["refused"] += 1

        async def send():
            for number in count():
                self._calls.add(task := asyncio.create_task(call(number)))
                task.add_done_callback(self._calls.discard)
                await asyncio.sleep(1 / per_second)

        self._calls.add(asyncio.create_task(send()))

    def stop(self):
        for task in self._calls:
            task.cancel()


async def timed_calls(router, caller, length, first):
    calls, seconds = [], []
    for number in range(first, first + 4):
        began = now()
        call = Call(request(prompt(number, length), 24), caller=caller)
        calls.append(await call.make(lambda: router))
        seconds.append(now() - began)
        await asyncio.sleep(0.3)
    return calls, seconds


# The flood's prompts and answers, the quiet key's prompts, and the worker.
FLOODS = {
    "slots": (10, 40, 20, {"max_running": 32}),
    "pages": (200, 60, 100, {"max_running": 32, "pages": 70}),
    "one prompt fills the cache": (900, 4, 200, {"pages": 64}),
    "long prompts on both sides": (600, 4, 600, {}),
    "a long prompt beside streams": (10, 100, 900, {}),
}


async def slowdown(files, flooder, quiet, case, routers=1, **options):
    length, tokens, quiet_length, worker = FLOODS[case]
    routers = [make_router(files, max_jobs_per_worker=40) for _ in range(routers)]
    add_timed_worker(*routers, max_context=1000, step_tokens=128, **worker)
    usual, usual_seconds = await timed_calls(routers[0], quiet, quiet_length, 1000)
    await routers[0].reset_cache()

    # A row takes a millisecond, so this is ten times what steps with no overhead could compute.
    flood = Flood(routers[-1:], flooder, 10_000 / (length + tokens), length, tokens, **options)
    await asyncio.sleep(3)
    assert flood.outcomes["refused"] and total(routers, "requests_waiting")
    async with asyncio.timeout(60):
        calls, seconds = await timed_calls(routers[0], quiet, quiet_length, 1000)
    flood.stop()

    assert [call.answers for call in calls] == [call.answers for call in usual]
    assert flood.outcomes["refused"] > 5 * flood.outcomes["answered"] > 0
    ratio = max(flooded / alone for flooded, alone in zip(seconds, usual_seconds, strict=True))
    return ratio, sum(call.refusals for call in calls), routers


@pytest.mark.parametrize(
    ("case", "options"),
    [*((case, {}) for case in FLOODS), ("slots", {"priority": -100}), ("pages", {"routers": 2})],
)
@simulated
async def test_a_flood_gets_every_429_and_less_than_doubles_anothers_latency(
    files, keys, case, options
):
    ratio, refusals, routers = await slowdown(files, keys["flood"], keys["quiet"], case, **options)
    assert ratio < 2 and refusals == 0
    rejected = total(routers, "key_requests_rejected_total", key="flood")
    assert rejected == total(routers, "requests_rejected_total") > 0


@simulated
async def test_the_same_flood_starves_a_caller_of_its_own_key(files):
    with pytest.raises(TimeoutError):
        await slowdown(files, Caller(), Caller(), "one prompt fills the cache")


@pytest.mark.parametrize(
    ("length", "tokens", "worker"),
    [(8, 30, {"max_running": 8}), (300, 1, {}), (100, 12, {"pages": 84, "max_running": 16})],
)
@simulated
async def test_two_floods_get_tokens_by_weight_whatever_their_priority(
    files, keys, length, tokens, worker
):
    routers = [make_router(files, max_jobs_per_worker=24) for _ in range(2)]
    add_timed_worker(*routers, **worker)
    floods = [Flood(routers, keys["flood"], 30, length, tokens, priority=-100)]
    await asyncio.sleep(2)
    floods.append(Flood(routers, keys["triple"], 30, length, tokens))
    await asyncio.sleep(4)
    before = [flood.outcomes["answered"] for flood in floods]
    await asyncio.sleep(16)
    light, heavy = (f.outcomes["answered"] - old for f, old in zip(floods, before, strict=True))
    for flood in floods:
        flood.stop()
    assert 2.5 < heavy / light < 3.5


@simulated
async def test_a_prompt_larger_than_its_share_is_not_starved(files, keys):
    router = make_router(files)
    add_timed_worker(router, pages=64, max_context=1000)
    flood = Flood([router], keys["triple"], 30, 100, 20)
    await asyncio.sleep(1)
    async with asyncio.timeout(30):
        call = await Call(request([4] * 950, 20), caller=keys["quiet"]).make(lambda: router)
    flood.stop()
    assert call.answers[0].finish == "length"


async def admitted_of(router, caller, most=100, **options):
    for admitted in range(most):
        try:
            await generate(router, caller, request(max_tokens=900, **options))
        except OverloadedError:
            return admitted
    return most


@simulated
async def test_a_lone_key_fills_the_queue_and_others_still_get_their_shares(files, keys):
    one, other = (make_router(files, max_jobs_per_worker=20) for _ in range(2))
    add_worker("only", one, other)
    assert await admitted_of(one, keys["flood"]) == 20
    await asyncio.sleep(0.5)
    assert await admitted_of(other, keys["flood"]) == 0
    assert await admitted_of(other, keys["quiet"], priority=-100) == 10
    assert await admitted_of(other, keys["triple"]) == 12
    with pytest.raises(OverloadedError, match="This key has 20, and its share is 4"):
        await generate(other, keys["flood"], request(priority=-100))


@simulated
async def test_a_limit_on_requests_spans_models_and_says_when_to_come_back(files, keys):
    one, other = make_router(files), make_router(files)
    add_worker("one", one)
    add_worker("other", other)
    assert await admitted_of(one, keys["capped"], 4) == 4
    assert await admitted_of(other, keys["capped"]) == 2
    with pytest.raises(OverloadedError, match="6 requests a minute") as refusal:
        await generate(one, keys["capped"], request())
    assert refusal.value.retry_after == pytest.approx(10)
    await asyncio.sleep(refusal.value.retry_after)
    assert await admitted_of(one, keys["capped"]) == 1
    assert total([one, other], "requests_rejected_total", reason="rate_limited") == 3
    assert total([one, other], "requests_rejected_total", reason="overloaded") == 0


@simulated
async def test_a_limit_on_tokens_counts_prompts_and_answers_but_not_cache_hits(files, keys):
    router = make_router(files)
    add_worker("only", router, step_seconds=lambda tokens: 1e-4)
    for length, tokens in ((500, 1), (500, 1), (500, 1), (500, 300)):
        call = Call(request([2] * length, tokens), caller=keys["thrifty"])
        assert (await call.make(lambda: router)).refusals == 0
    with pytest.raises(OverloadedError, match="600 tokens a minute") as refusal:
        await generate(router, keys["thrifty"], request())
    assert refusal.value.retry_after == pytest.approx(20.6, abs=0.3)
    assert total([router], "key_prompt_tokens_total", key="thrifty") == 2000
    assert total([router], "key_generated_tokens_total", key="thrifty") == 303
    assert total([router], "key_requests_open") == 0


@simulated
async def test_a_limit_on_tokens_counts_those_that_a_resumed_stream_brings(files, keys):
    router = make_router(files)
    add_worker("only", router, step_seconds=lambda tokens: 1e-4)
    first = (await Call(request(max_tokens=1)).make(lambda: router)).generation
    resume = Resume(fingerprint=first.fingerprint, choices=((0, (1,) * 800),))
    await Call(replace(request(max_tokens=801), resume=resume), caller=keys["thrifty"]).make(
        lambda: router
    )
    with pytest.raises(OverloadedError, match="600 tokens a minute"):
        await generate(router, keys["thrifty"], request())


@simulated
async def test_a_lower_limit_does_not_turn_what_was_spent_into_debt(tmp_path):
    def with_limit(limit):
        (tmp_path / "keys").write_text(f"k tokens_per_minute={limit}\n")
        return read_access(api_key_file=str(tmp_path / "keys"))

    access = with_limit(60_000)
    identify(access, "Bearer k").rates.tokens.spend(60_000)
    access.keyring.replace(with_limit(60).keyring.keys)
    with pytest.raises(OverloadedError) as refusal:
        identify(access, "Bearer k").rates.check()
    assert refusal.value.retry_after == pytest.approx(1)


@simulated
async def test_a_priority_is_held_to_the_keys_limit(files, keys):
    router = make_router(files, max_jobs_per_worker=8)
    add_worker("only", router)
    assert (await generate(router, keys["modest"], request(priority=-5))).priority == 1
    assert (await generate(router, keys["modest"], request(priority=7))).priority == 7
    assert await admitted_of(router, keys["modest"], priority=-5) == 4


@pytest.mark.parametrize(
    ("windows", "pages", "length"),
    [((None,), 64, 500), ((None, 32), 76, 280), ((None, 32), 76, 550)],
)
@simulated
async def test_a_long_prompt_ends_beside_a_key_that_keeps_coming_back(
    files, keys, windows, pages, length
):
    """Each short request evicts more of the long one than the pause after it can compute again."""
    router = make_router(files)
    add_timed_worker(router, layout=Layout(windows), pages=pages, max_context=1000, step_tokens=128)

    async def come_back():
        for number in count():
            await Call(request(prompt(number, length), 4), caller=keys["flood"]).make(
                lambda: router
            )
            await asyncio.sleep(0.1)

    short = asyncio.create_task(come_back())
    async with asyncio.timeout(30):
        call = await Call(request([7] * 950, 20), caller=keys["quiet"]).make(lambda: router)
    short.cancel()
    assert call.answers[0].finish == "length"


class Eager(Drafter):
    def propose(self, sequences):
        return [DraftToken(1, 1.0) for _ in sequences]


@simulated
async def test_one_keys_drafts_do_not_lengthen_anothers_steps(files, keys):
    router = make_router(files)
    engine = add_timed_worker(router, max_running=16, step_tokens=128)
    engine.speculator = Speculator(Eager(), fixed_depth=12, drafts_per_step=128)
    usual, usual_seconds = await timed_calls(router, keys["quiet"], 20, 1000)
    await router.reset_cache()
    flood = Flood([router], keys["flood"], 10, 10, 200)
    await asyncio.sleep(2)
    calls, seconds = await timed_calls(router, keys["quiet"], 20, 1000)
    flood.stop()
    assert [call.answers for call in calls] == [call.answers for call in usual]
    assert max(seconds) < 2 * min(usual_seconds)
    assert all(call.generation.usage.rejected_drafts for call in calls)
