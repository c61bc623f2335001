import asyncio
import socket
from functools import partial

import pytest

from instep_cluster.node.addresses import RedisUrl, wait_for_head
from instep_cluster.process.threads import first_of, in_background
from instep_cluster.supervision import probes
from instep_cluster.supervision.probes import HUNG_SECONDS, Health, answer_probes
from instep_core.errors import InstepError
from instep_core.runtime.timers import AwakeClock
from tests.support.shared_ray import free_port, probe


def test_a_process_is_alive_until_its_loop_hangs_and_ready_only_when_it_says():
    now, port = 0.0, free_port()
    health = Health(lambda: now)

    def seen():
        return probe(port, "/livez"), probe(port, "/readyz")

    # A prober that says nothing holds up no other.
    with answer_probes(health, "127.0.0.1", port), socket.create_connection(("127.0.0.1", port)):
        now += 10 * HUNG_SECONDS  # A long download.
        assert seen() == (200, 503)
        asyncio.run(first_of(health.beat(), asyncio.sleep(0)))
        health.ready = lambda: True
        assert seen() == (200, 200)
        now += HUNG_SECONDS
        assert seen() == (503, 503)
        assert probe(port, "/other") == 404


def test_an_absent_head_is_named_with_the_flag_that_waits_longer():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(InstepError, match=f"{address}.*--join-timeout"):
            wait_for_head(address, 0)


def test_a_redis_url_gives_ray_its_parts_and_shows_no_password():
    url = RedisUrl.parse("rediss://me:p%40ss@[::1]/0\n")
    assert (url.address, url.username, url.password) == ("rediss://[::1]:6379", "me", "p@ss")
    assert "p@ss" not in repr(url)


def test_a_redis_that_refuses_the_password_says_so_before_ray_starts():
    def refuse(listener):
        with listener.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(b"-WRONGPASS invalid username-password pair\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        in_background(lambda: refuse(listener))
        url = RedisUrl.parse(f"redis://:hunter2@127.0.0.1:{listener.getsockname()[1]}")
        with pytest.raises(InstepError, match=r"--ray-redis.*invalid username-password") as refusal:
            url.check(600)
    assert "hunter2" not in str(refusal.value)


def test_a_pause_of_the_whole_process_is_no_hang(monkeypatch):
    now = 0.0
    monkeypatch.setattr(probes, "AwakeClock", partial(AwakeClock, clock=lambda: now))
    health, seen = Health(), []
    asyncio.run(first_of(health.beat(), asyncio.sleep(0)))
    for _ in range(2):
        now += 10 * HUNG_SECONDS
        seen.append(health.alive())
    assert seen == [True, False]  # By the second probe the loop has had time to run.
