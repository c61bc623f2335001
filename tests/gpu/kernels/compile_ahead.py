"""Compiles, for the capability in its argument, whatever the ops launch at real models' shapes.

It runs as a program of its own, since a process that interprets kernels cannot compile them. Its
tensors have shapes but no memory. It prints what it found as JSON.
"""

import importlib
import json
import pkgutil
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from instep_kernels import gpu
from instep_kernels.cache_layers import CacheMemory, KvPlace
from instep_kernels.comparisons import LARGE_CASES
from instep_kernels.comparisons.case import Weights
from instep_kernels.gpu import sampling
from instep_kernels.gpu.backend import GpuBackend
from instep_kernels.gpu.device import Gpu
from instep_kernels.gpu.kernels.deferred import Shards, Sum, tensor
from instep_kernels.gpu.kernels.launch import KERNELS, redirected
from instep_kernels.gpu.kernels.matmul import gated, project
from instep_kernels.gpu.kernels.norms import Normed
from instep_kernels.gpu.kernels.ops import TritonOps
from instep_kernels.gpu.kernels.step import DeviceStep
from instep_kernels.sampling import SampleRequest

# One for each tile of a product.
ROWS = (1, 64, 2048)
VOCABULARY = 128_256


class Driver:
    def __init__(self, capability):
        self._target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def hollow(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device="meta")


class HollowWeights(Weights):
    def __init__(self):
        card = Gpu()
        card.capability = divmod(triton.runtime.driver.active.get_current_target().arch, 10)
        super().__init__(GpuBackend(torch.device("cpu"), attention="triton", gpu=card))

    def matrix(self, kind, outputs, inputs, *, bias=False):
        row = super().matrix(kind, 1, inputs)
        data = hollow(outputs, row.data.shape[1], dtype=row.data.dtype)
        return replace(row, data=data, bias=self.vector(outputs) if bias else None)

    def vector(self, size, low=-1, high=1):
        return hollow(size, dtype=torch.float32)


def hollow_step(case, rows):
    per_row = "tokens", "positions", "row_spans", "outputs", "state_reads", "state_writes"
    images = {
        "visible_ends": hollow(rows),
        "image_sources": hollow(rows),
        "image_embeddings": hollow(4, *case.widths[:1], dtype=torch.float32),
    }
    return DeviceStep(
        **{name: hollow(rows) for name in per_row},
        **(images if case.image and rows > 1 else {}),
        adapter_slots=hollow(rows) if case.adapted else None,
        rotary_shifts=hollow(3 * rows),
        span_starts=hollow(rows + 1),
        pages=hollow(4096),
        page_starts=hollow(rows + 1),
        groups=1,
        inputs=tuple(hollow(rows, width, dtype=torch.float32) for width in case.widths),
    )


def run_case(case, ops, sizes=ROWS):
    cache = CacheMemory(
        pages=hollow(30_000, 513 * 4096, dtype=torch.uint8),
        kv_dtype=case.kv_dtype,
        kv_places=dict.fromkeys(case.layers, KvPlace(0, 65536)),
        states=hollow(512, 100 << 20, dtype=torch.uint8),
        state_offsets=dict.fromkeys(case.layers, 4 << 20),
    )
    forward = case.forward(HollowWeights())
    for rows in sizes:
        for result in forward(ops(hollow_step(case, rows), cache)):
            tensor(result)


def run_shards():
    """One of eight ranks of Llama 70B, from gathered attention to the MLP's gate."""
    weights = HollowWeights()
    output, gate, up = (weights.matrix("bfloat16", count, 8192) for count in (1024, 3584, 3584))
    for rows in (1, 256, 2048):
        project(Shards(hollow(8, rows, 1024, dtype=torch.bfloat16)), [output])
        branch = Shards(hollow(8, rows, 1024, dtype=torch.float32))
        x = Normed(Sum(hollow(rows, 8192, dtype=torch.float32), branch), None, None, 1e-5, None)
        tensor(gated(*project(x, [gate, up]), "silu"), torch.bfloat16)


def run_sampling():
    gpu = Gpu()
    request = SampleRequest(alternatives=0, logit_bias=[(1, 1.0)], allowed=np.ones(4, np.int32))
    sampled = sampling.start_sampling(gpu, torch.zeros(1, VOCABULARY), [request])
    first = np.zeros(1, np.int32)
    sampling.feed_sampled(gpu, sampled, torch.zeros(1, dtype=torch.int32), first, first)


def build(launch):
    return launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.options)


def dump(compiled, flag):
    (binary,) = (path for name, path in compiled.metadata_group.items() if name.endswith(".cubin"))
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    # It calls the nvdisasm beside it.
    return subprocess.check_output([tool, flag, binary], env={"PATH": str(tool.parent)}, text=True)


def describe(compiled):
    ptx = compiled.asm["ptx"]
    return {
        "kernel": compiled.name,
        "shared": compiled.metadata.shared,
        "stack": int(re.search(r"STACK:(\d+)", dump(compiled, "-res-usage"))[1]),
        "half": bool(re.search(r"ptr<b?f16>|tensordesc", compiled.asm["ttir"])),
        "products": sorted(set(re.findall(r"\b(wgmma|tcgen05|mma)\.(?:mma|sync)", ptx))),
        # How many neighbours along the inputs a thread holds, which decides what is added first.
        "packing": sorted(set(re.findall(r"kWidth = (\d+)", compiled.asm["ttgir"]))),
        "prefetches": "cp.async" in ptx,
        "copy_engine": "cp.async.bulk.tensor" in ptx,
        "rough_angles": bool(re.search(r"(sin|cos)\.approx", ptx)),
    }


def main(capability, wanted=""):
    """Cases that `wanted` does not match add only the kernels that are still missing."""
    triton.runtime.driver.set_active(Driver(int(capability)))
    for module in pkgutil.walk_packages(gpu.__path__, f"{gpu.__name__}."):
        importlib.import_module(module.name)
    work = {"shards": run_shards, "sampling": run_sampling}
    for name, case in LARGE_CASES.items():
        work[name] = lambda case=case: run_case(case, TritonOps)

    found, seen, whole = {}, set(), re.compile(wanted).search
    for name in sorted(work, key=lambda name: not whole(name)):
        launches, built = [], {}
        with redirected(launches.append):
            work[name]()
        for each in launches:
            if whole(name) or each.kernel not in seen:
                compiled = build(each)
                built[compiled.hash] = compiled
                seen.add(each.kernel)
        found[name] = list(map(describe, built.values()))
    json.dump({"declared": [kernel.__name__ for kernel in KERNELS], "compiled": found}, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
