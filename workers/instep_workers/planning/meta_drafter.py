"""Builds a drafter on meta tensors, beside a model that is on them."""

from instep_core.checkpoint.draft_files import DraftFiles
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.ops import Backend
from instep_workers.loading.load import LoadedModel
from instep_workers.planning.meta_weights import build_on_meta
from instep_workers.sharding.shard import Shard
from instep_workers.speculation.drafter import DraftSource
from instep_workers.speculation.sources import build_draft_source


def drafter_on_meta(
    draft: DraftFiles, config: EngineConfig, target: LoadedModel, backend: Backend
) -> DraftSource | None:
    """A head's files are read as usual, since its builder checks their values."""

    def draft_model(draft_config: EngineConfig) -> LoadedModel:
        assert draft.files is not None
        model, state = build_on_meta(draft.files, draft_config, Shard(), backend)
        return LoadedModel(model, state.cache_layers, {}, draft.files)

    files = draft.files or target.files
    if draft.kind == "mtp" and not (files.weight_files or files.gguf):
        raise ConfigError(
            f"A plan with --draft {config.draft} needs the weights of {files.name} on this "
            "machine, since the MTP layer is among them. Download them, or leave --draft out."
        )
    return build_draft_source(draft, config, target, backend, draft_model)
