"""Tokens per second, through a whole engine, at the shape of Llama 3.1 8B."""

import time
from dataclasses import dataclass, replace

from instep_core.config import EngineConfig
from instep_core.sampling import Sampling
from instep_kernels.cache_layers import PAGE_TOKENS
from instep_kernels.ops import Backend
from instep_workers.check.case import require
from instep_workers.check.driver import Driver
from instep_workers.check.models.families import Settings
from instep_workers.check.models.llama_8b import LLAMA_8B, RandomWeights
from instep_workers.check.models.text import random_prompt
from instep_workers.hardware import devices, host
from instep_workers.startup.build import build_engine

# The rest is for a step, and the random numbers that the weights are copied from.
_SHARE_FOR_MODEL = 0.7
_UNTIMED_TOKENS = 3
_GREEDY = Sampling(seed=0, max_tokens=1, temperature=0)
_TOP_P = replace(_GREEDY, temperature=1.0, top_p=0.95)


@dataclass(frozen=True, slots=True, kw_only=True)
class Sizes:
    """The workloads, in tokens."""

    answer: int
    streams: int
    context: int
    long_context: int
    prompt: int
    """Also of the largest step."""

    def cache_tokens(self) -> int:
        growth = _UNTIMED_TOKENS + self.answer + 2 * PAGE_TOKENS
        many, long = self.streams * (self.context + growth), self.long_context + growth
        return max(many, long, 2 * self.prompt)


ON_GPU = Sizes(answer=128, streams=64, context=1024, long_context=32_768, prompt=2048)
ON_CPU = Sizes(answer=4, streams=8, context=2, long_context=64, prompt=64)


def measure_speed(backend: Backend, settings: Settings = LLAMA_8B, kind: str = "BF16") -> str:
    on_gpu = devices.on_gpu(backend) and backend.device.type == "cuda"
    work, depth = ON_GPU if on_gpu else ON_CPU, settings["num_hidden_layers"]
    layers = min(depth, _layers_that_fit(backend, settings, kind, work))
    require(layers > 0, "not one layer fits in the memory that is free")
    weights = RandomWeights(settings | {"num_hidden_layers": layers}, kind)
    config = EngineConfig(
        model="the random model",
        cache_tokens=work.cache_tokens(),
        max_context=work.cache_tokens(),
        step_tokens=work.prompt,
        max_running=work.streams,
    )
    driver = Driver(build_engine(weights.load(backend, config), backend, config)[0])

    lines = [f"only {layers} of {depth} layers, for want of memory" if layers < depth else ""]
    # Of the table of embeddings, a step reads only a row.
    weight_bytes = weights.bytes_each * (weights.count() - weights.count("embed_tokens"))
    for streams, context, sampling in (
        (1, work.context, _GREEDY),
        (1, work.context, _TOP_P),
        (1, work.long_context, _GREEDY),
        (work.streams, work.context, _GREEDY),
        (work.streams, work.context, _TOP_P),
    ):
        sampling = replace(sampling, max_tokens=_UNTIMED_TOKENS + work.answer)
        rate = _decoding_rate(driver, streams, context, sampling)
        step_bytes = weight_bytes + streams * context * layers * _kv_bytes(settings)
        lines.append(
            f"{streams} stream{'s' * (streams > 1)} at {context} tokens, "
            f"{'top-p' if sampling.temperature else 'greedy'}: {rate:.1f} tokens/s "
            f"({rate / streams * step_bytes / 1e9:.1f} GB/s of weights and cache)"
        )
    prefill = _prefill_rate(driver, work.prompt)
    arithmetic = prefill * 2 * weights.count(".layers.") / 1e12
    lines.append(f"a prompt of {work.prompt}: {prefill:.1f} tokens/s ({arithmetic:.2f} TFLOP/s)")
    return "\n".join(lines)


def _kv_bytes(settings: Settings) -> int:
    """Of one token's keys and values in one layer, in float16."""
    head_size = settings["hidden_size"] // settings["num_attention_heads"]
    return int(2 * 2 * settings["num_key_value_heads"] * head_size)


def _layers_that_fit(backend: Backend, settings: Settings, kind: str, work: Sizes) -> int:
    weights = RandomWeights(settings | {"num_hidden_layers": 1}, kind)
    free = backend.gpu.memory()[0] if devices.on_gpu(backend) else host.free_memory()
    layer = weights.count(".layers.") * weights.bytes_each
    room = free * _SHARE_FOR_MODEL - (weights.count() * weights.bytes_each - layer)
    return int(room // (layer + work.cache_tokens() * _kv_bytes(settings)))


def _decoding_rate(driver: Driver, streams: int, context: int, sampling: Sampling) -> float:
    """Timed only while every stream decodes."""
    prompts = [random_prompt(context, seed) for seed in range(streams)]
    # With their prompts in the cache, all streams start together.
    driver.generate_all(prompts, _GREEDY)
    ids = [driver.submit(prompt, sampling) for prompt in prompts]
    answers = [driver.answers[job_id] for job_id in ids]

    def none_ended() -> bool:
        return not any(answer.finish or answer.error for answer in answers)

    while none_ended() and min(len(answer.tokens) for answer in answers) < _UNTIMED_TOKENS:
        driver.step()
    before, start = sum(len(answer.tokens) for answer in answers), time.perf_counter()
    while none_ended():
        driver.step()
    seconds = time.perf_counter() - start
    tokens = sum(len(answer.tokens) for answer in answers) - before
    driver.finish()
    for answer in answers:
        require(not answer.error, f"a request failed: {answer.error}")
    require(tokens, f"the {streams} streams never ran at once")
    return tokens / seconds


def _prefill_rate(driver: Driver, length: int) -> float:
    """The better of two, since the first may compile."""
    seconds = []
    for salt in "ab":
        start = time.perf_counter()
        answer = driver.generate(random_prompt(length), _GREEDY, cache_salt=salt)
        seconds.append(time.perf_counter() - start)
        require(not answer.error, f"a request failed: {answer.error}")
    return length / min(seconds)
