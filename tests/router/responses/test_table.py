"""The rules of the store of responses, which hold alike in memory and in Redis."""

import asyncio
import random

import pytest

from instep_router.contexts.redis_link import RedisLink
from instep_router.contexts.table_backend import own_table
from instep_router.responses.redis_table import RedisResponseTable
from instep_router.responses.table import RECORD_BYTES, ResponseTable
from tests.support.fake_worker import wait_until

IDLE = 600.0
ROOM = 4 * (RECORD_BYTES + 2)


@pytest.fixture(params=["memory", pytest.param("redis", marks=pytest.mark.redis)])
def call(request):
    with asyncio.Runner() as runner:
        link = None
        if request.param == "redis":
            link = RedisLink(request.getfixturevalue("redis").url)
        table = RedisResponseTable(link) if link else own_table(ResponseTable())
        yield lambda *arguments: runner.run(table(*arguments))
        if link:
            runner.run(link.close())


def save(call, name, parent="", idle=IDLE):
    """`ROOM` holds four."""
    return bool(call("save", name, parent, name[-1].encode(), b"r", idle, ROOM))


def kept(call, names):
    return "".join(name for name in names if call("response", name, IDLE))


def test_the_oldest_goes_first_and_a_chain_in_use_stays_whole(call):
    assert all(save(call, *names) for names in ("a", "ba", "x", "y", "cb", "dc"))
    assert call("history", "d", IDLE) == ("", (b"d", b"c", b"b", b"a"))
    assert kept(call, "xy") == ""
    assert save(call, "z")
    assert kept(call, "abcdz") == "abcz"


def test_a_chain_that_cannot_fit_is_not_stored_and_drops_nothing(call):
    assert all(save(call, *names) for names in ("a", "ba", "cb", "dc"))
    assert not save(call, "e", "d")
    assert kept(call, "abcde") == "abcd"


def test_a_deleted_ancestor_is_named_and_its_room_is_free(call):
    assert all(save(call, *names) for names in ("x", "a", "ba", "cb"))
    assert [bool(call("delete", "b")) for _ in range(2)] == [True, False]
    assert call("history", "c", IDLE) == ("b", ())
    assert save(call, "y")
    assert kept(call, "xacy") == "xacy"


def test_eviction_never_cuts_a_chain(call):
    rng, names, longest = random.Random(0), [], 0
    for number in range(100):
        parent = rng.choice(["", *names[-3:]])
        missing, items = call("history", parent, IDLE)
        assert missing in ("", parent)
        longest = max(longest, len(items))
        if not missing and save(call, f"n{number}", parent, rng.choice([60.0, IDLE])):
            names.append(f"n{number}")
    assert longest == 4


def test_an_unused_one_expires(call):
    assert save(call, "a", idle=0.05)
    # With no idle time of its own, a look does not keep it longer.
    wait_until(lambda: not call("response", "a", 0.0))
    assert not call("delete", "a")


def test_an_idle_table_empties_itself():
    now = [0.0]
    table = ResponseTable(clock=lambda: now[0])
    table.save("a", "", b"a", b"r", 10, ROOM)
    now[0] = 9
    table.save("b", "a", b"b", b"r", 10, ROOM)
    now[0] = 18
    assert table.expire() == 2
    now[0] = 19
    assert (table.expire(), table.stored_bytes) == (0, 0)
