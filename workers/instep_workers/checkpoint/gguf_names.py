"""What a family needs to give each GGUF tensor transformers' name, and to restore its form.

A name on the left that has no `.weight` or `.bias` stands for both, and keeps its ending.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal

import torch

from instep_core.checkpoint.gguf.file import GgufFile
from instep_workers.checkpoint.quantized import Weight, as_floats

Restore = Callable[[Weight], Weight]
Target = str | tuple[str, Restore]


@dataclass(frozen=True, slots=True, kw_only=True)
class TensorNames:
    """One family's map from GGUF tensor names to transformers' names. The default is Llama's."""

    root: str = "model."
    layers: str = "layers."
    outer: Mapping[str, Target] = field(default_factory=lambda: OUTER_NAMES)
    """Under `root`."""
    inner: Mapping[str, Target] = field(default_factory=lambda: LAYER_NAMES)
    """Under each layer. `{}` takes an expert's number, where transformers saves them apart."""
    top: Mapping[str, Target] = field(default_factory=lambda: {"output": "lm_head"})
    paired_rows: bool = False
    """Whether the converter put side by side the query and key rows that rotate together."""
    predictor: Mapping[str, Target] | None = None
    """Under `mtp.`, for the layers past the model's own. Their other tensors follow `inner`."""
    projector: "Callable[[GgufFile], TensorNames] | None" = None
    """The names in a vision projector's file."""
    root_with_projector: str = "model.language_model."


def flat(weight: Weight) -> Weight:
    return as_floats(weight).flatten()


def depthwise(weight: Weight) -> Weight:
    return as_floats(weight).unsqueeze(1)


def minus_one(weight: Weight) -> Weight:
    return as_floats(weight).float() - 1


def log_of_negated(weight: Weight) -> Weight:
    # In decimals, since the platform's logarithm would give other bits on other machines.
    return torch.tensor([float(Decimal(-a).ln()) for a in as_floats(weight).flatten().tolist()])


def halves_apart(head_size: int) -> Restore:
    """The converter puts side by side the two rows of a head that rotate together."""

    def restore(weight: Weight) -> Weight:
        order = torch.arange(weight.shape[0]).view(-1, head_size // 2, 2).transpose(1, 2)
        return weight[order.flatten().tolist()]

    return restore


def attention_names(module: str, output: str = "o_proj") -> dict[str, str]:
    return {f"attn_{x}": f"{module}.{x}_proj" for x in "qkv"} | {
        "attn_output": f"{module}.{output}"
    }


def mlp_names(module: str, ending: str = "") -> dict[str, str]:
    return {f"ffn_{x}{ending}": f"{module}.{x}_proj" for x in ("gate", "up", "down")}


def expert_names(module: str, matrices: tuple[str, str, str]) -> dict[str, str]:
    """A router, and experts that transformers saves apart. `matrices` are gate, up and down."""
    pairs = zip(("gate", "up", "down"), matrices, strict=True)
    return {f"ffn_{x}_exps": f"{module}.experts.{{}}.{name}" for x, name in pairs} | {
        "ffn_gate_up_exps.weight": f"{module}.experts.gate_up_proj",
        "ffn_gate_inp": f"{module}.gate",
    }


def mamba2_names(module: str) -> dict[str, Target]:
    return {
        "ssm_in": f"{module}.in_proj",
        "ssm_conv1d.weight": (f"{module}.conv1d.weight", depthwise),
        "ssm_conv1d.bias": f"{module}.conv1d.bias",
        "ssm_dt.bias": f"{module}.dt_bias",
        "ssm_a": (f"{module}.A_log", log_of_negated),
        "ssm_d": (f"{module}.D", flat),
        "ssm_norm": (f"{module}.norm", flat),
        "ssm_out": f"{module}.out_proj",
    }


OUTER_NAMES: Mapping[str, str] = {"token_embd": "embed_tokens", "output_norm": "norm"}
HEAD_NORM_NAMES = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
LAYER_NAMES: Mapping[str, str] = {
    **attention_names("self_attn"),
    **HEAD_NORM_NAMES,
    **mlp_names("mlp"),
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
