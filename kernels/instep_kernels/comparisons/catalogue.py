"""The cases, by name."""

from typing import get_args

import torch

from instep_kernels.cache_layers import INT16, Q8_0, KvLayer
from instep_kernels.comparisons import attention, dense, low_rank, mixers, spans
from instep_kernels.comparisons.case import FLOATS, PERMUTED, ROUNDED
from instep_kernels.handles import Activation
from instep_kernels.mixer_ops import ClampedSwiglu, Routing
from instep_kernels.quantization.blocks import FP8_KIND, GGUF_KINDS

# Of the integer kinds, both widths with and without zero points, and each size of group.
_KINDS = (*GGUF_KINDS, FP8_KIND, "I4_32", "I4Z_128", "I8_128", "I8Z_64")
_ACT_ORDER = "I4Z_64" + PERMUTED

_GROUPED = Routing(
    chosen=3, scoring="sigmoid", groups=5, chosen_groups=2, renormalize=True, scale=2.5
)

CASES = {
    **{f"matmul/{kind}": dense.matmul(kind, (70, 24), 100, 21, bias=True) for kind in FLOATS},
    **{f"matmul/{kind}": dense.matmul(kind, (40,), 512, 21) for kind in _KINDS},
    "matmul/act-order": dense.matmul(_ACT_ORDER, (40, 24), 192, 21),
    "matmul/ragged-blocks": dense.matmul("Q5_0", (33,), 160, 21),
    "matmul/quantised-here": dense.matmul(ROUNDED, (33,), 72, 21, bias=True),
    "matmul/one-output": dense.matmul("bfloat16", (1,), 72, 21),
    "matmul/one-input": dense.matmul("float32", (72,), 1, 21),
    "matmul/segments": dense.matmul("bfloat16", (48, 16), 1024, 140, bias=True),
    "matmul/heads": dense.head_matmul("bfloat16", 3, 40, 24, 6, 21),
    "matmul/heads-Q8_0": dense.head_matmul("Q8_0", 2, 33, 64, 0, 21),
    "matmul/gated": dense.gated_matmul("bfloat16", 70, 1024, 21, bias=True),
    **{f"embedding/{kind}": dense.embedding(kind, 72) for kind in (*FLOATS, ROUNDED)},
    **{f"embedding/{kind}": dense.embedding(kind, 512) for kind in _KINDS},
    "embedding/shard": dense.embedding("float16", 72, first=20, count=15),
    "low-rank/float32": low_rank.matmul("float32", (150, 24), 101, 37),
    "low-rank/segments": low_rank.matmul("bfloat16", (40,), 1100, 21),
    "low-rank/outputs": low_rank.matmul("Q4_0", (33,), 96, 21, selects=True),
    "low-rank/lookup": low_rank.lookup("float32", 72, first=10, count=30),
    "low-rank/lookup-q8_0": low_rank.lookup(ROUNDED, 72),
    "arithmetic": dense.arithmetic(70),
    **{f"activation/{kind}": dense.activation(kind, 30) for kind in get_args(Activation)},
    "rearrangement": dense.rearrangement(60, 10),
    "selection": dense.selection(40),
    "norms": dense.norms(60, 20),
    "rotation/whole": dense.rotation(3, 20, 10),
    "rotation/multimodal": dense.multimodal_angles(13, 3, 2),
    "rotation/axes": dense.rotation(2, 24, 5, axes=2),
    "attention/grouped": attention.grouped(KvLayer(2, 32), 3, 75),
    "attention/float32": attention.grouped(KvLayer(1, 20), 1, 40, torch.float32),
    "attention/window": attention.grouped(KvLayer(1, 24, window=37), 2, 140),
    "attention/image": attention.grouped(KvLayer(1, 16, window=21), 2, 100, image=range(40, 75)),
    "attention/head-of-256": attention.grouped(KvLayer(1, 256), 1, 36),
    "attention/head-of-512": attention.grouped(KvLayer(1, 512), 2, 36),
    "attention/q8_0": attention.grouped(KvLayer(2, 64), 2, 40, Q8_0),
    "attention/q8_0-ragged": attention.grouped(KvLayer(2, 72, window=21), 1, 50, Q8_0),
    "attention/sinks": attention.grouped(KvLayer(2, 16, window=21), 2, 40, sinks=True),
    "attention/latent": attention.latent(KvLayer(1, 104, latent=96), 3, 40),
    "attention/latent-q8_0": attention.latent(KvLayer(1, 104, latent=64), 2, 24, Q8_0),
    "spans/attention": spans.attention(3, 20, 45),
    "spans/attention-biased": spans.attention(2, 32, 50, biased=True),
    "spans/attention-half": spans.attention(1, 64, 270, biased=True, half=True),
    "spans/pooling": spans.pooling(70, 37),
    "spans/look-up": spans.look_up("float32", 72),
    "stored-rows/float32": dense.stored_rows(37, torch.float32),
    "stored-rows/bfloat16": dense.stored_rows(37, torch.float16),
    "convolution/silu": mixers.convolution(70, 4),
    "convolution/plain": mixers.convolution(24, 3, plain=True),
    "mamba2": mixers.mamba2(4, 20, 2, 72),
    "gated-delta/grouped": mixers.gated_delta(4, 12, 2, 24),
    "gated-delta/tiled": mixers.gated_delta(4, 20, 2, 72, tiled=True),
    "routing/softmax": mixers.routing(20, Routing(chosen=3), scaled=True),
    "routing/groups": mixers.routing(20, _GROUPED, biased=True),
    "experts/separate": mixers.experts("float32", "separate", "silu", (3, 40, 24), 2, 30),
    "experts/fused": mixers.experts("bfloat16", "fused", "gelu_tanh", (5, 72, 40), 2, 9),
    "experts/clamped": mixers.experts(
        "MXFP4", "separate", ClampedSwiglu(slope=1.702, limit=1.0), (3, 64, 32), 2, 9, bias=True
    ),
    "experts/ungated": mixers.experts("Q4_0", "ungated", "relu2", (3, 64, 32), 2, 9),
    "experts/NVFP4": mixers.experts("NVFP4", "fused", "silu", (3, 64, 64), 2, 9),
    "experts/act-order": mixers.experts(_ACT_ORDER, "separate", "silu", (3, 128, 64), 2, 9),
}
"""Small and awkward in shape. Triton's interpreter runs each in a few seconds."""

_LONG = 600
_LATENT = KvLayer(1, 576, latent=512)

_GPT_OSS_GATE = ClampedSwiglu(slope=1.702, limit=7.0)

LARGE_CASES = {
    "llama-8b/qkv": dense.matmul("bfloat16", (4096, 1024, 1024), 4096, _LONG),
    "llama-8b/up": dense.gated_matmul("bfloat16", 14336, 4096, _LONG),
    "llama-8b/down": dense.matmul("float16", (4096,), 14336, _LONG),
    **{f"llama-8b/{kind}": dense.matmul(kind, (4096,), 4096, _LONG) for kind in _KINDS},
    "llama-8b/embedding": dense.embedding("Q6_K", 4096),
    "llama-8b/low-rank": low_rank.matmul("bfloat16", (4096, 1024), 4096, _LONG),
    "llama-8b/low-rank-lookup": low_rank.lookup("float16", 4096),
    "gpt2/low-rank": low_rank.matmul("float32", (2304,), 768, _LONG),
    "llama-8b/norms": dense.norms(4096, 128),
    "llama-8b/rotation": dense.rotation(32, 128, 64),
    "llama-8b/activation": dense.activation("silu", 14336),
    "llama-8b/attention": attention.grouped(KvLayer(8, 128), 4, _LONG),
    "llama-8b/stored-rows": dense.stored_rows(4096, torch.float16),
    "gpt2/qkv": dense.matmul("float32", (2304,), 768, _LONG, bias=True),
    "gpt2/attention": attention.grouped(KvLayer(12, 64), 1, _LONG, torch.float32),
    "minilm/attention": spans.attention(12, 32, _LONG),
    "mpnet/attention": spans.attention(12, 64, _LONG, biased=True, half=True),
    "mpnet/pooling": spans.pooling(768, _LONG),
    "siglip/attention": attention.grouped(KvLayer(16, 72), 1, _LONG, image=range(1, _LONG - 1)),
    "gemma4/sliding": attention.grouped(
        KvLayer(4, 256, window=512), 2, _LONG, image=range(300, 556)
    ),
    "gemma4/full": attention.grouped(KvLayer(2, 512), 8, _LONG),
    "gemma4/full-float32": attention.grouped(KvLayer(1, 512), 8, _LONG, torch.float32),
    "llama-8b/attention-q8_0": attention.grouped(KvLayer(8, 128), 4, _LONG, Q8_0),
    "gemma4/full-q8_0": attention.grouped(KvLayer(2, 512), 8, _LONG, Q8_0),
    "gpt-oss/attention": attention.grouped(KvLayer(8, 64, window=128), 8, _LONG, sinks=True),
    "deepseek-v3/attention": attention.latent(_LATENT, 16, _LONG),
    "deepseek-v3/attention-q8_0": attention.latent(_LATENT, 16, _LONG, Q8_0),
    "deepseek-v3/into-latent": dense.head_matmul("bfloat16", 16, 512, 128, 64, _LONG),
    "deepseek-v3/out-of-latent": dense.head_matmul("Q4_K", 16, 128, 512, 0, _LONG),
    "qwen3.5/rearrangement": dense.rearrangement(8192, 256),
    "qwen3.5/convolution": mixers.convolution(8192, 4),
    "qwen3.5/gated-delta": mixers.gated_delta(32, 128, 16, 128),
    "nemotron-h/mamba2": mixers.mamba2(128, 64, 8, 128),
    "nemotron-h/routing": mixers.routing(
        512, Routing(chosen=22, scoring="sigmoid", groups=8, chosen_groups=4), biased=True
    ),
    "qwen3-moe/experts": mixers.experts("bfloat16", "separate", "silu", (32, 2048, 768), 8, _LONG),
    "qwen3-moe/act-order": mixers.experts(_ACT_ORDER, "separate", "silu", (8, 2048, 768), 2, _LONG),
    "gpt-oss/experts": mixers.experts(
        "MXFP4", "separate", _GPT_OSS_GATE, (4, 2880, 2880), 2, _LONG, bias=True
    ),
    "qwen3-moe/Q4_K": mixers.experts("Q4_K", "separate", "silu", (32, 2048, 768), 8, _LONG),
}
"""At real models' widths, where the pieces and the whole take different tiles. For a GPU."""

FAR_CASES = {
    "attention": attention.grouped(KvLayer(2, 128), 4, 32_768),
    "attention-q8_0": LARGE_CASES["llama-8b/attention-q8_0"],
    "stored-rows": LARGE_CASES["llama-8b/stored-rows"],
    "convolution": LARGE_CASES["qwen3.5/convolution"],
    "gated-delta": LARGE_CASES["qwen3.5/gated-delta"],
    "mamba2": LARGE_CASES["nemotron-h/mamba2"],
}
"""Every op that addresses the cache, for `equal_far_away`."""

# What no GPU computes.
CPU_CASES = {
    "attention/int16": attention.grouped(KvLayer(2, 64), 3, 140, INT16),
    "attention/int16-ragged": attention.grouped(
        KvLayer(1, 21, window=37), 2, 75, INT16, sinks=True
    ),
    "attention/latent-int16": attention.latent(KvLayer(1, 104, latent=96), 3, 40, INT16),
}
