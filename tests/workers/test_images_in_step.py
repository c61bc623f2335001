"""Images through chunks, crowds, preemption and the prefix cache."""

from dataclasses import replace

import pytest

from instep_core.errors import InvalidRequestError
from tests.support.engines import SAMPLED, fresh_engine, random_prompt
from tests.support.vision import VISION_FAMILIES, image_prompt


@pytest.fixture(params=VISION_FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def seer(family, vision_model):
    return vision_model(family)


def ask(driver, prompt, sampling=SAMPLED):
    tokens, images = prompt
    return driver.generate(tokens, sampling, images=tuple(images))


@pytest.mark.parametrize("chunk", [1, 7, 20])
def test_any_chunk_size(seer, family, chunk):
    prompt = image_prompt(family)
    expected = ask(fresh_engine(seer), prompt).bits
    driver = fresh_engine(seer, step_tokens=chunk)
    assert ask(driver, prompt).bits == expected
    assert driver.engine.load().steps_total > SAMPLED.max_tokens


def test_the_cache_knows_images_by_content(seer, family):
    driver = fresh_engine(seer)
    prompt, swapped = image_prompt(family, images=(0, 1)), image_prompt(family, images=(0, 3))
    assert prompt[0] == swapped[0]
    first, again, other = (ask(driver, p) for p in (prompt, prompt, swapped))
    # Recurrent state was not saved where the two part.
    shared = 0 if family == "qwen3_5_moe" else swapped[1][1].start
    assert (again.cached, other.cached) == (len(prompt[0]) - 1, shared)
    assert again.bits == first.bits != other.bits
    assert other.bits == ask(fresh_engine(seer), swapped).bits
    assert driver.engine.load().images_encoded_total == 3


def test_a_hit_never_ends_inside_an_image_whose_tokens_see_one_another(vision_model):
    seer = vision_model("gemma4")
    tokens, (image,) = image_prompt("gemma4", images=(0,))
    prompt = tokens[: image.start + image.length], [image]
    driver = fresh_engine(seer)
    first, again = ask(driver, prompt), ask(driver, prompt)
    assert again.cached == image.start
    assert again.bits == first.bits
    assert dict(driver.engine.load().missed_tokens_total)["inside_image"] == image.length - 1


def test_crowded_and_preempted(seer, family):
    sampling = replace(SAMPLED, max_tokens=80)
    prompts = [image_prompt(family, images=(seed,), text=3, seed=seed) for seed in range(6)]
    driver = fresh_engine(seer, cache_tokens=160, step_tokens=24, encoder_cache_memory=0)
    ids = [driver.submit(tokens, sampling, images=tuple(images)) for tokens, images in prompts]
    driver.finish()
    assert driver.engine.load().preemptions_total > 0
    for job_id, prompt in zip(ids, prompts, strict=True):
        assert driver.answers[job_id].bits == ask(fresh_engine(seer), prompt, sampling).bits


def test_the_encoder_cache_is_bounded_and_spares_work(vision_model):
    tile_bytes = 16 * 72 * 4
    driver = fresh_engine(vision_model("idefics3"), encoder_cache_memory=2 * tile_bytes)
    encoded = []
    for text, seed in enumerate((0, 1, 0, 2, 0, 1), start=3):
        ask(driver, image_prompt("idefics3", images=(seed,), text=text))
        encoded.append(driver.engine.load().images_encoded_total)
    assert encoded == [1, 2, 2, 3, 3, 4]
    assert driver.engine.load().encoder_cache_bytes == 2 * tile_bytes


def test_an_image_too_large_for_the_encoder_cache_is_encoded_once_for_all_its_chunks(vision_model):
    driver = fresh_engine(vision_model("qwen3_vl"), encoder_cache_memory=0, step_tokens=7)
    assert ask(driver, image_prompt("qwen3_vl", images=(0,))).finish == "length"
    load = driver.engine.load()
    assert (load.images_encoded_total, load.encoder_cache_bytes) == (1, 0)


def test_an_image_of_the_wrong_length_fails_alone(seer, family):
    tokens, (image,) = image_prompt(family, images=(0,))
    driver = fresh_engine(seer)
    bad = driver.submit(tokens, images=(replace(image, length=image.length + 1),))
    good = driver.submit(random_prompt(9, vocab=100))
    driver.finish()
    assert isinstance(driver.answers[bad].error, InvalidRequestError)
    assert driver.answers[good].finish == "length"


def test_a_text_model_refuses_images(llama):
    assert "only text" in str(ask(fresh_engine(llama), image_prompt("idefics3")).error)
