"""Llama and its close relatives."""

import math
import re

import numpy as np

from tests.support.gguf_layouts.layout import Layout


class Llama(Layout, model_type="llama"):
    architecture = "llama"
    paired_rows = True


class Mistral(Llama, model_type="mistral"):
    pass


class Mixtral(Llama, model_type="mixtral"):
    def rename(self, name, names):
        return super().rename(
            re.sub(r"model\.(.*)mlp\.experts", r"\1feed_forward.experts", name), names
        )


class SmolLm3(Llama, model_type="smollm3"):
    architecture = "smollm3"


class Phi3(Layout, model_type="phi3"):
    architecture = "phi3"

    def tensors(self, saved):
        rope = self.config.rope_parameters
        factors = {
            f"rope_factors_{x}.weight": np.array(rope[f"{x}_factor"]) for x in ("long", "short")
        }
        return super().tensors(saved) | factors

    def settings(self):
        rope, original = self.config.rope_parameters, self.config.original_max_position_embeddings
        stretch = self.config.max_position_embeddings / original
        return super().settings() | {
            ".rope.dimension_count": int(self.head_size * rope["partial_rotary_factor"]),
            ".rope.scaling.original_context_length": original,
            ".rope.scaling.attn_factor": math.sqrt(1 + math.log(stretch, original)),
        }
