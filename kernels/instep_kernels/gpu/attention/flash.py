"""Paged attention by flash-attn 4, for `--numerics fast`.

Version 2 needs pages of 256 tokens, where ours have 16, and version 3 is not published.
"""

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

# By the major number of the compute capability. Its kernels for other GPUs read no pages.
_WIDEST_HEADS = {9: 256, 10: 128, 11: 128}


class FlashAttention(AttentionLibrary):
    def __init__(self, capability: tuple[int, int]) -> None:
        if capability[0] not in _WIDEST_HEADS:
            raise UnusableError(
                f"it reads no pages at compute capability {capability[0]}.{capability[1]}"
            )
        self._widest = _WIDEST_HEADS[capability[0]]
        self.version = installed_version("flash-attn-4")
        try:
            from flash_attn.cute import flash_attn_varlen_func
        except Exception as error:
            raise UnusableError(f"it cannot be imported ({summary(error)})") from error
        self.kernel = flash_attn_varlen_func

    def objection(self, spec: AttentionSpec) -> str | None:
        if spec.head_size > self._widest or spec.head_size % 8:
            return f"its heads are multiples of 8, up to {self._widest}"
        if spec.window and spec.window <= PAGE_TOKENS:
            # Such a window may hold no full page to stand for those that were given back.
            return f"its windows are longer than a page of {PAGE_TOKENS}"
        return causal_objection(spec)

    def attend(self, queries: Tensor, layer: KvLayer, scale: float, pages: Pages) -> Tensor:
        result: Tensor
        result, _ = self.kernel(
            queries,
            *pages.by_page(layer),
            cu_seqlens_q=pages.step.span_starts,
            seqused_k=pages.key_counts,
            page_table=pages.table(layer),
            max_seqlen_q=pages.shape.longest_span,
            max_seqlen_k=pages.shape.table_width * PAGE_TOKENS,
            softmax_scale=scale,
            causal=True,
            window_size=(layer.window - 1, 0) if layer.window else (None, None),
            # How it would split the keys depends on the rest of the batch.
            num_splits=1,
        )
        return result
