"""Keys and values on their way into the cache's type, and back to float32."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from instep_kernels.cache_layers import (
    INT16,
    INT16_LARGEST,
    INT16_LENGTH,
    Q8_BLOCK,
    Q8_LARGEST,
    CacheMemory,
    KvLayer,
    kv_scales,
    kv_share,
)

Places = tuple[Tensor, Tensor]
"""Each token's page, and its place there."""


def write_kv(cache: CacheMemory, layer: KvLayer, places: Places, x: Tensor) -> None:
    """`x` is [token, side, head, dimension]. Values beyond the type's range saturate."""
    stored, scales = kv_share(cache, layer)[..., : layer.head_size], kv_scales(cache, layer)
    if scales is None:
        x = x.clamp(-torch.finfo(stored.dtype).max, torch.finfo(stored.dtype).max)
    elif stored.dtype == INT16:
        x = x.clamp(-INT16_LARGEST, INT16_LARGEST)
        steps = x.norm(dim=-1, keepdim=True) / INT16_LENGTH
        steps = (steps.view(torch.int32) & ~0xFFFF).view(torch.float32)  # Cut to a bfloat16.
        scales[places] = steps.bfloat16()
        x = torch.where(steps > 0, x / steps, 0).round()
    else:
        x = x.clamp(-Q8_LARGEST, Q8_LARGEST)
        blocks = torch.unflatten(pad(x, (0, -layer.head_size % Q8_BLOCK)), -1, (-1, Q8_BLOCK))
        scales[places] = (blocks.abs().amax(-1) / 127).half()
        # By the scale as it is stored, so that its own rounding adds no error.
        steps = _spread(scales[places], layer)
        x = torch.where(steps > 0, x / steps, 0).clamp(-127, 127).round()
    stored[places] = x.to(stored.dtype)


def read_kv(cache: CacheMemory, layer: KvLayer, places: Places) -> Tensor:
    """[token, side, head, dimension]"""
    x, scales = kv_share(cache, layer)[places][..., : layer.head_size], kv_scales(cache, layer)
    return x.float() if scales is None else x * _spread(scales[places], layer)


def _spread(scales: Tensor, layer: KvLayer) -> Tensor:
    block = layer.head_size if scales.shape[-1] == 1 else Q8_BLOCK
    return scales.float().repeat_interleave(block, -1)[..., : layer.head_size]
