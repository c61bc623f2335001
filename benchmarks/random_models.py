"""Saves models of realistic shapes with random weights, whose speed is the real one's.

Usage: python -m benchmarks.random_models NAME FOLDER
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from instep_core.checkpoint.model_files import resolve_model

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MODELS: dict[str, dict[str, Any]] = {
    # As SmolLM2-135M is published. Its drafts are never right, so it is the worst of drafters.
    "drafter": {
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
    },
    # As LiquidAI/LFM2-1.2B is published. The tokenizer leaves the last embeddings unused.
    "lfm2": {
        "model_type": "lfm2",
        "vocab_size": 65536,
        "hidden_size": 2048,
        "intermediate_size": 12288,
        "num_hidden_layers": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    # The start of Nemotron 3 Nano's pattern, in a billion weights. All rows suit K-quants.
    "nemotron-h": {
        "model_type": "nemotron_h",
        "vocab_size": 49152,
        "hidden_size": 1536,
        "hybrid_override_pattern": "MEMEM*EMEMEM*EME",
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "mamba_num_heads": 32,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "n_routed_experts": 32,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1024,
        "moe_shared_expert_intermediate_size": 2048,
        "routed_scaling_factor": 2.5,
    },
}


def save(name: str, folder: Path) -> None:
    tokens: dict[str, Any] = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = AutoConfig.for_model(**_MODELS[name], **tokens, max_position_embeddings=32768)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(resolve_model(_TOKENIZER).folder / file, folder / file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=_MODELS)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    save(arguments.name, arguments.folder)
