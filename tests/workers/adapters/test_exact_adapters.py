"""Whichever adapters share a batch, a cache or a worker, each answer has its lone run's bits."""

from dataclasses import replace

import pytest

from instep_core.messages import Probe
from instep_core.prefixes import cache_scope, prefix_hashes
from instep_kernels.cpu.backend import CpuBackend
from instep_workers.check import adapters
from instep_workers.check.models.adapters import write_adapter
from instep_workers.kv_stores.host import HostStore
from tests.support.engines import GREEDY, SAMPLED, fresh_engine, random_prompt, score_bits
from tests.support.lora_files import random_adapter, snapshot
from tests.support.vision import image_prompt


@pytest.mark.parametrize(
    ("family", "precision"),
    [("llama", {"quantize": "q8_0"}), ("qwen3_5", {})],
)
def test_batched_cached_preempted_loaded_and_evicted(family, precision, tmp_path):
    assert "equal bits" in adapters.check_adapters(CpuBackend(1), family, tmp_path, **precision)


@pytest.mark.parametrize("pair", ["ngram-dense", "model-dense", "eagle3-hybrid"])
def test_with_a_drafter(pair, tmp_path):
    assert "the bits of no drafter" in adapters.check_with_drafter(CpuBackend(1), pair, tmp_path)


@pytest.mark.parametrize("family", ["llama", "nemotron_h"])
def test_an_answer_moves_on_the_old_content_after_its_folder_is_overwritten(
    family, small_model, tmp_path
):
    model, prompt = small_model(family), random_prompt(100)
    scoring = replace(SAMPLED, score_prompt=True)
    old = random_adapter(model, tmp_path)
    whole = fresh_engine(model).generate(prompt, scoring, adapter=old)
    new = snapshot(write_adapter(model, tmp_path, seed=1), model)
    cold = fresh_engine(model).generate(prompt, scoring, adapter=new)
    assert cold.bits != whole.bits

    host = HostStore(2**26)
    first = fresh_engine(model, stores=[host])
    assert first.generate(prompt, scoring, adapter=old).bits == whole.bits
    # Neither its pages, states and scores, nor its blocks in the tier, serve the new content.
    again = first.generate(prompt, scoring, adapter=new)
    assert (again.cached, again.bits) == (0, cold.bits)
    assert score_bits(again.started.prompt_scores) == score_bits(cold.started.prompt_scores)

    second = fresh_engine(model, stores=[host])
    third = snapshot(write_adapter(model, tmp_path, seed=2), model)
    fresh = second.submit(prompt, SAMPLED, adapter=third)
    moved = second.submit(prompt, SAMPLED, adapter=old, generated=tuple(whole.tokens[:10]))
    second.finish()
    assert second.answers[fresh].cached == 0 and second.answers[moved].cached
    assert score_bits(second.answers[moved].scores) == score_bits(whole.scores[10:])


def test_probes_and_kv_events_go_by_the_adapter(llama, tmp_path):
    driver, prompt = fresh_engine(llama), random_prompt(40)
    adapter = random_adapter(llama, tmp_path)
    driver.generate(prompt, replace(GREEDY, max_tokens=1), adapter=adapter, cache_salt="s")
    scope = cache_scope("s", adapter.digest)
    assert set(driver.engine.cache_changes()) == {h for _, h in prefix_hashes(prompt, (), scope)}

    def cached(**fields):
        return driver.engine.cached_tokens(Probe(id="probe", prompt=prompt, **fields))

    assert cached(cache_salt="s", adapter=adapter.digest) == len(prompt)
    assert cached(cache_salt="s") == cached(adapter=adapter.digest) == cached(cache_salt=scope) == 0


def test_adapters_share_an_images_embeddings_since_none_can_change_them(vision_model, tmp_path):
    model = vision_model("gemma4")
    (prompt, images), adapter = image_prompt("gemma4"), random_adapter(model, tmp_path / "text")
    lone = fresh_engine(model).generate(prompt, images=images, adapter=adapter)
    driver = fresh_engine(model)
    assert driver.generate(prompt, images=images).bits != lone.bits
    assert driver.generate(prompt, images=images, adapter=adapter).bits == lone.bits
    assert driver.engine.load().images_encoded_total == len(images)

    for module in (r".*vision_tower.*layers\.0.*q_proj.*", ".*embed_vision.*"):
        seeing = random_adapter(model, tmp_path / "vision", modules=module)
        assert "vision" in str(driver.generate(prompt, images=images, adapter=seeing).error)
