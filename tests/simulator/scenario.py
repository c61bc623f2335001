"""One seed's run: traffic under faults, then the checks."""

import asyncio
import logging
import random

from instep_core.tenants import Tenant
from instep_router.access.request_context import Caller
from tests.simulator import clock
from tests.simulator.callers import Call, random_request
from tests.simulator.checks import check_all
from tests.simulator.cluster import Size
from tests.simulator.faults import DISK_FAULTS, FAULTS, FaultyCluster
from tests.simulator.machines import STALL_SECONDS
from tests.simulator.model import END_TOKEN

LARGE_EVERY = 200
"""Seeds that this divides are large. The rest cost far less, and have more faults per token."""
_LARGE = Size(
    routers=(1, 2, 2, 3),
    workers=(1, 2, 3),
    prefill_workers=(0, 0, 1, 2),
    travel=(False, True),
    real_metrics=True,
    stall_seconds=STALL_SECONDS,
    step_tokens=(24, 64),
    callers=(9,),
    turns=(1,),
    stems=2,
    choices=(1, 1, 1, 1, 3),
    answer_tokens=(1, 6, 20, 36),
    faults=(0, 2, 4, 8),
    aimed_faults=(0, 0, 2),
)
_SMALL = Size(
    routers=(1, 1, 1, 1, 1, 1, 1, 2),
    workers=(1, 1, 2, 2),
    prefill_workers=(0, 0, 1),
    travel=(True,),
    real_metrics=False,
    stall_seconds=30,
    step_tokens=(40, 64, 128, 128),
    callers=(1, 1, 2),
    turns=(1, 2),
    stems=1,
    choices=(1, 1, 1, 1, 1, 1, 2),
    answer_tokens=(1, 1, 1, 7),
    faults=(0, 0, 1),
    aimed_faults=(1, 2, 3),
)
_TENANTS = (*[Tenant("main")] * 4, Tenant("heavy", 3), Tenant("light", 0.5))
_TRAFFIC_SECONDS = 1.0
_LONGEST_RUN_SECONDS = 500


def run_seed(seed, files):
    """Returns a count of what happened. A failure names the command that replays it."""
    logging.disable(logging.CRITICAL)
    try:
        return clock.run(_run(random.Random(seed), files, _SMALL if seed % LARGE_EVERY else _LARGE))
    except Exception as error:
        raise AssertionError(
            f"Seed {seed} failed: {error!r}. Replay it with: python -m tests.simulator {seed}"
        ) from error
    finally:
        logging.disable(logging.NOTSET)


async def _run(chance, files, size):
    cluster = FaultyCluster(chance, files, size)
    stems = [chance.choices(range(END_TOKEN), k=100) for _ in range(size.stems)]
    for _ in range(chance.choice(size.faults)):
        cluster.inject_later(
            chance.random() * _TRAFFIC_SECONDS * chance.choice((1, 1, 6)),
            chance.choice(("crash", *FAULTS, *(DISK_FAULTS if cluster.disk else ()))),
        )
    try:
        async with asyncio.timeout(_LONGEST_RUN_SECONDS):
            callers = [_caller(cluster, stems, size) for _ in range(chance.choice(size.callers))]
            calls = [call for turns in await asyncio.gather(*callers) for call in turns]
            await cluster.settle()
        await check_all(cluster, calls)
    finally:
        await cluster.close()
    return _tally(cluster, calls)


async def _caller(cluster, stems, size):
    return [await _call(cluster, stems, size) for _ in range(cluster.chance.choice(size.turns))]


async def _call(cluster, stems, size):
    chance = cluster.chance
    await asyncio.sleep(chance.random() * _TRAFFIC_SECONDS * chance.choice((0.1, 0.1, 1, 1, 5)))
    request = random_request(chance, stems, size)
    caller = Caller(tenant=_TENANTS[request.options.seed % len(_TENANTS)])
    call = await Call(request, caller=caller).make(
        lambda: chance.choice(cluster.routers),
        pause=chance.choice((0, 0, 0, 0, 3)),
        patience=chance.random() * chance.choice((0.1, 1)) if chance.random() < 0.15 else None,
    )
    if cluster.travel and chance.random() < 0.6:
        cluster.inject("evict")
    prompt = call.request.prompts[0]
    if not (prompt.images or call.poisonous):  # A later turn of this conversation.
        stems.append([*prompt.tokens, *call.answers[0].tokens])
    return call


def _tally(cluster, calls):
    happened = cluster.happened
    for call in calls:
        happened["refusal"] += call.refusals
        happened["cancellation"] += call.cancelled
        happened["poison"] += call.poisonous
        happened["whole answer"] += not (call.cancelled or call.error)
        happened["move"] += len(call.generation.timeline.moves)
        happened["cached token"] += call.generation.usage.cached_tokens
        happened["accepted draft"] += call.generation.usage.accepted_drafts
    happened["run alone"] += sum(len(link.alone) for link in cluster.links)
    layout = cluster.layout
    kind = "hybrid" if layout.recurrent else "windows" if any(layout.windows) else "full attention"
    for worker in cluster.every_worker:
        happened["preemption"] += worker.engine.scheduler.preemptions
        for source, meter in worker.transfer.meters.items() if cluster.travel else ():
            happened[f"token from {source}, {kind}"] += meter.loaded_tokens
            happened["declined token"] += meter.declined_tokens
            for failure, count in meter.failures.items():
                happened[f"{source} block {failure}"] += count
    for _, entry in cluster.disk.journal if cluster.disk else ():
        happened["block left the disk"] += entry is None
    return happened
