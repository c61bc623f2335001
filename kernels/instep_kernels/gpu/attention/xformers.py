"""Two of xformers' kernels: one for whole images, and one that splits a decoding step's keys."""

import logging
import sys
from typing import Any

import torch
import triton
from torch import Tensor

from instep_kernels.cache_layers import PAGE_TOKENS, KvLayer
from instep_kernels.gpu.attention.library import (
    AttentionLibrary,
    AttentionSpec,
    UnusableError,
    causal_objection,
    installed_version,
    summary,
)
from instep_kernels.gpu.attention.pages import Pages

_NEWEST_FOR_ENCODERS = (9, 0)
FIRST_TRITON_WITHOUT_BLOCK_POINTERS = (3, 9)
_DECODING_HEADS = (16, 32, 64, 128, 256, 512)


def import_attention() -> Any:
    # It takes any `flash_attn` for version 2, and then fails on version 4. None hides a package.
    modules: dict[str, Any] = sys.modules
    flash, modules["flash_attn"] = modules.get("flash_attn"), None
    # Its extension needs CUDA 12, and PyPI's torch has 13. It then warns and refuses every GPU,
    # though neither of our kernels is in the extension: one is torch's, and the other Triton.
    log = logging.getLogger("xformers")
    disabled, log.disabled = log.disabled, True
    try:
        from xformers.ops import fmha
    except Exception as error:
        raise UnusableError(f"it cannot be imported ({summary(error)})") from error
    finally:
        log.disabled = disabled
        del modules["flash_attn"]
        if flash:
            modules["flash_attn"] = flash
    fmha.common._built_with_cuda = True
    return fmha


class XformersEncoder(AttentionLibrary):
    def __init__(self, capability: tuple[int, int]) -> None:
        if capability > _NEWEST_FOR_ENCODERS:
            raise UnusableError("its float32 kernel ends at compute capability 9.0")
        self.version = installed_version("xformers")
        self._fmha = import_attention()

    def objection(self, spec: AttentionSpec) -> str | None:
        alignment = 16 // spec.dtype.itemsize
        return f"its heads are multiples of {alignment}" if spec.head_size % alignment else None

    def attend(self, queries: Tensor, layer: KvLayer, scale: float, pages: Pages) -> Tensor:
        rows, query_heads, _ = queries.shape
        own = pages.step.pages[: -(-rows // PAGE_TOKENS)]
        keys, values = (
            stored[own].flatten(0, 1)[:rows, :, None].expand(-1, -1, query_heads // layer.heads, -1)
            for stored in pages.by_page(layer)
        )
        # The kernel is named, so that no heuristic can choose another on another day.
        result: Tensor = self._fmha.memory_efficient_attention_forward(
            queries[None],
            keys.flatten(1, 2)[None],
            values.flatten(1, 2)[None],
            scale=scale,
            op=self._fmha.cutlass.FwOp,
        )
        return result[0]


class XformersDecoding(AttentionLibrary):
    """For steps with one row in each span. Its splits, and so its bits, vary with the batch."""

    def __init__(self, capability: tuple[int, int]) -> None:
        self.version = installed_version("xformers")
        if (
            tuple(map(int, triton.__version__.split(".")[:2]))
            >= FIRST_TRITON_WITHOUT_BLOCK_POINTERS
        ):
            raise UnusableError(f"it needs block pointers, which Triton {triton.__version__} lacks")
        self._fmha = import_attention()
        # A block of keys may not cross a page.
        self.op = type("ShortBlocks", (self._fmha.triton_splitk.FwOp,), {"BLOCK_N": PAGE_TOKENS})

    def objection(self, spec: AttentionSpec) -> str | None:
        if spec.head_size not in _DECODING_HEADS:
            return "its heads are powers of two, from 16 to 512"
        if spec.window:
            return "it has no window over pages"
        if not spec.even_strides:
            return "it needs layers that take equal shares of a page"
        return causal_objection(spec)

    def attend(self, queries: Tensor, layer: KvLayer, scale: float, pages: Pages) -> Tensor:
        grouped = queries.unflatten(1, (layer.heads, -1))[None]
        keys, values = pages.by_page(layer)
        # It wants one run of tokens. Other layers' shares count as pages that no table names.
        apart = keys.stride(0) // (PAGE_TOKENS * keys.stride(1))
        size = (1, ((len(keys) - 1) * apart + 1) * PAGE_TOKENS, *grouped.shape[2:])
        strides = (size[1] * keys.stride(1), keys.stride(1), keys.stride(2), 0, 1)
        result: Tensor = self._fmha.memory_efficient_attention_forward(
            grouped,
            keys.as_strided(size, strides),
            values.as_strided(size, strides),
            attn_bias=self._mask(pages.table(layer) * apart, pages),
            scale=scale,
            op=self.op,
        )
        return result[0].flatten(1, 2)

    def _mask(self, table: Tensor, pages: Pages) -> Any:
        # Its own constructors copy lengths from the host, and a graph would keep them for ever.
        # The kernel reads only the tensors, so the lists hold bounds.
        masks, spans, longest = self._fmha.attn_bias, len(table), table.shape[1] * PAGE_TOKENS
        starts = torch.arange(spans + 1, dtype=torch.int32, device=table.device)
        return masks.PagedBlockDiagonalPaddedKeysMask(
            q_seqinfo=masks._SeqLenInfo(
                seqstart=starts, seqstart_py=list(range(spans + 1)), min_seqlen=1, max_seqlen=1
            ),
            k_seqinfo=masks._PaddedSeqLenInfo(
                seqstart=starts * longest,
                seqstart_py=list(range(0, spans * longest + 1, longest)),
                seqlen=pages.key_counts,
                seqlen_py=[longest] * spans,
                min_seqlen=0,
                max_seqlen=longest,
                padding=longest,
            ),
            block_tables=table,
            page_size=PAGE_TOKENS,
        )
