"""The settings of Gemma 4's files and projectors."""

from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.checkpoint.gguf.settings import (
    Config,
    layers_with,
    norm_epsilon,
    required_token,
    rope_parameters,
)


def gemma4(file: GgufFile) -> Config:
    sliding = file.per_layer(".attention.sliding_window_pattern", bool)
    if all(sliding) or not any(sliding):
        raise file.invalid("it does not have both sliding and full attention")
    first_full = sliding.index(False)
    kv_heads = file.per_layer(".attention.head_count_kv", int)
    widths = file.per_layer(".feed_forward_length", int)
    per_layer_input = file.get(".embedding_length_per_layer_input", int, 0)
    config = {
        "model_type": "gemma4_text",
        "layer_types": ["sliding_attention" if s else "full_attention" for s in sliding],
        "sliding_window": file.size(".attention.sliding_window"),
        "head_dim": file.size(".attention.key_length_swa"),
        "global_head_dim": file.size(".attention.key_length"),
        "num_key_value_heads": kv_heads[sliding.index(True)],
        "num_global_key_value_heads": kv_heads[first_full],
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in file.tensors,
        "num_kv_shared_layers": file.get(".attention.shared_kv_layers", int, 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": per_layer_input,
        "final_logit_softcapping": file.find(".final_logit_softcapping", float) or None,
        "rms_norm_eps": norm_epsilon(file),
        "rope_parameters": {
            "full_attention": rope_parameters(file),
            "sliding_attention": {
                "rope_type": "default",
                "rope_theta": file.get(".rope.freq_base_swa", float, 1e4),
            },
        },
        # Not stored. The published models have either this or per-layer embeddings.
        "use_bidirectional_attention": None if per_layer_input else "vision",
    }
    if per_layer_input:
        config["vocab_size_per_layer_input"] = file.shape("per_layer_token_embd.weight", 2)[0]
    if any(layers_with(file, "ffn_gate_inp")):
        config |= {
            "enable_moe_block": True,
            "num_experts": file.size(".expert_count"),
            "top_k_experts": file.size(".expert_used_count"),
            "moe_intermediate_size": file.size(".expert_feed_forward_length"),
        }
    return config


def with_projector(model: GgufFile, projector: GgufFile, vision: Config) -> tuple[Config, Config]:
    (head_size,) = projector.shape("v.blk.0.attn_q_norm.weight", 1)
    # The file has neither the pooling nor the token budget; all published models use these.
    pooling, soft_tokens = projector.size("clip.vision.projector.scale_factor", 3), 280
    config = {
        "model_type": "gemma4",
        "image_token_id": required_token(model, projector, "<|image|>"),
        "boi_token_id": required_token(model, projector, "<|image>"),
        "eoi_token_id": required_token(model, projector, "<image|>"),
        "vision_config": vision
        | {
            "intermediate_size": projector.shape("v.blk.0.ffn_up.weight", 2)[0],
            "head_dim": head_size,
            "num_key_value_heads": projector.shape("v.blk.0.attn_k.weight", 2)[0] // head_size,
            "rms_norm_eps": projector.get("clip.vision.attention.layer_norm_epsilon", float),
            "pooling_kernel_size": pooling,
            "position_embedding_size": projector.shape("v.position_embd.weight", 3)[1],
            "use_clipped_linears": "v.blk.0.attn_q.input_max" in projector.tensors,
            "standardize": "v.std_bias" in projector.tensors,
        },
    }
    return config, {
        "image_processor_type": "Gemma4ImageProcessor",
        "do_normalize": False,
        "resample": 3,  # bicubic
        "patch_size": vision["patch_size"],
        "pooling_kernel_size": pooling,
        "max_soft_tokens": soft_tokens,
    }
