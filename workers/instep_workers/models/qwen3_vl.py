"""Qwen3-VL: Qwen3 or Qwen3-MoE, with M-RoPE and an image encoder."""

from dataclasses import replace

from instep_workers.layers.decoder import Decoder, ModelConfig
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.models import qwen3_moe
from instep_workers.models.qwen import Qwen3
from instep_workers.models.qwen3_vision import projector_names, with_images

_USUAL_SECTIONS = [24, 20, 20]


def build(config: ModelConfig, loader: WeightLoader) -> Decoder:
    text = config.get_text_config()
    text.tie_word_embeddings = getattr(config, "tie_word_embeddings", False)
    text.rope_parameters.setdefault("mrope_section", _USUAL_SECTIONS)
    # What the text families let a configuration choose is fixed here.
    text.sliding_window, text.norm_topk_prob = None, True
    family = qwen3_moe.Qwen3Moe if "moe" in text.model_type else Qwen3
    root = "model" if text is config else "model.language_model"
    return with_images(config, loader, family(text, loader, root).decoder())


GGUF_NAMES = replace(qwen3_moe.GGUF_NAMES, projector=projector_names)
