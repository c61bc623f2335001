"""Images, contexts and a second router, with a real prefill worker and a real decode worker."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

from instep._local.link import LocalLink
from instep_core.config import EngineConfig
from instep_workers.worker import Worker
from tests.support.contexts import SAMPLED, ContextClient, ok
from tests.support.engines import random_prompt
from tests.support.fake_worker import serve, wait_until
from tests.support.local import WorkerPeers
from tests.support.pictures import asking, noise
from tests.support.vision import save_vision_model

OPTIONS = SAMPLED | {"seed": 5, "ignore_eos": True}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Two routers share both workers. The `lone` router knows only the decode worker."""
    model = str(save_vision_model(tmp_path_factory.mktemp("gemma4"), "gemma4", tokenizer=True))
    config = EngineConfig(model=model, threads=1, cache_tokens=2048, step_tokens=32, draft="none")
    peers = WorkerPeers()
    with contextlib.ExitStack() as stack:

        def link(name):
            made = stack.enter_context(contextlib.closing(LocalLink(peers[name])))
            made.info = replace(made.info, prefill_only=name == "w1")
            return made

        for name in ("w0", "w1"):
            peers[name] = Worker(config, peers=peers)
        clients = []
        for links in [[link(name) for name in names] for names in (["w0"], peers, peers)]:
            served = stack.enter_context(serve(*links, model=model, prefill_threshold=100))
            workers = served.server.router.pool.workers.values()
            wait_until(lambda workers=workers: all(worker.load.sources for worker in workers))
            clients.append(stack.enter_context(ContextClient(served)))
        lone, *routers = clients
        yield SimpleNamespace(lone=lone, routers=routers, decode=peers["w0"], prefill=peers["w1"])


def reset(site):
    ok(site.routers[0].post("/v1/cache/reset"))
    for router in site.routers:
        wait_until(lambda router=router: not router.metric("directory_entries"))


def was_handed_on(reply):
    usage = reply["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1


def test_the_decode_worker_encodes_no_image(site):
    text = {"role": "system", "content": "one two " * 70}
    messages = [text, asking(noise(seed=1)), {"role": "assistant", "content": "Sand."}]
    messages.append(asking(noise(30, 50, 2)))
    options = {"seed": 5, "max_tokens": 8, "logprobs": True, "ignore_eos": True}
    reset(site)
    handed = ok(site.routers[0].chat(messages, **options))
    encoded = [worker.load().images_encoded_total for worker in (site.decode, site.prefill)]
    assert was_handed_on(handed) and encoded == [0, 2]
    reset(site)
    assert ok(site.lone.chat(messages, **options))["choices"] == handed["choices"]


def test_a_context_grows_through_the_prefill_worker(site):
    def two_turns(client):
        reset(site)
        name, replies = client.create(), []
        for seed in (1, 2):
            client.do(name, "append", tokens=list(random_prompt(200, seed)))
            wait_until(lambda: is_warm(client.read(name)))
            replies.append(client.do(name, "generate", **OPTIONS)["choices"])
        return replies

    def is_warm(context):
        return context["cached_tokens"] >= context["length"] - 1

    def computed():
        return [worker.load().computed_tokens_total for worker in (site.decode, site.prefill)]

    cold, before = two_turns(site.lone), computed()
    assert two_turns(site.routers[0]) == cold
    by_decoder, by_prefiller = (now - then for now, then in zip(computed(), before, strict=True))
    assert by_decoder < 40 and 398 <= by_prefiller < 420


def test_two_routers_share_a_prefill_worker(site):
    def ask(client, seed):
        return ok(client.complete(list(random_prompt(300, seed)), **OPTIONS))

    reset(site)
    cold = [ask(site.lone, seed)["choices"] for seed in (1, 2)]
    for seeds in ((0, 1), (0, 0)):
        reset(site)
        with ThreadPoolExecutor(2) as pool:
            replies = list(pool.map(ask, site.routers, [seed + 1 for seed in seeds]))
        assert [reply["choices"] for reply in replies] == [cold[seed] for seed in seeds]
        assert all(map(was_handed_on, replies))
    wait_until(lambda: not (site.decode.load().pages_in_use or site.prefill.load().pages_in_use))
