"""Adapters in real processes: a head, two routers apart, and workers that are killed."""

import contextlib
import os
import shutil
import signal
from itertools import chain

import httpx
import pytest

from instep_workers.check.models.adapters import write_adapter
from tests.e2e.api import at_once, complete, random_prompt, stream
from tests.support.adapters import listed, load, unload
from tests.support.contexts import ok, refusal
from tests.support.server import eventually
from tests.support.shared_ray import shared_ray

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]

NAMES = ["", "flag", "policy", "dora"] * 2
ENDLESS = 8000


def ask(call, server, index, tokens):
    """Four requests share each prompt, so a page that crossed adapters would show."""
    return call(server, random_prompt(index // 4, 40), tokens, model=NAMES[index], seed=index)


def beginning(chunks, length):
    tokens, logprobs = [], []
    for chunk in chunks:
        [choice] = chunk["choices"]
        tokens += choice["token_ids"]
        logprobs += choice["logprobs"]["token_logprobs"]
        if len(tokens) >= length:
            break
    return tuple(tokens[:length]), tuple(logprobs[:length]), chunk["system_fingerprint"]


def actor_of(server, kind):
    [actor] = (p for p in server.processes() if f"ray::{kind}" in " ".join(p.cmdline()))
    return actor


def test_a_mixed_batch_outlives_its_worker_and_its_weights(dense_model, tmp_path):
    flag = write_adapter(dense_model, tmp_path / "flag", seed=1, rank=16)

    def train(seed):
        for name in ("policy", "dora"):
            write_adapter(dense_model, tmp_path / name, seed, dora=name == "dora")
            ok(load(trainer.http, name, tmp_path / name, load_inplace=True))

    with shared_ray() as ray, contextlib.ExitStack() as stack:
        # Without drafts, a step gives a stream one token at most.
        worker = ("--role", "worker", "--threads", 1, "--cache-tokens", 16_384, "--draft", "none")
        stack.enter_context(ray.launch(dense_model, *worker))
        trainer, router = (
            stack.enter_context(ray.launch(dense_model, "--role", "router", *flags))
            for flags in (["--lora", f"flag={flag}"], [])
        )
        for server in (trainer, router):
            server.wait_until_ready()
        [victim] = router.settled(1)
        train(seed=2)
        old = listed(router.http)

        streams = [ask(stream, router, index, ENDLESS) for index in range(len(NAMES))]
        firsts = at_once(next, streams)
        train(seed=3)
        ok(unload(trainer.http, "dora"))
        assert listed(router.http)["policy"] != old["policy"]
        os.kill(victim["pid"], signal.SIGKILL)
        eventually(lambda: victim["id"] not in (w["id"] for w in router.workers() if w["pid"]))
        # No stream has more tokens than this yet.
        length = int(sum(s.metrics()["instep_steps_total"] for s in (trainer, router))) + 32
        seen = [beginning(chain([a], b), length) for a, b in zip(firsts, streams, strict=True)]
        for each in streams:
            each.close()
        assert router.metrics()["instep_failovers_total"] == len(NAMES)

        # Only the flag's copy is left: the others were held by those requests alone.
        flag_bytes = (flag / "adapter_model.safetensors").stat().st_size
        eventually(lambda: router.metrics()["instep_adapter_snapshot_bytes"] < 1.1 * flag_bytes)

        trainer.settled(1, without=[victim["id"]])
        train(seed=2)
        ok(router.http.post("/v1/cache/reset"))
        alone = [ask(complete, router, index, length) for index in range(len(NAMES))]
        assert seen == [(each.tokens, each.logprobs, each.fingerprint) for each in alone]
        assert len({each.tokens for each in alone}) == len(NAMES)
        assert [each.cached_tokens for each in alone] == [0] * len(NAMES)

        # The routers fill a new store, and a router's replacement finds everything there.
        shutil.rmtree(flag)
        actor_of(ray.head, "RegistryActor").kill()
        for server in (trainer, router):
            eventually(lambda server=server: "puts 3 back" in server.output())
        assert "no adapter" in refusal(unload(trainer.http, "other"), 404)  # It waits for that.
        actor = actor_of(trainer, "RouterActor")
        actor.kill()

        def replaced():
            with contextlib.suppress(httpx.TransportError):
                return not actor.is_running() and trainer.http.get("/health").is_success

        eventually(replaced, 240, pause=0.2)
        assert [ask(complete, trainer, index, length) for index in (1, 2)] == alone[1:3]
        assert "Traceback" not in router.output() + trainer.output()
