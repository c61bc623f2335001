"""Runs one step of a model with adapters in its slots, on one rank or several, with no engine."""

import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch

from instep_core.config import EngineConfig
from instep_kernels.cpu.backend import CpuBackend
from instep_workers.check.models.text import random_prompt
from instep_workers.kv_cache.layout import plan_layout
from instep_workers.kv_cache.profile_run import ProfileRun
from instep_workers.layers.adapters import LoraWeights
from instep_workers.loading.load import load_model
from instep_workers.sharding.ranks import Ranks
from instep_workers.sharding.shard import Shard

PROMPT = random_prompt(9)


def random_adapter(modules, seed=0):
    """On every module, with ranks that differ, and DoRA on about half."""
    weights = {}
    for name, module in modules.items():
        key = zlib.crc32(f"{name}{seed}".encode())
        random, rank = torch.Generator().manual_seed(key), 1 + key % 20
        weights[name] = LoraWeights(
            a=torch.randn(rank, module.inputs, generator=random) / module.inputs**0.5,
            b=torch.randn(module.outputs, rank, generator=random) / rank**0.5,
            scale=0.3,
            magnitude=0.5 + torch.rand(module.outputs, generator=random) if key >> 8 & 1 else None,
        )
    return weights


def load(model, backend=None, **settings):
    backend = backend or CpuBackend()
    return load_model(EngineConfig(model=str(model), **settings), backend), backend


def stepper(stage, backend):
    """From the prompt's slot, or None, and a stage's input, to its result for every token."""
    layout, rows = plan_layout(stage.cache_layers, torch.float32), len(PROMPT)
    run = ProfileRun(forward=stage.model.forward, layout=layout, rows=rows, outputs=rows)
    program = backend.compile(run.forward, run.scratch_cache(backend))

    def step(slot, *inputs):
        batch = replace(
            run.batch(1, rows),
            tokens=np.array(PROMPT, np.int32),
            adapter_slots=np.array([] if slot is None else [slot] * rows, np.int32),
            inputs=tuple(each.numpy() for each in inputs),
        )
        return program(batch)[0].cpu().clone()

    return step


def adapted_logits(loaded, backend, weights, *inputs):
    loaded.adapters.install(3, loaded.adapters.prepare(weights))
    return stepper(loaded, backend)(3, *inputs)


class _Peers:
    """One thread's end of a tensor-parallel group."""

    def __init__(self, rank, given, barrier):
        self._rank, self._given, self._barrier = rank, given, barrier

    def all_gather(self, x):
        self._given[self._rank] = x
        self._barrier.wait(60)
        gathered = torch.stack(self._given)
        self._barrier.wait(60)
        return gathered


def logits_on_ranks(model, weights, tp_size, stages, **settings):
    """Each stage in turn, with a thread for each of its ranks."""
    config, inputs = EngineConfig(model=str(model), **settings), ()
    given, barrier = [None] * tp_size, threading.Barrier(tp_size)
    for stage in range(stages):
        members = []
        for rank in range(tp_size):
            group = _Peers(rank, given, barrier) if tp_size > 1 else None
            ranks, backend = Ranks(), CpuBackend()
            ranks.shard = Shard(
                stage=stage, stages=stages, tp_rank=rank, tp_size=tp_size, tp_group=group
            )
            members.append((load_model(config, backend, ranks), backend))
        with ThreadPoolExecutor(tp_size) as pool:
            results = [pool.submit(adapted_logits, *each, weights, *inputs) for each in members]
            inputs = (results[0].result(),)
    return inputs[0]
