import asyncio
import threading

import pytest

import instep
from instep_router.dispatch.admission import Admission
from tests.support.fake_worker import FakeWorker, serve

OPTIONS = {"seed": 1, "max_tokens": 3, "logprobs": 0}


@pytest.fixture
def refusals(monkeypatch):
    check, seen = Admission.check, []

    def noting(*arguments):
        try:
            check(*arguments)
        except instep.OverloadedError as error:
            seen.append(error)
            raise

    monkeypatch.setattr(Admission, "check", noting)
    return seen


def test_a_batch_may_be_larger_than_the_queue(model, llm, refusals, capsys):
    prompts = [[100 + number, 7] for number in range(300)]
    with instep.LLM(model, threads=1, cache_tokens=256) as small:
        replies = small.generate_batch(iter(prompts), echo=True, **OPTIONS)

    assert 0 < len(refusals) < 2 * len(prompts)
    assert [list(reply.choices[0].prompt.token_ids) for reply in replies] == prompts
    for at in (0, 150, 299):
        assert replies[at].choices == llm.generate(prompts[at], echo=True, **OPTIONS).choices
    assert "300/300" in capsys.readouterr().err


def test_a_batch_takes_a_seed_for_each_request(api):
    options, seeds = {"max_tokens": 4, "temperature": 2}, [5, 6, 2**64 - 1, 5]
    replies = api.generate_batch(["Hi"] * 4, seed=iter(seeds), progress=False, **options)
    assert [r.choices for r in replies] == [
        api.generate("Hi", seed=seed, **options).choices for seed in seeds
    ]
    assert len({reply.choices[0].text for reply in replies}) == 3
    chats = api.chat_batch([[{"role": "user", "content": "Hi"}]] * 2, seed=[8, 9], max_tokens=1)
    assert [reply.seed for reply in chats] == [8, 9]
    with pytest.raises(instep.InvalidRequestError, match="seed has 2 entries for 3 requests"):
        api.generate_batch(["Hi"] * 3, seed=[1, 2])
    with pytest.raises(instep.InvalidRequestError, match="seed is 'x'"):
        api.generate_batch(["Hi"] * 2, seed=[1, "x"])


def test_a_failure_loses_no_other_answer(api, capsys):
    good = [{"role": "user", "content": "Hi"}]
    with pytest.raises(instep.BatchError, match=r"2 of 4 requests failed.*index 1") as failed:
        api.chat_batch([good, [{"role": "usr"}], "Hi", good], progress=False, **OPTIONS)

    first, unknown_role, no_list, last = failed.value.results
    assert first.choices == last.choices == api.chat(good, **OPTIONS).choices
    assert type(unknown_role) is type(no_list) is instep.InvalidRequestError
    assert api.chat_batch([], progress=False) == []
    assert capsys.readouterr().err == ""


def test_one_string_is_not_a_batch_of_its_letters(llm):
    with pytest.raises(instep.InvalidRequestError, match="expected a list"):
        llm.generate_batch("Hi")


def test_a_batch_waits_while_another_caller_fills_the_queue(refusals):
    worker = FakeWorker()
    worker.hold_after = 1

    async def batch(target):
        async with instep.AsyncClient(target) as client:
            return await client.generate_batch(["a", "b", "c"], progress=False, max_tokens=1)

    with serve(worker, max_jobs_per_worker=1) as served, instep.Client(served.grpc_target) as other:
        stream = other.stream_generate("Hi")
        next(stream)
        threading.Timer(0.5, stream.close).start()
        replies = asyncio.run(batch(served.grpc_target))

    assert refusals
    assert [reply.choices[0].token_ids for reply in replies] == [(100,)] * 3
