"""A model's tensors, by the names that transformers saves them under."""

from collections.abc import Collection
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open

from instep_core.errors import ConfigError
from instep_core.model_files import ModelFiles


class Checkpoint(Protocol):
    @property
    def names(self) -> Collection[str]: ...

    def read(self, name: str) -> torch.Tensor:
        """The caller must not keep or change the tensor: it may be the file's own memory."""


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, files: ModelFiles) -> None:
        self._files: dict[str, Any] = {}
        for path in files.weight_files:
            try:
                opened = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise ConfigError(
                    f"The weights in {path} are damaged or cut off ({error}). "
                    "Delete the file and download it again."
                ) from error
            self._files |= dict.fromkeys(opened.keys(), opened)

    @property
    def names(self) -> Collection[str]:
        return self._files.keys()

    def read(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self._files[name].get_tensor(name)
        return tensor
