"""Pooling engines on the CPU, and their distance from sentence-transformers."""

from dataclasses import replace

import numpy as np

from instep_core.config import EngineConfig
from instep_core.messages import Pack
from instep_kernels.cpu.backend import CpuBackend
from instep_workers.check.pooling import pack_job, run_jobs
from instep_workers.startup.pooling import start_pooling_engine

TEXTS = (
    "A man is eating a piece of bread.",
    "x",
    "The Rhine rises in the Swiss Alps, and reaches the North Sea in the Netherlands. " * 3,
    "Straße, café and 東京 [PAD] <pad> are 3 odd words!",
    "How many people live in Berlin?",
)
PAIRS = [(TEXTS[-1], text) for text in TEXTS]


def pooling_engine(model, *, threads=1, isa=None, **settings):
    config = EngineConfig(model=str(model), **{"step_tokens": 512} | settings)
    return start_pooling_engine(config, CpuBackend(threads, isa))[0]


def results_like(library, engine, inputs, prompt=None):
    """The engine's results for the tokens that the library makes of `inputs`."""
    features = library.preprocess(list(inputs), prompt=prompt)
    real = features["attention_mask"].bool()
    texts = [ids[mask].tolist() for ids, mask in zip(features["input_ids"], real, strict=True)]
    types = features.get("token_type_ids", real * 0)
    pools_prompt = getattr(library[-1 if len(library) == 1 else 1], "include_prompt", True)
    pack = Pack(
        tuple(map(len, texts)),
        tuple(((types == 0) & real).sum(1).tolist()),
        0 if pools_prompt else features["prompt_length"],
    )
    vectors = run_jobs(engine, [replace(pack_job("job", texts), pack=pack)])
    return np.frombuffer(vectors, "<f4").reshape(len(texts), -1)


def embeddings(model, texts=TEXTS, prompt=None, **settings):
    """Ours, then the library's."""
    from sentence_transformers import SentenceTransformer

    library = SentenceTransformer(str(model), device="cpu")
    ours = results_like(library, pooling_engine(model, **settings), texts, prompt)
    return ours, library.encode(list(texts), prompt=prompt)


def logits(model, pairs=PAIRS, **settings):
    """Ours, then the library's."""
    from sentence_transformers import CrossEncoder

    library = CrossEncoder(str(model), device="cpu")
    ours = results_like(library, pooling_engine(model, **settings), pairs)
    return ours[:, 0], library.predict(pairs, activation_fn=lambda logit: logit)


def cosines(these, those):
    return (these * those).sum(1) / np.linalg.norm(these, axis=1) / np.linalg.norm(those, axis=1)
