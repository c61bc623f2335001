"""Lays a generation out as llama.cpp's server does."""

from collections.abc import Sequence
from typing import Any

from instep_router.frontends.http.replies import Json
from instep_router.infill.lines import LineRule
from instep_router.requests.choice import Choice
from instep_router.requests.generation import Generation
from instep_router.types.events import Delta


def piece(choice: Choice, delta: Delta) -> Json:
    return {
        "index": delta.index,
        "content": delta.text,
        "tokens": delta.tokens,
        "stop": False,
        "tokens_predicted": len(choice.tokens),
        "tokens_evaluated": len(choice.job.prompt),
    }


def ending(generation: Generation, choice: Choice, arrived: float, truncated: bool) -> Json:
    """All but `content` and `tokens`, for a choice that has finished."""
    rule, sampling = choice.rule, choice.job.sampling
    assert isinstance(rule, LineRule)
    assert rule.ended is not None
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
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "repeat_penalty": sampling.repetition_penalty,
        },
        "timings": {
            "cache_n": cached,
            **_timings("prompt", len(choice.job.prompt) - cached, began - arrived),
            **_timings("predicted", len(choice.tokens), rule.ended - began),
        },
    }


def select(reply: Json, paths: Sequence[str]) -> Json:
    """Each path that exists becomes one flat key. No paths keep everything."""
    selected = {}
    for path in paths:
        value: Any = reply
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            selected[path] = value
    return selected if paths else reply


def _timings(phase: str, tokens: int, seconds: float) -> Json:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": seconds * 1000,
        f"{phase}_per_token_ms": seconds * 1000 / tokens if tokens else 0.0,
        f"{phase}_per_second": tokens / seconds if seconds else 0.0,
    }
