"""Builds a model, or one rank's shard of it, from its files."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from instep_core.checkpoint.draft_files import PICKLED_WEIGHTS, resolve_draft
from instep_core.checkpoint.gguf.file import StoredTensor
from instep_core.checkpoint.model_files import ModelFiles
from instep_core.checkpoint.model_folder import text_config
from instep_core.checkpoint.pooling import ENCODERS, Dense
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.ops import Backend
from instep_workers.checkpoint.quantization_config import read_quantization
from instep_workers.checkpoint.reader import FileCheckpoint, TensorEntry, safetensors_entries
from instep_workers.layers.decoder import Decoder, ModelConfig
from instep_workers.layers.rope_settings import choose_factors, needs_long_factors
from instep_workers.layers.weight_loader import LoadState, WeightLoader
from instep_workers.loading.footprint import count_weights
from instep_workers.loading.gguf_entries import gguf_entries
from instep_workers.loading.hf_compat import (
    reconcile,
    with_predictors_apart,
    with_upright_experts,
    with_usual_names,
)
from instep_workers.loading.model_config import complete, invalid_config
from instep_workers.models.registry import builder_for, check_supported
from instep_workers.sharding.shard import Shard

_log = logging.getLogger(__name__)
_Model = TypeVar("_Model")

# Tensors that no answer depends on: drafting layers, encoders of sound, and buffers that older
# versions of transformers saved.
_SPARE = re.compile(r"(model\.)?(mtp|audio_tower|embed_audio)\.|.*\.(inv_freq|position_ids)$")
# An MTP layer may come with copies of the model's embedding and head, which it borrows instead.
_PREDICTOR = re.compile(r"mtp\.(?!layers\.\d+\.(embed_tokens|shared_head\.head)\.)")
# Published names that transformers has no class for.
_SAME_AS = {"kimi_k2": "deepseek_v3"}


class ModelSource:
    """A model's files, ready to build any rank's shard, or to count its weights."""

    def __init__(self, files: ModelFiles, config: EngineConfig) -> None:
        self._files, self._config = files, config
        check_supported(files.config)
        entries = list_entries(files)
        if not (files.gguf or files.config["model_type"] in ENCODERS):
            entries = with_upright_experts(with_usual_names(entries))
        self._entries = entries | _module_entries(files)
        draft = config.named_draft
        self._draft = resolve_draft(draft, check_supported, target=files) if draft else None
        self.tensors = _needed(self._entries)

    def build(
        self, shard: Shard, backend: Backend | None, on_use: Callable[[], object] = lambda: None
    ) -> tuple[Decoder, LoadState]:
        """Without a back end it reads no matrix, and the model cannot run."""
        return self.build_with(builder_for(self._files.config), shard, backend, on_use)

    def build_with(
        self,
        builder: Callable[[ModelConfig, WeightLoader], _Model],
        shard: Shard,
        backend: Backend | None,
        on_use: Callable[[], object],
    ) -> tuple[_Model, LoadState]:
        name = self._config.model
        state = LoadState(
            checkpoint=FileCheckpoint(self._entries),
            backend=backend,
            config=self._config,
            shard=self._with_drafter(shard),
            preprocessor=self._files.preprocessor_config,
            on_use=on_use,
        )
        try:
            config = read_config(name, self._files.config)
            if not self._files.gguf:
                reconcile(name, config, self._entries)
            choose_factors(config, self._config.max_context)
            model = builder(config, WeightLoader(state))
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise bad_config(name, error) from error
        refuse_unused(state)
        quantization = read_quantization(self._files.config)
        if backend and shard.leads and quantization and quantization.not_applied:
            unused = " and ".join(quantization.not_applied)
            _log.info("Using the quantised weights of %s, but not its scheme for %s", name, unused)
        return model, state

    def uses_long_factors(self) -> bool:
        """Whether LongRoPE's long factors apply, which changes every position's bits."""
        config = read_config(self._config.model, self._files.config)
        return needs_long_factors(config, self._config.max_context)

    def weights(self, shard: Shard) -> Counter[str]:
        """What a rank keeps of the model and its drafter. Refuses an impossible layout."""
        whole = shard.stages == shard.tp_size == 1
        own = count_weights(self.tensors) if whole else self.build(shard, None)[1].kept
        # A head's layers are divided too, but most of it need not be.
        drafts = shard.leads or self._with_drafter(shard).has_head
        return own + self._drafter_weights() if drafts else own

    def _with_drafter(self, shard: Shard) -> Shard:
        return replace(shard, drafter=self._draft.kind if self._draft else None)

    def _drafter_weights(self) -> Counter[str]:
        if self._draft and self._draft.kind == "mtp":
            entries = predictor_entries(self._draft.files or self._files)
            return count_weights(entry.stored for entry in entries.values())
        if not self._draft or not (files := self._draft.files):
            return Counter()
        if is_pickled(files):
            return Counter(F16=files.weight_files[0].stat().st_size // 2)
        return count_weights(_needed(list_entries(files)))


def module_prefix(index: int) -> str:
    """Under which the weights of one of `PoolingModel.layers` join the model's own."""
    return f"pooling_layers.{index}"


def _module_entries(files: ModelFiles) -> dict[str, TensorEntry]:
    return {
        f"{module_prefix(index)}.{name}": entry
        for index, layer in enumerate(files.pooling.layers if files.pooling else ())
        if isinstance(layer, Dense)
        for name, entry in safetensors_entries([layer.weights]).items()
    }


def _needed(entries: Mapping[str, TensorEntry]) -> list[StoredTensor]:
    return [entry.stored for name, entry in entries.items() if not _SPARE.match(name)]


def is_pickled(files: ModelFiles) -> bool:
    return [path.name for path in files.weight_files] == [PICKLED_WEIGHTS]


def predictor_entries(files: ModelFiles) -> dict[str, TensorEntry]:
    return {n: entry for n, entry in list_entries(files).items() if _PREDICTOR.match(n)}


def list_entries(files: ModelFiles) -> dict[str, TensorEntry]:
    if files.gguf:
        return gguf_entries(files.config, files.gguf, files.projector)
    entries = safetensors_entries(files.weight_files, read_quantization(files.config))
    return with_predictors_apart(entries, files.config)


def refuse_unused(state: LoadState) -> None:
    """Leaving out a bias, a norm or a layer would give wrong answers that look right."""
    unused = sorted(
        name
        for name in state.checkpoint.names
        if name not in state.used
        and not name.startswith(tuple(state.ignored))
        and not _SPARE.match(name)
    )
    if unused:
        more = f" and {len(unused) - 1} more tensors" if unused[1:] else ""
        raise ConfigError(
            f"The weights of {state.config.model} hold {unused[0]!r}{more}, for which its "
            "configuration has no use. The files may be from different models, or from a variant "
            "of the architecture that is not supported."
        )


def read_config(model: str, saved: Mapping[str, Any]) -> ModelConfig:
    """Fills in defaults and older spellings. It uses transformers' own classes only."""
    for field in ("num_attention_heads", "num_key_value_heads", "hidden_size"):
        if isinstance(value := text_config(saved).get(field), int) and value < 1:
            raise invalid_config(model, f"{field} is {value}; expected 1 or more.")
    if (model_type := saved.get("model_type")) in _SAME_AS:
        saved = {**saved, "model_type": _SAME_AS[model_type]}
    return complete(model, saved)


def bad_config(model: str, error: Exception) -> ConfigError:
    return invalid_config(model, f"{type(error).__name__}: {error}")
