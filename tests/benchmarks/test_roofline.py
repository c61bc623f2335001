import json
from dataclasses import replace

import pytest

from benchmarks.machine import Machine
from benchmarks.roofline import limit, read_shape
from benchmarks.workloads import COST_WORKLOADS, DRAFTING_WORKLOADS, WORKLOADS
from tests.support.gguf_files import TOKENS, convert
from tests.support.models import save_random_model

SINGLE, PREFILL, STREAMS, CONVERSATIONS = WORKLOADS
ICE_LAKE = Machine(processor="", threads=2, bytes_per_second=25e9, operations_per_second=1220e9)
SMOLLM2_360M = {
    "model_type": "llama",
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_hidden_layers": 32,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "vocab_size": 49152,
    "torch_dtype": "bfloat16",
}


@pytest.fixture
def shape(tmp_path):
    def shape(quantize="q8_0", **changes):
        (tmp_path / "config.json").write_text(json.dumps(SMOLLM2_360M | changes))
        return read_shape(str(tmp_path), quantize)

    return shape


def test_the_weights_add_up_to_the_published_count(shape):
    norms = 960 * (2 * 32 + 1)
    assert shape().layer_weights + shape().head_weights + norms == 361_821_120


@pytest.mark.parametrize(("workload", "speed"), [(SINGLE, 64), (PREFILL, 1100), (STREAMS, 550)])
def test_limits_agree_with_those_worked_out_for_an_ice_lake(shape, workload, speed):
    assert limit(workload, shape(), ICE_LAKE) == pytest.approx(speed, rel=0.03)


def test_a_shared_prefix_is_computed_once(shape):
    only_computes = replace(ICE_LAKE, bytes_per_second=1e30)

    def seconds(streams):
        workload = replace(CONVERSATIONS, streams=streams)
        return streams * 4 * 32 / limit(workload, shape(), only_computes)

    prefix = 1000 / limit(replace(PREFILL, new_tokens=1000), shape(), only_computes)
    assert 2 * seconds(1) - seconds(2) == pytest.approx(prefix)


def test_unquantised_weights_take_more_bytes_and_slower_arithmetic(shape):
    assert limit(SINGLE, shape(None), ICE_LAKE) == pytest.approx(25e9 / 724e6, rel=0.02)
    assert limit(PREFILL, shape(None), ICE_LAKE) == pytest.approx(305e9 / 755e6, rel=0.02)


@pytest.mark.parametrize("tied", [True, False])
def test_a_gguf_file_costs_what_its_checkpoint_does_at_8_bits(tmp_path, tied):
    sizes = {
        "vocab_size": len(TOKENS),
        "hidden_size": 192,
        "intermediate_size": 256,
        "head_dim": 32,
    }
    folder = save_random_model(tmp_path / "source", tie_word_embeddings=tied, **sizes)
    expected = read_shape(str(folder), "q8_0")
    found = read_shape(str(convert(folder).write(tmp_path / "model.gguf", "Q8_0")), None)
    # Only the file's count includes the norms.
    assert found.weight_bytes == pytest.approx(expected.weight_bytes, rel=0.02)
    assert replace(found, weight_bytes=expected.weight_bytes) == expected


def test_no_limit_is_made_up_where_the_formulas_do_not_hold(shape):
    assert shape(model_type="mixtral") is None
    assert shape(model_type="mistral", sliding_window=512) is None
    assert shape(model_type="qwen2", sliding_window=512, use_sliding_window=False) == shape()
    assert limit(DRAFTING_WORKLOADS[0], shape(), ICE_LAKE) is None
    assert limit(COST_WORKLOADS[0], shape(), ICE_LAKE) is None
    assert limit(SINGLE, shape(), replace(ICE_LAKE, bytes_per_second=None)) is None
