"""Eagle3: one Llama layer over a blend of several of the target's hidden states."""

from collections.abc import Mapping
from collections.abc import Sequence as Several
from typing import Any

import torch

from instep_core.checkpoint.model_files import ModelFiles
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.handles import Act
from instep_kernels.ops import Backend
from instep_workers.engine.sequence import Sequence
from instep_workers.layers.decoder import Decoder, ForwardContext, Layer, ModelConfig
from instep_workers.layers.parallel_linear import ColumnParallelEmbedding, VocabParallelEmbedding
from instep_workers.layers.rotary import Rotary
from instep_workers.layers.transformer import (
    Attention,
    Block,
    GatedMlp,
    RmsNorm,
    activation_named,
    head_size_of,
)
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.loading.source import read_config
from instep_workers.speculation.drafter import DraftSampler, DraftToken
from instep_workers.speculation.heads.head import DraftHead
from instep_workers.speculation.heads.loading import (
    assemble,
    open_checkpoint,
    require_one_layer,
    require_same,
)

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_LAYER_TYPES = ("llama", "mistral", "qwen2", "qwen3")


class Eagle3(DraftHead):
    def __init__(
        self,
        files: ModelFiles,
        weights: WeightLoader,
        target: Decoder,
        backend: Backend,
        chosen_layers: Several[int] | None,
    ) -> None:
        saved, config = files.config, _layer_config(files)
        hidden = config.hidden_size
        super().__init__(hidden)
        read = saved.get("target_hidden_size") or hidden
        require_same(files.name, "hidden size", read, target.hidden_size)
        require_same(files.name, "vocabulary size", config.vocab_size, target.vocab_size)
        if depth := saved.get("target_num_hidden_layers"):
            require_same(files.name, "layer count", depth, len(target.layers))
        self.layers = _resolve_layers(files, len(target.layers), chosen_layers)

        def norm(source: WeightLoader, size: int = hidden) -> Layer:
            return RmsNorm.load(source, size, config.rms_norm_eps)

        self._target = target
        self._table = None
        if "embed_tokens.weight" in weights or hidden != target.hidden_size:
            self._table = ColumnParallelEmbedding(
                weights, "embed_tokens", config.vocab_size, hidden
            )
        self.taps = self.layers if self._table else [0, *self.layers]
        count = len(self.layers)
        self._each_norm = (
            [norm(weights[f"fc_norm.{i}"], read) for i in range(count)]
            if saved.get("fc_norm")
            else None
        )
        self._joint_norm = (
            norm(weights["input_norm"], count * read) if saved.get("norm_before_fc") else None
        )
        self._blend = weights.matrix("fc", hidden, count * read)

        layer = weights["midlayer" if "midlayer.hidden_norm.weight" in weights else "layers.0"]
        self._token_norm = norm(layer["input_layernorm"])
        self._feature_norm = norm(layer["hidden_norm"])
        self._attention = _attention(config, layer["self_attn"])
        activation = activation_named(config.hidden_act)
        mlp = GatedMlp(layer["mlp"], hidden, config.intermediate_size, activation=activation)
        self._feed_forward = Block([[norm(layer["post_attention_layernorm"]), mlp]])
        self._norm = norm(weights["norm"])
        self._norms_residual = bool(saved.get("norm_before_residual"))
        self._norms_output = bool(saved.get("norm_output"))

        size = saved.get("draft_vocab_size") or config.vocab_size
        self._output = None
        if "lm_head.weight" in weights or (size, hidden) != (target.vocab_size, target.hidden_size):
            self._output = VocabParallelEmbedding(weights, "lm_head", size, hidden)
        token_ids = _token_ids(files.name, weights, size, target.vocab_size)
        self._sample = DraftSampler(backend, target.vocab_size, token_ids)
        for used_in_training in ("verifier_norm", "verifier_lm_head"):
            weights[used_in_training].ignore()

    def follow(self, ctx: ForwardContext, hidden: Several[Act]) -> None:
        ops, states = ctx.ops, [hidden[layer] for layer in self.layers]
        if self._each_norm:
            states = [norm(ctx, x) for norm, x in zip(self._each_norm, states, strict=True)]
        joined = ops.concat(*states)
        if self._joint_norm:
            joined = self._joint_norm(ctx, joined)
        ops.store_rows(ops.linear(joined, self._blend), self.features)
        # A table of the head's own knows no images, and looks up their stand-in token.
        tokens = hidden[0] if self._table is None else self._table.look_up(ops)
        before = self._feature_norm(ctx, ops.previous_rows(self.features))
        self._attention.store_kv(ctx, ops.concat(self._token_norm(ctx, tokens), before))

    def predict(self, ctx: ForwardContext, feature: Act) -> tuple[Act, Act]:
        ops, target = ctx.ops, self._target
        tokens = target.embed_tokens(ctx) if self._table is None else self._table.look_up(ops)
        before = self._feature_norm(ctx, feature)
        attended = self._attention(ctx, ops.concat(self._token_norm(ctx, tokens), before))
        x = self._feed_forward(ctx, ops.add(before if self._norms_residual else feature, attended))
        out = self._norm(ctx, x)
        logits = target.head(ctx, out) if self._output is None else self._output.logits(ops, out)
        return logits, out if self._norms_output else x

    def sample(self, scores: torch.Tensor, sequences: list[Sequence]) -> list[DraftToken]:
        return self._sample(scores, sequences)


def load_eagle3(
    files: ModelFiles, config: EngineConfig, target: Decoder, backend: Backend
) -> Eagle3:
    def build(weights: WeightLoader) -> Eagle3:
        return Eagle3(files, weights, target, backend, config.draft_layers)

    return assemble(files.name, open_checkpoint(files), config, backend, target.shard, build)


def _layer_config(files: ModelFiles) -> ModelConfig:
    saved: Mapping[str, Any] = files.config.get("transformer_layer_config") or files.config
    # Each layout has its own default.
    kind = saved.get("model_type", "llama" if saved is files.config else "qwen3")
    if kind not in _LAYER_TYPES:
        raise ConfigError(
            f"The Eagle3 head {files.name} has a layer of type {kind!r}; "
            f"expected one of {', '.join(_LAYER_TYPES)}."
        )
    config = read_config(files.name, {"num_hidden_layers": 1, **saved, "model_type": kind})
    require_one_layer(files.name, config.num_hidden_layers)
    return config


def _resolve_layers(files: ModelFiles, count: int, chosen: Several[int] | None) -> list[int]:
    """The layers whose inputs the head reads. `count` itself stands for the last one's output."""
    # SpecForge's nested ids name outputs.
    nested = (files.config.get("eagle_config") or {}).get(_LAYER_IDS) or ()
    named = files.config.get(_LAYER_IDS) or [i + 1 for i in nested] or [2, count // 2, count - 3]
    if chosen is not None and len(chosen) != len(named):
        raise ConfigError(
            f"--draft-layers names {len(chosen)} layers, but the Eagle3 head {files.name} reads "
            f"{len(named)}. Name that many, or leave it out."
        )
    layers = list(chosen or named)
    if not all(isinstance(layer, int) and 0 <= layer <= count for layer in layers):
        raise ConfigError(
            f"The Eagle3 head {files.name} is to read the inputs of layers {layers}, but the model "
            f"has {count} layers. Choose a head made for this model, or set --draft-layers."
        )
    return layers


def _attention(config: ModelConfig, weights: WeightLoader) -> Attention:
    size = head_size_of(config)
    rotary = Rotary(weights, config.rope_parameters, size)

    def on_heads(name: str) -> list[Layer]:
        if config.model_type != "qwen3":
            return [rotary]
        return [RmsNorm.load(weights[name], size, config.rms_norm_eps), rotary]

    kinds = getattr(config, "layer_types", None) or ()
    sliding = config.model_type == "mistral" or "sliding_attention" in kinds
    return Attention(
        config,
        weights,
        on_queries=on_heads("q_norm"),
        on_keys=on_heads("k_norm"),
        window=config.sliding_window if sliding else None,
        inputs=2 * config.hidden_size,
    )


def _token_ids(name: str, weights: WeightLoader, size: int, vocab_size: int) -> torch.Tensor | None:
    """The target's id for each of the head's logits. GGUF stores those, and the rest offsets."""
    if "token_ids" in weights:
        ids = weights.tensor("token_ids", size).long().clone()
    elif "d2t" in weights or size != vocab_size:
        ids = weights.tensor("d2t", size).long() + torch.arange(size)
    else:
        ids = torch.arange(size)
    members = weights.tensor("t2d", vocab_size).nonzero().flatten() if "t2d" in weights else None
    if torch.equal(ids, torch.arange(vocab_size)):
        return None  # The original code then leaves t2d unset.
    problem = None
    if ids.min() < 0 or ids.max() >= vocab_size or len(ids.unique()) < size:
        problem = f"does not give {size} different tokens below {vocab_size}"
    elif members is not None and not torch.equal(ids.sort().values, members):
        problem = "names other tokens than its t2d"
    if problem:
        raise ConfigError(
            f"The d2t of the Eagle3 head {name} {problem}; expected each entry to be the target's "
            "id less its own index. Fetch or convert the head again."
        )
    return ids
