"""A model's own multi-token prediction layer, whose tensors are listed under `mtp.`."""

from collections.abc import Sequence as Several

import torch

from instep_core.checkpoint.model_files import ModelFiles
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.handles import Act
from instep_kernels.ops import Backend
from instep_workers.checkpoint.reader import FileCheckpoint
from instep_workers.engine.sequence import Sequence
from instep_workers.layers.decoder import Decoder, ForwardContext
from instep_workers.layers.predictor import Predictor
from instep_workers.layers.transformer import Block
from instep_workers.loading.load import LoadedModel
from instep_workers.loading.source import predictor_entries, read_config
from instep_workers.models.registry import predictor_for
from instep_workers.speculation.drafter import DraftSampler, DraftToken
from instep_workers.speculation.heads.head import DraftHead
from instep_workers.speculation.heads.loading import assemble, require_one_layer, require_same


class Mtp(DraftHead):
    """A head that is one more decoder layer, and borrows the model's embedding and logits."""

    def __init__(self, parts: Predictor, target: Decoder, backend: Backend) -> None:
        super().__init__(target.hidden_size)
        self.taps = (0,)
        self._target, self._parts = target, parts
        self._block = Block([[parts.input_norm, parts.attention], [parts.mlp_norm, parts.mlp]])
        self._sample = DraftSampler(backend, target.vocab_size)

    def follow(self, ctx: ForwardContext, hidden: Several[Act]) -> None:
        ctx.ops.store_rows(self._target.norm(ctx, hidden[-1]), self.features)
        x = self._join(ctx, hidden[0], ctx.ops.previous_rows(self.features))
        self._parts.attention.store_kv(ctx, self._parts.input_norm(ctx, x))

    def predict(self, ctx: ForwardContext, feature: Act) -> tuple[Act, Act]:
        x = self._join(ctx, self._target.embed_tokens(ctx), feature)
        out = self._parts.last_norm(ctx, self._block(ctx, x))
        return self._target.head(ctx, out), out

    def sample(self, scores: torch.Tensor, sequences: list[Sequence]) -> list[DraftToken]:
        return self._sample(scores, sequences)

    def _join(self, ctx: ForwardContext, tokens: Act, feature: Act) -> Act:
        parts = self._parts
        both = ctx.ops.concat(parts.token_norm(ctx, tokens), parts.feature_norm(ctx, feature))
        return ctx.ops.linear(both, parts.blend)


def load_mtp(files: ModelFiles, config: EngineConfig, target: LoadedModel, backend: Backend) -> Mtp:
    """`files` are the target's own, or a GGUF file of the layer alone."""
    text = read_config(target.files.name, target.files.config).get_text_config()
    entries = predictor_entries(files)
    layers = {name.split(".")[2] for name in entries if name.startswith("mtp.layers.")}
    if (load := predictor_for(text.model_type)) is None:
        raise ConfigError(
            f"--draft {config.draft} needs a family with an MTP layer, and {target.files.name} is "
            f"a {text.model_type}. Name a drafter (for Gemma 4, its assistant), "
            "or use --draft ngram."
        )
    if not layers:
        raise ConfigError(
            f"--draft {config.draft} needs the tensors of an MTP layer, and {files.name} has none. "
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
        lambda weights: Mtp(load(text, weights["mtp"]), target.model, backend),
    )
