"""Qwen3.5's published chat template makes room for images as the router expects."""

import pytest
from transformers import AutoTokenizer

from tests.router.images.conftest import open_frontend
from tests.support import llama_cpp
from tests.support.pictures import asking, noise
from tests.support.vision import save_vision_model

pytestmark = pytest.mark.peers


def test_a_chat_with_images_has_transformers_ids(tmp_path):
    published = llama_cpp.folder("LLAMA_CPP_SOURCE") / "models/templates/Qwen3.5-4B.jinja"
    folder = save_vision_model(tmp_path, "qwen3_5_moe", tokenizer=True)
    (folder / "chat_template.jinja").write_text(published.read_text())
    messages = [
        asking(noise(48, 36)),
        {"role": "assistant", "content": "Noise."},
        asking(noise(36, 48, 1), noise(48, 36, 2), text="And these?"),
    ]
    with open_frontend(folder) as frontend:
        job = frontend.job_for(*messages)

    tokenizer = AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert list(job.prompt) == tokenizer.encode(text.replace("<|image_pad|>", "<|image_pad|>" * 12))
    assert [image.length for image in job.images] == [12] * 3
