"""Qwen3.5's multi-token prediction layer, which its checkpoints hold under `mtp.`."""

from collections.abc import Sequence as Several

import torch

from instep_core.checkpoint.model_files import ModelFiles
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.handles import Act
from instep_kernels.ops import Backend
from instep_workers.checkpoint.reader import FileCheckpoint
from instep_workers.engine.sequence import Sequence
from instep_workers.layers.decoder import Decoder, ForwardContext, ModelConfig
from instep_workers.layers.rope_settings import rope_of
from instep_workers.layers.rotary import Rotary
from instep_workers.layers.transformer import Block, GatedMlp
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.loading.load import LoadedModel
from instep_workers.loading.source import predictor_entries, read_config
from instep_workers.models.qwen3_5 import GatedAttention, load_norm
from instep_workers.speculation.drafter import DraftSampler, DraftToken
from instep_workers.speculation.heads.head import DraftHead
from instep_workers.speculation.heads.loading import assemble, require_one_layer, require_same


class Mtp(DraftHead):
    def __init__(
        self, config: ModelConfig, weights: WeightLoader, target: Decoder, backend: Backend
    ) -> None:
        hidden, layer = config.hidden_size, weights["layers.0"]
        super().__init__(hidden)
        self.taps = (0,)
        self._target = target
        self._token_norm = load_norm(config, weights["pre_fc_norm_embedding"], hidden)
        self._feature_norm = load_norm(config, weights["pre_fc_norm_hidden"], hidden)
        self._blend = weights.matrix("fc", hidden, 2 * hidden)
        self._input_norm = load_norm(config, layer["input_layernorm"], hidden)
        rotary = Rotary(weights, rope_of(config), config.head_dim)
        self._attention = GatedAttention(config, layer["self_attn"], rotary)
        mlp = GatedMlp(layer["mlp"], hidden, config.intermediate_size)
        self._block = Block(
            [
                [self._input_norm, self._attention],
                [load_norm(config, layer["post_attention_layernorm"], hidden), mlp],
            ]
        )
        self._norm = load_norm(config, weights["norm"], hidden)
        self._sample = DraftSampler(backend, target.vocab_size)

    def follow(self, ctx: ForwardContext, hidden: Several[Act]) -> None:
        ctx.ops.store_rows(self._target.norm(ctx, hidden[-1]), self.features)
        x = self._join(ctx, hidden[0], ctx.ops.previous_rows(self.features))
        self._attention.store_kv(ctx, self._input_norm(ctx, x))

    def predict(self, ctx: ForwardContext, feature: Act) -> tuple[Act, Act]:
        x = self._join(ctx, self._target.embed_tokens(ctx), feature)
        out = self._norm(ctx, self._block(ctx, x))
        return self._target.head(ctx, out), out

    def sample(self, scores: torch.Tensor, sequences: list[Sequence]) -> list[DraftToken]:
        return self._sample(scores, sequences)

    def _join(self, ctx: ForwardContext, tokens: Act, feature: Act) -> Act:
        both = ctx.ops.concat(self._token_norm(ctx, tokens), self._feature_norm(ctx, feature))
        return ctx.ops.linear(both, self._blend)


def load_mtp(files: ModelFiles, config: EngineConfig, target: LoadedModel, backend: Backend) -> Mtp:
    """`files` are the target's own, or a GGUF file of the layer alone."""
    text = read_config(target.files.name, target.files.config).get_text_config()
    entries = predictor_entries(files)
    layers = {name.split(".")[2] for name in entries if name.startswith("mtp.layers.")}
    if text.model_type != "qwen3_5_text":
        raise ConfigError(
            f"--draft {config.draft} needs a Qwen3.5 model, and {target.files.name} is a "
            f"{text.model_type}. Name a drafter (for Gemma 4, its assistant), or use --draft ngram."
        )
    if not layers:
        raise ConfigError(
            f"--draft {config.draft} needs the mtp.* tensors, and {files.name} has none. "
            "Use a checkpoint that kept them, the model's mtp-*.gguf file, or --draft ngram."
        )
    if files is not target.files:
        require_same(files.name, "hidden size", files.config["hidden_size"], text.hidden_size)
        require_same(files.name, "vocabulary size", files.config["vocab_size"], text.vocab_size)
        layer_count = files.config["num_hidden_layers"]
        require_same(files.name, "number of layers", layer_count, text.num_hidden_layers)
    require_one_layer(files.name, len(layers))
    return assemble(
        files.name,
        FileCheckpoint(entries),
        config,
        backend,
        target.model.shard,
        lambda weights: Mtp(text, weights["mtp"], target.model, backend),
    )
