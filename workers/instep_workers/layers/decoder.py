"""What every architecture has: an embedding, a stack of layers, and a head."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from instep_core.messages import ImageSpan
from instep_kernels.handles import Act
from instep_kernels.ops import Ops
from instep_workers.layers.adaptable import Sites
from instep_workers.layers.parallel_linear import ColumnParallelEmbedding, VocabParallelEmbedding
from instep_workers.layers.rope_settings import context_of
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.sharding.shard import Shard

ModelConfig: TypeAlias = Any
"""What `read_config` returns: the attributes of one of transformers' configuration objects."""


class ForwardContext:
    """The state of one forward pass: its ops, and activations that several layers read."""

    def __init__(self, ops: Ops) -> None:
        self.ops = ops
        self.shared: dict[object, Act] = {}


Layer = Callable[[ForwardContext, Act], Act]


@dataclass(frozen=True, kw_only=True)
class Vision:
    """A multimodal model's image encoder, and how its tokens are attended to."""

    encode: Callable[[ImageSpan], NDArray[np.float32]]
    """One image at a time, to a row of input embeddings for each of its placeholder tokens."""
    example: ImageSpan
    """An image of the usual size, for a GPU to compile and measure with."""
    token_id: int
    """What `Ops.embed` looks up in an image's rows."""
    bidirectional: bool
    """Whether an image's tokens see one another in some layer, so that it must run whole."""
    token_side: int | None = None
    """In a model with M-RoPE, the side in pixels of the square that each token stands for."""


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """A decoder-only language model, as one rank holds it."""

    vocab_size: int
    hidden_size: int
    max_context: int
    embed: Callable[[ForwardContext], Act]
    embed_tokens: Callable[[ForwardContext], Act]
    """The lookup alone, with no images and nothing that the layers read."""
    layers: Sequence[Layer]
    norm: Layer
    """For the last layer's output."""
    head: Layer
    """From that norm's output to logits."""
    vision: Vision | None = None
    shard: Shard
    stage: range
    """The layers that this rank runs."""
    carried: Mapping[object, int] = field(default_factory=dict)
    """What `embed` leaves in `ForwardContext.shared` for the layers, and how wide each is."""
    last_readers: Mapping[object, int] = field(default_factory=dict)
    """The last layer that reads each of those, unless all do. Later stages are not sent it."""
    sites: Sites | None = None
    """Where adapters change `forward`."""

    def forward(
        self,
        ops: Ops,
        follow: Callable[[ForwardContext, Sequence[Act]], None] | None = None,
        taps: Collection[int] = (),
    ) -> Sequence[Act]:
        """The logits of the step's output rows, or else the next stage's input.

        `follow` is given each layer's input, then the last layer's output. It gets None for the
        inputs that are not in `taps`, since keeping them all would fill a GPU.
        """
        ops = self.sites.adapting(ops) if self.sites else ops
        ctx, start = ForwardContext(ops), self.stage.start
        hidden = self._from_previous_stage(ctx, taps) if start else [self.embed(ctx)]
        for index in self.stage:
            hidden.append(self.layers[index](ctx, hidden[index]))
            if index not in taps:
                hidden[index] = None
        if not self.shard.last:
            states = (hidden[index] for index in _sent_across(self.stage.stop, taps))
            carried = self._carried_across(self.stage.stop)
            return [ops.concat(*states, *(ctx.shared[key] for key in carried))]
        if follow:
            follow(ctx, hidden)
        return [self.head(ctx, self.norm(ctx, ops.select_outputs(hidden[-1])))]

    def input_width(self, taps: Collection[int]) -> int:
        """The width of what the previous pipeline stage sends. Zero on the first stage."""
        states = len(_sent_across(self.stage.start, taps))
        carried = sum(self._carried_across(self.stage.start).values())
        return states * self.hidden_size + carried if self.stage.start else 0

    def _carried_across(self, boundary: int) -> dict[object, int]:
        last = self.last_readers
        return {key: n for key, n in self.carried.items() if last.get(key, boundary) >= boundary}

    def _from_previous_stage(self, ctx: ForwardContext, taps: Collection[int]) -> list[Act]:
        indices = _sent_across(self.stage.start, taps)
        carried = self._carried_across(self.stage.start)
        widths = [self.hidden_size] * len(indices) + list(carried.values())
        pieces = split(ctx, ctx.ops.input(0, sum(widths)), *widths)
        ctx.shared.update(zip(carried, pieces[len(indices) :], strict=True))
        states = dict(zip(indices, pieces, strict=False))
        return [states.get(index) for index in range(self.stage.start + 1)]


def _sent_across(boundary: int, taps: Collection[int]) -> list[int]:
    """The layers whose inputs are sent to the stage that starts at `boundary`."""
    return sorted({boundary, *(tap for tap in taps if tap < boundary)})


def split(ctx: ForwardContext, x: Act, *widths: int) -> list[Act]:
    """Views of consecutive columns."""
    ends = zip(accumulate(widths), widths, strict=True)
    return [ctx.ops.columns(x, end - width, width) for end, width in ends]


def load_embeddings(
    config: ModelConfig, loader: WeightLoader, table_name: str
) -> tuple[ColumnParallelEmbedding | VocabParallelEmbedding, VocabParallelEmbedding]:
    """The input embedding and the LM head, which are one object if the model ties them."""
    shape, shard = (config.vocab_size, config.hidden_size), loader.shard
    names = [table_name, "lm_head"]
    if config.tie_word_embeddings:
        # A tied model is saved under either name, or under both.
        saved = [name for name in names if f"{name}.weight" in loader] or names[:1]
        peek = loader.only_if(False).tensor
        if len(saved) == 1 or torch.equal(*(peek(f"{name}.weight", *shape) for name in saved)):
            tied = VocabParallelEmbedding(
                loader.only_if(shard.first or shard.last), saved[0], *shape
            )
            loader.tie(saved[0], *names)
            return tied, tied
    return (
        ColumnParallelEmbedding(loader.only_if(shard.first or shard.has_head), table_name, *shape),
        VocabParallelEmbedding(loader.only_if(shard.last), "lm_head", *shape),
    )


def standard_decoder(
    config: ModelConfig, loader: WeightLoader, table_name: str, layers: Sequence[Layer], norm: Layer
) -> Decoder:
    """The usual decoder: an embedding, the layers, a final norm and an LM head."""
    table, output = load_embeddings(config, loader, table_name)
    return Decoder(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_context=context_of(config),
        embed=lambda ctx: table.look_up(ctx.ops),
        embed_tokens=lambda ctx: table.look_up(ctx.ops),
        layers=layers,
        norm=norm,
        head=lambda ctx, x: output.logits(ctx.ops, x),
        shard=loader.shard,
        stage=loader.stage,
    )
