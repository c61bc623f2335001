"""RoPE scaling factors and context lengths that a model's configuration leaves implied."""

from typing import Any


def rope_of(config: Any, layer_type: str | None = None) -> dict[str, Any]:
    """Its `rope_parameters`. A factor that is left out is the ratio of the two contexts."""
    rope = dict(config.rope_parameters[layer_type] if layer_type else config.rope_parameters)
    if rope.get("rope_type") in ("yarn", "longrope") and rope.get("factor") is None:
        rope["factor"] = config.max_position_embeddings / rope["original_max_position_embeddings"]
    return rope


def context_of(config: Any) -> int:
    """The maximum context length. RoPE scaling often leaves `max_position_embeddings` stale."""
    context: int = config.max_position_embeddings
    if not (parameters := getattr(config, "rope_parameters", None)):
        return context
    rope = rope_of(config, "full_attention" if "full_attention" in parameters else None)
    original = rope.get("original_max_position_embeddings", context)
    match rope.get("rope_type"):
        # Gemma 3's 131,072 positions already count its factor of 8.
        case "linear" if config.model_type == "gemma3_text":
            return context
        case "yarn" | "linear":
            return max(context, int(original * rope["factor"]))
        # Past this, transformers re-rotates every earlier position, which no cache survives.
        case "longrope" if rope["long_factor"] != rope["short_factor"]:
            return min(context, int(original))
    return context


def needs_long_factors(config: Any, max_context: int | None) -> bool:
    """Whether `--max-context` asks a LongRoPE model for more than its short factors reach."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope" or rope["long_factor"] == rope["short_factor"]:
        return False
    return bool((max_context or 0) > rope["original_max_position_embeddings"])


def choose_factors(config: Any, max_context: int | None) -> None:
    """Gives LongRoPE one set of factors for all positions, so that cached keys stay valid."""
    if needs_long_factors(config, max_context):
        rope = config.get_text_config().rope_parameters
        rope["short_factor"] = rope["long_factor"]
