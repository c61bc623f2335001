"""Published configurations, in their published spelling, build without weights in memory."""

import pytest
from transformers import AutoModelForImageTextToText

from instep_workers.loading.hf_compat import with_usual_names
from tests.support.family_checks import assert_builds_at_full_size
from tests.support.meta import rehearse, saved_shapes


def sized(model_type, vocab, hidden, inner, layers, heads, kv_heads, **more):
    return {
        "model_type": model_type,
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        **more,
    }


def experts(count, chosen):
    return {"num_local_experts": count, "num_experts_per_tok": chosen}


TIED = {"tie_word_embeddings": True}
_PHI_LONG = {
    "partial_rotary_factor": 0.75,
    "max_position_embeddings": 131072,
    "original_max_position_embeddings": 4096,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48},
}
_GRANITE_H = {
    "layer_types": ["attention" if i % 10 == 5 else "mamba" for i in range(40)],
    "position_embedding_type": "nope",
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 48,
    "mamba_d_head": 64,
    "mamba_d_state": 128,
}
_LFM2_LAYERS = ["full_attention" if i in (2, 6, 10, 14, 18, 21) else "conv" for i in range(24)]

# With the billions of weights that each is published with.
PUBLISHED = {
    "SmolLM3-3B": (sized("smollm3", 128256, 2048, 11008, 36, 16, 4), 3.08),
    "granite-3.3-8b": (sized("granite", 49159, 4096, 12800, 40, 32, 8, **TIED), 8.17),
    "granite-3.1-1b-a400m": (
        sized("granitemoe", 49155, 1024, 512, 24, 16, 8, **TIED, **experts(32, 8)),
        1.33,
    ),
    "granite-4.0-h-tiny": (
        sized(
            "granitemoehybrid", 100352, 1536, 512, 40, 12, 4, **TIED | experts(64, 6) | _GRANITE_H
        ),
        6.94,
    ),
    "Mixtral-8x7B": (sized("mixtral", 32000, 4096, 14336, 32, 32, 8, **experts(8, 2)), 46.7),
    "Phi-3-mini-4k": (sized("phi3", 32064, 3072, 8192, 32, 32, 32, sliding_window=2047), 3.82),
    "Phi-4": (sized("phi3", 100352, 5120, 17920, 40, 40, 10), 14.7),
    "Phi-4-mini": (sized("phi3", 200064, 3072, 8192, 32, 24, 8, **TIED | _PHI_LONG), 3.84),
    "LFM2-8B-A1B": (
        sized("lfm2_moe", 65536, 2048, 7168, 24, 32, 8, layer_types=_LFM2_LAYERS),
        8.34,
    ),
    "gemma-3-1b": (sized("gemma3_text", 262144, 1152, 6912, 26, 4, 1, sliding_window=512), 1.0),
}
GEMMA3_27B = {
    "model_type": "gemma3",
    "text_config": sized("gemma3_text", 262208, 5376, 21504, 62, 32, 16)
    | {
        "head_dim": 128,
        "query_pre_attn_scalar": 168,
        "sliding_window": 1024,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "vision_config": {
        "model_type": "siglip_vision_model",
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "image_size": 896,
        "patch_size": 14,
        "vision_use_head": False,
    },
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_text_model(name):
    assert_builds_at_full_size(*PUBLISHED[name])


def test_gemma3_with_its_tower():
    assert_builds_at_full_size(GEMMA3_27B, 27.4, AutoModelForImageTextToText)


def test_gemma3_under_the_names_that_it_is_published_with():
    config = GEMMA3_27B | {"tie_word_embeddings": False}
    config["text_config"] = config["text_config"] | {"num_hidden_layers": 2}
    published = {}
    for name, shape in with_usual_names(saved_shapes(config, AutoModelForImageTextToText)).items():
        old = name.removeprefix("model.").replace("language_model.", "language_model.model.")
        old = old.replace("vision_model.", "").replace(
            "vision_tower.", "vision_tower.vision_model."
        )
        published[old.replace("lm_head", "language_model.lm_head")] = shape
    assert "language_model.model.norm.weight" in published
    assert "language_model.lm_head.weight" in published
    assert rehearse(config, with_usual_names(published)).used == with_usual_names(published)
