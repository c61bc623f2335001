"""The rules of the registry, which hold alike in memory and in Redis."""

import asyncio
import contextlib

import pytest

from instep_core.errors import InvalidRequestError
from instep_router.config import RouterConfig
from instep_router.contexts.redis_link import RedisLink
from instep_router.contexts.table_backend import own_table
from instep_router.redis_registry import RedisRegistryTable
from instep_router.registry.registry import CHUNK_BYTES, BlobGoneError, Registry, Section
from instep_router.registry.table import UPLOAD_SECONDS, RegistryTable
from tests.support.fake_worker import wait_until

LONG = 600.0


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(params=["memory", pytest.param("redis", marks=pytest.mark.redis)])
def table(request, run):
    if request.param == "memory":
        with contextlib.closing(RegistryTable()) as table:
            yield own_table(table)
    else:
        link = RedisLink(request.getfixturevalue("redis").url)
        yield RedisRegistryTable(link, RouterConfig(model="any"))
        run(link.close())


@pytest.fixture
def call(table, run):
    return lambda *arguments: run(table(*arguments))


def write(call, known, version, added=(), removed=(), keep=LONG):
    return call("write", known, version, version.encode(), added, removed, keep)


def test_a_write_needs_the_version_that_it_replaces(call):
    assert call("read", "", "", LONG, LONG) == ("", None, ())
    assert write(call, "", "one") == "written"
    assert write(call, "", "one") == "written"  # Sent twice.
    assert write(call, "", "two") == "changed"
    assert call("read", "", "", LONG, LONG) == ("one", b"one", ())
    assert call("read", "one", "", LONG, LONG) == ("one", None, ())


def test_a_blob_is_named_only_when_whole_and_is_freed_with_its_name(call):
    assert call("put", "x", 0, b"abc", 5)
    assert write(call, "", "one", [("x", 5)]) == "incomplete"
    assert call("put", "x", 1, b"de", 5)
    assert call("put", "x", 1, b"de", 5)
    assert not call("put", "y", 0, b"f", 5)
    assert write(call, "", "one", [("x", 5)]) == "written"

    # A second upload of the same content, which fails, must not take the first along.
    assert call("put", "x", 0, b"abc", 5)
    call("abandon", "x")
    assert [call("get", "x", number) for number in range(3)] == [b"abc", b"de", None]

    assert write(call, "one", "two", removed=["x"]) == "written"
    assert call("get", "x", 0) is None
    assert call("put", "y", 0, b"fghij", 5)
    call("abandon", "y")
    assert call("put", "z", 0, b"klmno", 5)


def test_a_lease_ends_and_so_does_a_registry_that_nobody_reads(call):
    write(call, "", "one", keep=0.05)
    wait_until(lambda: call("read", "one", "", 0, 0)[:2] == ("", b""))
    assert call("read", "", "a", LONG, LONG)[2] == ("a",)
    assert set(call("read", "", "b", 0.05, LONG)[2]) == {"a", "b"}
    wait_until(lambda: call("read", "", "", 0, LONG)[2] == ("a",))


def test_an_upload_that_was_left_behind_expires():
    now = [0.0]
    with contextlib.closing(RegistryTable(clock=lambda: now[0])) as table:
        for blob in "xy":
            table.put(blob, 0, b"abc", 6)
        table.write("", "one", b"one", [("x", 3)], [], 2 * UPLOAD_SECONDS)
        now[0] = UPLOAD_SECONDS
        assert (table.expire(), table.get("x", 0), table.get("y", 0)) == (2, b"abc", None)
        now[0] = 2 * UPLOAD_SECONDS
        assert (table.expire(), table.get("x", 0)) == (0, None)


def test_routers_that_write_at_once_lose_nothing(table, run):
    registries = [Registry(f"launch-{n}") for n in range(4)]
    tries = []

    async def add(registry, key):
        def change(old):
            tries.append(key)
            return Section(old.value | {key: 1}, {})

        await registry.update("counts", change)

    async def main():
        async with contextlib.AsyncExitStack() as stack:
            for registry in registries:
                await stack.enter_async_context(registry.kept_in(table))
            await asyncio.gather(*(add(registries[n % 4], str(n)) for n in range(12)))
            await asyncio.gather(*(registry.refresh() for registry in registries))

    run(main())
    assert len(tries) > 12
    assert all(set(each["counts"].value) == set(map(str, range(12))) for each in registries)


def test_a_blob_of_several_chunks_travels_and_one_too_large_leaves_nothing(table, run):
    data = bytes(range(251)) * (2 * CHUNK_BYTES // 251 + 1)
    registry = Registry("launch")

    async def store(blob, max_bytes):
        async with registry.uploaded(blob, memoryview(data), max_bytes):
            await registry.update("s", lambda _: Section({"a": blob}, {blob: len(data)}))

    async def fetch(blob):
        return b"".join([chunk async for chunk in registry.download(blob, len(data))])

    async def main():
        async with registry.kept_in(table):
            with pytest.raises(InvalidRequestError, match="--lora-store-size"):
                await store("x", len(data) - 1)
            await store("y", len(data))
            assert await fetch("y") == data
            await store("z", 2 * len(data))
            with pytest.raises(BlobGoneError):
                await fetch("y")

    run(main())
