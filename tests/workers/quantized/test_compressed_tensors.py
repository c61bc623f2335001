"""What compressed-tensors writes from a layer of SmolLM2 is read as the library reads it."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from instep_core.checkpoint.model_files import resolve_model
from instep_core.config import EngineConfig
from instep_kernels.cpu.backend import CpuBackend
from instep_workers.loading.footprint import loaded_bytes
from instep_workers.loading.load import load_model
from instep_workers.loading.source import ModelSource
from instep_workers.planning.meta_weights import build_on_meta
from instep_workers.sharding.shard import Shard
from tests.support.compressed import group, save_compressed
from tests.support.engines import SMALL_VOCAB
from tests.support.models import REAL_MODEL
from tests.support.packed import open_checkpoint

LAYER = "model.layers.0."
IN_BYTES = {"format": "int-quantized"}
# The groups, and the kinds that their matrices become.
SAMPLES = {
    "W4A16": ([group("W4A16", group_size=64)], {"I4_64"}),
    "W4A16 with zero points": ([group("W4A16_ASYM", group_size=32)], {"I4Z_32"}),
    "W8A16": ([group("W8A16", strategy="channel", group_size=None)], {"I8_64", "I8_128"}),
    "W8A8": ([group("W8A8")], {"I8_64", "I8_128"}),
    "W8A8 with one scale and zero point": (
        [group("W8A8", strategy="tensor", symmetric=False)],
        {"I8Z_64", "I8Z_128"},
    ),
    "W4A8 in bytes": ([group("W4A8", group_size=64).model_copy(update=IN_BYTES)], {"I4_64"}),
    "MXFP4": ([group("MXFP4A16")], {"MXFP4"}),
    "NVFP4": ([group("NVFP4")], {"NVFP4"}),
    "mixed": (
        [
            group("W4A16", [f"{LAYER}mlp.down_proj"]),
            group("NVFP4A16", [r"re:.*\.[qk]_proj$"]),
            group("W8A16", ["re:.*(gate|v)_proj"], group_size=32, strategy="group"),
        ],
        {"I4_128", "NVFP4", "I8_32"},
    ),
}


@pytest.fixture(scope="module")
def one_layer():
    """With few tokens, so that the matrices are most of the file."""
    folder = resolve_model(REAL_MODEL).folder
    model = AutoModelForCausalLM.from_pretrained(folder, num_hidden_layers=1)
    model.resize_token_embeddings(SMALL_VOCAB)
    return model


@pytest.mark.parametrize("sample", SAMPLES)
def test_weights_are_the_librarys_and_stay_small(tmp_path, one_layer, sample):
    groups, kinds = SAMPLES[sample]
    theirs = save_compressed(one_layer, tmp_path, *groups, ignore=["lm_head", "re:.*o_proj"])
    checkpoint = open_checkpoint(tmp_path)
    assert {checkpoint.kind(name) for name in theirs} == kinds
    assert checkpoint.kind(f"{LAYER}self_attn.o_proj.weight") == "BF16"
    for name, expected in theirs.items():
        assert torch.equal(checkpoint.read(name).floats(expected.dtype), expected), name

    config, backend = EngineConfig(model=str(tmp_path)), CpuBackend()
    files = load_model(config, backend).files
    size = loaded_bytes(ModelSource(files, config).weights(Shard()), config, backend.block_kinds)
    # W4A8 halves, since its file spends a byte on each code.
    assert 0.5 < size / (tmp_path / "model.safetensors").stat().st_size < 1.25

    # Before the weights are fetched, config.json alone tells the same.
    outline = resolve_model(str(tmp_path), weights=False)
    known, assumed = (build_on_meta(f, config, Shard(), None)[1].kept for f in (files, outline))
    assert assumed == known


def test_a_global_scale_is_part_of_the_identity(tmp_path, one_layer):
    save_compressed(one_layer, tmp_path, group("NVFP4A16"))
    config, path = EngineConfig(model=str(tmp_path)), tmp_path / "model.safetensors"
    before = load_model(config, CpuBackend()).identity

    data = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    scale = json.loads(data[8:start])[f"{LAYER}mlp.up_proj.weight_global_scale"]
    data[start + scale["data_offsets"][0]] ^= 1
    path.write_bytes(data)
    assert load_model(config, CpuBackend()).identity != before
