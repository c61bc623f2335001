"""Loads the convolution and decay that recurrent layers share."""

from decimal import Decimal

import torch

from instep_core.errors import ConfigError
from instep_kernels.cache_layers import CacheArray, Share, StateLayer
from instep_kernels.mixer_ops import Convolution, Decay
from instep_workers.layers.weight_loader import WeightLoader, cut_floats
from instep_workers.sharding.shard import Ranges


def load_convolution(
    loader: WeightLoader, channels: int, own: Ranges, taps: int, activation: str | None = None
) -> Convolution:
    if activation not in (None, "silu", "swish"):
        raise ConfigError(
            f"The activation {activation!r} cannot follow a convolution; expected silu."
        )
    share = Share(channels, own)
    state = StateLayer((taps - 1) * share.held, arrays=[CacheArray(0, taps - 1, 4, share)])
    return Convolution(
        taps=loader.as_vector(cut_floats(loader.tensor("weight", channels, 1, taps)[:, 0].T, own)),
        bias=loader.vector("bias", channels, own) if "bias" in loader else None,
        silu=activation is not None,
        state=loader.state_layer(state),
    )


def load_decay(loader: WeightLoader, heads: int, own: Ranges) -> Decay:
    # Decimals, because a platform's `exp` may differ from another's in the last bit.
    logs = cut_floats(loader.tensor("A_log", heads), own)
    rates = [-float(Decimal(log).exp()) for log in logs.tolist()]
    return Decay(
        rates=loader.as_vector(torch.tensor(rates)), step_bias=loader.vector("dt_bias", heads, own)
    )
