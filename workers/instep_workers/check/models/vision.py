"""Vision models, and prompts with images."""

import hashlib
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoConfig, AutoModelForImageTextToText

from instep_core.messages import ImageSpan
from instep_workers.check.models.families import FAMILIES, Settings, qwen
from instep_workers.check.models.text import (
    SMALL_VOCAB,
    TEXT_DEFAULTS,
    random_prompt,
    randomize,
    save_small_tokenizer,
)

Prompt = tuple[tuple[int, ...], tuple[ImageSpan, ...]]

SMALL_IMAGE_TOKEN = SMALL_VOCAB - 1

_GEMMA_TOWER = {
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "patch_size": 4,
    "position_embedding_size": 640,
}
_SIGLIP = {
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
    "image_size": 32,
}
VISION_FAMILIES: dict[str, Settings] = {
    # Like the 31B, whose image tokens see one another.
    "gemma4": {
        "model_type": "gemma4",
        "text_config": FAMILIES["gemma4"],
        "vision_config": {**_GEMMA_TOWER, "standardize": True},
    },
    # Like the E2B, which is causal throughout.
    "gemma4_shared": {
        "model_type": "gemma4",
        "text_config": FAMILIES["gemma4_shared"],
        "vision_config": {**_GEMMA_TOWER, "use_clipped_linears": True},
    },
    "gemma3": {
        "model_type": "gemma3",
        "text_config": FAMILIES["gemma3"],
        "vision_config": {**_SIGLIP, "vision_use_head": False},
        "mm_tokens_per_image": 16,
    },
    "idefics3": {
        "model_type": "idefics3",
        "text_config": FAMILIES["llama"],
        "vision_config": _SIGLIP,
    },
    **qwen.VISION_FAMILIES,
}
SIGLIP_FAMILIES = ("gemma3", "idefics3")
"""Those whose images have one size."""


def save_vision_weights(folder: Path, family: str, seed: int = 0, **overrides: Any) -> Path:
    """With no settings for an image processor, so that the encoder takes its defaults."""
    settings = {**VISION_FAMILIES[family], "image_token_id": SMALL_IMAGE_TOKEN, **overrides}
    settings["text_config"] = TEXT_DEFAULTS | settings["text_config"]
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**deepcopy(settings)))
    for name, limit in model.named_buffers():
        if name.endswith(("_min", "_max")):
            limit.fill_(-2 if name.endswith("_min") else 2)
    randomize(model, seed)
    model.save_pretrained(folder)
    return folder


def save_vision_target(folder: Path, family: str = "gemma4") -> Path:
    # With tied embeddings, a random Gemma only ever repeats its last token.
    text = VISION_FAMILIES[family]["text_config"] | {"tie_word_embeddings": False}
    save_vision_weights(folder, family, text_config=text, tie_word_embeddings=False)
    save_small_tokenizer(folder, SMALL_VOCAB)
    return folder


def image_span(pixels: NDArray[np.uint8], start: int, length: int) -> ImageSpan:
    """`pixels` is uint8, [row, column, channel]."""
    height, width, _ = pixels.shape
    data = pixels.tobytes()
    digest = hashlib.sha256(f"{width}x{height}".encode() + data).digest()
    return ImageSpan(
        start=start, length=length, width=width, height=height, pixels=data, digest=digest
    )


def random_image(family: str, seed: int = 0, start: int = 0) -> ImageSpan:
    """A tile has 16 tokens. Other images have 30 for an even seed, which is more than the
    window, and 12 for an odd one."""
    if family in SIGLIP_FAMILIES:
        shape, length = (32, 32), 16
    else:
        shape, length = ((48, 36), 12) if seed % 2 else ((60, 72), 30)
    pixels = np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)
    return image_span(pixels, start, length)


def image_prompt(
    family: str, images: tuple[int, ...] = (0, 1), text: int = 9, seed: int = 0
) -> Prompt:
    """The tokens and the spans: `text` tokens before, between and after images of these seeds."""
    tokens: list[int] = []
    spans = []
    for index, image_seed in enumerate([*images, None]):
        tokens += random_prompt(text, seed * 100 + index, vocab=SMALL_IMAGE_TOKEN)
        if image_seed is not None:
            spans.append(random_image(family, image_seed, start=len(tokens)))
            tokens += [SMALL_IMAGE_TOKEN] * spans[-1].length
    return tuple(tokens), tuple(spans)
