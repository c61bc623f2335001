"""Small random vision models with their image processors, and what transformers makes of them."""

import json
import shutil
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from instep_core.checkpoint.model_files import resolve_model
from instep_workers.check.models.vision import SMALL_IMAGE_TOKEN as SMALL_IMAGE_TOKEN
from instep_workers.check.models.vision import VISION_FAMILIES as VISION_FAMILIES
from instep_workers.check.models.vision import image_prompt as image_prompt
from instep_workers.check.models.vision import image_span as image_span
from instep_workers.check.models.vision import random_image as random_image
from instep_workers.check.models.vision import save_vision_weights
from tests.support.models import REAL_MODEL

REAL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_FULL_VOCAB = 49280

_GEMMA_TOKENS = {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
_GEMMA3_TOKENS = {
    "boi_token": "<start_of_image>",
    "image_token": "<image_soft_token>",
    "eoi_token": "<end_of_image>",
}
_QWEN_TOKENS = {
    "vision_start_token": "<|vision_start|>",
    "image_token": "<|image_pad|>",
    "vision_end_token": "<|vision_end|>",
}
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
    settings = {**VISION_FAMILIES[family], **overrides}
    if family == "gemma3":
        return _save_gemma3(folder, settings, tokenizer, seed)
    if family.startswith("qwen"):
        return _save_qwen(folder, family, settings, tokenizer, seed)
    gemma = settings["model_type"] == "gemma4"
    if tokenizer:
        settings |= _save_gemma_tokenizer(folder) if gemma else _copy_smolvlm_tokenizer(folder)
        settings["text_config"] = {"vocab_size": _FULL_VOCAB, **settings["text_config"]}
    save_vision_weights(folder, family, seed, **settings)
    if gemma:
        Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70).save_pretrained(folder)
    else:
        sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
        colours = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.4, 0.5]}
        Idefics3ImageProcessorPil(**sizes, **colours).save_pretrained(folder)
    return folder


def _save_gemma3(folder, settings, tokenizer, seed):
    if tokenizer:
        settings |= _save_gemma_tokenizer(folder, _GEMMA3_TOKENS, "<start_of_image>")
        settings["text_config"] = {"vocab_size": _FULL_VOCAB, **settings["text_config"]}
    save_vision_weights(folder, "gemma3", seed, **settings)
    Gemma3ImageProcessorPil(size={"height": 32, "width": 32}, image_seq_length=16).save_pretrained(
        folder
    )
    return folder


def _save_qwen(folder, family, settings, tokenizer, seed):
    if tokenizer:
        settings |= _save_gemma_tokenizer(folder, _QWEN_TOKENS, "".join(_QWEN_TOKENS.values()))
        settings["text_config"] = {"vocab_size": _FULL_VOCAB, **settings["text_config"]}
    save_vision_weights(folder, family, seed, **settings)
    size = {"shortest_edge": 4 * 12**2, "longest_edge": 40 * 12**2}
    Qwen2VLImageProcessorPil(patch_size=6, size=size).save_pretrained(folder)
    return folder


def _save_gemma_tokenizer(folder, tokens=_GEMMA_TOKENS, written="<|image|>"):
    """SmolLM2's, with Gemma's three image tokens."""
    source = resolve_model(REAL_MODEL).folder
    tokenizer = AutoTokenizer.from_pretrained(source, extra_special_tokens=tokens)
    tokenizer.chat_template = _GEMMA_TEMPLATE.replace("<|image|>", written)
    tokenizer.save_pretrained(folder)
    return {f"{key}_id": tokenizer.convert_tokens_to_ids(t) for key, t in tokens.items()}


def _copy_smolvlm_tokenizer(folder):
    real = resolve_model(REAL_VISION_MODEL)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.json"):
        shutil.copyfile(real.folder / name, folder / name)
    processor = {"processor_class": "Idefics3Processor", "image_seq_len": 16}
    (folder / "processor_config.json").write_text(json.dumps(processor))
    return {"image_token_id": real.config["image_token_id"]}


class VisionOracle:
    def __init__(self, folder, processor=None):
        """`processor` has the image settings of a folder that lacks them."""
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
        self._gemma = self.model.config.model_type == "gemma4"
        kind = Gemma4ImageProcessorPil if self._gemma else Idefics3ImageProcessorPil
        self._gemma3 = self.model.config.model_type == "gemma3"
        kind = Gemma3ImageProcessorPil if self._gemma3 else kind
        self._qwen = self.model.config.model_type.startswith("qwen")
        kind = Qwen2VLImageProcessorPil if self._qwen else kind
        self._processor = kind(**processor) if processor else kind.from_pretrained(folder)

    def _inputs(self, spans):
        images = [Image.frombytes("RGB", (s.width, s.height), s.pixels) for s in spans]
        whole = {} if self._gemma or self._gemma3 or self._qwen else {"do_image_splitting": False}
        inputs = self._processor(images, do_resize=False, return_tensors="pt", **whole)
        keys = "pixel_values", "image_position_ids", "image_grid_thw"
        return {key: inputs[key] for key in keys if key in inputs}

    @torch.no_grad()
    def embeddings(self, span):
        features = self.model.get_image_features(**self._inputs([span]), return_dict=True)
        deepstack = [each[0] for each in getattr(features, "deepstack_features", None) or ()]
        return torch.cat([features.pooler_output[0], *deepstack], -1).numpy()

    @torch.no_grad()
    def table(self, tokens, spans):
        """Every token's log-probability after each prefix."""
        ids, inputs = torch.tensor([tokens]), self._inputs(spans)
        if self._gemma or self._qwen:
            inputs["mm_token_type_ids"] = (ids == self.model.config.image_token_id).long()
        if self._gemma3:
            inputs["token_type_ids"] = (ids == self.model.config.image_token_id).long()
        logits = self.model(input_ids=ids, use_cache=False, **inputs).logits
        return logits[0].double().log_softmax(-1).numpy()
