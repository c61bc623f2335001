"""Writes small GGUF files with the `gguf` package, laid out as llama.cpp's converter does."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace

import gguf
import numpy as np
from safetensors.numpy import load_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig

from tests.support.engines import GREEDY, fresh_engine, random_prompt

CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<pre>"]
CONTROL += ["<image>", "<|image>", "<|image|>", "<image|>"]
MERGES = ["h e", "l l", "he ll", "hell o", "1 2", "Ġ w"]
TOKENS = [*CONTROL, "<think>", *sorted(ByteLevel.alphabet()), *(m.replace(" ", "") for m in MERGES)]
TOKENS += ["world"]  # No merge makes it.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{% endif %}"
)
_VOCABULARY = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "smollm",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [3] * len(CONTROL) + [4] + [1] * (len(TOKENS) - len(CONTROL) - 1),
    "tokenizer.ggml.merges": MERGES,
    "tokenizer.ggml.bos_token_id": 1,
    "tokenizer.ggml.eos_token_id": 2,
    "tokenizer.chat_template": TEMPLATE,
}
_ARCHITECTURES = {
    "mistral": "llama",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "gemma4_text": "gemma4",
}


@dataclass
class Contents:
    """A file yet to be written. A key that starts with a dot is one of the architecture's."""

    architecture: str
    settings: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)

    def write(self, path, kind="F32", split_tensors=0):
        """Matrices get the type `kind`, if their rows are whole blocks. Bytes are NVFP4 blocks."""
        writer = gguf.GGUFWriter(path, self.architecture, split_max_tensors=split_tensors)
        for key, value in self.settings.items():
            if value is not None:
                full = self.architecture + key if key.startswith(".") else key
                writer.add_key_value(full, value, gguf.GGUFValueType.get_type(value))
        stored = gguf.GGMLQuantizationType[kind]
        for name, tensor in self.tensors.items():
            if tensor.dtype == np.uint8:
                writer.add_tensor(name, tensor, raw_dtype=gguf.GGMLQuantizationType.NVFP4)
                continue
            tensor = np.ascontiguousarray(tensor, np.float32)
            whole = tensor.shape[-1] % gguf.GGML_QUANT_SIZES[stored][0] == 0
            if tensor.ndim > 1 and whole and "gate_inp" not in name:
                writer.add_tensor(name, gguf.quantize(tensor, stored), raw_dtype=stored)
            else:
                writer.add_tensor(name, tensor)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def stub_model(architecture="llama", **settings):
    """Enough to be resolved and to tokenize, but not to run."""
    shape = {
        ".block_count": 1,
        ".context_length": 64,
        ".feed_forward_length": 8,
        ".attention.head_count": 2,
        ".attention.layer_norm_rms_epsilon": 1e-5,
    }
    tensors = {"token_embd.weight": np.zeros((len(TOKENS), 8)), "output_norm.weight": np.ones(8)}
    return Contents(architecture, _VOCABULARY | shape | settings, tensors)


def stub_projector(**settings):
    vision = {
        "projection_dim": 8,
        "embedding_length": 4,
        "block_count": 1,
        "attention.head_count": 1,
        "attention.layer_norm_epsilon": 1e-6,
        "patch_size": 2,
        "image_size": 8,
        "projector.scale_factor": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.25] * 3,
    }
    vision = {f".vision.{key}": value for key, value in vision.items()}
    tensors = {
        "v.blk.0.ffn_up.weight": np.zeros((6, 4)),
        "v.blk.0.ffn_down.weight": np.zeros((4, 6)),
    }
    return Contents("clip", {".projector_type": "idefics3"} | vision | settings, tensors)


def convert(folder):
    """From a model that transformers saved with a vocabulary of len(TOKENS)."""
    config = AutoConfig.from_pretrained(folder)
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    if architecture == "nemotron_h" and "moe" in config.layer_types:
        architecture = "nemotron_h_moe"
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    tensors = {}
    for name, tensor in _stack_experts(load_file(folder / "model.safetensors")).items():
        name = name.replace("language_model.", "")
        tensors[_rename(name, names)] = _change(config, architecture, name, tensor)
    if architecture == "gemma4":
        pairs = config.per_layer_config["full_attention"].head_dim // 2
        tensors["rope_freqs.weight"] = np.where(np.arange(pairs) < pairs // 4, 1, 1e30)
    return Contents(architecture, _VOCABULARY | _settings(config, architecture), tensors)


def fused(contents):
    """As the converter's --fuse-qkv and --fuse-gate-up-exps write it."""
    tensors = dict(contents.tensors)
    for first, whole, others, axis in (
        ("attn_q.", "attn_qkv.", ("attn_k.", "attn_v."), 0),
        ("ffn_gate_exps.", "ffn_gate_up_exps.", ("ffn_up_exps.",), 1),
    ):
        for name in [name for name in tensors if first in name]:
            parts = [name, *(name.replace(first, other) for other in others)]
            if all(part in tensors for part in parts):
                joined = np.concatenate([tensors.pop(part) for part in parts], axis)
                tensors[name.replace(first, whole)] = joined
    return replace(contents, tensors=tensors)


def logprobs(model, **settings):
    """Of a fixed prompt that is longer than any family's window."""
    return fresh_engine(model, **settings).prompt_logprobs(random_prompt(70))


def answer_bits(model, **settings):
    return fresh_engine(model, **settings).generate(random_prompt(20), GREEDY).bits


def _stack_experts(saved):
    tensors, experts = {}, defaultdict(dict)
    for name, tensor in saved.items():
        if found := re.search(r"layers\.(\d+)\.\w+\.experts\.(\d+)\.(.*)", name):
            experts[f"model.layers.{found[1]}.mlp.experts.{found[3]}"][int(found[2])] = tensor
        else:
            tensors[name] = tensor
    return tensors | {n: np.stack([e[i] for i in sorted(e)]) for n, e in experts.items()}


def _rename(name, names):
    if found := re.search(r"(\d+)\.router\.(per_expert_)?scale", name):
        return f"blk.{found[1]}.{'ffn_down_exps' if found[2] else 'ffn_gate_inp'}.scale"
    name = re.sub(r"(layer_scalar|_proj)$", r"\1.weight", name)
    name = name.replace("dt_bias", "dt_proj.bias").replace("correction_bias", "correction.bias")
    renamed = names.get_name(name, try_suffixes=(".weight", ".bias"))
    assert renamed, name
    return renamed


def _change(config, architecture, name, tensor):
    if architecture == "llama" and re.search(r"\.[qk]_proj", name):
        halves = tensor.reshape(-1, 2, config.head_dim // 2, *tensor.shape[1:])
        return halves.swapaxes(1, 2).reshape(tensor.shape)
    if tensor.ndim == 3 and "conv" in name:
        tensor = tensor[:, 0]
    if name.endswith("A_log"):
        tensor = -np.exp(tensor)
    if architecture.startswith("nemotron"):
        if name.endswith(("A_log", ".D")):
            return tensor[:, None]
        if name.endswith("mixer.norm.weight"):
            return tensor.reshape(config.n_groups, -1)
    if architecture == "qwen35":
        if "linear_attn" in name:
            return _tile_value_heads(config, name, tensor)
        if name.endswith("norm.weight"):
            return tensor + 1
    return tensor


def _tile_value_heads(config, name, tensor):
    if ".norm." in name:
        return tensor
    heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
    axis = 1 if "out_proj" in name else 0
    order = np.arange(tensor.shape[axis])
    values = order[-heads * config.linear_value_head_dim :]
    values[:] = values.reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1).flatten()
    return tensor.take(order, axis)


def _settings(config, architecture):
    saved = config.to_dict()
    rope = saved.get("rope_parameters") or {}
    settings = {key: saved.get(name) for key, name in _SAME.items()} | {
        ".block_count": config.num_hidden_layers,
        ".rope.freq_base": rope.get("full_attention", rope).get("rope_theta"),
        ".attention.layer_norm_rms_epsilon": next(saved[k] for k in _EPSILONS if k in saved),
        ".expert_count": next((saved[k] for k in _EXPERT_COUNTS if k in saved), None),
    }
    if architecture == "qwen35":
        settings |= {
            ".ssm.conv_kernel": config.linear_conv_kernel_dim,
            ".ssm.state_size": config.linear_key_head_dim,
            ".ssm.group_count": config.linear_num_key_heads,
            ".ssm.time_step_rank": config.linear_num_value_heads,
            ".ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
            ".rope.dimension_count": config.head_dim // 4,
        }
    elif architecture.startswith("nemotron"):
        settings[".ssm.inner_size"] = config.mamba_num_heads * config.mamba_head_dim
    elif architecture == "gemma4":
        layers = [config.per_layer_config[i] for i in range(config.num_hidden_layers)]
        wide = config.num_kv_shared_layers * config.use_double_wide_mlp
        widths = [1] * (len(layers) - wide) + [2] * wide
        settings |= {
            ".attention.key_length": layers[-1].head_dim,
            ".attention.key_length_swa": layers[0].head_dim,
            ".attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
            ".attention.sliding_window_pattern": ["sliding" in t for t in config.layer_types],
            ".feed_forward_length": [config.intermediate_size * width for width in widths],
            ".expert_used_count": config.top_k_experts,
        }
    return settings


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
