"""The modules of a model that LoRA adapters may change, and the ops that apply them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch

from instep_kernels.handles import Act, Matrix
from instep_kernels.low_rank import AdapterTable, Site
from instep_kernels.ops import Ops
from instep_workers.sharding.shard import Ranges

# These run outside the decoder's own matmuls and lookups, where no update would be added.
_FIXED = {
    r"experts|input_linear|output_linear": "it belongs to the routed experts",
    r"(kv|k|v)_b_proj": "latent attention folds it into its queries and outputs",
    r"vision_tower|vision_model|visual|connector|multi_modal_projector|embed_vision": (
        "it belongs to the image encoder"
    ),
}
# Granite's shared MLP has the names of its experts' matrices.
_SHARED = ".shared_mlp."


def why_fixed(name: str) -> str | None:
    """Why adapters cannot change a module of this name, if it is of such a kind."""
    parts = [] if _SHARED in name else name.split(".")
    found = (why for kind, why in _FIXED.items() if any(re.fullmatch(kind, p) for p in parts))
    return next(found, None)


@dataclass(frozen=True, slots=True)
class Piece:
    """What one of this rank's matrices holds of a module. None is all."""

    matrix: Matrix
    outputs: Ranges | None
    inputs: Ranges | None


@dataclass(slots=True, kw_only=True)
class Module:
    """A linear layer or an embedding, whole. An embedding's inputs are tokens."""

    outputs: int
    inputs: int
    lookup: bool = False
    read: Callable[[], torch.Tensor]
    """Reads its weight again, as float [outputs, inputs]."""
    bias: torch.Tensor | None = None
    pieces: list[Piece] = field(default_factory=list)

    def as_lookup(self) -> "Module":
        """An embedding is stored with a row for each token."""
        return Module(
            outputs=self.inputs,
            inputs=self.outputs,
            lookup=True,
            read=lambda: self.read().T,
            pieces=[Piece(piece.matrix, piece.inputs, piece.outputs) for piece in self.pieces],
        )


class AdaptedOps:
    """`Ops` that follow each matmul and lookup of an adaptable matrix with its low-rank update.

    So a model is written with no thought of adapters.
    """

    def __init__(self, ops: Ops, sites: "Sites") -> None:
        self._ops, self._sites = ops, sites

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def embed(self, table: Matrix, first: int | None = None) -> Act:
        rows, site = self._ops.embed(table, first), self._sites.lookups.get(id(table))
        return self._ops.add_low_rank(self._sites.table, None, [site], [rows])[0] if site else rows

    def project(self, x: Act, *weights: Matrix) -> Sequence[Act]:
        results, known = list(self._ops.project(x, *weights)), self._sites.matmuls
        if found := {i: known[id(each)] for i, each in enumerate(weights) if id(each) in known}:
            sites, before = list(found.values()), [results[i] for i in found]
            after = self._ops.add_low_rank(self._sites.table, x, sites, before)
            for index, result in zip(found, after, strict=True):
                results[index] = result
        return results

    def linear(self, x: Act, weight: Matrix) -> Act:
        return self.project(x, weight)[0]


class Sites:
    """One rank's sites by the identity of their matrices, and the table of their adapters."""

    def __init__(self, sites: Sequence[Site], table: AdapterTable) -> None:
        self.table = table
        self.matmuls = {id(site.matrix): site for site in sites if site.first_token is None}
        self.lookups = {id(site.matrix): site for site in sites if site.first_token is not None}

    def adapting(self, ops: Ops) -> Ops:
        return cast(Ops, AdaptedOps(ops, self)) if ops.may_adapt else ops
