"""The interface to third-party attention kernels."""

from dataclasses import dataclass
from importlib import metadata
from typing import Protocol

import torch
from torch import Tensor

from instep_kernels.cache_layers import Q8_0, KvLayer
from instep_kernels.gpu.attention.pages import Pages


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionSpec:
    """An attention layer's shape and mask: all that decides which kernel serves it.

    No step changes any of it.
    """

    query_heads: int
    heads: int
    head_size: int
    dtype: torch.dtype = torch.float16
    window: int | None = None
    first_key: int = 0
    sees_own: bool = True
    bidirectional: bool = False
    encoder: bool = False
    latent: int = 0
    sinks: bool = False
    even_strides: bool = True
    """Whether pages lie a whole number of the layer's shares apart."""

    def layer(self) -> KvLayer:
        return KvLayer(
            self.heads,
            self.head_size,
            self.window,
            self.first_key,
            self.sees_own,
            self.encoder,
            self.latent,
        )

    def __str__(self) -> str:
        kind = "an image encoder" if self.encoder else "layers"
        window = f" and a window of {self.window}" if self.window else ""
        return f"{kind} with {self.query_heads}/{self.heads} heads of {self.head_size}{window}"


class UnusableError(Exception):
    """The package can serve no layer here."""


class AttentionLibrary(Protocol):
    """A third-party attention kernel.

    Its constructor takes the GPU's compute capability, and may raise UnusableError.
    """

    version: str

    def objection(self, spec: AttentionSpec) -> str | None:
        """Why it cannot serve such a layer, or None if it can."""

    def attend(self, queries: Tensor, layer: KvLayer, scale: float, pages: Pages) -> Tensor:
        """Both queries and result are [row, head, dimension], of the cache's type."""


def installed_version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        raise UnusableError(f"{distribution} is not installed") from None


def summary(error: Exception) -> str:
    """Triton's compiler quotes the source first, and gives the cause last."""
    return f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"


def causal_objection(spec: AttentionSpec) -> str | None:
    """What no package's paged attention can do."""
    if spec.dtype != torch.float16:
        return f"it cannot read a {'q8_0' if spec.dtype == Q8_0 else 'float32'} cache"
    if spec.latent:
        return "it cannot read a latent cache"
    if spec.sinks:
        return "attention sinks are not passed to it"
    if spec.bidirectional:
        return "it has no mask for image tokens that see one another"
    if spec.first_key or not spec.sees_own:
        return "it cannot hide the first key or a query's own"
    return None
