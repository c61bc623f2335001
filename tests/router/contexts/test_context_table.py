"""The table in memory, and routers that share one."""

import ast
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from instep_cluster.actors import context_actor
from instep_router.contexts import service, table
from instep_router.contexts.table import ContextTable, digest
from instep_router.registry import table as registry_table
from instep_router.responses import table as response_table
from tests.support.contexts import CONTEXTS, ContextClient, refusal
from tests.support.fake_worker import FakeWorker, serve, wait_until

LEASE, IDLE = 2, 10


@pytest.fixture
def clock():
    return SimpleNamespace(now=0)


@pytest.fixture
def contexts(clock):
    return ContextTable(clock=lambda: clock.now)


def write(contexts, name, data, *, idle=IDLE, max_contexts=2, max_bytes=100):
    assert contexts.take(name, "writer", LEASE, idle)[0]
    outcome = contexts.save(name, "writer", data, idle, max_contexts, max_bytes)
    contexts.release(name, "writer")
    return outcome


def test_idle_contexts_expire_and_free_their_place(contexts, clock):
    write(contexts, "used", b"12")
    write(contexts, "idle", b"345")
    clock.now = 9
    contexts.load("used", IDLE)
    assert write(contexts, "third", b"6") == "too many"
    clock.now = 11
    assert write(contexts, "third", b"6") == "done"
    assert (contexts.load("idle", IDLE), contexts.load("used", IDLE)) == (None, b"12")
    assert contexts.stored_bytes == 3


def test_each_context_expires_by_its_own_routers_time(contexts, clock):
    write(contexts, "long", b"1", idle=100)
    write(contexts, "short", b"2")
    clock.now = 11
    assert (contexts.load("short", IDLE), contexts.load("long", IDLE)) == (None, b"1")


def test_a_context_may_shrink_although_the_limit_has_been_lowered(contexts):
    write(contexts, "big", b"12345")
    assert write(contexts, "big", b"123456", max_bytes=2) == "no memory"
    assert write(contexts, "big", b"1234", max_bytes=2) == "done"


def test_a_lease_that_ran_out_is_taken_back_only_if_nothing_changed(contexts, clock):
    write(contexts, "one", b"old")
    assert contexts.take("one", "ann", LEASE, IDLE) == (True, b"old")
    assert contexts.take("one", "bob", LEASE, IDLE) == (False, None)
    clock.now = 3
    assert contexts.delete("one", "ann") == "lease lost"
    assert not contexts.renew("one", "ann", "", LEASE, IDLE)
    assert contexts.renew("one", "ann", digest(b"old"), LEASE, IDLE)

    clock.now = 6
    assert contexts.take("one", "writer", LEASE, IDLE)[0]
    assert not contexts.renew("one", "ann", digest(b"old"), LEASE, IDLE)
    write(contexts, "one", b"new")
    assert not contexts.renew("one", "ann", digest(b"old"), LEASE, IDLE)
    assert contexts.save("one", "ann", b"late", IDLE, 2, 100) == "lease lost"
    assert contexts.load("one", IDLE) == b"new"


def test_the_leases_of_dead_routers_are_forgotten(contexts, clock):
    contexts.take("never made", "ann", LEASE, IDLE)
    assert contexts.expire() == 1
    clock.now = 3
    assert contexts.expire() == 0


@pytest.mark.parametrize("module", [table, response_table, registry_table, context_actor])
def test_what_is_sent_to_the_head_needs_no_instep_there(module):
    imported = set()
    for node in ast.walk(ast.parse(Path(module.__file__).read_text())):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module)
    others = {name for name in imported if name.partition(".")[0] not in sys.stdlib_module_names}
    assert others <= {"ray", table.__name__, response_table.__name__, registry_table.__name__}


@pytest.fixture(scope="module")
def pair():
    """Two routers on one table, which a test may replace."""
    pair = SimpleNamespace(table=ContextTable(), worker=FakeWorker())

    async def call(method, *arguments):
        return getattr(pair.table, method)(*arguments)

    with (
        serve(pair.worker, shared_table=call) as one,
        serve(FakeWorker(), shared_table=call) as other,
        ContextClient(one) as pair.one,
        ContextClient(other) as pair.other,
    ):
        yield pair


@pytest.fixture
def generating(pair, clock):
    """A context that the first router holds, and a function that lets its answer end."""
    pair.table = ContextTable(clock=lambda: clock.now)
    pair.worker.jobs.clear()
    name = pair.one.create(tokens=[7])
    pair.worker.hold_after = 1

    def finish():
        pair.worker.hold_after = None
        return reply.result()

    with ThreadPoolExecutor() as pool:
        reply = pool.submit(pair.one.call, name, "generate", max_tokens=2)
        wait_until(lambda: any(job.sampling.max_tokens for job in pair.worker.jobs))
        yield name, finish
        finish()


def test_routers_share_contexts_and_their_locks(pair, generating, monkeypatch):
    name, finish = generating
    monkeypatch.setattr(service, "WRITE_PATIENCE", 0.05)
    assert "is busy" in refusal(pair.other.call(name, "reset"), 409)
    finish()
    assert pair.other.tokens(name) == [7, 100, 101]


def test_an_answer_outlasts_a_pause_longer_than_its_lease(pair, generating, clock):
    name, finish = generating
    clock.now = 35
    assert finish().json()["length"] == 3
    assert pair.other.tokens(name) == [7, 100, 101]


def test_a_paused_writer_does_not_overwrite_the_next(pair, generating, clock):
    name, finish = generating
    clock.now = 35
    pair.other.do(name, "append", tokens=[9])
    assert "lost its hold" in refusal(finish(), 409)
    assert pair.one.tokens(name) == [7, 9]


def test_a_lost_table_is_named_until_its_contexts_would_have_expired(pair, generating, clock):
    name, finish = generating
    pair.table = ContextTable(restarted=True, clock=lambda: clock.now)
    clock.now = 5
    for reply in (finish(), pair.other.get(f"{CONTEXTS}/{name}")):
        message = refusal(reply, 404)
        assert "lost when the process that kept them died, and was replaced 5 s ago" in message
        assert "never created" not in message
    clock.now = 3600
    assert "lost" not in refusal(pair.other.get(f"{CONTEXTS}/{name}"), 404)
