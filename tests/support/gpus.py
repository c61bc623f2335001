"""Stand-ins for a GPU, and engines on them."""

from contextlib import contextmanager

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from instep_core.config import EngineConfig
from instep_kernels.gpu.backend import GpuBackend
from instep_kernels.gpu.device import Gpu
from instep_kernels.gpu.kernels.launch import redirected
from instep_workers.check.driver import Driver
from instep_workers.startup.build import start_engine


class HostAccessError(AssertionError):
    pass


class _NoHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        for value in tree_leaves((args, kwargs)):
            if isinstance(value, torch.Tensor) and value.is_cpu and value.ndim:
                raise HostAccessError(f"{op} reads the host's memory")
        return op(*args, **kwargs or {})


class _NoUploads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor):
            raise HostAccessError(f"{function.__name__} copies from the host")
        return function(*args, **kwargs or {})


class BlindGpu(Gpu):
    """Its tensors have shapes and no values, so whatever would wait for one raises.

    Within a graph, a copy from the host raises too. Every draw picks token 5.
    """

    device = torch.device("meta")
    name = "blind GPU"

    def __init__(self, free=2**30, total=2**30, step_bytes=0):
        self.events = []
        self.free, self.total, self.step_bytes = free, total, step_bytes

    def send(self, arrays, memory=None):
        if memory is not None:
            self.events.append("step")
        return super().send(arrays, memory)

    def fetch(self, values):
        self.events.append("fetch")

        def wait():
            self.events.append("wait")
            return np.broadcast_to(np.array([5, 0], np.int32), values.shape).copy()

        return wait

    def recorder(self):
        def record(work):
            def replay():
                with _NoUploads(), _NoHostTensors():
                    work()

            return replay

        return record

    def memory(self):
        return self.free, self.total

    def peak(self, work):
        with self.working():
            work()
        return self.step_bytes


def blind_backend(gpu=None, **settings):
    return GpuBackend(BlindGpu.device, gpu=gpu or BlindGpu(), **settings)


@contextmanager
def no_kernels():
    """Gives the list of launches, none of which starts."""
    launches = []
    with redirected(launches.append):
        yield launches


def start_on(backend, model, **settings):
    """The driver and the worker's description. The warm-up is short, since steps are small."""
    settings = {"step_tokens": 8, "max_running": 2, "max_context": 64, **settings}
    engine, info = start_engine(EngineConfig(model=str(model), **settings), backend)
    return Driver(engine), info
