"""Counts the memory and the kernel launches of work on meta tensors."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# Torch's allocator rounds every request up to a multiple of this.
_BLOCK_BYTES = 512
_LAUNCH_NOTHING = ("aten::empty", "aten::new_empty", "aten::_unsafe_view")


class Meter(TorchDispatchMode):
    """Sees torch's own ops while it is entered. Other launches are reported to `count_launch`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live_bytes = self.peak_bytes = self.launches = self.received_bytes = 0
        self.largest_transfer = 0
        self._storages: set[int] = set()

    def reset(self) -> None:
        """Starts the counts of another step. What is still alive stays counted."""
        self.peak_bytes, self.launches, self.received_bytes = self.live_bytes, 0, 0
        self.largest_transfer = 0

    def count_launch(self, received_bytes: int = 0) -> None:
        self.launches += 1
        self.received_bytes += received_bytes

    def count_transfer(self, buffer_bytes: int) -> None:
        self.largest_transfer = max(self.largest_transfer, buffer_bytes)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if _fetches(func, args, kwargs or {}):
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        result = func(*args, **(kwargs or {}))
        if func.is_view:
            return result
        outputs = result if isinstance(result, list | tuple) else [result]
        on_device = [x for x in outputs if isinstance(x, Tensor) and x.is_meta and x.numel()]
        if not func._schema.is_mutable:
            for output in on_device:
                self._track(output.untyped_storage())
        uploads = any(isinstance(x, Tensor) and x.is_cpu and x.dim() for x in args)
        if on_device and not uploads and not func._schema.name.startswith(_LAUNCH_NOTHING):
            self.count_launch()
        return result

    def _track(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._storages:
            size = allocated(storage.nbytes())
            self._storages.add(id(storage))
            self.live_bytes += size
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)
            weakref.finalize(storage, self._free, id(storage), size)

    def _free(self, storage: int, size: int) -> None:
        self._storages.remove(storage)
        self.live_bytes -= size


def _fetches(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether it copies values to the host, as an image encoder does between its programs."""
    to_host = kwargs.get("device") == torch.device("cpu")
    return func is torch.ops.aten._to_copy.default and to_host and args[0].is_meta


def allocated(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES
