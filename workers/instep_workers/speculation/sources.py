"""Recognises what `--draft` names, and refuses a drafter that does not fit the target."""

import logging
from collections.abc import Callable
from dataclasses import replace

from instep_core.checkpoint.draft_files import DraftFiles, resolve_draft
from instep_core.checkpoint.model_files import ModelFiles, resolve_model
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_core.tokenization.tokenizer import load_tokenizer
from instep_kernels.ops import Backend
from instep_workers.loading.load import LoadedModel, load_model
from instep_workers.models.registry import check_supported
from instep_workers.speculation.draft_model import DraftModelSource
from instep_workers.speculation.drafter import DraftSource
from instep_workers.speculation.heads.assistant import load_assistant
from instep_workers.speculation.heads.eagle3 import Eagle3, load_eagle3
from instep_workers.speculation.heads.mtp import load_mtp
from instep_workers.speculation.suffix import SuffixSource

_log = logging.getLogger(__name__)


def load_draft_source(
    config: EngineConfig, target: LoadedModel, backend: Backend
) -> DraftSource | None:
    def load_draft_model(draft_config: EngineConfig) -> LoadedModel:
        _check_same_tokenizer(config, draft_config)
        return load_model(draft_config, backend)

    if not config.named_draft:
        return None
    draft = resolve_draft(config.named_draft, check_supported, target=target.files)
    source = build_draft_source(draft, config, target, backend, load_draft_model)
    # Engines read a head's layer ids in different ways, and a wrong reading only costs speed.
    if isinstance(source, Eagle3) and target.model.shard.leads:
        _log.warning(
            "The Eagle3 head reads the inputs of layers %s; --draft-layers chooses others",
            ", ".join(map(str, source.layers)),
        )
    return source


def default_draft_source(config: EngineConfig) -> DraftSource | None:
    """For a worker whose device is resolved. It changes neither its engine id nor its cache.

    Drafts would cost a pipeline its steps in flight, and a GPU some of its overlapped ones.
    """
    suits = config.draft is None and config.device == "cpu" and config.pipeline_parallel == 1
    return SuffixSource() if suits else None


def build_draft_source(
    draft: DraftFiles,
    config: EngineConfig,
    target: LoadedModel,
    backend: Backend,
    load_draft_model: Callable[[EngineConfig], LoadedModel],
) -> DraftSource | None:
    """A head is divided among the last stage's ranks. Any other drafter is the leader's alone."""
    shard = target.model.shard
    if not (shard.leads or shard.has_head):
        return None
    if config.draft_layers is not None and draft.kind != "eagle3":
        raise ConfigError(
            f"--draft-layers is for Eagle3 heads, and {config.draft!r} is not one. Leave it out."
        )
    match draft.kind, draft.files:
        case "ngram", _:
            return SuffixSource()
        case "mtp", files:
            return load_mtp(files or target.files, config, target, backend)
        case "eagle3", ModelFiles() as files:
            return load_eagle3(files, config, target.model, backend)
        case "assistant", ModelFiles() as files:
            return load_assistant(files, config, target.model, backend)
    draft_config = replace(config, model=str(config.draft), revision=None, mmproj=None, draft=None)
    draft_config = replace(draft_config, tensor_parallel=1, pipeline_parallel=1)
    return DraftModelSource(
        load_draft_model(draft_config), backend, config, target.model.vocab_size
    )


def _check_same_tokenizer(target: EngineConfig, draft: EngineConfig) -> None:
    ours = load_tokenizer(resolve_model(*target.tokenizer_source, weights=False))
    theirs = load_tokenizer(resolve_model(draft.model, draft.revision))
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
