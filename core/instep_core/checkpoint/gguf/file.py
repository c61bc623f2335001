"""What a GGUF file holds: typed settings, and the places of its tensors."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from instep_core.errors import ConfigError

_T = TypeVar("_T", bool, int, float, str)
# A file of prediction layers alone counts its model's layers too, so it can outnumber its tensors.
_PLAUSIBLE_LAYERS = 1024


@dataclass(frozen=True, slots=True)
class StoredTensor:
    kind: str
    """The name of its type, such as F16 or Q4_K."""
    shape: tuple[int, ...]
    """Outermost dimension first."""
    path: Path
    offset: int
    size: int
    """In bytes."""

    def rows(self, first: int, count: int) -> "StoredTensor":
        """A run along the outermost dimension."""
        row_size = self.size // self.shape[0]
        return replace(
            self,
            shape=(count, *self.shape[1:]),
            offset=self.offset + first * row_size,
            size=count * row_size,
        )


@dataclass(frozen=True, slots=True)
class GgufFile:
    path: Path
    metadata: dict[str, Any] = field(repr=False)
    tensors: dict[str, StoredTensor] = field(repr=False)

    @property
    def architecture(self) -> str:
        return self.get("general.architecture", str)

    def find(self, key: str, kind: type[_T]) -> _T | None:
        """A key that starts with a dot is one of the architecture's, as in all methods here."""
        value = self._value(key)
        return None if value is None else self._checked(key, value, kind)

    def get(self, key: str, kind: type[_T], default: _T | None = None) -> _T:
        value = self.find(key, kind)
        if value is not None:
            return value
        if default is None:
            raise self.invalid(f"it has no setting {self._full(key)}")
        return default

    def size(self, key: str, default: int | None = None) -> int:
        if (value := self.get(key, int, default)) <= 0:
            raise self.invalid(f"{self._full(key)} is {value}, not a positive number")
        return value

    def array(self, key: str, kind: type[_T], length: int | None = None) -> list[_T]:
        values = self._value(key)
        if not isinstance(values, list) or not values:
            raise self.invalid(f"it has no list {self._full(key)}")
        if length not in (None, len(values)):
            raise self.invalid(f"{self._full(key)} has {len(values)} entries, not {length}")
        self._checked(key, values[0], kind)  # The format gives them all one type.
        return values

    def per_layer(self, key: str, kind: type[_T], default: _T | None = None) -> list[_T]:
        """For a setting that is either one value or a list."""
        if isinstance(self._value(key), list):
            return self.array(key, kind, self.block_count)
        return [self.get(key, kind, default)] * self.block_count

    @property
    def block_count(self) -> int:
        if (count := self.size(".block_count")) > max(len(self.tensors), _PLAUSIBLE_LAYERS):
            raise self.invalid(f"it has {len(self.tensors)} tensors for {count} layers")
        return count

    @property
    def layer_count(self) -> int:
        """The blocks of the model itself. Those after them predict further tokens."""
        if self.architecture == "gemma4-assistant":
            return self.block_count  # It calls them all prediction layers.
        extra = self.get(".nextn_predict_layers", int, 0)
        if not 0 <= extra < self.block_count:
            raise self.invalid(f"{extra} of its {self.block_count} layers are prediction layers")
        return self.block_count - extra

    @property
    def is_predictor(self) -> bool:
        """Whether it holds prediction layers without their model, as `mtp-*.gguf` files do."""
        has_model = any(name.startswith("blk.0.") for name in self.tensors)
        return not has_model and self.get(".nextn_predict_layers", int, 0) > 0

    def shape(self, tensor: str, dimensions: int) -> tuple[int, ...]:
        if tensor not in self.tensors:
            raise self.invalid(f"it has no tensor {tensor}")
        if len(shape := self.tensors[tensor].shape) != dimensions:
            raise self.invalid(f"{tensor} has {len(shape)} dimensions, not {dimensions}")
        return shape

    def floats(self, tensor: str, count: int) -> list[float]:
        """For the few settings that are stored as tensors."""
        if self.shape(tensor, 1) != (count,) or (stored := self.tensors[tensor]).kind != "F32":
            raise self.invalid(f"{tensor} is not {count} floats")
        values: list[float] = np.fromfile(stored.path, "<f4", count, offset=stored.offset).tolist()
        return values

    def invalid(self, reason: str) -> ConfigError:
        return ConfigError(
            f"{self.path} is not a usable model: {reason}. Fetch or convert it again."
        )

    def _full(self, key: str) -> str:
        return self.architecture + key if key.startswith(".") else key

    def _value(self, key: str) -> object:
        return self.metadata.get(self._full(key))

    def _checked(self, key: str, value: object, kind: type[_T]) -> _T:
        if type(value) is not kind and not (type(value) is int and kind in (bool, float)):
            found = type(value).__name__
            raise self.invalid(f"{self._full(key)} is of type {found}, not {kind.__name__}")
        convert: Any = kind
        checked: _T = convert(value)
        return checked
