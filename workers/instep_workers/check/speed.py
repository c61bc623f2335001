"""Tokens per second, through a whole engine, at the shape of Llama 3.1 8B in bfloat16."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from instep_core.checkpoint.model_files import ModelFiles
from instep_core.config import EngineConfig
from instep_core.messages import Sampling
from instep_kernels.ops import Backend
from instep_workers.check.driver import Driver
from instep_workers.check.models.families import Settings
from instep_workers.check.models.text import random_prompt
from instep_workers.check.report import require
from instep_workers.checkpoint.reader import Checkpoint
from instep_workers.hardware import devices, host
from instep_workers.layers.weight_loader import LoadState, WeightLoader
from instep_workers.loading.load import LoadedModel
from instep_workers.models.registry import builder_for
from instep_workers.startup.build import build_engine

LLAMA_8B: Settings = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
_WEIGHT_BYTES = 2
# The rest is for the cache, a step, and the random numbers that the weights are copied from.
_SHARE_FOR_WEIGHTS = 0.7
_DISTINCT_WEIGHTS = 2**22 + 1


@dataclass(frozen=True, slots=True, kw_only=True)
class _Sizes:
    answer: int
    streams: int
    prompt: int


_ON_GPU = _Sizes(answer=128, streams=32, prompt=2048)
_ON_CPU = _Sizes(answer=4, streams=8, prompt=64)


class _RandomWeights(Checkpoint):
    def __init__(self, settings: Settings) -> None:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings))
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self._numbers = torch.empty(0)

    @property
    def names(self) -> Collection[str]:
        return self._shapes.keys()

    def kind(self, name: str) -> str:
        return "BF16"

    def count(self, part: str = "") -> int:
        return sum(shape.numel() for name, shape in self._shapes.items() if part in name)

    def read(self, name: str) -> torch.Tensor:
        shape = self._shapes[name]
        if len(shape) == 1:
            return torch.ones(shape)
        if len(self._numbers) < shape.numel():
            some = torch.randn(_DISTINCT_WEIGHTS, generator=torch.Generator().manual_seed(0)) * 0.02
            self._numbers = some.bfloat16().repeat(math.ceil(shape.numel() / len(some)))
        return self._numbers[: shape.numel()].view(shape)


def measure_speed(backend: Backend, settings: Settings = LLAMA_8B) -> str:
    on_gpu = devices.on_gpu(backend) and backend.device.type == "cuda"
    work, depth = _ON_GPU if on_gpu else _ON_CPU, settings["num_hidden_layers"]
    layers = min(depth, _layers_that_fit(backend, _RandomWeights(settings)))
    require(layers > 0, "not one layer fits in the memory that is free")
    settings = settings | {"num_hidden_layers": layers}
    driver, weights = _start(backend, settings, work), _RandomWeights(settings)

    one = _decoding_rate(driver, 1, work.answer)
    many = _decoding_rate(driver, work.streams, work.answer)
    prefill = _prefill_rate(driver, work.prompt)
    # Of the table of embeddings, a step reads only a row.
    bandwidth = one * _WEIGHT_BYTES * (weights.count() - weights.count("embed_tokens"))
    arithmetic = prefill * 2 * weights.count(".layers.")
    return (
        (f"with only {layers} of {depth} layers, for want of memory: " if layers < depth else "")
        + f"1 stream {one:.1f} tokens/s ({bandwidth / 1e9:.1f} GB/s of weights), "
        f"{work.streams} streams {many:.1f} tokens/s, "
        f"a prompt of {work.prompt} {prefill:.1f} tokens/s ({arithmetic / 1e12:.2f} TFLOP/s)"
    )


def _layers_that_fit(backend: Backend, weights: _RandomWeights) -> int:
    free = backend.gpu.memory()[0] if devices.on_gpu(backend) else host.free_memory()
    room = free * _SHARE_FOR_WEIGHTS / _WEIGHT_BYTES - weights.count() + weights.count(".layers.")
    return int(room // weights.count(".layers.0."))


def _start(backend: Backend, settings: Settings, work: _Sizes) -> Driver:
    config = EngineConfig(
        model="the random model",
        cache_tokens=4 * work.prompt,
        max_context=2 * work.prompt,
        step_tokens=work.prompt,
        max_running=work.streams,
    )
    weights = _RandomWeights(settings)
    # Known already, so that no time goes on checksums.
    checksums = dict.fromkeys(weights.names, "")
    state = LoadState(checkpoint=weights, backend=backend, config=config, checksums=checksums)
    model = builder_for(settings)(AutoConfig.for_model(**settings), WeightLoader(state))
    files = ModelFiles(
        name=config.model, folder=Path(), config=settings, generation_config={}, weight_files=()
    )
    loaded = LoadedModel(model, state.cache_layers, {}, files)
    return Driver(build_engine(loaded, backend, config)[0])


_GREEDY = Sampling(seed=0, max_tokens=1, temperature=0)


def _decoding_rate(driver: Driver, streams: int, length: int) -> float:
    """Timed from the third token on, when every stream runs and its graph is captured."""
    sampling = replace(_GREEDY, max_tokens=length + 3)
    ids = [driver.submit(random_prompt(2, seed), sampling) for seed in range(streams)]
    answers = [driver.answers[job_id] for job_id in ids]
    while driver.engine.busy and min(len(answer.tokens) for answer in answers) < 3:
        driver.step()
    before, start = sum(len(answer.tokens) for answer in answers), time.perf_counter()
    driver.finish()
    seconds = time.perf_counter() - start
    for answer in answers:
        require(not answer.error, f"a request failed: {answer.error}")
    return (sum(len(answer.tokens) for answer in answers) - before) / seconds


def _prefill_rate(driver: Driver, length: int) -> float:
    """The better of two, since the first may compile."""
    seconds = []
    for salt in "ab":
        start = time.perf_counter()
        answer = driver.generate(random_prompt(length), _GREEDY, cache_salt=salt)
        seconds.append(time.perf_counter() - start)
        require(not answer.error, f"a request failed: {answer.error}")
    return length / min(seconds)
