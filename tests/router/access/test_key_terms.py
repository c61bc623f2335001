"""Names, weights and limits in key files, their reloading, and usage by key."""

import os
from pathlib import Path

import httpx
import pytest

from instep_core.errors import ConfigError
from instep_router.access.config import read_access
from instep_router.access.gate import identify
from instep_router.access.key_files import KeyWatcher
from instep_router.access.keyring import Terms, key_digest
from instep_router.observability.key_metrics import MAX_NAMES, KeyMetrics
from tests.support.fake_worker import FakeWorker, serve, wait_until


def read(path, text):
    path.write_text(text)
    return read_access(api_key_file=str(path))


def watch(access):
    return KeyWatcher(access.key_sources, access.keyring.keys)


def settled(watcher):
    assert watcher.poll() is None, "One read may see a write that is under way."
    return watcher.poll()


def digests(*keys):
    return {key_digest(key.encode()) for key in keys}


def test_keys_of_one_name_are_one_tenant_with_separate_caches(tmp_path):
    text = "old , new\tname=a weight=2.5\nspare name=a tokens_per_minute=1_000\nx, name=\n"
    access = read(tmp_path / "keys", text)
    old, new, spare, x, padded = (
        identify(access, f"Bearer {key}") for key in ("old", "new", "spare", "x", "name=")
    )
    assert old.terms == spare.terms == Terms(name="a", weight=2.5, tokens_per_minute=1000)
    assert old.tenant == new.tenant and old.rates is spare.rates and old.owner != new.owner
    assert x.terms == padded.terms == Terms() and x.tenant != padded.tenant


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("hush-hush words", "unknown word"),
        ("k hush=1", "unknown word"),
        ("k weight=0", "bad weight"),
        ("k weight=nan", "bad weight"),
        ("k requests_per_minute=1.5", "whole number"),
        ("k min_priority=hush", "bad min_priority"),
        ("hush-hush name=my-hush-hush", "bad name"),
        ('k name=a"b', "bad name"),
        ("k name=other", "bad name"),
        (" weight=3", "where a key is expected"),
        ("hush, name=chat", "where a key is expected"),
        ("hush,Weight=3,min_priority=1", "where a key is expected"),
        ("k name=a weight=2", "another weight"),
    ],
)
def test_a_mistake_names_its_line_and_quotes_nothing(tmp_path_factory, line, message):
    with pytest.raises(ConfigError, match=f"Line 2 .*{message}") as caught:
        read(tmp_path_factory.mktemp("keys") / "keys", f"first name=a weight=1\n{line}\n")
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    "text",
    [None, "", "# none\n", "one\ntw", "one\ntwo name=b", "one weight=\n", "\0\0\0", "root\n"],
)
def test_a_broken_or_half_written_file_keeps_the_old_keys(tmp_path, caplog, text):
    (file := tmp_path / "keys").write_text("one\ntwo name=b requests_per_minute=5\n")
    watcher = watch(read_access(api_key_file=str(file), api_key="flag", admin_key="root"))
    file.unlink() if text is None else file.write_text(text)
    assert [watcher.poll() for _ in range(4)] == [None] * 4
    assert caplog.text.count("The keys stay as they were") == 1

    file.write_text("three\n")
    keys = settled(watcher)
    assert (keys.api.keys(), keys.admin.keys()) == (digests("flag", "three"), digests("root"))
    assert watcher.poll() is None


def test_a_secret_is_followed_when_kubernetes_swaps_its_link(tmp_path):
    def project(version, entries):
        (tmp_path / version).mkdir()
        for name, text in entries.items():
            (tmp_path / version / name).write_text(text)
        (tmp_path / "..data_tmp").symlink_to(version)
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")
        for name in entries:
            if not (tmp_path / name).is_symlink():
                (tmp_path / name).symlink_to(Path("..data", name))

    project("..1", {"ann": "one", "bob": "two"})
    watcher = watch(read_access(api_key_file=str(tmp_path)))
    project("..2", {"ann": "three weight=4", "cy": "four"})
    assert settled(watcher).api == {
        key_digest(b"three"): Terms(name="ann", weight=4),
        key_digest(b"four"): Terms(name="cy"),
    }


def test_a_flag_does_not_take_a_term_for_a_key():
    with pytest.raises(ConfigError, match="--api-key has a word such as name="):
        read_access(api_key="hush,name=chat")


def test_an_editors_backup_does_not_keep_a_withdrawn_key(tmp_path):
    (tmp_path / "ann").write_text("old\n")
    watcher = watch(read_access(api_key_file=str(tmp_path)))
    (tmp_path / "ann").rename(tmp_path / "ann~")
    (tmp_path / "#ann#").write_text("o\n")
    (tmp_path / "ann").write_text("new name=ann\r\n", encoding="utf-16")
    assert settled(watcher).api == {key_digest(b"new"): Terms(name="ann")}


def test_keys_from_a_pipe_outlast_a_reload(tmp_path):
    reading, writing = os.pipe()
    os.write(writing, b"piped")
    os.close(writing)
    (file := tmp_path / "keys").write_text("one\n")
    watcher = watch(read_access(api_key_file=[f"/dev/fd/{reading}", str(file)]))
    os.close(reading)
    file.write_text("two\n")
    assert settled(watcher).api.keys() == digests("piped", "two")


def test_a_limit_is_a_429_that_a_reload_does_not_reset(tmp_path):
    access = read(file := tmp_path / "keys", "sk-1 name=ann requests_per_minute=1\nsk-2\n")
    with (
        serve(FakeWorker(), access=access) as served,
        httpx.Client(base_url=served.url, trust_env=False) as http,
    ):

        def ask(key):
            body = {"prompt": [1, 2, 3], "max_tokens": 2}
            return http.post("/v1/completions", json=body, headers={"x-api-key": key})

        assert [ask(key).status_code for key in ("sk-1", "sk-2", "sk-1")] == [200, 200, 429]
        access.keyring.replace(read(file, "sk-3 name=ann requests_per_minute=1\n").keyring.keys)
        assert ask("sk-1").status_code == 401
        assert 1 <= int(ask("sk-3").headers["retry-after"]) <= 60
        metrics = http.get("/metrics").text
    counts = [line for line in metrics.splitlines() if line.startswith("instep_key_requests_total")]
    assert [(line.split('"')[1], line.split()[-1]) for line in counts] == [
        ("unnamed", "1.0"),
        ("ann", "1.0"),
    ]


def test_appends_that_overtake_their_warming_pay_for_their_own_tokens(tmp_path):
    worker = FakeWorker()
    worker.hold_after = 0
    with (
        serve(worker, access=read(tmp_path / "keys", "sk-1 tokens_per_minute=600\n")) as served,
        httpx.Client(base_url=served.url, trust_env=False, headers={"x-api-key": "sk-1"}) as http,
    ):
        http.post("/v1/contexts", json={"id": "a", "tokens": [5] * 400}).raise_for_status()
        for warmings in range(1, 5):
            wait_until(lambda warmings=warmings: len(worker.jobs) == warmings)
            http.post("/v1/contexts/a/append", json={"tokens": [6]}).raise_for_status()
        wait_until(lambda: len(worker.jobs) == 5)
        # The last one must end too, or the worker would report a miss, which the key does pay for.
        http.delete("/v1/contexts/a").raise_for_status()
        wait_until(lambda: len(worker.cancelled) == 5)
        worker.hold_after = None
        body = {"prompt": [5], "max_tokens": 1}
        assert http.post("/v1/completions", json=body).status_code == 200


def test_labels_are_bounded():
    metrics = KeyMetrics()
    for number in range(MAX_NAMES + 50):
        metrics.of(f"team-{number}").requests += 1
    counts = {s.labels["key"]: s.value for s in next(metrics.collect()).samples}
    assert (len(counts), counts["team-0"], counts["other"]) == (MAX_NAMES + 2, 1, 50)
