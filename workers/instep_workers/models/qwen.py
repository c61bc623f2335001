"""Qwen2, and Qwen3, which adds norms on heads."""

from instep_workers.checkpoint.gguf_names import TensorNames
from instep_workers.models.llama_like import Windowed


class Qwen2(Windowed):
    """Qwen2's builder. The biases of its projections are found in the checkpoint."""


class Qwen3(Windowed):
    """Qwen3's builder."""

    head_norms = ("q_norm", "k_norm")


GGUF_NAMES = TensorNames()
