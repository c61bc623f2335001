"""Checks that a checkpoint can take the place of a model's weights, before any worker loads it."""

import os
from collections.abc import Mapping
from typing import Any

from instep_core.checkpoint.model_files import ModelFiles, local_path, resolve_model
from instep_core.checkpoint.model_folder import VOCABULARIES, list_files, text_config
from instep_core.errors import ConfigError, InvalidRequestError, quote
from instep_core.tokenization.tokenizer import Tokenizer, load_tokenizer
from instep_router.router import Router

MAX_SOURCE_CHARACTERS = 1024
# What the router's prompts, the drafter, the adapters and the size of the cache rest on.
_SHAPE = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
_ADVICE = "Only the weights can change while serving. For another model, restart or upgrade."


def check_weights(source: str, router: Router) -> str:
    """Returns the checkpoint's absolute path, or "" for the first weights. It reads files."""
    serving, tokenizer = router.files, router.tokenizer
    if not source.strip() or len(source) > MAX_SOURCE_CHARACTERS or "\0" in source:
        raise InvalidRequestError(
            f"source is {quote(source)}; expected the path of a folder or a GGUF file, of at most "
            f"{MAX_SOURCE_CHARACTERS} characters.",
            "source",
        )
    if source in router.config.model_names and not os.path.exists(source):  # noqa: PTH110
        return ""
    try:
        if local_path(source, None) is None:
            raise ConfigError(f"There is no folder {quote(source, 200)} on the server's machine.")
        files = resolve_model(source, mmproj=serving.mmproj)
        _check_same_model(files, serving)
        # A trainer may save the weights alone.
        if files.gguf or not list_files(files.folder).isdisjoint(VOCABULARIES):
            _check_same_tokens(load_tokenizer(files), tokenizer)
    except ConfigError as error:
        raise InvalidRequestError(str(error), "source") from None
    return files.location


def load_failed(reason: object) -> InvalidRequestError:
    return InvalidRequestError(
        f"A worker could not load the new weights, so the old ones go on serving. {reason}",
        "source",
    )


def _check_same_model(new: ModelFiles, old: ModelFiles) -> None:
    ours, theirs = _shape(old.config), _shape(new.config)
    for key, value in ours.items():
        if theirs.get(key, value) != value:
            raise ConfigError(
                f"The new weights have {key} {quote(theirs[key])}; expected {value!r}. {_ADVICE}"
            )
    if new.pooling != old.pooling:
        raise ConfigError(f"The new weights have another task, pooling or prompts. {_ADVICE}")


def _shape(config: Mapping[str, Any]) -> dict[str, object]:
    text = text_config(config)
    sizes = {key: text[key] for key in _SHAPE if text.get(key) is not None}
    return {"model_type": config.get("model_type"), **sizes}


def _check_same_tokens(new: Tokenizer, old: Tokenizer) -> None:
    """Saving a tokenizer again changes its file, so what each id spells is compared."""
    if new.digest == old.digest:
        return
    if new.size != old.size:
        raise ConfigError(
            f"The new tokenizer has {new.size} tokens; expected {old.size}. {_ADVICE}"
        )
    for token in range(old.size):
        if (theirs := new.token_bytes(token)) != (ours := old.token_bytes(token)):
            raise ConfigError(
                f"Token {token} is {quote(theirs)} for the new weights, and {quote(ours)} here. "
                + _ADVICE
            )
