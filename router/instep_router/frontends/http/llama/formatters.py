"""Formats a generation as llama.cpp's server does."""

from collections.abc import Sequence
from typing import Any

from instep_core.tokenization.tokenizer import Tokenizer
from instep_router.frontends.http.completions.logprobs import scored_tokens
from instep_router.frontends.http.llama.schemas import LlamaBody
from instep_router.frontends.http.shared.objects import Json
from instep_router.infill.lines import LineRule
from instep_router.requests.choice import ChoiceState
from instep_router.requests.generation import Generation
from instep_router.types.events import Delta


def piece(choice: ChoiceState, delta: Delta) -> Json:
    return {
        "index": delta.index,
        "content": delta.text,
        "tokens": delta.tokens,
        "stop": False,
        "tokens_predicted": len(choice.tokens),
        "tokens_evaluated": len(choice.job.prompt),
    }


def probabilities(tokenizer: Tokenizer, delta: Delta) -> Json:
    return {"completion_probabilities": scored_tokens(tokenizer, delta, with_ids=True)}


def ending(generation: Generation, choice: ChoiceState, arrived: float, truncated: bool) -> Json:
    """All but `content` and `tokens`, for a choice that has finished."""
    rule, sampling = choice.rule, choice.job.sampling
    assert isinstance(rule, LineRule)
    assert rule.ended is not None
    names = LlamaBody.usual_names
    began = rule.began or rule.ended
    cached = choice.started.cached_tokens if choice.started else 0
    stop_type = "limit" if choice.finish == "length" else "word" if choice.stop_string else "eos"
    return {
        "stop": True,
        "model": generation.model,
        "system_fingerprint": generation.fingerprint,
        "tokens_predicted": len(choice.tokens),
        "tokens_evaluated": len(choice.job.prompt),
        "tokens_cached": cached,
        "truncated": truncated,
        "stop_type": stop_type,
        "stopping_word": choice.stop_string if stop_type == "word" else "",
        "generation_settings": {
            "seed": sampling.seed,
            "n_predict": sampling.max_tokens,
            **{names.get(name, name): value for name, value in sampling.options().items()},
        },
        "timings": {
            "cache_n": cached,
            **_timings("prompt", len(choice.job.prompt) - cached, began - arrived),
            **_timings("predicted", len(choice.tokens), rule.ended - began),
        },
    }


def select(response: Json, paths: Sequence[str]) -> Json:
    """Each path that exists becomes one flat key. No paths keep everything."""
    selected = {}
    for path in paths:
        value: Any = response
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            selected[path] = value
    return selected if paths else response


def _timings(phase: str, tokens: int, seconds: float) -> Json:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": seconds * 1000,
        f"{phase}_per_token_ms": seconds * 1000 / tokens if tokens else 0.0,
        f"{phase}_per_second": tokens / seconds if seconds else 0.0,
    }
