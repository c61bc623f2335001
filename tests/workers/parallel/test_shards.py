"""What each rank holds, and which layouts cannot be."""

import math
from itertools import chain

import pytest
from safetensors.numpy import load_file

from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.cpu.backend import CpuBackend
from instep_workers.check.models.pairs import PAIRS
from instep_workers.loading.load import check_workers_fit, find_model, load_model
from instep_workers.loading.source import ModelSource
from instep_workers.sharding.shard import Shard
from tests.support.meta import rehearse, saved_shapes
from tests.support.ranks import PIPELINE, TENSOR


class Counting(CpuBackend):
    weights = 0

    def matrix(self, weight, bias=None, quantize=None):
        # A lone column is a shared expert's constant ones, and no weight of the checkpoint's.
        self.weights += math.prod(weight.shape) if weight.shape[1] > 1 else 0
        return super().matrix(weight, bias, quantize)


def loaded_by_each(model, **layout):
    """How many weights each rank hands to its back end, and the tensors that it checksums."""
    config, found = EngineConfig(model=str(model), **layout), []
    source = ModelSource(find_model(config), config)
    for rank in range(config.ranks):
        _, state = source.build(Shard.of(config, rank), backend := Counting())
        found.append((backend.weights, set(state.checksums)))
    return found


@pytest.mark.parametrize("layout", [TENSOR, PIPELINE], ids=["tensor", "pipeline"])
def test_each_rank_loads_only_its_share(model, layout):
    ((whole, _),) = loaded_by_each(model)
    shards = [weights for weights, _ in loaded_by_each(model, **layout)]
    config = EngineConfig(model=str(model), **layout)
    source = ModelSource(find_model(config), config)
    assert shards == [source.weights(Shard.of(config, rank)).total() for rank in range(2)]
    # Both ends of a pipeline have a tied table. Slices repeat routers and a lone key head.
    tied_table = 211 * 72 if layout is PIPELINE else 0
    # All heads of latent attention read the same two narrow projections.
    saved = load_file(model / "model.safetensors") if layout is TENSOR else {}
    narrow = sum(tensor.size for name, tensor in saved.items() if "_a_proj" in name)
    assert whole <= sum(shards) <= 1.04 * whole + tied_table + narrow
    assert max(shards) < (whole if layout is PIPELINE else 0.65 * whole)


def test_a_stage_reads_no_other_stages_tensors(llama, vision_model):
    (_, last), (_, first) = loaded_by_each(llama, **PIPELINE)
    assert "model.embed_tokens.weight" in first - last and "lm_head.weight" in last - first
    assert not any("layers.1." in name for name in first)
    assert not any("layers.0." in name for name in last)
    (_, leader), (_, other) = loaded_by_each(vision_model("gemma4"), **TENSOR)
    assert any("vision" in name for name in leader)
    assert not any("vision" in name for name in other)


def test_ranks_take_turns_to_checksum_a_sharded_tensor(llama):
    ((_, every),) = loaded_by_each(llama)
    (_, leader), (_, other) = loaded_by_each(llama, **TENSOR)
    assert leader | other == every
    assert leader - other and other - leader
    assert all("norm" in name for name in leader & other)


@pytest.mark.parametrize(("tp_size", "stages"), [(8, 1), (4, 2), (1, 4)])
def test_a_published_shape_divides_evenly(tp_size, stages):
    config = {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
    }
    saved = saved_shapes(config)
    layout = EngineConfig(model="any", tensor_parallel=tp_size, pipeline_parallel=stages)
    shards = [
        rehearse(config, saved, Shard.of(layout, r)).kept.total() for r in range(layout.ranks)
    ]
    assert sum(shards) == sum(math.prod(shape) for shape in saved.values() if len(shape) == 2)
    assert max(shards) < 1.04 * sum(shards) / layout.ranks


@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 2), (9, 3), (28, 4), (8, 1), (7, 7)])
def test_each_query_head_is_on_one_rank_beside_its_key_head(heads, kv_heads):
    for tp_size in range(1, heads + 1):
        cuts = [
            Shard(tp_rank=rank, tp_size=tp_size).attention(heads, kv_heads)
            for rank in range(tp_size)
        ]
        assert list(chain.from_iterable(queries for queries, _ in cuts)) == list(range(heads))
        for queries, keys in cuts:
            group = len(queries) // len(keys)
            wanted = [head // (heads // kv_heads) for head in queries]
            assert wanted == [key for key in keys for _ in range(group)] != []


@pytest.mark.parametrize(
    ("family", "layout", "message"),
    [
        ("llama", {"tensor_parallel": 7}, "--tensor-parallel is 7, .* 6 attention heads"),
        ("llama", {"pipeline_parallel": 3}, "--pipeline-parallel is 3, .* 2 layers. Use at most 2"),
        ("nemotron_h", {"tensor_parallel": 5}, "4 Mamba2 heads"),
        ("qwen3_5", {"tensor_parallel": 3}, "2 key heads of the delta rule"),
        ("gemma4_shared", {"pipeline_parallel": 3}, "last 4 share keys .* at most 2"),
    ],
)
def test_an_impossible_layout_is_refused_in_one_line(small_model, family, layout, message):
    config = EngineConfig(model=str(small_model(family)), **layout)
    with pytest.raises(ConfigError, match=message) as caught:
        check_workers_fit(find_model(config), config)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", ["model-dense", "eagle3-dense", "eagle3-hybrid", "mtp-hybrid"])
def test_the_drafter_must_fit_too(tmp_path, monkeypatch, name):
    target, draft = PAIRS[name](tmp_path)
    alone = EngineConfig(model=str(target))
    files = find_model(alone)
    needed = 4 * ModelSource(files, alone).weights(Shard()).total()
    monkeypatch.setattr("instep_workers.hardware.host.free_memory", lambda: needed)
    load_model(alone, CpuBackend())
    with pytest.raises(ConfigError, match="and its drafter need"):
        check_workers_fit(files, EngineConfig(model=str(target), draft=str(draft)))
