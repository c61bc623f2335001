"""Token ids and pixels equal those of transformers' processors."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest
from transformers import AutoTokenizer, Idefics3Processor
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from instep_core.checkpoint.model_files import resolve_model
from instep_core.errors import ConfigError
from instep_core.tokenization.tokenizer import load_tokenizer
from instep_router.prompts.images.layouts import layout_of
from tests.support.pictures import asking, noise
from tests.support.vision import REAL_VISION_MODEL

SIZES = [(1, 1), (32, 32), (40, 30), (33, 65), (641, 479), (100, 301), (3000, 7), (2, 900)]
RAW = {"do_rescale": False, "do_normalize": False}


@pytest.fixture(scope="module")
def models(folders):
    found = {family: resolve_model(str(folder)) for family, folder in folders.items()}
    found["real"] = resolve_model(REAL_VISION_MODEL)
    return {name: (files, load_tokenizer(files)) for name, files in found.items()}


@pytest.fixture(scope="module")
def smolvlm_tokenizer(models):
    return AutoTokenizer.from_pretrained(models["real"][0].folder)


def layout(model, settings):
    files, tokenizer = model
    return layout_of(dataclasses.replace(files, preprocessor_config=settings), tokenizer)


def pixels(span):
    return np.frombuffer(span.pixels, np.uint8).reshape(span.height, span.width, 3)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("settings", [{}, {"patch_size": 4, "max_soft_tokens": 70, "resample": 2}])
def test_gemma(models, size, settings):
    image, processor = noise(*size), Gemma4ImageProcessorPil(**settings, **RAW)
    expected = processor([image])
    prepared = layout(models["gemma4"], settings).prepare(image)

    (span,) = prepared.spans
    count, patch = expected["num_soft_tokens_per_image"][0], processor.patch_size
    spelling = models["gemma4"][1].decode(prepared.tokens, skip_special=False)
    assert spelling == "<|image>" + "<|image|>" * count + "<image|>"
    assert (span.start, span.length) == (1, count)
    places = expected["image_position_ids"][0][: 9 * count]
    assert list((places[-1] + 1) * patch) == [span.width, span.height]
    patches = pixels(span).reshape(-1, patch, span.width // patch, patch, 3).swapaxes(1, 2)
    assert np.array_equal(patches.reshape(9 * count, -1), expected["pixel_values"][0][: 9 * count])


@pytest.mark.parametrize(
    ("name", "changes", "size"),
    [
        *(
            ("idefics3", changes, size)
            for size in SIZES
            for changes in ({}, {"size": {"longest_edge": 150}}, {"do_image_splitting": False})
        ),
        ("idefics3", {"do_resize": False}, (20, 9)),
        ("idefics3", {"do_resize": False}, (70, 33)),
        ("real", {}, (641, 479)),
        ("real", {"size": {"longest_edge": 5000}}, (31, 500)),
    ],
)
def test_idefics3(models, smolvlm_tokenizer, name, changes, size):
    files, image = models[name][0], noise(*size)
    settings = files.preprocessor_config | changes
    tile_tokens = 64 if name == "real" else 16
    images = Idefics3ImageProcessorPil.from_dict(settings | RAW)
    expected = Idefics3Processor(images, smolvlm_tokenizer, tile_tokens)([image], "<image>")
    prepared = layout(models[name], settings).prepare(image)

    assert list(prepared.tokens) == expected["input_ids"][0]
    tiles = np.stack([pixels(span) for span in prepared.spans])
    assert np.array_equal(tiles.transpose(0, 3, 1, 2), expected["pixel_values"][0])
    covered = [at for s in prepared.spans for at in range(s.start, s.start + s.length)]
    image_token = files.config["image_token_id"]
    assert covered == [at for at, token in enumerate(prepared.tokens) if token == image_token]


def test_a_whole_chat_has_the_processors_ids(folders, make_frontend):
    folder = folders["idefics3"]
    images = [noise(40, 30, 0), noise(9, 70, 1), noise(40, 30, 2)]
    messages = [
        asking(*images[:2]),
        {"role": "assistant", "content": [{"type": "text", "text": "Noise."}]},
        asking(images[2], text="And this?"),
    ]
    with make_frontend(folder) as frontend:
        job = frontend.job_for(*messages)
        counted = frontend.client.post("/tokenize", json={"messages": messages}).json()

    processor = Idefics3Processor.from_pretrained(folder)
    for part in (part for message in messages for part in message["content"]):
        part["type"] = part["type"].removesuffix("_url")
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    assert list(job.prompt) == counted["tokens"] == processor(images, text)["input_ids"][0]
    closer = processor.tokenizer.convert_tokens_to_ids("<end_of_utterance>")
    assert list(job.message_ends) == [at + 1 for at, t in enumerate(job.prompt) if t == closer]
    image_token = processor.image_token_id
    covered = [at for s in job.images for at in range(s.start, s.start + s.length)]
    assert covered == [at for at, token in enumerate(job.prompt) if token == image_token]


def test_unusable_settings_stop_start_up(models):
    with pytest.raises(ConfigError, match="image settings"):
        layout(models["idefics3"], {"size": {"shortest_edge": 3}})


def test_the_router_imports_no_torch_transformers_or_redis():
    command = [sys.executable, "-c", "import sys, instep_router.server; print(*sys.modules)"]
    modules = subprocess.check_output(command, text=True).split()
    assert "instep_router.prompts.images.layouts" in modules
    assert {"torch", "transformers", "redis"}.isdisjoint(modules)
