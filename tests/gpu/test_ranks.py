"""Ranks of Triton kernels under the interpreter, with gloo where GPUs would use NCCL."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from instep_core.kv_messages import Peer
from instep_kernels.gpu.backend import GpuBackend
from instep_kernels.gpu.device import Gpu
from instep_workers.check.driver import GREEDY, DriverPeers
from instep_workers.check.models.text import random_prompt, save_model
from tests.support.ranks import PIPELINE, TENSOR, Groups

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="NCCL needs a GPU for each rank")

_SMALL = {"cache_tokens": 32, "max_context": 16, "step_tokens": 2, "max_running": 1}
# Each rank's heads and MLP columns are whole tiles, which a matmul reads where the gather put them.
_EVEN = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
# The ranks get unequal shards of each expert.
_HYBRID = {
    "hybrid_override_pattern": "ME",
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 41,
}


class Unprofiled(Gpu):
    """Skips the steps that measure memory, which would be most of the interpreter's work."""

    def peak(self, work):
        return 0


def backend():
    return GpuBackend(torch.device("cpu"), gpu=Unprofiled())


@pytest.fixture(scope="module")
def groups():
    with closing(Groups()) as groups:
        yield groups


@pytest.mark.parametrize(
    ("family", "shape", "settings", "layouts"),
    [
        ("llama", {**_EVEN, "num_hidden_layers": 1}, {"dtype": "bfloat16"}, [TENSOR]),
        ("nemotron_h", _HYBRID, {"quantize": "q8_0"}, [TENSOR, PIPELINE]),
    ],
    ids=["dense", "hybrid-experts"],
)
def test_two_ranks_give_the_bits_of_one(groups, tmp_path, family, shape, settings, layouts):
    model = save_model(tmp_path, family, **shape)

    def outcome(layout):
        driver = groups.engine(model, backend=backend, **_SMALL, **settings, **layout)
        bits = driver.generate(random_prompt(2), replace(GREEDY, max_tokens=2)).bits
        assert groups.close_engines() == []
        return bits, groups.info.engine_id

    expected = outcome({})
    for layout in layouts:
        assert outcome(layout) == expected


def test_pages_and_an_open_chunk_travel_from_one_rank_to_two(groups, tmp_path):
    tiny = {"hidden_size": 16, "num_attention_heads": 2, "vocab_size": 16, "conv_kernel": 2}
    scan = {"mamba_num_heads": 2, "mamba_head_dim": 8, "ssm_state_size": 8}
    model = save_model(tmp_path, "nemotron_h", hybrid_override_pattern="M*", **tiny, **scan)
    settings = _SMALL | {"max_context": 32, "step_tokens": 18, "kv_load": "always"}
    # A whole chunk, so that the state has its matrices, and a row of the next.
    prompt, sampling = random_prompt(18, vocab=16), replace(GREEDY, max_tokens=1)
    one = groups.engine(model, backend=backend, **settings)
    expected = one.generate(prompt, sampling).bits
    two = groups.engine(model, backend=backend, peers=DriverPeers(one=one), **settings, **TENSOR)
    answer = two.generate(prompt, sampling, peer=Peer("one"))
    assert (answer.cached, answer.bits) == (17, expected)
    assert groups.close_engines() == []
