"""Image encoders, and the text models that read them, agree with transformers."""

import json
import re
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file

from instep_core.checkpoint.model_files import resolve_model
from instep_core.config import EngineConfig
from instep_core.errors import InvalidRequestError
from instep_kernels.cpu.backend import CpuBackend, supported_isas
from instep_kernels.reference.backend import ReferenceBackend
from instep_workers.loading.load import load_model
from tests.support.engines import GREEDY, SMALL_VOCAB, fresh_engine
from tests.support.vision import (
    REAL_VISION_MODEL,
    VISION_FAMILIES,
    VisionOracle,
    image_prompt,
    image_span,
    random_image,
    save_vision_model,
)

BOUND = 1e-3
each_family = pytest.mark.parametrize("family", VISION_FAMILIES)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda family: save_vision_model(tmp_path_factory.mktemp(family), family))


def vision_of(folder, backend=None, quantize=None):
    config = EngineConfig(
        model=str(folder), dtype="auto" if quantize else "float32", quantize=quantize
    )
    return load_model(config, backend or CpuBackend()).model.vision


def worst_difference(served, original, family):
    tokens, spans = image_prompt(family)
    scoring = replace(GREEDY, max_tokens=1, logprobs=SMALL_VOCAB, score_prompt=True)
    answer = fresh_engine(served, dtype="float32").generate(tokens, scoring, images=spans)
    scores = (*answer.started.prompt_scores, *answer.scores)
    ours = np.array([[value for _, value in sorted(score.alternatives)] for score in scores])
    return np.abs(ours - VisionOracle(original).table(tokens, spans)).max()


@each_family
@pytest.mark.parametrize("backend", [CpuBackend, ReferenceBackend])
def test_embeddings(saved, family, backend):
    encode, oracle = vision_of(saved(family), backend()).encode, VisionOracle(saved(family))
    for image in (random_image(family, 0), random_image(family, 1)):
        np.testing.assert_allclose(encode(image), oracle.embeddings(image), rtol=0, atol=BOUND)


@each_family
@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_embeddings_have_the_same_bits_everywhere(saved, family, quantize):
    image, results = random_image(family), set()
    for threads, isa in enumerate(supported_isas(), 1):
        encode = vision_of(saved(family), CpuBackend(threads, isa), quantize).encode
        first = encode(image)
        assert not np.array_equal(encode(random_image(family, 2)), first)
        results |= {first.tobytes(), encode(image).tobytes()}
    assert len(results) == 1


@each_family
def test_every_logprob_of_a_prompt_with_two_images(saved, family):
    assert worst_difference(saved(family), saved(family), family) < BOUND


@pytest.mark.parametrize("change", [{"use_bidirectional_attention": None}, {"sliding_window": 30}])
def test_the_bound_catches_a_wrong_mask(saved, tmp_path, change):
    broken = shutil.copytree(saved("gemma4"), tmp_path / "broken")
    config = json.loads((broken / "config.json").read_text())
    assert image_prompt("gemma4")[1][0].length > config["text_config"]["sliding_window"]
    config["text_config"] |= change
    (broken / "config.json").write_text(json.dumps(config))
    assert worst_difference(broken, saved("gemma4"), "gemma4") > 10 * BOUND


def test_the_bound_catches_missing_clips(saved, tmp_path):
    broken = shutil.copytree(saved("gemma4_shared"), tmp_path / "broken")
    tensors, image = load_file(broken / "model.safetensors"), random_image("gemma4_shared")
    expected = VisionOracle(broken).embeddings(image)
    for limit in ("input_min", "input_max", "output_min", "output_max"):
        opened = {k: v * torch.inf if k.endswith(limit) else v for k, v in tensors.items()}
        save_file(opened, broken / "model.safetensors")
        assert np.abs(vision_of(broken).encode(image) - expected).max() > 10 * BOUND, limit


@each_family
def test_a_checkpoint_without_its_encoder_is_a_text_model(saved, family, tmp_path):
    folder = shutil.copytree(saved(family), tmp_path / "text")
    tensors = load_file(saved(family) / "model.safetensors")
    text = {
        k: v for k, v in tensors.items() if not re.search("vision|visual|connector|projector", k)
    }
    save_file(text, folder / "model.safetensors")
    tokens, _ = image_prompt(family, images=(), text=40)
    assert vision_of(folder) is None
    assert (
        fresh_engine(folder).generate(tokens).bits
        == fresh_engine(saved(family)).generate(tokens).bits
    )


@each_family
def test_an_image_that_does_not_fit_is_refused(saved, family):
    encode, image = vision_of(saved(family)).encode, random_image(family, start=5)
    for misfit in (
        replace(image, length=image.length + 1),
        replace(image, pixels=image.pixels[:-3]),
        replace(image, width=image.width * 4, height=image.height // 4),
    ):
        with pytest.raises(InvalidRequestError, match=r"image at token 5 .* the encoder takes"):
            encode(misfit)


def test_a_real_encoder_on_a_drawn_tile():
    tile = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(tile).ellipse((60, 100, 300, 340), "red")
    ImageDraw.Draw(tile).rectangle((330, 280, 480, 470), "blue")
    folder, image = resolve_model(REAL_VISION_MODEL).folder, image_span(np.asarray(tile), 0, 64)
    ours, expected = vision_of(folder).encode(image), VisionOracle(folder).embeddings(image)
    np.testing.assert_allclose(ours, expected, rtol=0, atol=BOUND)
