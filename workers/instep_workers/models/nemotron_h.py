"""Nemotron-H: each layer is one of Mamba2, attention without positions, an MLP or experts."""

from collections.abc import Callable

from instep_kernels.handles import Act
from instep_kernels.mixer_ops import Routing
from instep_workers.checkpoint.gguf_names import (
    TensorNames,
    attention_names,
    mamba2_names,
    mlp_names,
)
from instep_workers.layers.decoder import (
    Decoder,
    ForwardContext,
    Layer,
    ModelConfig,
    standard_decoder,
)
from instep_workers.layers.experts import Experts
from instep_workers.layers.mamba2 import Mamba2Mixer, Mamba2Settings
from instep_workers.layers.parallel_linear import GatheredLinear
from instep_workers.layers.transformer import Attention, Block, RmsNorm, activation_named
from instep_workers.layers.weight_loader import WeightLoader


def _mamba2(config: ModelConfig, loader: WeightLoader) -> Layer:
    least, most = config.time_step_limit
    settings = Mamba2Settings(
        hidden=config.hidden_size,
        heads=config.mamba_num_heads,
        head_size=config.mamba_head_dim,
        groups=config.n_groups,
        state_size=config.ssm_state_size,
        taps=config.conv_kernel,
        activation=config.mamba_hidden_act,
        step_limits=(least, most),
        epsilon=config.layer_norm_epsilon,
    )
    return Mamba2Mixer(settings, loader)


class Mlp:
    """An MLP with no gate."""

    def __init__(self, config: ModelConfig, loader: WeightLoader, inner: int) -> None:
        hidden, shard = config.hidden_size, loader.shard
        self._up = loader.matrix("up_proj", inner, hidden, rows=[shard.split(inner)])
        self._activation = activation_named(config.mlp_hidden_act)
        self._down = GatheredLinear(loader, "down_proj", hidden, inner, shard.gather(inner))

    def __call__(self, ctx: ForwardContext, x: Act) -> Act:
        ops = ctx.ops
        return self._down(ops, ops.activate(ops.linear(x, self._up), self._activation))


class NemotronMoe:
    """Routed experts, perhaps in a latent space, beside a shared expert that takes every token."""

    def __init__(self, config: ModelConfig, loader: WeightLoader) -> None:
        hidden, latent, count = config.hidden_size, config.moe_latent_size, config.n_routed_experts
        self._router = loader.matrix("gate", count, hidden, keep_precision=True)
        self._routing = Routing(
            chosen=config.num_experts_per_tok,
            scoring="sigmoid",
            selection_bias=loader.vector("gate.e_score_correction_bias", count),
            groups=config.n_group,
            chosen_groups=config.topk_group,
            renormalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
        )
        inner, activation = config.moe_intermediate_size, activation_named(config.mlp_hidden_act)
        self._experts = Experts(
            loader["experts"], count, latent or hidden, inner, activation, gated=False
        )
        self._narrow = loader.matrix("fc1_latent_proj", latent, hidden) if latent else None
        self._widen = loader.matrix("fc2_latent_proj", hidden, latent) if latent else None
        self._shared = Mlp(
            config, loader["shared_experts"], config.moe_shared_expert_intermediate_size
        )

    def __call__(self, ctx: ForwardContext, x: Act) -> Act:
        ops = ctx.ops
        routes = ops.route(ops.linear(x, self._router), self._routing)
        if self._narrow is None:
            routed = self._experts(ops, x, routes)
        else:
            latent = self._experts(ops, ops.linear(x, self._narrow), routes)
            routed = ops.linear(latent, self._widen)
        return ops.add(routed, self._shared(ctx, x))


_MIXERS: dict[str, Callable[[ModelConfig, WeightLoader], Layer]] = {
    "linear_attention": _mamba2,
    "full_attention": Attention,
    "mlp": lambda config, loader: Mlp(config, loader, config.intermediate_size),
    "moe": NemotronMoe,
}


def build(config: ModelConfig, loader: WeightLoader) -> Decoder:
    # The published name, unless the checkpoint was saved under transformers' own.
    root = "model" if "model.norm_f.weight" in loader else "backbone"

    def norm(weights: WeightLoader) -> Layer:
        return RmsNorm.load(weights, config.hidden_size, config.layer_norm_epsilon)

    def block(layer: WeightLoader, kind: str) -> Layer:
        return Block([[norm(layer["norm"]), _MIXERS[kind](config, layer["mixer"])]])

    kinds = config.layer_types
    layers = list(map(block, loader.stack(f"{root}.layers", len(kinds)), kinds))
    last_norm = norm(loader[f"{root}.norm_f"])
    return standard_decoder(config, loader, f"{root}.embeddings", layers, last_norm)


# Queries and keys are reordered alike, which changes nothing where neither is rotated.
GGUF_NAMES = TensorNames(
    root="backbone.",
    outer={"token_embd": "embeddings", "output_norm": "norm_f"},
    inner={
        **attention_names("mixer"),
        **mlp_names("mixer"),
        **mlp_names("mixer.experts.{}", "_exps"),
        **mlp_names("mixer.shared_experts", "_shexp"),
        "attn_norm": "norm",
        "ffn_gate_inp": "mixer.gate",
        "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
        "ffn_latent_down": "mixer.fc1_latent_proj",
        "ffn_latent_up": "mixer.fc2_latent_proj",
        **mamba2_names("mixer"),
    },
)
