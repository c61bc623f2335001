"""Resolves a request's options into `Sampling`: checks ranges, fills in defaults and a seed."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from instep_core.errors import ConfigError, ContextLengthError, InvalidRequestError
from instep_core.sampling import SAMPLING_OPTIONS, Sampling
from instep_core.tokenization.tokenizer import Tokenizer
from instep_router import config
from instep_router.limits.validation import check_count, check_range, check_text, check_token_ids
from instep_router.prompts.continuation import encode_continuation
from instep_router.requests.defaults import model_biases, refuse_unsupported
from instep_router.types.request import RequestOptions

DEFAULT_COMPLETION_TOKENS = 16
MAX_PRIORITY = 100

_INT32_MAX = 2**31 - 1
# Dividing logits by less than this can overflow, and samples the likeliest token anyway.
_GREEDY_BELOW = 1e-6


def model_defaults(generation_config: Mapping[str, Any], end_tokens: frozenset[int]) -> Sampling:
    """What a request that sets nothing would get, apart from its seed and length."""
    given = {
        name: value
        for name in SAMPLING_OPTIONS
        if (value := generation_config.get(name)) is not None
    }
    if generation_config.get("do_sample") is False:
        given["temperature"] = 0.0
    refuse_unsupported(generation_config)
    try:
        biases = tuple(sorted(model_biases(generation_config, end_tokens).items()))
        base = Sampling(seed=0, max_tokens=0, stop_token_ids=end_tokens, logit_bias=biases)
        return _override(base, RequestOptions(sampling=given))
    except (InvalidRequestError, TypeError, ValueError) as error:
        raise ConfigError(f"The model's generation_config.json is unusable: {error}") from None


def resolve_sampling(options: RequestOptions, defaults: Sampling, vocab_size: int) -> Sampling:
    """Leaves `max_tokens` to `answer_length`, since it depends on each prompt."""
    check_range(options.field_name("max_tokens"), options.max_tokens, -1, _INT32_MAX)
    check_range("min_tokens", options.min_tokens, 0, _INT32_MAX)
    check_range(options.field_name("thinking_budget"), options.thinking_budget, -1, _INT32_MAX)
    check_range(options.field_name("n"), options.n, 1, config.MAX_CHOICES)
    check_range("seed", options.seed, -(2**63), 2**64 - 1)
    check_range(options.field_name("logprobs"), options.logprobs, 0, config.MAX_LOGPROBS)
    check_range("prompt_logprobs", options.prompt_logprobs, 0, config.MAX_LOGPROBS)
    _check_stop_strings(options.stop)
    check_count("stop_token_ids", len(options.stop_token_ids), config.MAX_STOP_TOKENS)
    check_token_ids("stop_token_ids", options.stop_token_ids, vocab_size)
    check_count("logit_bias", len(options.logit_bias), config.MAX_LOGIT_BIASES)
    check_token_ids("logit_bias", list(options.logit_bias), vocab_size)
    for bias in options.logit_bias.values():
        check_range("logit_bias", bias, -100, 100)

    biases = {token: bias for token, bias in defaults.logit_bias if 0 <= token < vocab_size}
    for token, bias in options.logit_bias.items():
        biases[token] = biases.get(token, 0) + bias
    echo_scored = options.echo and options.logprobs is not None
    end_tokens = frozenset() if options.ignore_eos else defaults.stop_token_ids
    return replace(
        _override(defaults, options),
        # JavaScript reads larger integers inexactly, and the caller may want to send it back.
        seed=secrets.randbelow(2**53) if options.seed is None else options.seed,
        logit_bias=tuple(sorted(biases.items())),
        stop_token_ids=end_tokens.union(options.stop_token_ids),
        logprobs=options.logprobs,
        score_prompt=echo_scored or options.prompt_logprobs is not None,
        prompt_logprobs=options.prompt_logprobs,
        min_tokens=options.min_tokens,
    )


def bad_word_tokens(words: Sequence[str], tokenizer: Tokenizer) -> tuple[tuple[int, ...], ...]:
    """The usual tokens of each word, with and without a space before it."""
    check_count("bad_words", len(words), config.MAX_BAD_WORDS, "words")
    runs = set()
    for word in words:
        check_count("bad_words", len(word), config.MAX_BAD_WORD_CHARACTERS, "characters in a word")
        check_text("bad_words", word)
        if not word:
            raise InvalidRequestError("bad_words has an empty string. Remove it.", "bad_words")
        bare = word.lstrip()
        for text in (bare, f" {bare}") if bare else (word,):
            runs.add(tuple(encode_continuation(tokenizer, text, parse_special=True)))
    return tuple(sorted(runs - {()}))


def answer_length(
    options: RequestOptions, prompt_length: int, max_context: int, *, chat: bool
) -> int:
    """The most tokens that a choice may generate after this prompt."""
    asked, asked_as = options.max_tokens, options.field_name("max_tokens")
    field = "messages" if chat else "prompt"
    room = max_context - prompt_length
    if options.fit_max_tokens and asked is not None and asked > room:
        asked = None
    if room < 0 or (room == 0 and asked in (None, -1)):
        raise ContextLengthError(
            f"The {field} came to {prompt_length} tokens, but the context holds {max_context} "
            f"tokens for the prompt and its answer together. Shorten the {field}.",
            field,
        )
    if asked is None:
        asked = room if chat else min(room, max(DEFAULT_COMPLETION_TOKENS, options.min_tokens))
    elif asked == -1:
        asked = room
    if asked > room:
        raise ContextLengthError(
            f"{asked_as} is {asked} and the prompt has {prompt_length} tokens, which makes "
            f"{prompt_length + asked}, but the context holds {max_context}. "
            f"Ask for at most {room} tokens, or shorten the {field}.",
            asked_as,
        )
    if options.min_tokens > asked:
        raise InvalidRequestError(
            f"min_tokens is {options.min_tokens}, but {asked_as} and the context leave room for "
            f"{asked} tokens. Lower it.",
            "min_tokens",
        )
    return asked


def check_priority(priority: int) -> None:
    check_range("priority", priority, -MAX_PRIORITY, MAX_PRIORITY)


def check_salt(salt: str) -> None:
    check_count("cache_salt", len(salt), config.MAX_SALT_CHARACTERS, "characters")
    check_text("cache_salt", salt)


def _override(base: Sampling, options: RequestOptions) -> Sampling:
    given: dict[str, Any] = dict(options.sampling)
    for name, (_, bounds) in SAMPLING_OPTIONS.items():
        check_range(options.field_name(name), given.get(name), *bounds)
    merged = replace(base, **given)
    if merged.top_p == 0:
        raise InvalidRequestError(
            "top_p is 0, which keeps no token; expected a value above 0 and up to 1. "
            "For the likeliest token, set temperature to 0.",
            "top_p",
        )
    return replace(
        merged,
        temperature=0.0 if merged.temperature < _GREEDY_BELOW else merged.temperature,
        top_k=max(int(merged.top_k), 0),
    )


def _check_stop_strings(stop: tuple[str, ...]) -> None:
    check_count("stop", len(stop), config.MAX_STOP_STRINGS, "strings")
    for text in stop:
        if not text:
            raise InvalidRequestError(
                "stop has an empty string, which would end every answer at once. Remove it.", "stop"
            )
        check_count("stop", len(text), config.MAX_STOP_CHARACTERS, "characters in one string")
        check_text("stop", text)
