"""Everything that the back end asks of CUDA itself: copies, graphs, memory and errors.

Steps go to the default stream, which every thread shares, so they run in the order they were
started. Pages travel on a stream of their own. A host's CPU can stand in for the GPU, with kernels
under Triton's interpreter.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from instep_core.errors import ConfigError, DeviceFaultError, DeviceFullError
from instep_core.runtime.garbage import no_collection

Array = NDArray[Any]
Work = Callable[[], None]
GraphRecorder = Callable[[Work], Work]
"""Records the device's part of some work without running it. The result runs that part."""

OLDEST_CAPABILITY = (8, 0)
# torch.__version__ compares with a string as a version does.
_SURVIVES_INVALID_CAPTURE = "2.13"
# Triton compiles a kernel anew for an argument that is not aligned so.
_ALIGNMENT = 16
_DTYPES = {"i4": torch.int32, "i8": torch.int64, "f4": torch.float32, "f8": torch.float64}
_FULL = re.compile(r"out of memory|CUBLAS_STATUS_ALLOC_FAILED")
_FAULT = re.compile(r"CUDA (driver )?error|Triton Error \[CUDA\]|CUBLAS_STATUS_|NCCL error")


def offsets_of(arrays: Sequence[Array]) -> list[int]:
    """Where each array starts when they are sent together, then where the last one ends."""
    offsets = [0]
    for array in arrays:
        offsets.append(offsets[-1] + -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT)
    return offsets


class Gpu:
    """The interface to one GPU. This base class runs synchronously on the CPU instead."""

    device = torch.device("cpu")
    name = "Triton interpreter"
    capability: tuple[int, int] | None = None
    captures = 0
    replays = 0
    failed_captures = 0
    capturing = False
    """Whether work is being recorded, and so does not run."""

    def send(self, arrays: Sequence[Array], memory: Tensor | None = None) -> list[Tensor]:
        """Starts one copy of all the arrays, to the start of `memory` if that is given."""
        offsets = offsets_of(arrays)
        staged = self._staging(offsets[-1])
        staged_bytes = staged.numpy()
        if memory is None:
            memory = torch.empty(offsets[-1], dtype=torch.uint8, device=self.device)
        views = []
        for array, start in zip(arrays, offsets, strict=False):
            place = slice(start, start + array.nbytes)
            staged_bytes[place] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            views.append(memory[place].view(_DTYPES[array.dtype.str[1:]]).view(array.shape))
        memory[: offsets[-1]].copy_(staged, non_blocking=True)
        return views

    def fetch(self, values: Tensor) -> Callable[[], Array]:
        """Starts a copy to the host. The result waits for it, and for no later work."""
        copied = values.clone()
        return lambda: copied.numpy()

    def wait_for_started(self) -> None:
        """Waits for the steps that any thread has started, and for no later ones."""

    def read_rows(self, memory: Tensor, rows: Sequence[int]) -> Array:
        """Copies rows of bytes to the host. It neither waits for steps nor delays them."""
        with self.working(), self._beside_steps():
            staged = self._staging(len(rows) * memory.shape[1]).view(len(rows), -1)
            for on_host, row in zip(staged, rows, strict=True):
                on_host.copy_(memory[row], non_blocking=True)
        return staged.numpy()

    def write_rows(
        self, memory: Tensor, rows: Sequence[int], fill: Callable[[Array], None]
    ) -> None:
        """The reverse of `read_rows`, of what `fill` writes. Any later step sees them."""
        with self.working(), self._beside_steps():
            staged = self._staging(len(rows) * memory.shape[1]).view(len(rows), -1)
            fill(staged.numpy())
            for on_host, row in zip(staged, rows, strict=True):
                memory[row].copy_(on_host, non_blocking=True)

    def recorder(self) -> GraphRecorder:
        """Its recordings share memory, so none may leave a result in memory that it allocated."""
        return lambda work: work

    def destroy_graphs(self) -> None:
        """None may be replayed afterwards, nor be in use by another thread."""

    def release(self) -> None:
        """Waits for all work, and gives back the memory that torch keeps for later."""

    def memory(self) -> tuple[int, int]:
        """The free bytes, and all bytes."""
        return 2**30, 2**30

    def peak(self, work: Work) -> int:
        """The peak memory of the work, in bytes above what was held before."""
        work()
        return 0

    @contextmanager
    def working(self) -> Iterator[None]:
        """Selects the device, and turns CUDA errors into ours. All use of the GPU is within it."""
        try:
            with self._selected():
                yield
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            if isinstance(error, torch.OutOfMemoryError) or _FULL.search(cause):
                raise DeviceFullError(f"The {self.name} ran out of memory: {cause}") from error
            if isinstance(error, torch.AcceleratorError) or _FAULT.search(str(error)):
                raise DeviceFaultError(f"The {self.name} failed: {cause}") from error
            raise

    def _selected(self) -> AbstractContextManager[object]:
        return nullcontext()

    def _beside_steps(self) -> AbstractContextManager[object]:
        """Surrounds copies, and ends once they have."""
        return nullcontext()

    def _staging(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8)


class CudaGpu(Gpu):
    """A real CUDA device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self.name = torch.cuda.get_device_name(device)
        self.capability = major, minor = torch.cuda.get_device_capability(device)
        if (major, minor) < OLDEST_CAPABILITY:
            raise ConfigError(
                f"The {self.name} has compute capability {major}.{minor}; expected 8.0 (Ampere) "
                "or later. Use --device cpu."
            )

    def fetch(self, values: Tensor) -> Callable[[], Array]:
        copied = torch.empty(values.shape, dtype=values.dtype, pin_memory=True)
        copied.copy_(values, non_blocking=True)
        done = torch.cuda.Event()
        done.record()

        def wait() -> Array:
            done.synchronize()
            return copied.numpy()

        return wait

    def wait_for_started(self) -> None:
        with self.working():
            # A blocking event sleeps where another would spin.
            done = torch.cuda.Event(blocking=True)
            done.record(torch.cuda.default_stream(self.device))
            done.synchronize()

    def recorder(self) -> GraphRecorder:
        # A pool cannot be used again once its graphs are gone, and cuBLAS keeps a workspace for
        # each stream in the pool where it first needed one. So neither outlives the recorder.
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.device)

        def record(work: Work) -> Work:
            self._graphs.add(graph := torch.cuda.CUDAGraph())
            # Not torch.cuda.graph(), which waits for the step in flight and empties the allocator.
            # Destroying an old graph would spoil the capture of a new one.
            with no_collection(), torch.cuda.stream(stream):
                # Other threads, such as NCCL's watchdog, go on calling CUDA meanwhile.
                with _fatal_on_old_torch():
                    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    work()
                except BaseException:
                    with suppress(RuntimeError), _fatal_on_old_torch():
                        graph.capture_end()
                    raise
                with _fatal_on_old_torch():
                    graph.capture_end()
            return graph.replay

        return record

    def destroy_graphs(self) -> None:
        for graph in list(self._graphs):
            graph.reset()

    def memory(self) -> tuple[int, int]:
        with self.working():
            self.release()
            return torch.cuda.mem_get_info(self.device)

    def peak(self, work: Work) -> int:
        with self.working():
            self.release()
            torch.cuda.reset_peak_memory_stats(self.device)
            before = torch.cuda.memory_reserved(self.device)
            work()
            torch.cuda.synchronize(self.device)
            return torch.cuda.max_memory_reserved(self.device) - before

    def release(self) -> None:
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()

    def _selected(self) -> AbstractContextManager[object]:
        # Each thread has its own current device, and the engine's is not the one that loaded.
        return torch.cuda.device(self.device)

    @cached_property
    def _copy_stream(self) -> torch.cuda.Stream:
        # Torch hands out streams in turn from a pool for each priority. Graphs are captured on
        # those of the default priority, so this one is never being captured.
        return torch.cuda.Stream(self.device, priority=-1)

    @contextmanager
    def _beside_steps(self) -> Iterator[None]:
        stream = self._copy_stream
        with torch.cuda.stream(stream):
            try:
                yield
            finally:
                done = torch.cuda.Event(blocking=True)
                done.record(stream)
                done.synchronize()

    def _staging(self, size: int) -> Tensor:
        # Torch's allocator hands pinned memory out again only when the copies from it have ended.
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)


@contextmanager
def _fatal_on_old_torch() -> Iterator[None]:
    """Surrounds a capture's beginning or end.

    If CUDA fails there, as after any call that a capture forbids, torch before 2.13 leaves its
    allocators capturing (pytorch#180395), and they abort the process when they next free memory.
    """
    try:
        yield
    except RuntimeError as error:
        if torch.__version__ >= _SURVIVES_INVALID_CAPTURE:
            raise
        cause = str(error).partition("\n")[0]
        raise DeviceFaultError(
            f"A CUDA graph's capture was invalidated, and torch {torch.__version__} cannot go on "
            f"from that: {cause}. Use torch 2.13 or later, which goes on without the graph."
        ) from error
