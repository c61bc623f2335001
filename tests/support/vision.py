"""Small random vision models, prompts with images, and what transformers makes of them."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from instep_core.messages import ImageSpan
from instep_core.model_files import resolve_model
from tests.support.engines import SMALL_VOCAB, random_prompt
from tests.support.models import FAMILIES, REAL_MODEL, randomize

REAL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMALL_IMAGE_TOKEN = SMALL_VOCAB - 1
_FULL_VOCAB = 49280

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
VISION_FAMILIES = {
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
    "idefics3": {
        "model_type": "idefics3",
        "text_config": FAMILIES["llama"],
        "vision_config": _SIGLIP,
    },
}

_GEMMA_TOKENS = {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
_GEMMA_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}{{ '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{{ '<|image|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def save_vision_model(folder, family, *, tokenizer=False, seed=0, **overrides):
    """Without a tokenizer, the vocabulary is the small one. With one, the model can be served."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    settings = {**VISION_FAMILIES[family], "image_token_id": SMALL_IMAGE_TOKEN, **overrides}
    gemma = settings["model_type"] == "gemma4"
    if tokenizer:
        settings |= _save_gemma_tokenizer(folder) if gemma else _copy_smolvlm_tokenizer(folder)
    settings["text_config"] = {
        "vocab_size": _FULL_VOCAB if tokenizer else SMALL_VOCAB,
        "max_position_embeddings": 8192,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 0,
        **settings["text_config"],
    }
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**settings))
    for name, limit in model.named_buffers():
        if name.endswith(("_min", "_max")):
            limit.fill_(-2 if name.endswith("_min") else 2)
    randomize(model, seed)
    model.save_pretrained(folder)
    if gemma:
        Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70).save_pretrained(folder)
    else:
        sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
        colours = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.4, 0.5]}
        Idefics3ImageProcessorPil(**sizes, **colours).save_pretrained(folder)
    return folder


def _save_gemma_tokenizer(folder):
    """SmolLM2's, with Gemma's three image tokens."""
    source = resolve_model(REAL_MODEL).folder
    tokenizer = AutoTokenizer.from_pretrained(source, extra_special_tokens=_GEMMA_TOKENS)
    tokenizer.chat_template = _GEMMA_TEMPLATE
    tokenizer.save_pretrained(folder)
    return {f"{key}_id": tokenizer.convert_tokens_to_ids(t) for key, t in _GEMMA_TOKENS.items()}


def _copy_smolvlm_tokenizer(folder):
    real = resolve_model(REAL_VISION_MODEL)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.json"):
        shutil.copyfile(real.folder / name, folder / name)
    processor = {"processor_class": "Idefics3Processor", "image_seq_len": 16}
    (folder / "processor_config.json").write_text(json.dumps(processor))
    return {"image_token_id": real.config["image_token_id"]}


def image_span(pixels, start, length):
    """`pixels` is uint8, [row, column, channel]."""
    height, width, _ = pixels.shape
    data = pixels.tobytes()
    digest = hashlib.sha256(f"{width}x{height}".encode() + data).digest()
    return ImageSpan(
        start=start, length=length, width=width, height=height, pixels=data, digest=digest
    )


def random_image(family, seed=0, start=0):
    """A tile has 16 tokens. Gemma's images have 30 for an even seed, which is more than the
    window, and 12 for an odd one."""
    if family == "idefics3":
        shape, length = (32, 32), 16
    else:
        shape, length = ((48, 36), 12) if seed % 2 else ((60, 72), 30)
    pixels = np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)
    return image_span(pixels, start, length)


def image_prompt(family, images=(0, 1), text=9, seed=0):
    """The tokens and the spans: `text` tokens before, between and after images of these seeds."""
    tokens, spans = [], []
    for index, image_seed in enumerate([*images, None]):
        tokens += random_prompt(text, seed * 100 + index, vocab=SMALL_IMAGE_TOKEN)
        if image_seed is not None:
            spans.append(random_image(family, image_seed, start=len(tokens)))
            tokens += [SMALL_IMAGE_TOKEN] * spans[-1].length
    return tuple(tokens), tuple(spans)


class VisionOracle:
    def __init__(self, folder):
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
        self._gemma = self.model.config.model_type == "gemma4"
        kind = Gemma4ImageProcessorPil if self._gemma else Idefics3ImageProcessorPil
        self._processor = kind.from_pretrained(folder)

    def _inputs(self, spans):
        images = [Image.frombytes("RGB", (s.width, s.height), s.pixels) for s in spans]
        whole = {} if self._gemma else {"do_image_splitting": False}
        inputs = self._processor(images, do_resize=False, return_tensors="pt", **whole)
        return {key: inputs[key] for key in ("pixel_values", "image_position_ids") if key in inputs}

    @torch.no_grad()
    def embeddings(self, span):
        features = self.model.get_image_features(**self._inputs([span]), return_dict=True)
        return features.pooler_output[0].numpy()

    @torch.no_grad()
    def table(self, tokens, spans):
        """Every token's log-probability after each prefix."""
        ids, inputs = torch.tensor([tokens]), self._inputs(spans)
        if self._gemma:
            inputs["mm_token_type_ids"] = (ids == self.model.config.image_token_id).long()
        logits = self.model(input_ids=ids, use_cache=False, **inputs).logits
        return logits[0].double().log_softmax(-1).numpy()
