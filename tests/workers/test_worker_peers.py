"""Real workers, with their threads, hand pages to one another and find them after a restart."""

from contextlib import ExitStack, closing
from dataclasses import replace

from instep_core.config import EngineConfig
from instep_core.kv_messages import Peer
from instep_core.messages import Job, ResetCache
from instep_core.prefixes import prefix_hashes
from instep_workers.worker import Worker
from tests.support.engines import SAMPLED, random_prompt
from tests.support.local import WorkerPeers
from tests.support.models import save_random_model

JOB = Job(id="job", prompt=random_prompt(150), sampling=SAMPLED)


def answer(worker, link):
    heard = []
    while not (heard and heard[-1].finish):
        heard += worker.receive(link, 60).progress
    return heard[0].started.cached_tokens, [score for each in heard for score in each.scores]


def test_disaggregated_then_from_disk_then_reset(tmp_path):
    model = save_random_model(tmp_path / "model")
    config = EngineConfig(
        model=str(model), cache_tokens=512, threads=1, kv_load="always", draft="none"
    )
    with_disk, peers = replace(config, kv_disk=str(tmp_path / "kv")), WorkerPeers()
    with ExitStack() as stack:
        prefill = peers["prefill"] = stack.enter_context(
            closing(Worker(replace(config, step_tokens=16), peers=peers))
        )
        decode = stack.enter_context(closing(Worker(with_disk, peers=peers)))
        link, other = decode.connect(), prefill.connect()
        decode.send(link, [replace(JOB, peer=Peer("prefill", computing=True))])
        prefill.send(other, [replace(JOB, sampling=replace(SAMPLED, max_tokens=0))])
        cached, scores = answer(decode, link)
        assert cached == len(JOB.prompt) - 1
        assert decode.load().computed_tokens_total == SAMPLED.max_tokens

    with closing(Worker(with_disk)) as worker:
        link = worker.connect()
        while not (tiers := worker.receive(link, 60).tiers):
            pass
        hashes = dict(prefix_hashes(JOB.prompt, (), ""))
        assert (tiers[0].tier, set(tiers[0].listed)) == ("disk", {hashes[64], hashes[128]})
        worker.send(link, [JOB])
        assert answer(worker, link) == (cached, scores)

        worker.send(link, [ResetCache("reset")])
        while not worker.receive(link, 60).replies:
            pass
        worker.send(link, [JOB])
        assert answer(worker, link) == (0, scores)
