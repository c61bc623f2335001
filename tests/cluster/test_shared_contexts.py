"""Contexts with no Redis, in the chart's layout: a head, and a process for each role."""

import contextlib
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.contexts import CONTEXTS, ContextClient, ok, refusal
from tests.support.models import save_random_model
from tests.support.responses import RESPONSES
from tests.support.server import eventually
from tests.support.shared_ray import shared_ray

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]


def keepers(ray):
    return [p for p in ray.head.processes() if "ray::ContextActor" in " ".join(p.cmdline())]


def test_routers_share_contexts_which_outlive_them_all_and_a_loss_is_named(tmp_path):
    model = save_random_model(tmp_path, max_position_embeddings=32_768)
    with shared_ray() as ray, contextlib.ExitStack() as stack:

        def start_routers(count, *flags):
            routers = [
                stack.enter_context(ray.launch(model, "--role", "router", *flags))
                for _ in range(count)
            ]
            for router in routers:
                router.wait_until_ready()
            return routers, [stack.enter_context(ContextClient(router)) for router in routers]

        worker = ("--role", "worker", "--threads", 1, "--cache-tokens", 65_536)
        stack.enter_context(ray.launch(model, *worker))
        routers, clients = start_routers(2, "--context-memory", "400KiB")
        assert keepers(ray) == []

        with ThreadPoolExecutor(8) as pool:
            # Both routers try to start the store.
            name, _ = pool.map(lambda client: client.create(tokens=[7]), clients)

            def append(token):
                return clients[token % 2].do(name, "append", tokens=[token] * 3)["length"], token

            written = sorted(pool.map(append, range(20)))
        tokens = [7, *(token for _, token in written for _ in range(3))]
        assert [client.tokens(name) for client in clients] == [tokens] * 2

        # Too large to travel inside a call.
        large = clients[0].create(tokens=[5] * 30_000)
        assert clients[1].tokens(large) == [5] * 30_000
        clients[1].do(large, "fork")
        clients[0].do(large, "fork")
        assert "--context-memory" in refusal(clients[1].call(large, "fork"), 429)
        ok(clients[0].delete(f"{CONTEXTS}/{large}"))

        # Stored responses have an actor of their own, and none of the contexts' room.
        wide = {"type": "reasoning", "encrypted_content": "x" * 500_000}
        asked = {"input": [wide, {"role": "user", "content": "Hello"}], "max_output_tokens": 2}
        first = ok(clients[0].post(RESPONSES, json=asked))
        asked = {"input": "And?", "previous_response_id": first["id"], "max_output_tokens": 2}
        second = ok(clients[1].post(RESPONSES, json=asked))
        assert second["usage"]["input_tokens"] > first["usage"]["input_tokens"]

        for router in routers:
            for process in router.processes():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)
        (router,), (client,) = start_routers(1, "--context-idle-timeout", 20)
        assert client.tokens(name) == tokens
        assert ok(client.get(f"{RESPONSES}/{second['id']}")) == second

        (keeper,) = keepers(ray)
        keeper.kill()
        assert "the process that kept them died" in refusal(client.get(f"{CONTEXTS}/{name}"), 404)
        client.create(id=name, tokens=[8])
        assert client.do(name, "generate", max_tokens=2, ignore_eos=True)["length"] == 3

        # Empty and unused, the store ends itself, and the next call starts another.
        ok(client.delete(f"{CONTEXTS}/{name}"))
        eventually(lambda: not keepers(ray), 120, pause=0.5)
        assert client.tokens(client.create(tokens=[9])) == [9]
        assert not re.search("Traceback|Warning", router.output())
