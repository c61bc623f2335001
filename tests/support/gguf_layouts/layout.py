"""The conversion that all families share."""

import re
from collections import defaultdict

import gguf
import numpy as np

from instep_workers.layers.transformer import head_size_of

LAYOUTS = {}


class Layout:
    """A family's tensors and settings in a GGUF file. Names come from the `gguf` package's map."""

    architecture = None
    paired_rows = False
    """Whether the query and key rows that rotate together are put side by side."""

    def __init_subclass__(cls, model_type):
        LAYOUTS[model_type] = cls

    def __init__(self, config):
        self.config = config

    @property
    def head_size(self):
        return head_size_of(self.config)

    def tensors(self, saved):
        """From the tensors that transformers saved."""
        number = next(n for n, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture)
        names = gguf.get_tensor_name_map(number, self.config.num_hidden_layers)
        saved = {name.replace("language_model.", ""): tensor for name, tensor in saved.items()}
        stacked = _stack_experts(saved)
        return {self.rename(n, names): self.change(n, tensor) for n, tensor in stacked.items()}

    def rename(self, name, names):
        name = re.sub(r"(layer_scalar|_proj)$", r"\1.weight", name)
        name = name.replace("dt_bias", "dt_proj.bias").replace("correction_bias", "correction.bias")
        renamed = names.get_name(name, try_suffixes=(".weight", ".bias"))
        assert renamed, name
        return renamed

    def change(self, name, tensor):
        if self.paired_rows and re.search(r"\.[qk]_proj", name):
            halves = tensor.reshape(-1, 2, self.head_size // 2, *tensor.shape[1:])
            return halves.swapaxes(1, 2).reshape(tensor.shape)
        if tensor.ndim == 3 and "conv" in name:
            return tensor[:, 0]
        return -np.exp(tensor) if name.endswith("A_log") else tensor

    def settings(self):
        """A key that starts with a dot is one of the architecture's. None leaves a key out."""
        saved = self.config.to_dict()
        rope = saved.get("rope_parameters") or {}
        rope = rope.get("full_attention", rope)
        scaling = {".rope.scaling.type": "linear", ".rope.scaling.factor": rope.get("factor")}
        settings = {key: saved.get(name) for key, name in _SAME.items()}
        return (
            settings
            | (scaling if rope.get("rope_type") == "linear" else {})
            | {
                ".block_count": self.config.num_hidden_layers,
                ".rope.freq_base": rope.get("rope_theta"),
                ".attention.layer_norm_rms_epsilon": next(
                    saved[k] for k in _EPSILONS if k in saved
                ),
                ".expert_count": next((saved[k] for k in _EXPERT_COUNTS if k in saved), None),
            }
        )


def _stack_experts(saved):
    tensors, experts = {}, defaultdict(dict)
    for name, tensor in saved.items():
        if found := re.search(r"layers\.(\d+)\.\w+\.experts\.(\d+)\.(.*)", name):
            experts[f"model.layers.{found[1]}.mlp.experts.{found[3]}"][int(found[2])] = tensor
        else:
            tensors[name] = tensor
    return tensors | {n: np.stack([e[i] for i in sorted(e)]) for n, e in experts.items()}


_EPSILONS = ("rms_norm_eps", "norm_eps", "layer_norm_epsilon")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_SAME = {
    ".context_length": "max_position_embeddings",
    ".embedding_length": "hidden_size",
    ".embedding_length_per_layer_input": "hidden_size_per_layer_input",
    ".feed_forward_length": "intermediate_size",
    ".final_logit_softcapping": "final_logit_softcapping",
    ".attention.head_count": "num_attention_heads",
    ".attention.head_count_kv": "num_key_value_heads",
    ".attention.key_length": "head_dim",
    ".attention.sliding_window": "sliding_window",
    ".attention.shared_kv_layers": "num_kv_shared_layers",
    ".expert_used_count": "num_experts_per_tok",
    ".expert_feed_forward_length": "moe_intermediate_size",
    ".expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
    ".expert_weights_norm": "norm_topk_prob",
    ".expert_weights_scale": "routed_scaling_factor",
    ".shortconv.l_cache": "conv_L_cache",
    ".ssm.conv_kernel": "conv_kernel",
    ".ssm.state_size": "ssm_state_size",
    ".ssm.group_count": "n_groups",
    ".ssm.time_step_rank": "mamba_num_heads",
}
