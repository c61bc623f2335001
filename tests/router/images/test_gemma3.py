"""Gemma 3's prompts with images have the tokens and pixels of transformers' processor."""

import numpy as np
import pytest
from transformers import AutoTokenizer, Gemma3Processor
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

from tests.support.pictures import asking, noise
from tests.support.vision import save_vision_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("gemma3"), "gemma3", tokenizer=True)


def test_a_chat_with_two_images(folder, make_frontend):
    """The template's newline and the first margin make one token, as do the two inner margins."""
    images, tokenizer = [noise(50, 21), noise(7, 90)], AutoTokenizer.from_pretrained(folder)
    raw = Gemma3ImageProcessorPil.from_pretrained(folder, do_rescale=False, do_normalize=False)
    chat = [{"role": "user", "content": [{"type": "image"}] * 2}]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    expected = Gemma3Processor(raw, tokenizer, image_seq_length=16)(images=[images], text=[text])

    with make_frontend(folder) as frontend:
        job = frontend.job_for(asking(*images, text=""))
    assert list(job.prompt) == list(expected["input_ids"][0])
    assert [tokenizer.decode(job.prompt[:end])[-11:].strip() for end in job.message_ends[:1]] == [
        "<|im_end|>"
    ]
    for span, pixels in zip(job.images, expected["pixel_values"], strict=True):
        ours = np.frombuffer(span.pixels, np.uint8).reshape(32, 32, 3)
        assert np.array_equal(ours.transpose(2, 0, 1), pixels)
        assert job.prompt[span.start : span.start + span.length] == (tokenizer.image_token_id,) * 16
