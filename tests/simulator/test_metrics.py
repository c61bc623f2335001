import asyncio
import re
import subprocess
from pathlib import Path

import pytest
from prometheus_client import generate_latest

from tests.simulator.machines import make_router, total
from tests.simulator.stage import add_worker, link, simulated, start
from tests.support.programs import program


@simulated
async def test_sums_over_routers_count_everything_once(files):
    routers = [make_router(files) for _ in range(3)]
    workers = [add_worker(f"w{number}", *routers, drafts=2) for number in range(2)]
    calls = [start(router, seed=seed) for router in routers for seed in range(2)]
    await asyncio.sleep(0.6)
    assert total(routers, "requests_running") == total(routers, "worker_requests") == 6
    assert total(routers, "workers_ready") == total(routers, "workers") == 2
    assert total(routers, "kv_pages_capacity") == 800
    await asyncio.gather(*calls)

    await asyncio.sleep(1)
    await routers[0].close()  # It counted both workers. Another takes over where it stopped.
    await start(routers[2])
    late = make_router(files)
    for worker in workers:
        worker.routes[late] = worker.routes[routers[1]]
        link(late, worker)
    await asyncio.sleep(2)

    routers.append(late)
    loads = [worker.engine.load() for worker in workers]
    assert total(routers, "steps_total") == sum(load.steps_total for load in loads)
    accepted = sum(sum(load.accepted_drafts_total) for load in loads)
    assert total(routers, "draft_tokens_accepted_total") == accepted > 0
    assert total(routers, "generated_tokens_total") == 700
    assert total(routers, "requests_finished_total") == 7
    assert total(routers, "workers_ready") == 2
    assert total(routers, "routers_serving") == 3


@simulated
async def test_the_reference_lists_every_metric(files):
    families = make_router(files).metrics.registry.collect()
    served = {family.name + "_total" * (family.type == "counter") for family in families}
    page = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    assert served <= set(re.findall(r"^\| `(instep_\w+)", page, re.MULTILINE))


@pytest.mark.deploy
@simulated
async def test_promtool_accepts_the_metrics(files):
    router = make_router(files)
    add_worker("w0", router, drafts=2)
    await start(router)
    check_with_promtool(generate_latest(router.metrics.registry))


def check_with_promtool(exposition):
    result = subprocess.run(
        [program("promtool"), "check", "metrics"], input=exposition, capture_output=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
