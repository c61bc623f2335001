"""Pages that a real router has handed between real workers give the bits of a cold, lone run."""

import asyncio
import contextlib
import time
from dataclasses import replace
from functools import cache

import pytest

from instep._local.link import LocalLink
from instep_core.checkpoint.model_files import resolve_model
from instep_core.config import EngineConfig
from instep_router.config import RouterConfig
from instep_router.router import Router
from instep_router.types.request import Encoded, Request, RequestOptions
from instep_workers.check.models.text import save_target
from instep_workers.worker import Worker
from tests.support.engines import random_prompt, score_bits
from tests.support.models import FAMILIES

PROMPT, TOKENS = random_prompt(150), 40


@pytest.fixture(scope="session")
def servable(tmp_path_factory):
    return cache(lambda family: str(save_target(tmp_path_factory.mktemp(family), family)))


class Site:
    """A router and its workers in this process. It is also their `Peers`."""

    def __init__(self, model):
        self.router = Router(RouterConfig(model=model, prefill_threshold=100), resolve_model(model))
        self.workers = {}
        self._links = []
        self._config = EngineConfig(
            model=model,
            threads=1,
            cache_tokens=1024,
            step_tokens=32,
            kv_load="always",
            draft="none",
        )

    def offer_blocks(self, address, query, timeout):
        return self.workers[address].offer_blocks(query)

    def read_blocks(self, address, keys, timeout):
        return self.workers[address].read_blocks(keys)

    async def add(self, name):
        worker = self.workers[name] = Worker(self._config, peers=self)
        self._links.append(LocalLink(worker))
        info = replace(worker.info, prefill_only=name == "prefill")
        self.router.pool.attach(name, info, self._links[-1])
        await until(lambda: self.router.pool.workers[name].load.sources)
        return worker

    async def answer(self, n=1):
        """The bits of each choice."""
        options = RequestOptions(seed=7, max_tokens=TOKENS, n=n, logprobs=3, ignore_eos=True)
        request = Request(prompts=(Encoded(PROMPT),), options=options)
        with await self.router.generate(request) as generation:
            return [(d.tokens, score_bits(d.logprobs)) for d in await generation.collect()]

    async def cold_answer(self, n=1):
        bits = await self.answer(n)
        await self.router.reset_cache()
        return bits

    async def aclose(self):
        await self.router.close()
        for link in self._links:
            link.close()


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.002)


def play(model, scenario):
    async def main():
        async with asyncio.timeout(120), contextlib.aclosing(Site(model)) as site:
            await scenario(site)

    asyncio.run(main())


def computed(worker):
    return worker.load().computed_tokens_total


@pytest.mark.parametrize("family", FAMILIES)
def test_disaggregated(servable, family):
    async def scenario(site):
        decoder = await site.add("decode")
        expected = await site.cold_answer(n=2)
        before = computed(decoder)
        prefiller = await site.add("prefill")

        assert await site.answer(n=2) == expected
        # Each choice computes the prompt's last token, and all of its answer but the last.
        assert computed(decoder) - before == 2 * TOKENS
        assert len(PROMPT) - 1 <= computed(prefiller) <= len(PROMPT)

    play(servable(family), scenario)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_drained_stream_computes_nothing_again(servable, family):
    async def scenario(site):
        old = await site.add("old")
        expected = await site.cold_answer()
        whole, step = computed(old), old._engine.step
        halfway = whole + len(PROMPT) + TOKENS // 2

        def step_until_halfway():
            load = old._engine.load()
            if load.running and load.computed_tokens_total >= halfway:
                time.sleep(0.002)
                return []
            return step()

        old._engine.step = step_until_halfway
        answering = asyncio.create_task(site.answer())
        await until(lambda: computed(old) >= halfway)
        new = await site.add("new")
        await site.router.pool.drain("old", 0)
        del site.workers["old"]

        assert await answering == expected
        assert computed(old) == halfway
        assert computed(new) == whole - (halfway - whole) > 0

    play(servable(family), scenario)
