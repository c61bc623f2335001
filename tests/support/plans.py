"""Published models' sizes, as config.json gives them, and planners for them."""

import json
from pathlib import Path

from instep_core.checkpoint.model_files import ModelFiles
from instep_core.config import EngineConfig
from instep_workers.check.models import llama_8b
from instep_workers.planning.gpus import GPUS
from instep_workers.planning.planner import Planner

GIB = 2**30
LLAMA_8B = llama_8b.LLAMA_8B | {"torch_dtype": "bfloat16"}
LLAMA_70B = LLAMA_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}


def planner(config, gpu="h100", **settings):
    files = ModelFiles("any", Path(), config, {}, ())
    return Planner(files, EngineConfig(model="any", **settings), GPUS.get(gpu, gpu))


def config_folder(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def assert_llama_counts():
    large, small = planner(LLAMA_70B).plan(8), planner(LLAMA_8B).plan(1)
    assert large.fits and small.fits
    # The lower bounds: the logits, the outputs of two matmuls a layer, and its four matmuls.
    assert 512 * 128256 * 4 == large.spare_bytes < large.step_bytes < GIB
    assert 160 * 2048 * 7168 * 2 < large.exchanged_bytes <= 21e9
    assert 4 * 80 < large.decode_launches <= 1100
    assert 4 * 32 < small.decode_launches <= 280
    assert small.exchanged_bytes == small.spare_bytes == 0
    # Llama-3.1-8B has this many parameters. Norms are kept as float32.
    assert 0 < small.weight_bytes - 2 * 8_030_261_248 < 2**20
