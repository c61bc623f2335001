"""Qwen's token ids and pixels equal those of transformers' processor."""

import dataclasses

import numpy as np
import pytest
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from instep_core.checkpoint.model_files import resolve_model
from instep_core.errors import ConfigError
from instep_router.prompts.images.errors import ImageError
from instep_router.prompts.images.layouts import layout_of
from tests.support.pictures import asking, noise

PUBLISHED = {"patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 16777216}}
OLDER = {"patch_size": 6, "merge_size": 3, "min_pixels": 900, "max_pixels": 9000, "resample": 2}


@pytest.fixture(scope="module")
def files(folders):
    return resolve_model(str(folders["qwen3_vl"]))


@pytest.fixture(scope="module")
def qwen(folders, make_frontend):
    with make_frontend(folders["qwen3_vl"]) as frontend:
        yield frontend


def layout(files, settings):
    return layout_of(dataclasses.replace(files, preprocessor_config=settings), None)


# Among them, sides that end half-way through a token, and the narrowest shape.
@pytest.mark.parametrize("size", [(1, 1), (40, 30), (336, 368), (641, 479), (1400, 7), (9, 901)])
@pytest.mark.parametrize("settings", [{}, PUBLISHED, OLDER], ids=["default", "published", "older"])
def test_pixels_and_tokens(files, settings, size):
    processor = Qwen2VLImageProcessorPil(**settings, do_rescale=False, do_normalize=False)
    image, patch, merged = noise(*size), processor.patch_size, processor.merge_size
    expected, prepared = processor([image]), layout(files, settings).prepare(image)

    (span,) = prepared.spans
    assert list(expected["image_grid_thw"][0]) == [1, span.height // patch, span.width // patch]
    count = len(expected["pixel_values"]) // merged**2
    assert prepared.tokens == (files.config["image_token_id"],) * count
    assert (span.start, span.length) == (0, count)
    pixels = np.frombuffer(span.pixels, np.uint8).reshape(span.height, span.width, 3)
    patches = processor.patchify(pixels.transpose(2, 0, 1), patch, merged, 2)[0]
    assert np.array_equal(patches, expected["pixel_values"])


def test_an_image_is_framed_in_a_chat_and_alone(files, qwen):
    names = "vision_start", "image", "vision_end"
    start, pad, end = (files.config[f"{name}_token_id"] for name in names)
    job = qwen.job_for(asking(noise(48, 36)))
    (span,) = job.images
    assert job.prompt[span.start - 1 :][:14] == (start, *[pad] * 12, end)

    url = asking(noise(48, 36))["content"][0]["image_url"]["url"]
    alone = qwen.served.submit(qwen.served.server.router.codec.encode_images([url])).result(30)
    assert alone.tokens == (start, *[pad] * 12, end)
    assert alone.images == (dataclasses.replace(span, start=1),)


def test_too_narrow_an_image_and_video_are_refused(qwen):
    error = qwen.refusal(asking(noise(402, 2)))
    assert "200 times" in error["message"] and error["param"] == "messages[0].content[0]"
    video = {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}
    error = qwen.refusal({"role": "user", "content": [video]})
    assert "a video, which is not supported" in error["message"]


def test_without_resizing_an_image_must_be_whole_tokens(files):
    fixed = layout(files, {"do_resize": False})
    assert len(fixed.prepare(noise(56, 28)).tokens) == 2
    with pytest.raises(ImageError, match="multiples of 28"):
        fixed.prepare(noise(57, 28))


@pytest.mark.parametrize("settings", [{"max_pixels": 10**9}, {"min_pixels": 10**7}, {"size": {}}])
def test_unbounded_settings_stop_start_up(files, settings):
    with pytest.raises(ConfigError, match="image settings"):
        layout(files, settings)
