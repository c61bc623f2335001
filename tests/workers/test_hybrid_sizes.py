"""At their published sizes, the builders ask for exactly the tensors that the checkpoints hold."""

import math

from transformers import AutoModelForImageTextToText

from instep_kernels.cache_layers import StateLayer
from tests.support.meta import assert_reads_whole_checkpoint


def billions(state):
    return round(sum(map(math.prod, state.used.values())) / 1e9, 2)


def state_sizes(state):
    return [layer.size for layer in state.cache_layers if isinstance(layer, StateLayer)]


def test_lfm2_5_1_2b():
    attention = (2, 5, 8, 10, 12, 14)
    state = assert_reads_whole_checkpoint(
        {
            "model_type": "lfm2",
            "vocab_size": 65536,
            "hidden_size": 2048,
            "num_hidden_layers": 16,
            "layer_types": ["full_attention" if i in attention else "conv" for i in range(16)],
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "block_ff_dim": 12288,
            "block_auto_adjust_ff_dim": True,
            "block_ffn_dim_multiplier": 1.0,
            "block_multiple_of": 256,
            "conv_L_cache": 3,
            "rope_theta": 1000000.0,
            "tie_embedding": True,
        }
    )
    assert billions(state) == 1.17
    assert state.used["model.layers.0.feed_forward.w1.weight"] == (8192, 2048)
    assert state_sizes(state) == [2 * 2048] * 10


def test_nemotron_3_nano_30b_a3b():
    state = assert_reads_whole_checkpoint(
        {
            "model_type": "nemotron_h",
            "vocab_size": 131072,
            "hidden_size": 2688,
            "num_hidden_layers": 52,
            "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
            "num_attention_heads": 32,
            "num_key_value_heads": 2,
            "head_dim": 128,
            "mamba_num_heads": 64,
            "mamba_head_dim": 64,
            "expand": 2,
            "n_groups": 8,
            "ssm_state_size": 128,
            "conv_kernel": 4,
            "intermediate_size": 1856,
            "n_routed_experts": 128,
            "num_experts_per_tok": 6,
            "moe_intermediate_size": 1856,
            "moe_shared_expert_intermediate_size": 3712,
            "routed_scaling_factor": 2.5,
            "rope_theta": 10000,
        }
    )
    assert billions(state) == 31.58
    assert state.used["backbone.layers.1.mixer.experts.127.up_proj.weight"] == (1856, 2688)
    assert state_sizes(state) == [3 * 6144, 64 * 64 * 128] * 23


def test_qwen3_5_27b():
    text = {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "full_attention_interval": 4,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000000,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
    }
    state = assert_reads_whole_checkpoint(
        {"model_type": "qwen3_5", "text_config": text, "vision_config": {"out_hidden_size": 5120}},
        AutoModelForImageTextToText,
    )
    assert billions(state) == 27.36
    assert state.used["model.language_model.layers.3.self_attn.q_proj.weight"] == (12288, 5120)
    assert state_sizes(state) == [3 * 10240, 48 * 128 * 128] * 48


def test_qwen3_30b_a3b():
    state = assert_reads_whole_checkpoint(
        {
            "model_type": "qwen3_moe",
            "vocab_size": 151936,
            "hidden_size": 2048,
            "num_hidden_layers": 48,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": True,
            "rope_theta": 1000000.0,
        }
    )
    assert billions(state) == 30.53
    assert state.used["model.layers.47.mlp.experts.127.gate_proj.weight"] == (768, 2048)
