"""Splits the fused query, key and value tensors that the converter's `--fuse-qkv` writes."""

import re
from dataclasses import replace

from instep_core.checkpoint.gguf.file import GgufFile, StoredTensor

_FUSED = re.compile(r"blk\.(\d{1,6})\.attn_qkv\.(weight|bias|scale|input_scale)")


def split_qkv(file: GgufFile) -> GgufFile:
    """Lists each fused tensor as three. Rows are contiguous, so no data is read or copied."""
    tensors = {}
    for name, stored in file.tensors.items():
        fused = _FUSED.fullmatch(name)
        # Qwen3.5's linear attention has a projection of this name, which is used whole.
        if fused is None or f"blk.{fused[1]}.ssm_a" in file.tensors:
            tensors[name] = stored
            continue
        is_scale = fused[2].endswith("scale")
        pieces = [stored] * 3 if is_scale else _pieces(file, name, int(fused[1]))
        for letter, piece in zip("qkv", pieces, strict=True):
            if (own_name := name.replace("qkv", letter)) in file.tensors:
                raise file.invalid(f"it has both {name} and {own_name}")
            tensors[own_name] = piece
    return replace(file, tensors=tensors)


def _pieces(file: GgufFile, name: str, layer: int) -> list[StoredTensor]:
    stored, kv_rows = file.tensors[name], _kv_rows(file, layer)
    # Qwen3.5 keeps a gate beside each query, so the queries are whatever remains.
    query_rows = stored.shape[0] - 2 * kv_rows
    if min(query_rows, kv_rows) <= 0 or stored.size % stored.shape[0]:
        raise file.invalid(f"{name} has the shape {list(stored.shape)}, and {kv_rows} key rows")
    return [
        stored.rows(0, query_rows),
        stored.rows(query_rows, kv_rows),
        stored.rows(query_rows + kv_rows, kv_rows),
    ]


def _kv_rows(file: GgufFile, layer: int) -> int:
    heads = max(file.per_layer(".attention.head_count", int))
    if layer >= file.block_count or heads <= 0:
        raise file.invalid(f"its settings give layer {layer} no attention heads")
    kv_heads = file.per_layer(".attention.head_count_kv", int, heads)[layer]
    sliding = file.per_layer(".attention.sliding_window_pattern", bool, False)[layer]
    own_size = file.find(".attention.key_length_swa", int) if sliding else None
    size = own_size or file.find(".attention.key_length", int)
    return kv_heads * (size or file.size(".embedding_length") // heads)
