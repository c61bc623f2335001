"""Reads a head's weights, and refuses a head that does not fit its target."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch

from instep_core.checkpoint.model_files import ModelFiles
from instep_core.checkpoint.model_folder import refuse_lfs_pointer
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.ops import Backend
from instep_workers.checkpoint.mapping import FLOAT_KINDS
from instep_workers.checkpoint.reader import Checkpoint, FileCheckpoint
from instep_workers.layers.weight_loader import LoadState, WeightLoader
from instep_workers.loading.source import bad_config, is_pickled, list_entries, refuse_unused
from instep_workers.sharding.shard import Shard
from instep_workers.speculation.heads.head import DraftHead

_H = TypeVar("_H", bound=DraftHead)

# Maps between vocabularies are not floats.
_KINDS = FLOAT_KINDS | {"I64": torch.int64, "I32": torch.int32, "BOOL": torch.bool}


class _Pickle(Checkpoint):
    def __init__(self, path: Path) -> None:
        advice = "Fetch it again, or convert it to safetensors."
        try:
            refuse_lfs_pointer(path)
            tensors = torch.load(path, map_location="cpu", weights_only=True)
        except ConfigError:
            raise
        except Exception as error:  # A damaged pickle can raise anything.
            raise ConfigError(
                f"{path} is damaged, or holds more than tensors and could run code. {advice}"
            ) from error
        if not isinstance(tensors, Mapping) or not all(
            isinstance(name, str) and isinstance(tensor, torch.Tensor)
            for name, tensor in tensors.items()
        ):
            raise ConfigError(f"{path} does not map names to tensors. {advice}")
        self._tensors: Mapping[str, torch.Tensor] = tensors

    @property
    def names(self) -> Collection[str]:
        return self._tensors.keys()

    def kind(self, name: str) -> str:
        dtype = self._tensors[name].dtype
        return next((kind for kind, known in _KINDS.items() if known == dtype), str(dtype))

    def read(self, name: str) -> torch.Tensor:
        return self._tensors[name].detach().contiguous()


def open_checkpoint(files: ModelFiles) -> Checkpoint:
    if is_pickled(files):
        return _Pickle(files.weight_files[0])
    return FileCheckpoint(list_entries(files), _KINDS)


def assemble(
    name: str,
    checkpoint: Checkpoint,
    config: EngineConfig,
    backend: Backend,
    shard: Shard,
    build: Callable[[WeightLoader], _H],
) -> _H:
    """Builds a head in the target's precision, divided among the ranks of its last stage."""
    # Position 0 has no feature before it, and so no key.
    state = LoadState(
        checkpoint=checkpoint,
        backend=backend,
        config=replace(config, model=name),
        shard=shard,
        first_key=1,
    )
    try:
        head = build(WeightLoader(state))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise bad_config(name, error) from error
    refuse_unused(state)
    head.cache_layers = [*state.cache_layers, head.features]
    head.checksums = state.checksums
    return head


def require_same(name: str, what: str, theirs: object, targets: object) -> None:
    if theirs != targets:
        raise ConfigError(
            f"The drafter {name} is for a model whose {what} is {theirs}, but this model's is "
            f"{targets}. Choose a drafter made for this model, or use --draft ngram."
        )


def require_one_layer(name: str, layers: int) -> None:
    """A second layer's keys would need the first one's attention over every prompt."""
    if layers != 1:
        raise ConfigError(
            f"The drafting head of {name} has {layers} layers; expected 1. "
            "Choose another drafter, such as --draft ngram."
        )
