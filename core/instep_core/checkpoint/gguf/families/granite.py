"""The settings of Granite's files: dense, with experts, and hybrid."""

import math

from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.checkpoint.gguf.settings import (
    Config,
    common_config,
    dense_config,
    layers_with,
)
from instep_core.errors import ConfigError


def granite(file: GgufFile) -> Config:
    common, config = common_config(file), dense_config(file, "granite")
    if "partial_rotary_factor" in config["rope_parameters"]:
        raise ConfigError(
            f"{file.path} rotates a part of each head, as Bamba does, which is not supported."
        )
    config |= {
        "attention_multiplier": file.find(".attention.scale", float)
        or 1 / math.sqrt(common["head_dim"]),
        "embedding_multiplier": file.find(".embedding_scale", float) or 1.0,
        "residual_multiplier": file.find(".residual_scale", float) or 1.0,
        "logits_scaling": file.find(".logit_scale", float) or 1.0,
    }
    # llama.cpp uses this setting as the switch for positions.
    rotates, recurrent = (
        file.get(".rope.scaling.finetuned", bool, True),
        layers_with(file, "ssm_in"),
    )
    experts, hybrid = file.get(".expert_count", int, 0), any(recurrent) or not rotates
    if not experts and not hybrid:
        return config | {"intermediate_size": file.shape("blk.0.ffn_up.weight", 2)[0]}
    shared = f"blk.0.ffn_up{'_shexp' if experts else ''}.weight"
    config |= {
        "model_type": "granitemoeshared" if shared in file.tensors else "granitemoe",
        "num_local_experts": experts,
        "num_experts_per_tok": file.size(".expert_used_count") if experts else 0,
        "shared_intermediate_size": file.shape(shared, 2)[0] if shared in file.tensors else 0,
    }
    if not hybrid:
        return config
    config |= {
        "model_type": "granitemoehybrid",
        "layer_types": ["linear_attention" if r else "full_attention" for r in recurrent],
        "position_embedding_type": "rope" if rotates else "nope",
    }
    # Without a Mamba2 layer, transformers still wants sizes that agree with one another.
    return config | (
        _mamba2(file, common["hidden_size"]) if any(recurrent) else {"mamba_n_heads": 1}
    )


def _mamba2(file: GgufFile, hidden: int) -> Config:
    heads, inner = file.size(".ssm.time_step_rank"), file.size(".ssm.inner_size")
    return {
        "mamba_n_heads": heads,
        "mamba_d_head": inner // heads,
        "mamba_expand": inner // hidden,
        "mamba_n_groups": file.size(".ssm.group_count"),
        "mamba_d_state": file.size(".ssm.state_size"),
        "mamba_d_conv": file.size(".ssm.conv_kernel"),
        "mamba_conv_bias": any(name.endswith(".ssm_conv1d.bias") for name in file.tensors),
    }
