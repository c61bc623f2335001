"""The kernels that a decode step of Llama 3.1 8B launches, traced on meta tensors."""

from collections import Counter
from pathlib import Path

import torch

from instep_core.checkpoint.model_files import ModelFiles
from instep_core.config import EngineConfig
from instep_kernels.gpu.kernels.launch import redirected
from instep_workers.kv_cache.layout import plan_layout
from instep_workers.kv_cache.profile_run import ProfileRun
from instep_workers.planning.gpus import GPUS
from instep_workers.planning.meta_backend import MetaBackend
from instep_workers.planning.trace import MetaRank
from tests.support.plans import LLAMA_8B


def test_a_layer_takes_eight_launches_for_one_stream_or_many():
    files, card = ModelFiles("any", Path(), LLAMA_8B, {}, ()), GPUS["h100"]
    rank, backend = MetaRank(files, EngineConfig(model="any"), card, 0), MetaBackend(card)
    layout = plan_layout(rank.cache_layers, torch.float16)
    run = ProfileRun(forward=rank.model.forward, layout=layout, rows=256, outputs=256)
    program = backend.compile(run.forward, run.scratch_cache(backend))
    for streams in (1, 64, 256):
        launches = []
        with redirected(launches.append):
            program(run.batch(streams, 1))
        counts = Counter(launch.kernel.__name__ for launch in launches)
        in_layers = {name: count // 32 for name, count in counts.items() if count >= 32}
        assert in_layers == {"normalize": 2, "multiply_rows": 4, "write_kv": 1, "attend_pages": 1}
        assert len(launches) <= 280
