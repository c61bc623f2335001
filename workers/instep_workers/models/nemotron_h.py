"""Nemotron-H: each layer is one of Mamba2, attention without positions, an MLP or experts."""

from collections.abc import Callable

from instep_kernels.cache_layers import Share
from instep_kernels.handles import Act
from instep_kernels.mixer_ops import Mamba2, Routing
from instep_kernels.scan_layout import ScanShape
from instep_workers.checkpoint.gguf_names import (
    TensorNames,
    attention_names,
    depthwise,
    flat,
    log_of_negated,
    mlp_names,
)
from instep_workers.layers.decoder import (
    Decoder,
    ForwardContext,
    Layer,
    ModelConfig,
    split,
    standard_decoder,
)
from instep_workers.layers.experts import Experts
from instep_workers.layers.parallel_linear import GatheredLinear
from instep_workers.layers.recurrent import load_convolution, load_decay
from instep_workers.layers.transformer import Attention, Block, RmsNorm, activation_named
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.sharding.shard import moved, widened


class Mamba2Mixer:
    """A Mamba2 layer, sharded by groups of heads."""

    def __init__(self, config: ModelConfig, loader: WeightLoader) -> None:
        hidden, heads, groups = config.hidden_size, config.mamba_num_heads, config.n_groups
        inner, shared = heads * config.mamba_head_dim, groups * config.ssm_state_size
        channels = inner + 2 * shared
        if heads % groups:
            raise ValueError(f"{heads} Mamba2 heads do not make {groups} equal groups")
        # The norm spans a group, so ranks take whole ones.
        own = loader.shard.heads(groups, "groups of Mamba2 heads")
        own_heads = widened(own, heads // groups)
        own_inner = widened(own_heads, config.mamba_head_dim)
        own_shared = widened(own, config.ssm_state_size)
        own_channels = [own_inner, moved(own_shared, inner), moved(own_shared, inner + shared)]
        self._widths = len(own_inner), len(own_shared), len(own_heads)
        rows = [own_inner, *(moved(part, inner) for part in own_channels)]
        rows.append(moved(own_heads, inner + channels))
        self._input = loader.matrix("in_proj", inner + channels + heads, hidden, rows=rows)
        self._convolution = load_convolution(
            loader["conv1d"], channels, own_channels, config.conv_kernel, config.mamba_hidden_act
        )
        least, most = config.time_step_limit
        shape = ScanShape(
            heads=len(own_heads),
            size=config.mamba_head_dim,
            key_heads=len(own),
            depth=config.ssm_state_size,
        )
        self._recurrence = Mamba2(
            decay=load_decay(loader, heads, [own_heads]),
            step_limits=(least, most),
            skip=loader.vector("D", heads, [own_heads]),
            groups=len(own),
            state=loader.state_layer(
                shape.state_layer(Share(heads, [own_heads]), Share(groups, [own]))
            ),
        )
        self._norm = loader.vector("norm.weight", inner, [own_inner])
        self._epsilon = config.layer_norm_epsilon
        gather = loader.shard.gather(groups, inner // groups)
        self._output = GatheredLinear(loader, "out_proj", hidden, inner, gather)

    def __call__(self, ctx: ForwardContext, x: Act) -> Act:
        ops, (inner, shared, heads) = ctx.ops, self._widths
        gate, mixed, dt = split(ctx, ops.linear(x, self._input), inner, inner + 2 * shared, heads)
        x, b, c = split(ctx, ops.convolve(mixed, self._convolution), inner, shared, shared)
        gated = ops.gate(gate, ops.mamba2(x, b, c, dt, self._recurrence), "silu")
        normed = ops.rms_norm(gated, self._norm, self._epsilon, inner // self._recurrence.groups)
        return self._output(ops, normed)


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
    "linear_attention": Mamba2Mixer,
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
        "ssm_in": "mixer.in_proj",
        "ssm_conv1d.weight": ("mixer.conv1d.weight", depthwise),
        "ssm_conv1d.bias": "mixer.conv1d.bias",
        "ssm_dt.bias": "mixer.dt_bias",
        "ssm_a": ("mixer.A_log", log_of_negated),
        "ssm_d": ("mixer.D", flat),
        "ssm_norm": ("mixer.norm", flat),
        "ssm_out": "mixer.out_proj",
    },
)
