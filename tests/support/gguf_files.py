"""Writes small GGUF files with the `gguf` package, laid out as llama.cpp's converter does."""

from dataclasses import dataclass, field, replace

import gguf
import numpy as np
from safetensors.numpy import load_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig

from tests.support.engines import GREEDY, fresh_engine, random_prompt
from tests.support.gguf_layouts import layout_of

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
    layout = layout_of(AutoConfig.from_pretrained(folder))
    tensors = layout.tensors(load_file(folder / "model.safetensors"))
    return Contents(layout.architecture, _VOCABULARY | layout.settings(), tensors)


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
