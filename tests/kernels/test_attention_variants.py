"""Latent attention and sinks, from the ops, against transformers' own layers."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

from instep_kernels.batch import Batch
from instep_kernels.cache_layers import INT16, Q8_0, CacheMemory, KvLayer, KvPlace
from instep_kernels.comparisons import CASES
from instep_kernels.comparisons.case import Weights
from instep_kernels.comparisons.runner import CaseRunner
from instep_kernels.cpu.backend import CpuBackend, supported_isas
from instep_kernels.reference.backend import ReferenceBackend

ROWS, HIDDEN, HEADS, LATENT, PLAIN, ROTARY, VALUE = 40, 48, 32, 64, 16, 8, 12
CAUSAL = torch.full((ROWS, ROWS), -torch.inf).triu(1)
each_backend = pytest.mark.parametrize("backend", [CpuBackend, ReferenceBackend])


def run(backend, layer, compute, *inputs, dtype=torch.float32):
    cache = CacheMemory(
        pages=backend.reserve(3, layer.page_bytes(dtype)).fill_(255),
        kv_dtype=dtype,
        kv_places={layer: KvPlace(0, 0)},
        states=torch.empty(0, 0, dtype=torch.uint8),
        state_offsets={},
    )
    positions = np.arange(ROWS, dtype=np.int32)
    batch = Batch(
        tokens=positions,
        positions=positions,
        span_starts=np.array([0, ROWS], np.int32),
        pages=np.array([2, 0, 1], np.int32),
        page_starts=np.array([0, 3], np.int32),
        inputs=tuple(x.numpy() for x in inputs),
    )

    def forward(ops):
        return [compute(ops, *(ops.input(i, x.shape[1]) for i, x in enumerate(inputs)))]

    return backend.compile(forward, cache)(batch)[0].clone()


@pytest.fixture(scope="module")
def published():
    """A DeepSeek-V3 attention layer, an input, and what its heads give for that."""
    config = DeepseekV3Config(
        hidden_size=HIDDEN,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        q_lora_rank=None,
        kv_lora_rank=LATENT,
        qk_nope_head_dim=PLAIN,
        qk_rope_head_dim=ROTARY,
        v_head_dim=VALUE,
        attn_implementation="eager",
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = deepseek.DeepseekV3Attention(config, 0).requires_grad_(False)
        x = 4 * torch.randn(ROWS, HIDDEN)
    module.o_proj = torch.nn.Identity()
    rotary = deepseek.DeepseekV3RotaryEmbedding(config)
    angles = rotary(x, torch.arange(ROWS)[None])
    expected = module(x[None], position_embeddings=angles, attention_mask=CAUSAL)[0][0]
    return SimpleNamespace(module=module, frequencies=rotary.inv_freq, x=x, expected=expected)


def latent_attention(backend, published, heads=slice(None), dtype=torch.float32):
    module, layer = published.module, KvLayer(1, LATENT + ROTARY, latent=LATENT)
    queries = backend.matrix(module.q_proj.weight.view(HEADS, -1, HIDDEN)[heads].flatten(0, 1))
    compress = backend.matrix(module.kv_a_proj_with_mqa.weight)
    norm = backend.vector(module.kv_a_layernorm.weight)
    frequencies = backend.vector(published.frequencies)
    expand = module.kv_b_proj.weight.view(HEADS, PLAIN + VALUE, LATENT)[heads]
    into_latent = [backend.matrix(head[:PLAIN].T.contiguous()) for head in expand]
    out_of_latent = [backend.matrix(head[PLAIN:]) for head in expand]

    def compute(ops, x):
        angles = ops.rotary_angles(frequencies, 1.0)
        query, row = ops.project(x, queries, compress)
        latent = ops.rms_norm(ops.columns(row, 0, LATENT), norm, 1e-6)
        key = ops.rotate_pairs(ops.columns(row, LATENT, ROTARY), angles, ROTARY)
        ops.store_latent(ops.concat(latent, key), layer)
        query = ops.project_heads(ops.rotate_pairs(query, angles, PLAIN + ROTARY), into_latent)
        return ops.project_heads(ops.attend(query, layer, module.scaling), out_of_latent)

    return run(backend, layer, compute, published.x, dtype=dtype)


@each_backend
def test_latent_attention_matches_deepseek_v3(backend, published):
    found = latent_attention(backend(), published)
    torch.testing.assert_close(found, published.expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, INT16, Q8_0], ids=str)
def test_a_rank_with_some_of_the_latent_heads_has_their_bits(published, dtype):
    whole = latent_attention(CpuBackend(2), published, dtype=dtype)
    for first, end in ((0, 16), (21, 32), (5, 6)):
        own = latent_attention(CpuBackend(), published, slice(first, end), dtype)
        assert torch.equal(own, whole[:, first * VALUE : end * VALUE])


def test_a_latent_is_stored_once():
    assert KvLayer(1, 576, latent=512).page_bytes(torch.float16) == 16 * 576 * 2


@pytest.mark.parametrize(("heads", "size", "latent"), [(2, 72, 64), (1, 64, 64), (1, 72, 48)])
def test_a_latent_that_the_kernels_cannot_read_is_refused(heads, size, latent):
    with pytest.raises(ValueError, match="a multiple of 32 in one wider head"):
        KvLayer(heads, size, latent=latent)


@pytest.mark.parametrize("name", ["matmul/heads", "matmul/heads-Q8_0", "rotation/whole"])
def test_the_ops_on_heads_give_the_same_bits_on_every_instruction_set(name):
    backends = [CpuBackend(1 + i, isa) for i, isa in enumerate(supported_isas())]
    results = [CaseRunner(CASES[name], each, Weights(each)).whole()[-1] for each in backends]
    assert len({each.tobytes() for each in results}) == 1


@each_backend
def test_sinks_match_gpt_oss(backend):
    backend, layer, random = backend(), KvLayer(2, 16), torch.Generator().manual_seed(0)
    inputs = [torch.randn(ROWS, heads * 16, generator=random) for heads in (6, 2, 2)]
    module = SimpleNamespace(
        sinks=torch.tensor([-30.0, -1, 0, 2, 5, 100]), num_key_value_groups=3, training=False
    )
    by_head = (x.view(1, ROWS, -1, 16).transpose(1, 2) for x in inputs)
    expected = eager_attention_forward(module, *by_head, CAUSAL, scaling=0.25)[0].view(ROWS, -1)
    sinks = backend.vector(module.sinks)

    def compute(ops, queries, keys, values):
        ops.store_kv(keys, values, layer)
        return ops.attend(queries, layer, 0.25, sinks=sinks)

    torch.testing.assert_close(run(backend, layer, compute, *inputs), expected, rtol=0, atol=2e-6)
