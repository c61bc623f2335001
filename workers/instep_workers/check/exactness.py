"""End-to-end checks: answers are near the reference's, deterministic and batch-invariant."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from instep_core.checkpoint.adapters.snapshot import AdapterSnapshot
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_core.kv_messages import Peer
from instep_core.peers import Peers
from instep_core.sampling import Sampling
from instep_kernels.ops import Backend
from instep_kernels.reference.backend import ReferenceBackend
from instep_workers.check.case import SkipError, require
from instep_workers.check.driver import GREEDY, Driver, DriverPeers, JobOutput
from instep_workers.check.models.families import Settings
from instep_workers.check.models.llama_8b import LLAMA_8B, RandomWeights
from instep_workers.check.models.pairs import PAIRS
from instep_workers.check.models.text import random_prompt, save_model
from instep_workers.check.models.vision import (
    SMALL_IMAGE_TOKEN,
    Prompt,
    image_prompt,
    save_vision_weights,
)
from instep_workers.hardware import devices
from instep_workers.kv_stores.host import HostStore
from instep_workers.kv_stores.store import BlockStore
from instep_workers.kv_transfer.exchange import Exchange
from instep_workers.loading.load import load_model, load_split
from instep_workers.speculation.sources import load_draft_source
from instep_workers.startup.build import build_engine

_CONTEXT = 208
_HOST_BYTES = 2**28
# The first is longer than any small model's window, and than a tile of keys.
_PROMPT_LENGTHS = (150, 18, 21, 24, 27)
# A bias towards a few tokens gives a random drafter, which sees it too, a fair chance.
_FEW = replace(GREEDY, max_tokens=48, logit_bias=((5, 9.0), (6, 9.0), (7, 9.0)))
_SAMPLED = replace(_FEW, temperature=1.0, seed=3)
_SAMPLINGS = (
    _SAMPLED,
    _FEW,
    replace(_SAMPLED, top_k=20, top_p=0.95),
    replace(_SAMPLED, repetition_penalty=1.1, frequency_penalty=0.1),
    _FEW,
)
# Of the median, since rounding now and then sends a token to another expert. Activations in
# bfloat16 cost up to 0.02, and 0.04 beside the reference's 8-bit ones.
_LOGPROB_TOLERANCE = 0.1


class Request(NamedTuple):
    prompt: Prompt
    sampling: Sampling
    adapter: AdapterSnapshot | None = None


class Engines:
    """Each has an empty cache, and all share one load of the weights."""

    def __init__(
        self,
        backend: Backend,
        config: EngineConfig,
        cpu: Backend | None = None,
        context: int = _CONTEXT,
    ) -> None:
        """With `cpu`, the model is split as `config.gpu_layers` says."""
        self._backend, self.context = backend, context
        self._config = replace(config, cache_tokens=2048, max_context=context, step_tokens=160)
        if cpu and isinstance(config.gpu_layers, int):
            self._loaded = load_split(self._config, cpu, backend, config.gpu_layers)
        else:
            self._loaded = load_model(self._config, backend)
        self._source = load_draft_source(self._config, self._loaded, backend)

    def start(
        self,
        *,
        drafting: bool = True,
        stores: Sequence[BlockStore] = (),
        peers: Peers | None = None,
        **settings: Any,
    ) -> Driver:
        config = replace(self._config, **settings)
        if not drafting:
            config = replace(config, draft=None, draft_tokens=None)
        source = self._source if drafting else None
        engine, _, blocks = build_engine(self._loaded, self._backend, config, source)
        engine.attach(Exchange(engine, blocks, "check", stores, peers, always_load=True))
        return Driver(engine)


def check_family(backend: Backend, family: str, folder: Path, **precision: Any) -> str:
    save_model(folder, family)
    config = EngineConfig(model=str(folder), **precision or {"dtype": "bfloat16"})
    return _check_model(backend, config, usual_requests(None))


def check_vision(backend: Backend, family: str, folder: Path) -> str:
    config = EngineConfig(model=str(save_vision_weights(folder, family)), dtype="bfloat16")
    return _check_model(backend, config, usual_requests(family))


def check_drafter(backend: Backend, pair: str, folder: Path) -> str:
    config, requests = _with_drafter(pair, folder)
    engines = Engines(backend, config)
    return check_drafts(engines, requests, one_by_one(engines.start(drafting=False), requests))


def check_split(backend: Backend, pair: str, folder: Path, gpu_layers: int = 2) -> str:
    """A model and its drafter, with the first layers on the CPU. A second CPU back end can stand
    for the GPU, and must then give the bits of the whole model."""
    try:
        cpu = devices.open_cpu(1, "do without --gpu-layers")
    except ConfigError as error:
        raise SkipError("the kernels for the CPU are not built") from error
    config, requests = _with_drafter(pair, folder)
    engines = Engines(backend, replace(config, gpu_layers=gpu_layers), cpu)
    plain = Engines(backend, config) if backend.kind == cpu.kind else engines
    expected = one_by_one(plain.start(drafting=False), requests)
    drafts = check_drafts(engines, requests, expected)
    return f"{drafts}, and {check_distance(config, requests[0], expected[0])}"


def _with_drafter(pair: str, folder: Path) -> tuple[EngineConfig, list[Request]]:
    target, draft = PAIRS[pair](folder)
    config = EngineConfig(model=str(target), dtype="bfloat16", draft=str(draft), draft_tokens=3)
    return config, usual_requests("gemma4" if pair.endswith("-vision") else None)


def check_drafts(
    engines: Engines, requests: Sequence[Request], expected: Sequence[JobOutput]
) -> str:
    answers = run_every_way(engines, requests, expected)
    accepted = sum(answer.accepted for answer in answers)
    rejected = sum(answer.rejected for answer in answers)
    require(accepted and rejected, f"{accepted} drafts were accepted and {rejected} rejected")
    return f"the bits of no drafter, with {accepted} drafts accepted and {rejected} rejected"


def check_real_widths(
    backend: Backend, kind: str, settings: Settings = LLAMA_8B, step_tokens: int = 2048
) -> str:
    """Two layers of a real model's shape, with one prompt that is longer than the largest step."""
    lengths = (5 * step_tokens // 2, step_tokens // 3, step_tokens // 20, 21, 3)
    config = EngineConfig(
        model="the random model",
        cache_tokens=2 * sum(lengths) + 1024,
        max_context=2 * sum(lengths),
        step_tokens=step_tokens,
        max_running=64,
    )
    loaded = RandomWeights(settings | {"num_hidden_layers": 2}, kind).load(backend, config)
    driver = Driver(build_engine(loaded, backend, config)[0])
    prompts = [random_prompt(length, seed) for seed, length in enumerate(lengths)]
    sampling = replace(GREEDY, max_tokens=8, temperature=1.0, top_p=0.95)
    expected = [driver.generate(prompt, sampling).bits for prompt in prompts]
    for way, salt in (("from the cache", ""), ("in a batch", "cold")):
        ids = [driver.submit(prompt, sampling, cache_salt=salt) for prompt in reversed(prompts)]
        driver.finish()
        answers = [driver.answers[job_id] for job_id in reversed(ids)]
        require([answer.bits for answer in answers] == expected, f"answers had other bits {way}")
        require(bool(answers[0].cached) != bool(salt), f"the answers did not come {way}")
    return f"equal bits for prompts of up to {lengths[0]} tokens"


def _check_model(backend: Backend, config: EngineConfig, requests: Sequence[Request]) -> str:
    engines = Engines(backend, config)
    expected = one_by_one(engines.start(), requests)
    run_every_way(engines, requests, expected)
    return f"equal bits, and {check_distance(config, requests[0], expected[0])}"


def check_distance(config: EngineConfig, request: Request, answer: JobOutput) -> str:
    (prompt, images), sampling, adapter = request
    scoring = replace(sampling, max_tokens=0, score_prompt=True)
    reference = Engines(ReferenceBackend(), replace(config, draft=None)).start()
    scored = reference.generate((*prompt, *answer.tokens), scoring, images=images, adapter=adapter)
    assert scored.started, f"the reference failed: {scored.error}"
    pairs = zip(answer.scores, scored.started.prompt_scores[len(prompt) - 1 :], strict=True)
    error = np.median([abs(ours.logprob - theirs.logprob) for ours, theirs in pairs])
    distance = f"log-probabilities {error:.1g} from the reference's"
    require(error <= _LOGPROB_TOLERANCE, f"{distance}; expected at most {_LOGPROB_TOLERANCE}")
    return distance


def run_every_way(
    engines: Engines, requests: Sequence[Request], expected: Sequence[JobOutput]
) -> list[JobOutput]:
    host = HostStore(_HOST_BYTES)
    roomy, small = engines.start(stores=[host]), engines.start(cache_tokens=engines.context)
    tiered, fetching = engines.start(stores=[host]), engines.start(peers=DriverPeers(roomy=roomy))
    batched = engines.start(step_tokens=13)
    runs = {
        "alone": one_by_one(roomy, requests),
        "from the cache": one_by_one(roomy, requests),
        "in a batch": together(batched, requests),
        "preempted": together(small, [*reversed(requests), *requests])[len(requests) :],
        # Together, so that pages arrive while steps run.
        "from host memory": together(tiered, requests),
        "from a peer": together(fetching, requests, peer=Peer("roomy")),
    }
    for way, answers in runs.items():
        for index, (answer, wanted) in enumerate(zip(answers, expected, strict=True)):
            require(answer.bits == wanted.bits, f"answer {index} had other bits {way}")
    for way in ("from the cache", "from host memory", "from a peer"):
        for answer, ((prompt, _), *_) in zip(runs[way], requests, strict=True):
            require(answer.cached == len(prompt) - 1, f"a repeated prompt did not come {way}")
    require(small.engine.load().preemptions_total, "a small cache preempted nothing")
    for load in (driver.engine.load() for driver in (roomy, small, batched)):
        require(not load.drafter_failures_total, "the drafter failed")
    return [answer for answers in runs.values() for answer in answers]


def usual_requests(vision_family: str | None) -> list[Request]:
    prompts = [
        image_prompt(vision_family, images=(seed,), text=length // 3, seed=seed)
        if vision_family
        else (random_prompt(length, seed, vocab=SMALL_IMAGE_TOKEN), ())
        for seed, length in enumerate(_PROMPT_LENGTHS)
    ]
    return [Request(*pair) for pair in zip(prompts, _SAMPLINGS, strict=True)]


def together(driver: Driver, requests: Sequence[Request], **fields: Any) -> list[JobOutput]:
    ids = [
        driver.submit(tokens, options, images=images, adapter=adapter, **fields)
        for (tokens, images), options, adapter in requests
    ]
    driver.finish()
    return [driver.answers[job_id] for job_id in ids]


def one_by_one(driver: Driver, requests: Sequence[Request]) -> list[JobOutput]:
    return [together(driver, [request])[0] for request in requests]
