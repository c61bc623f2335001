"""The settings of generation_config.json that no request has an option for."""

from collections.abc import Mapping
from typing import Any

from instep_core.errors import ConfigError

# No request's own bias can undo it, and no temperature makes it overflow.
SUPPRESSED = -1e30

# Settings that change transformers' answers and are not applied here, with the values that
# turn them off.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "begin_suppress_tokens": ([],),
    "constraints": ([],),
    "dola_layers": (),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "force_words_ids": ([],),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "guidance_scale": (1,),
    "min_length": (0, 1),  # It counts the prompt.
    "min_new_tokens": (0,),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "stop_strings": ([],),
    "token_healing": (False,),
    "watermarking_config": (),
}
_UNSUPPORTED_IN_SAMPLING: dict[str, tuple[object, ...]] = {
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "top_h": (),
    "typical_p": (1,),
}
_UNSUPPORTED_OTHERWISE: dict[str, tuple[object, ...]] = {"penalty_alpha": (0,)}


def refuse_unsupported(settings: Mapping[str, Any]) -> None:
    by_mode = _UNSUPPORTED_IN_SAMPLING if settings.get("do_sample") else _UNSUPPORTED_OTHERWISE
    for name, neutral in (_UNSUPPORTED | by_mode).items():
        if (value := settings.get(name)) is not None and value not in neutral:
            raise _unsupported(f"{name} to {value!r:.60}")


def model_biases(settings: Mapping[str, Any], end_tokens: frozenset[int]) -> dict[int, float]:
    """The logit biases that the model sets. Raises ValueError or TypeError if malformed."""
    biases = {
        _only_token("sequence_bias", tokens): min(max(float(bias), SUPPRESSED), -SUPPRESSED)
        for tokens, bias in settings.get("sequence_bias") or ()
    }
    words = {_only_token("bad_words_ids", word) for word in settings.get("bad_words_ids") or ()}
    suppressed = {_token("suppress_tokens", t) for t in settings.get("suppress_tokens") or ()}
    # As in transformers, an end token is never a bad word.
    return biases | dict.fromkeys(suppressed | (words - end_tokens), SUPPRESSED)


def _only_token(name: str, tokens: Any) -> int:
    if not isinstance(tokens, list) or not tokens:
        raise ValueError(f"{name} has {tokens!r:.60}; expected a list of token ids.")
    if len(tokens) > 1:
        raise _unsupported(f"{name} for a sequence of several tokens")
    return _token(name, tokens[0])


def _token(name: str, token: object) -> int:
    if type(token) is not int:
        raise ValueError(f"{name} has {token!r:.60}; expected a token id.")
    return token


def _unsupported(setting: str) -> ConfigError:
    return ConfigError(
        f"The model sets {setting}, which changes its answers and is not supported. To serve it "
        "without that, copy its folder and remove the setting from generation_config.json, or "
        "from config.json if it has none."
    )
