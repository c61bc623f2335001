"""New weights in real processes under load, held to the bits of lone runs of each checkpoint."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import instep as api
from tests.e2e.api import complete, random_prompt, stream
from tests.support.models import save_random_model
from tests.support.server import eventually
from tests.support.shared_ray import instep, shared_ray
from tests.support.streams import scored_tokens
from tests.support.weights import unloadable, weights_alone

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]

SMALL = ("--threads", 1, "--cache-tokens", 16_384)
# One prompt for all, so that a page which crossed over would show.
PROMPT, SHORT, LONG = random_prompt(0, 70), 8, 16_000


def lone(model, tokens):
    with api.LLM(model, threads=1, cache_tokens=16_384) as llm:
        reply = llm.generate(
            PROMPT, max_tokens=tokens, seed=7, temperature=1.0, logprobs=0, ignore_eos=True
        )
    [choice] = reply.choices
    return reply.system_fingerprint, choice.token_ids, tuple(t.logprob for t in choice.logprobs)


def bits(answer):
    return answer.fingerprint, answer.tokens, answer.logprobs


@contextlib.contextmanager
def load(*routers):
    """Asks each router again and again, and gives the set of answers. Any refusal is raised."""
    seen, enough = set(), threading.Event()

    def keep_asking(router):
        while not enough.wait(0.25):
            seen.add(bits(complete(router, PROMPT, SHORT)))

    with ThreadPoolExecutor(len(routers)) as pool:
        loops = [pool.submit(keep_asking, router) for router in routers]
        try:
            eventually(lambda: seen)
            yield seen
        finally:
            enough.set()
            for loop in loops:
                loop.result()


@pytest.fixture(scope="module")
def new_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("new")
    return save_random_model(folder, seed=1, max_position_embeddings=16_384)


@pytest.fixture(scope="module")
def old_and_new(dense_model, new_model):
    return lone(dense_model, SHORT), lone(new_model, SHORT)


@pytest.fixture(scope="module")
def ray():
    with shared_ray("--cpus", 1) as cluster:
        yield cluster


def test_every_router_and_worker_process_follows(
    ray, dense_model, new_model, old_and_new, tmp_path
):
    old, new = old_and_new
    worker = (dense_model, "--role", "worker", *SMALL, "--drain-timeout", 0)
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(ray.launch(*worker)) for _ in range(2)]
        routers = [
            stack.enter_context(ray.launch(dense_model, "--role", "router")) for _ in range(2)
        ]
        for router in routers:
            router.wait_until_ready()
            router.settled(2)
        first, second = routers

        with load(*routers) as seen, ThreadPoolExecutor(1) as pool:
            refused = instep(first, "load-weights", unloadable(new_model, tmp_path / "bad"))
            assert refused.returncode == 1 and "model.norm.weight" in refused.stderr
            assert seen == {old}

            loading = pool.submit(
                instep, first, "load-weights", weights_alone(new_model, tmp_path / "good")
            )
            while not loading.done():
                assert sum(w["state"] == "ready" for w in second.workers()) >= 1
                threading.Event().wait(0.2)
            assert new[0] in loading.result().stdout
            assert [bits(complete(router, PROMPT, SHORT)) for router in routers] == [new, new]
        assert seen <= {old, new}

        before = first.settled(2)
        for process in workers:
            process.process.terminate()
        stack.enter_context(ray.launch(*worker))
        second.settled(1, without=[w["id"] for w in before])
        assert bits(complete(second, PROMPT, SHORT)) == new


def test_without_room_requests_wait_and_a_stream_keeps_its_weights(
    ray, dense_model, new_model, old_and_new
):
    old, new = old_and_new
    flags = (*SMALL, "--placement-timeout", 1, "--drain-timeout", 0)
    with ray.serve(dense_model, *flags) as server, api.Client(server.grpc_target) as client:
        [only] = server.workers()
        with load(server) as seen, ThreadPoolExecutor(1) as pool:
            with contextlib.closing(stream(server, PROMPT, LONG)) as chunks:
                read = [next(chunks)]
                loading = pool.submit(client.load_weights, new_model)
                while server.workers()[0]["state"] != "draining":
                    read += [next(chunks) for _ in range(3)]
                # Past --drain-timeout, which would end a stream that has nowhere to move.
                assert server.workers()[0]["running"]
                read += [next(chunks) for _ in range(5)]
                assert not loading.done()
            assert loading.result().system_fingerprint == new[0]
            eventually(lambda: new in seen)

            [successor] = server.settled(1, without=[only["id"]])
            assert instep(server, "drain", successor["id"]).returncode == 0
            server.settled(1, without=[successor["id"]])
        assert seen == {old, new} and "no room for a second worker" in server.output()
    tokens, logprobs = scored_tokens(read)
    assert (read[0]["system_fingerprint"], tokens, logprobs) == lone(dense_model, len(tokens))
