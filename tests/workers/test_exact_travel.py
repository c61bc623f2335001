"""Pages from a tier or a peer give the bits of a cold, lone run, on every architecture."""

from dataclasses import replace

import pytest

from instep_core.kv_messages import Peer
from instep_core.messages import Probe
from instep_workers.check.driver import DriverPeers
from instep_workers.check.models.vision import VISION_FAMILIES
from instep_workers.kv_stores.disk import DiskStore
from instep_workers.kv_stores.host import HostStore
from tests.support.engines import SAMPLED, fresh_engine, random_prompt, score_bits
from tests.support.vision import image_prompt

# Two whole blocks and a tail, and longer than any small model's window.
PROMPT = random_prompt(150)
ROOM = 2**28


def cold(model, prompt=PROMPT, sampling=SAMPLED, **fields):
    return fresh_engine(model).generate(prompt, sampling, **fields)


def test_from_host_memory_after_an_eviction(model):
    driver = fresh_engine(model, cache_tokens=256, stores=[HostStore(ROOM)])
    first = driver.generate(PROMPT, SAMPLED)
    for seed in range(1, 4):
        driver.generate(random_prompt(230, seed), SAMPLED)
    assert driver.engine.cached_tokens(Probe(id="", prompt=PROMPT)) == len(PROMPT)
    again = driver.generate(PROMPT, SAMPLED)
    assert driver.loaded_tokens() == {"host": again.cached} == {"host": len(PROMPT) - 1}
    assert again.bits == first.bits == cold(model).bits


def test_from_disk_after_a_restart(model, tmp_path):
    def start():
        return fresh_engine(model, stores=[DiskStore(str(tmp_path), ROOM, "00")])

    before = start()
    job_id = before.submit(PROMPT, SAMPLED)
    while not (first := before.answers[job_id]).finish:
        before.step()
    before.engine.close()
    after, turn = start(), (*PROMPT, *first.tokens, *random_prompt(9, seed=3))
    second = after.generate(turn, SAMPLED)
    assert after.loaded_tokens() == {"disk": second.cached} == {"disk": len(turn) - 10}
    assert second.bits == cold(model, turn).bits
    after.engine.close()


def test_a_shared_first_message_comes_from_a_tier(model):
    host, shared = HostStore(ROOM), 128
    other = (*PROMPT[:shared], *[0] * 20)
    fresh_engine(model, stores=[host]).generate(other, SAMPLED, message_ends=(shared,))
    driver = fresh_engine(model, stores=[host])
    answer = driver.generate(PROMPT, SAMPLED)
    assert driver.loaded_tokens() == {"host": shared}
    assert answer.bits == cold(model).bits


def test_a_moved_stream_computes_nothing_again(model):
    old, whole = fresh_engine(model, stores=[]), cold(model)
    job_id = old.submit(PROMPT, SAMPLED)
    while len(tokens := old.answers[job_id].tokens) < 7:
        old.step()
    old.engine.cancel(job_id)
    new = fresh_engine(model, peers=DriverPeers(old=old))
    rest = new.generate(PROMPT, SAMPLED, generated=tuple(tokens), peer=Peer("old"))
    assert new.engine.load().computed_tokens_total == len(rest.tokens)
    assert (rest.tokens, score_bits(rest.scores)) == (
        whole.tokens[7:],
        score_bits(whole.scores[7:]),
    )


def test_blocks_arrive_while_a_peer_computes_the_prompt(model):
    prefill = fresh_engine(model, stores=[], step_tokens=32)
    prefill.submit(PROMPT, replace(SAMPLED, max_tokens=0))
    decode = fresh_engine(model, peers=DriverPeers(prefill=prefill))
    peer = Peer("prefill", computing=True)
    ids = [decode.submit(PROMPT, SAMPLED, peer=peer, choice=choice) for choice in range(2)]
    decode.finish()
    assert decode.loaded_tokens() == {"peer": len(PROMPT) - 1}
    for choice, job_id in enumerate(ids):
        assert decode.answers[job_id].cached == len(PROMPT) - 1
        assert decode.answers[job_id].bits == cold(model, choice=choice).bits


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_images_travel_by_their_pixels(vision_model, family):
    model, host = vision_model(family), HostStore(ROOM)
    prompt, images = image_prompt(family, images=(0,))
    others = tuple(replace(i, pixels=i.pixels[::-1], digest=i.digest[::-1]) for i in images)
    first = fresh_engine(model, stores=[host]).generate(prompt, SAMPLED, images=images)
    driver = fresh_engine(model, stores=[host])
    again = driver.generate(prompt, SAMPLED, images=images)
    assert driver.loaded_tokens() == {"host": len(prompt) - 1}
    assert driver.engine.load().images_encoded_total == 0
    assert again.bits == first.bits
    other = fresh_engine(model, stores=[host]).generate(prompt, SAMPLED, images=others)
    assert other.cached <= others[0].start
    assert other.bits == cold(model, prompt, images=others).bits
