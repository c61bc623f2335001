"""The settings of Qwen's files."""

from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.checkpoint.gguf.settings import (
    Config,
    dense_config,
    layers_with,
    mismatch,
    required_token,
)

_WITH_IMAGES = {
    "qwen3vl": "qwen3_vl",
    "qwen3vlmoe": "qwen3_vl_moe",
    "qwen35": "qwen3_5",
    "qwen35moe": "qwen3_5_moe",
}
SEEING_ARCHITECTURES = tuple(_WITH_IMAGES)
# The fewest and the most tokens of an image in the published preprocessor_config.json.
_IMAGE_TOKENS = 64, 16384


def qwen2(file: GgufFile) -> Config:
    return dense_config(file, "qwen2")


def qwen3(file: GgufFile) -> Config:
    return dense_config(file, "qwen3")


def qwen3_moe(file: GgufFile) -> Config:
    return dense_config(file, "qwen3_moe") | _experts(file)


def qwen3_vl(file: GgufFile) -> Config:
    return _with_sections(file, dense_config(file, "qwen3_vl_text"))


def qwen3_vl_moe(file: GgufFile) -> Config:
    return _with_sections(file, dense_config(file, "qwen3_vl_moe_text") | _experts(file))


def qwen3_next(file: GgufFile) -> Config:
    return _delta_rule(file, "qwen3_next") | _experts(file) | _shared_expert(file)


def qwen35_moe(file: GgufFile) -> Config:
    return qwen35(file, "qwen3_5_moe_text") | _experts(file) | _shared_expert(file)


def qwen35(file: GgufFile, model_type: str = "qwen3_5_text") -> Config:
    # The converter reorders value heads, also within quantised rows, where that cannot be undone.
    return _with_sections(file, _delta_rule(file, model_type)) | {"value_heads_tiled": True}


def _with_sections(file: GgufFile, config: Config) -> Config:
    """A fourth section is unused. A file without any gets its family's usual ones."""
    if f"{file.architecture}.rope.dimension_sections" in file.metadata:
        config["rope_parameters"]["mrope_section"] = file.array(".rope.dimension_sections", int)[:3]
    return config


def _shared_expert(file: GgufFile) -> Config:
    return {"shared_expert_intermediate_size": file.size(".expert_shared_feed_forward_length")}


def _experts(file: GgufFile) -> Config:
    return {
        "num_experts": file.size(".expert_count"),
        "num_experts_per_tok": file.size(".expert_used_count"),
        "moe_intermediate_size": file.size(".expert_feed_forward_length"),
        "mlp_only_layers": [i for i, dense in enumerate(layers_with(file, "ffn_up")) if dense],
        # Not stored. It holds for every published model, and llama.cpp assumes it too.
        "norm_topk_prob": True,
    }


def _delta_rule(file: GgufFile, model_type: str) -> Config:
    value_heads, config = file.size(".ssm.time_step_rank"), dense_config(file, model_type)
    # transformers' default for this family is 0.25.
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return config | {
        "layer_types": [
            "full_attention" if full else "linear_attention" for full in layers_with(file, "attn_q")
        ],
        "linear_conv_kernel_dim": file.size(".ssm.conv_kernel"),
        "linear_key_head_dim": file.size(".ssm.state_size"),
        "linear_num_key_heads": file.size(".ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": file.size(".ssm.inner_size") // value_heads,
        "mtp_num_hidden_layers": file.block_count - file.layer_count,
    }


def deepstack_layers(projector: GgufFile) -> list[int]:
    layers = range(projector.size("clip.vision.block_count"))
    return [i for i in layers if f"v.deepstack.{i}.fc1.weight" in projector.tensors]


def with_projector(model: GgufFile, projector: GgufFile, vision: Config) -> tuple[Config, Config]:
    taps, wanted = deepstack_layers(projector), model.get(".n_deepstack_layers", int, 0)
    if len(taps) != wanted:
        reason = f"it has {len(taps)} deepstack layers, and the model reads {wanted}"
        raise mismatch(model, projector, reason)
    patch, merged = vision["patch_size"], projector.size("clip.vision.spatial_merge_size", 2)
    config = {
        "model_type": _WITH_IMAGES[model.architecture],
        "image_token_id": required_token(model, projector, "<|image_pad|>"),
        "vision_start_token_id": required_token(model, projector, "<|vision_start|>"),
        "vision_end_token_id": required_token(model, projector, "<|vision_end|>"),
        "vision_config": {
            "depth": vision["num_hidden_layers"],
            "hidden_size": vision["hidden_size"],
            "num_heads": vision["num_attention_heads"],
            "patch_size": patch,
            "spatial_merge_size": merged,
            "intermediate_size": projector.shape("v.blk.0.ffn_up.weight", 2)[0],
            "num_position_embeddings": projector.shape("v.position_embd.weight", 2)[0],
            "out_hidden_size": projector.size("clip.vision.projection_dim"),
            "deepstack_visual_indexes": taps,
        },
    }
    fewest, most = (tokens * (patch * merged) ** 2 for tokens in _IMAGE_TOKENS)
    return config, {
        "image_processor_type": "Qwen2VLImageProcessor",
        "do_normalize": True,
        "patch_size": patch,
        "merge_size": merged,
        "size": {
            "shortest_edge": projector.size("clip.vision.image_min_pixels", fewest),
            "longest_edge": projector.size("clip.vision.image_max_pixels", most),
        },
    }
