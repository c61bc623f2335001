"""What every architecture has: an embedding, a stack of layers, and a head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from instep_core.messages import ImageSpan
from instep_kernels.handles import Act, Matrix
from instep_kernels.ops import Ops
from instep_workers.loading.parts import Parts

ModelConfig: TypeAlias = Any
"""One of transformers' configuration objects."""


class Pass:
    """One walk through a model: its ops, and values that several layers read."""

    def __init__(self, ops: Ops) -> None:
        self.ops = ops
        self.shared: dict[object, Act] = {}


Layer = Callable[[Pass, Act], Act]


@dataclass(frozen=True, kw_only=True)
class Vision:
    encode: Callable[[ImageSpan], NDArray[np.float32]]
    """One image at a time, to a row of input embeddings for each of its placeholder tokens."""
    token_id: int
    """What `Ops.embed` looks up in an image's rows."""
    bidirectional: bool
    """Whether an image's tokens see one another in some layer, so that it must run whole."""


@dataclass(frozen=True, kw_only=True)
class Decoder:
    vocab_size: int
    hidden_size: int
    max_context: int
    embed: Callable[[Pass], Act]
    embed_tokens: Callable[[Pass], Act]
    """The lookup alone, with no images and nothing that the layers read."""
    layers: Sequence[Layer]
    norm: Layer
    """For the last layer's output."""
    head: Layer
    """From that norm's output to logits."""
    vision: Vision | None = None

    def forward(
        self, ops: Ops, follow: Callable[[Pass, Sequence[Act]], None] | None = None
    ) -> Sequence[Act]:
        """The logits of the step's output rows.

        `follow` is given each layer's input, then the last layer's output.
        """
        run = Pass(ops)
        hidden = [x := self.embed(run)]
        for layer in self.layers:
            hidden.append(x := layer(run, x))
        if follow:
            follow(run, hidden)
        return [self.head(run, self.norm(run, ops.select_outputs(x)))]


def load_embeddings(config: ModelConfig, parts: Parts, table_name: str) -> tuple[Matrix, Matrix]:
    """The input table and the output matrix, which are one object if the model ties them."""
    shape = config.vocab_size, config.hidden_size
    names = [table_name, "lm_head"]
    if config.tie_word_embeddings:
        # A tied model is saved under either name, or under both.
        saved = [name for name in names if f"{name}.weight" in parts] or names[:1]
        if len(saved) == 1 or torch.equal(*(parts.tensor(f"{n}.weight", *shape) for n in saved)):
            tied = parts.matrix(saved[0], *shape)
            return tied, tied
    return parts.matrix(table_name, *shape), parts.matrix("lm_head", *shape)


def standard_decoder(
    config: ModelConfig, parts: Parts, table_name: str, layers: Sequence[Layer], norm: Layer
) -> Decoder:
    """A plain table lookup, the layers, a last norm and one matrix."""
    table, output = load_embeddings(config, parts, table_name)
    return Decoder(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_context=config.max_position_embeddings,
        embed=lambda run: run.ops.embed(table),
        embed_tokens=lambda run: run.ops.embed(table),
        layers=layers,
        norm=norm,
        head=lambda run, x: run.ops.linear(x, output),
    )
