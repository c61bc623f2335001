"""End-to-end checks of embedders and rerankers: near the reference's, and batch-invariant."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from instep_core.config import EngineConfig
from instep_core.messages import Job, Pack
from instep_core.sampling import Sampling
from instep_kernels.ops import Backend
from instep_kernels.reference.backend import ReferenceBackend
from instep_workers.check.case import require
from instep_workers.check.models.pooling import save_pooling_model
from instep_workers.check.models.text import random_prompt
from instep_workers.pooling.engine import PoolingEngine
from instep_workers.startup.pooling import start_pooling_engine

Tokens = Sequence[int]

# Together they are more than a GPU's largest graph.
_LENGTHS = (300, 1, 17, 64, 2, 150, 33)
# As shares of the largest result.
_TOLERANCE, _ROUNDED_TOLERANCE = 1e-4, 0.1


def pack_job(job_id: str, texts: Sequence[Tokens], *, pairs: bool = False, **fields: Any) -> Job:
    """With `pairs`, the second half of each text has token type 1."""
    lengths = tuple(map(len, texts))
    pack = Pack(lengths, tuple(length // 2 for length in lengths) if pairs else ())
    sampling = Sampling(seed=0, max_tokens=0)
    return Job(id=job_id, prompt=tuple(chain(*texts)), sampling=sampling, pack=pack, **fields)


def run_jobs(engine: PoolingEngine, jobs: Sequence[Job]) -> bytes:
    """All their vectors, in order."""
    for job in jobs:
        engine.submit(job)
    vectors = {}
    while engine.busy:
        for progress in engine.step():
            require(not progress.error, f"a job failed: {progress.error}")
            vectors[progress.id] = progress.vectors
    return b"".join(vectors[job.id] for job in jobs)


def check_pooling(
    backend: Backend, name: str, folder: Path, lengths: Sequence[int] = _LENGTHS, **precision: Any
) -> str:
    config = EngineConfig(model=str(save_pooling_model(folder, name)), **precision)
    texts = [random_prompt(length, seed) for seed, length in enumerate(lengths)]
    jobs = [pack_job(str(index), [text], pairs=True) for index, text in enumerate(texts)]
    engine = start_pooling_engine(replace(config, step_tokens=1024), backend)[0]
    alone = b"".join(run_jobs(engine, [job]) for job in jobs)
    require(b"".join(run_jobs(engine, [job]) for job in jobs) == alone, "a repeat had other bits")
    require(run_jobs(engine, jobs) == alone, "results had other bits in a batch")
    require(engine.load().steps_total == 2 * len(jobs) + 1, "the texts did not share a step")
    packed = [pack_job("all", texts, pairs=True)]
    small = start_pooling_engine(replace(config, step_tokens=100), backend)[0]
    require(run_jobs(small, packed) == alone, "results had other bits in small steps")

    reference = start_pooling_engine(config, ReferenceBackend())[0]
    found, wanted = (np.frombuffer(each, "<f4") for each in (alone, run_jobs(reference, packed)))
    error = np.abs(found - wanted).max() / np.abs(wanted).max()
    distance = f"results {error:.1g} from the reference's"
    tolerance = _ROUNDED_TOLERANCE if precision else _TOLERANCE
    require(error <= tolerance, f"{distance}; expected at most {tolerance}")
    return f"equal bits, and {distance}"
