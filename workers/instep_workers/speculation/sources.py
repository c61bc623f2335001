"""Recognises what `--draft` names, and refuses a drafter that does not fit the target."""

from dataclasses import replace

from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_core.model_files import resolve_model
from instep_core.tokenizer import load_tokenizer
from instep_kernels.ops import Backend
from instep_workers.loading.load import LoadedModel, load_model
from instep_workers.speculation.draft_model import ModelSource
from instep_workers.speculation.drafter import DraftSource
from instep_workers.speculation.ngram import NgramSource


def load_draft_source(
    config: EngineConfig, target: LoadedModel, backend: Backend
) -> DraftSource | None:
    if config.draft is None:
        return None
    if config.draft == "ngram":
        return NgramSource()
    draft_config = replace(config, model=config.draft, revision=None, mmproj=None, draft=None)
    _check_same_tokenizer(config, draft_config)
    return ModelSource(load_model(draft_config, backend), backend, config, target.model.vocab_size)


def _check_same_tokenizer(target: EngineConfig, draft: EngineConfig) -> None:
    ours, theirs = (load_tokenizer(resolve_model(c.model, c.revision)) for c in (target, draft))
    advice = "Choose a drafter with the same tokenizer, or use --draft ngram."
    shared = min(ours.size, theirs.size)
    # A vision model adds its image tokens to the tokenizer of a text model, which can draft for it.
    differing = [
        token for token in range(shared) if ours.token_bytes(token) != theirs.token_bytes(token)
    ]
    if differing or shared < 0.99 * max(ours.size, theirs.size):
        example = "".join(
            f" Token {token} is {theirs.token_bytes(token)!r} there and "
            f"{ours.token_bytes(token)!r} here."
            for token in differing[:1]
        )
        raise ConfigError(
            f"The drafter {draft.model} has another tokenizer ({theirs.size} tokens) than "
            f"{target.model} ({ours.size} tokens).{example} {advice}"
        )
