"""A variant that is not computed is refused by name, from config.json alone."""

import pytest

from instep_core.errors import ConfigError
from instep_workers.models.registry import check_supported
from tests.support.models import FAMILIES
from tests.support.vision import VISION_FAMILIES

GEMMA3 = VISION_FAMILIES["gemma3"]
_ODD_ROPE = {"rope_parameters": {"full_attention": {"rope_type": "spiral"}}}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (FAMILIES["llama"] | {"rope_scaling": {"type": "su"}}, "'su'"),
        (GEMMA3 | {"text_config": FAMILIES["gemma3"] | _ODD_ROPE}, "'spiral'"),
        (FAMILIES["qwen3"] | {"layer_types": ["sparse_attention"]}, "'sparse_attention'"),
        (FAMILIES["phi3"] | {"hidden_act": "gegelu"}, "'gegelu'"),
        (FAMILIES["gemma3"] | {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping 50.0"),
        (FAMILIES["gemma3"] | {"use_bidirectional_attention": True}, "use_bidirectional"),
        (GEMMA3 | {"vision_config": {"model_type": "clip_vision_model"}}, "'clip_vision_model'"),
        (VISION_FAMILIES["idefics3"] | {"text_config": FAMILIES["mixtral"]}, "'mixtral'"),
        (FAMILIES["granite_hybrid"] | {"position_embedding_type": "alibi"}, "'alibi'"),
    ],
)
def test_it_is_refused_by_name(config, named):
    with pytest.raises(ConfigError, match=f"{named}.* is not supported; expected"):
        check_supported(config)


def test_older_spellings_are_not_refused():
    check_supported({"model_type": "phi3", "rope_scaling": {"type": "su"}})
    check_supported({"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention"]})
