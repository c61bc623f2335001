"""`system_fingerprint` covers all that the router adds to an answer, and a request can pin it."""

import asyncio
import json
import shutil

import httpx
import pytest

import instep
from instep_core.checkpoint.model_files import resolve_model
from instep_router.config import RouterConfig
from instep_router.router import Router
from tests.support.fake_worker import MODEL, FakeWorker, serve

CHAT = [{"role": "user", "content": "Hi"}]


def edit(name, change):
    def apply(folder):
        settings = json.loads((folder / name).read_text())
        change(settings)
        (folder / name).write_text(json.dumps(settings))

    return apply


def setting(name, **values):
    return edit(name, lambda settings: settings.update(values))


@pytest.fixture
def fingerprint_after(tmp_path_factory):
    async def fingerprint(change, engine_id="fake"):
        folder = tmp_path_factory.mktemp("model")
        for path in resolve_model(MODEL).folder.glob("*.json"):
            shutil.copyfile(path, folder / path.name)
        change(folder)
        files = resolve_model(str(folder), weights=False)
        router = Router(RouterConfig(model=str(folder)), files)
        worker = FakeWorker(engine_id=engine_id)
        router.pool.attach("w0", worker.info, worker)
        try:
            return router.model("").fingerprint
        finally:
            await router.close()

    return lambda *arguments: asyncio.run(fingerprint(*arguments))


def test_it_changes_with_whatever_changes_an_answer(fingerprint_after):
    changes = [
        lambda _: None,
        setting("generation_config.json", temperature=0.5),
        setting("generation_config.json", eos_token_id=[2, 7]),
        setting("tokenizer_config.json", chat_template="{{ messages[0].content }}"),
        edit("tokenizer.json", lambda tokenizer: tokenizer["model"]["merges"].pop()),
    ]
    found = [*map(fingerprint_after, changes), fingerprint_after(changes[0], "other")]
    assert len(set(found)) == len(found)
    same = setting("generation_config.json", transformers_version="9", temperature=1)
    assert fingerprint_after(same) == found[0]


@pytest.fixture(scope="module")
def two_engines():
    workers = FakeWorker(engine_id="old"), FakeWorker(engine_id="new")
    with serve(*workers) as served:
        yield served, workers


@pytest.mark.parametrize("index", [0, 1])
def test_a_named_fingerprint_is_served_by_its_worker(two_engines, index):
    served, workers = two_engines
    named, others = served.fingerprint(f"w{index}"), len(workers[1 - index].jobs)
    body = {"messages": CHAT, "max_tokens": 2, "system_fingerprint": named}
    with instep.Client(served.grpc_target) as client:
        for _ in range(3):
            reply = httpx.post(f"{served.url}/v1/chat/completions", json=body, trust_env=False)
            assert reply.json()["system_fingerprint"] == named
            assert client.generate("Hi", system_fingerprint=named).system_fingerprint == named
    assert len(workers[1 - index].jobs) == others


def test_an_unknown_fingerprint_is_a_conflict(two_engines):
    served, _ = two_engines
    body = {"prompt": "Hi", "system_fingerprint": "fp_gone"}
    reply = httpx.post(f"{served.url}/v1/completions", json=body, trust_env=False)
    assert (reply.status_code, reply.json()["error"]["param"]) == (409, "system_fingerprint")
    assert served.fingerprint("w1") in reply.json()["error"]["message"]
    with instep.Client(served.grpc_target) as client, pytest.raises(instep.ConflictError):
        client.chat(CHAT, system_fingerprint="fp_gone")


def test_the_client_finds_the_router_with_the_fingerprint(two_engines):
    with serve(FakeWorker(engine_id="third")) as other:
        named = other.fingerprint()
        with instep.Client([two_engines[0].grpc_target, other.grpc_target]) as client:
            replies = [client.chat(CHAT, max_tokens=1, system_fingerprint=named) for _ in range(2)]
            for _ in range(2):
                replies += client.stream_chat(CHAT, max_tokens=1, system_fingerprint=named)
    assert {reply.system_fingerprint for reply in replies} == {named}
