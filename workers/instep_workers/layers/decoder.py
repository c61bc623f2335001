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
from instep_workers.layers.parallel_linear import VocabParallelEmbedding
from instep_workers.layers.rope_settings import context_of
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.parallel.share import Share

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
    example: ImageSpan
    """An image of the usual size, for a GPU to compile and measure with."""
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
    share: Share
    stage: range
    """The layers that this rank runs."""
    carried: Mapping[object, int] = field(default_factory=dict)
    """What `embed` leaves in `Pass.shared` for the layers, and how wide each is."""

    def forward(
        self,
        ops: Ops,
        follow: Callable[[Pass, Sequence[Act]], None] | None = None,
        taps: Collection[int] = (),
    ) -> Sequence[Act]:
        """The logits of the step's output rows, or else the next stage's input.

        `follow` is given each layer's input, then the last layer's output. Of earlier stages'
        layers it gets only those in `taps`, and None for the rest.
        """
        run, start = Pass(ops), self.stage.start
        hidden = self._take_over(run, taps) if start else [self.embed(run)]
        for layer in self.layers[start : self.stage.stop]:
            hidden.append(layer(run, hidden[-1]))
        if not self.share.last:
            states = (hidden[index] for index in _handed_on(self.stage.stop, taps))
            return [ops.concat(*states, *(run.shared[key] for key in self.carried))]
        if follow:
            follow(run, hidden)
        return [self.head(run, self.norm(run, ops.select_outputs(hidden[-1])))]

    def input_width(self, taps: Collection[int]) -> int:
        """Of what the stage before hands on. Zero on the first."""
        states = len(_handed_on(self.stage.start, taps))
        return states * self.hidden_size + sum(self.carried.values()) if self.stage.start else 0

    def _take_over(self, run: Pass, taps: Collection[int]) -> list[Act]:
        indices = _handed_on(self.stage.start, taps)
        widths = [self.hidden_size] * len(indices) + list(self.carried.values())
        pieces = split(run, run.ops.input(0, sum(widths)), *widths)
        run.shared.update(zip(self.carried, pieces[len(indices) :], strict=True))
        states = dict(zip(indices, pieces, strict=False))
        return [states.get(index) for index in range(self.stage.start + 1)]


def _handed_on(boundary: int, taps: Collection[int]) -> list[int]:
    """The layers whose inputs go to the stage that starts at `boundary`."""
    return sorted({boundary, *(tap for tap in taps if tap < boundary)})


def split(run: Pass, x: Act, *widths: int) -> list[Act]:
    """Views of consecutive columns."""
    ends = zip(accumulate(widths), widths, strict=True)
    return [run.ops.columns(x, end - width, width) for end, width in ends]


def load_embeddings(
    config: ModelConfig, parts: WeightLoader, table_name: str
) -> tuple[VocabParallelEmbedding, VocabParallelEmbedding]:
    """The input table and the output matrix, which are one object if the model ties them."""
    shape, share = (config.vocab_size, config.hidden_size), parts.share
    names = [table_name, "lm_head"]
    if config.tie_word_embeddings:
        # A tied model is saved under either name, or under both.
        saved = [name for name in names if f"{name}.weight" in parts] or names[:1]
        peek = parts.only_if(False).tensor
        if len(saved) == 1 or torch.equal(*(peek(f"{name}.weight", *shape) for name in saved)):
            tied = VocabParallelEmbedding(
                parts.only_if(share.first or share.last), saved[0], *shape
            )
            return tied, tied
    return (
        VocabParallelEmbedding(parts.only_if(share.first or share.has_head), table_name, *shape),
        VocabParallelEmbedding(parts.only_if(share.last), "lm_head", *shape),
    )


def standard_decoder(
    config: ModelConfig, parts: WeightLoader, table_name: str, layers: Sequence[Layer], norm: Layer
) -> Decoder:
    """A plain table lookup, the layers, a last norm and one matrix."""
    table, output = load_embeddings(config, parts, table_name)
    return Decoder(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_context=context_of(config),
        embed=lambda run: table.look_up(run.ops),
        embed_tokens=lambda run: table.look_up(run.ops),
        layers=layers,
        norm=norm,
        head=lambda run, x: output.score(run.ops, x),
        share=parts.share,
        stage=parts.stage,
    )
