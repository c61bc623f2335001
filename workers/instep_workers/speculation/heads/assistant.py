"""Gemma 4's assistant: a few layers that attend to the target's keys and values, and have none."""

from collections.abc import Sequence as Several
from dataclasses import replace

import numpy as np
import torch

from instep_core.checkpoint.model_files import ModelFiles
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.batch import Batch
from instep_kernels.cache_layers import CacheMemory
from instep_kernels.handles import Act, Matrix
from instep_kernels.ops import Backend
from instep_workers.engine.plan import Span
from instep_workers.engine.sequence import Sequence
from instep_workers.layers.decoder import Decoder, ForwardContext, Layer, ModelConfig
from instep_workers.layers.rotary import Rotary
from instep_workers.layers.transformer import RmsNorm, apply_all
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.loading.source import read_config
from instep_workers.models.gemma4 import Gemma4, load_block
from instep_workers.models.gemma4_attention import Gemma4Attention
from instep_workers.speculation.drafter import NEVER, DraftSampler, DraftToken
from instep_workers.speculation.heads.head import DraftHead
from instep_workers.speculation.heads.loading import assemble, open_checkpoint, require_same


class _Clusters:
    """Ordered embeddings: only the tokens of the likeliest clusters get a logit."""

    def __init__(
        self, config: ModelConfig, weights: WeightLoader, table: Matrix, backend: Backend
    ) -> None:
        self._vocab_size, count = config.text_config.vocab_size, config.num_centroids
        self._width, self._chosen = (
            config.text_config.hidden_size,
            config.centroid_intermediate_top_k,
        )
        order = weights.tensor("token_ordering", self._vocab_size).long()
        if not torch.equal(order.sort().values, torch.arange(self._vocab_size)):
            raise ValueError("token_ordering does not list each token once")
        if not 0 < self._chosen <= count:
            raise ValueError(f"it chooses {self._chosen} of {count} clusters")
        self._members = order.numpy().astype(np.int32).reshape(count, -1)
        self.centroids = weights.matrix("centroids", count, self._width, keep_precision=True)
        self._look_up = backend.compile(lambda ops: [ops.embed(table)])

    def logits(self, scores: torch.Tensor) -> torch.Tensor:
        """A row of `scores` is a hidden state, then its product with each centroid."""
        logits = np.full((len(scores), self._vocab_size), NEVER, np.float32)
        for row, out in zip(scores.cpu().numpy(), logits, strict=True):
            best = np.argpartition(row[self._width :], -self._chosen)[-self._chosen :]
            tokens = self._members[best].ravel()
            batch = Batch(
                tokens=tokens,
                positions=np.zeros_like(tokens),
                span_starts=np.array([0, len(tokens)], np.int32),
            )
            rows = self._look_up(batch)[0].cpu().numpy()
            # Unlike a matrix product, einsum wakes no threads beside the kernels' own.
            out[tokens] = np.einsum("td,d->t", rows, row[: self._width])
        return torch.from_numpy(logits)


class Assistant(DraftHead):
    def __init__(
        self, files: ModelFiles, weights: WeightLoader, target: Gemma4, backend: Backend
    ) -> None:
        super().__init__(target.hidden_size)
        config = _read_config(files)
        text, model = config.text_config, weights["model"]
        require_same(files.name, "hidden size", config.backbone_hidden_size, target.hidden_size)
        require_same(files.name, "vocabulary size", text.vocab_size, target.vocab_size)
        self._target = target
        # The target has not yet stored the key at the position that the assistant stands at.
        self._views = {kind: replace(kv, sees_own=False) for kind, kv in target.last_kv.items()}
        self._before = weights.matrix("pre_projection", text.hidden_size, 2 * target.hidden_size)
        self._layers: list[Layer] = [
            *self._load_layers(files.name, text, model),
            RmsNorm.load(model["norm"], text.hidden_size, text.rms_norm_eps),
        ]
        self._after = weights.matrix("post_projection", target.hidden_size, text.hidden_size)
        table = "lm_head" if "lm_head.weight" in weights else "model.embed_tokens"
        self._output = weights.matrix(table, text.vocab_size, text.hidden_size)
        self._clusters = None
        if config.use_ordered_embeddings:
            self._clusters = _Clusters(config, weights["masked_embedding"], self._output, backend)
        for unread in ("model.embed_tokens", "masked_embedding"):
            weights[unread].ignore()
        self._sample = DraftSampler(backend, target.vocab_size)

    def _load_layers(self, name: str, text: ModelConfig, weights: WeightLoader) -> list[Layer]:
        rotaries = {}
        for kind in dict.fromkeys(text.layer_types):
            shape, view = text.per_layer_config[kind], self._views[kind]
            require_same(name, f"head size in {kind}", shape.head_dim, view.head_size)
            require_same(
                name,
                f"count of key heads in {kind}",
                shape.num_key_value_heads,
                self._target.kv_heads[kind],
            )
            rotaries[kind] = Rotary(weights, text.rope_parameters[kind], shape.head_dim)
        layers = []
        for index, kind in enumerate(text.layer_types):
            layer = weights[f"layers.{index}"]
            attention = Gemma4Attention(
                text, layer["self_attn"], index, rotaries[kind], self._views[kind]
            )
            layers.append(load_block(text, layer, index, attention, text.intermediate_size))
        return layers

    def follow(self, ctx: ForwardContext, hidden: Several[Act]) -> None:
        ctx.ops.store_rows(self._target.norm(ctx, hidden[-1]), self.features)

    def predict(self, ctx: ForwardContext, feature: Act) -> tuple[Act, Act]:
        ops = ctx.ops
        x = ops.linear(ops.concat(self._target.embed_tokens(ctx), feature), self._before)
        x = apply_all(ctx, self._layers, x)
        if self._clusters:
            scores = ops.concat(x, ops.linear(x, self._clusters.centroids))
        else:
            scores = ops.linear(x, self._output)
        return scores, ops.linear(x, self._after)

    def sample(self, scores: torch.Tensor, sequences: list[Sequence]) -> list[DraftToken]:
        return self._sample(self._clusters.logits(scores) if self._clusters else scores, sequences)

    def span_of(self, sequence: Sequence) -> Span:
        """Every round of a step stands at the same position."""
        return replace(super().span_of(sequence), start=sequence.table.committed)

    def view_of(self, memory: CacheMemory) -> CacheMemory:
        places = dict(memory.kv_places)
        for kind, view in self._views.items():
            places[view] = places[self._target.last_kv[kind]]
        return replace(memory, kv_places=places)


def _read_config(files: ModelFiles) -> ModelConfig:
    text = files.config["text_config"]
    # A GGUF file does not state these, and they are the same for every assistant.
    fixed = {"vocab_size_per_layer_input": 0, "num_kv_shared_layers": len(text["layer_types"])}
    return read_config(files.name, {**files.config, "text_config": text | fixed})


def load_assistant(
    files: ModelFiles, config: EngineConfig, target: Decoder, backend: Backend
) -> Assistant:
    if not isinstance(target, Gemma4):
        raise ConfigError(
            f"The drafter {files.name} is a Gemma 4 assistant, and {config.model} is not a Gemma 4 "
            "model. Choose a drafter made for this model, or use --draft ngram."
        )
    checkpoint = open_checkpoint(files)
    return assemble(
        files.name,
        checkpoint,
        config,
        backend,
        target.shard,
        lambda weights: Assistant(files, weights, target, backend),
    )
