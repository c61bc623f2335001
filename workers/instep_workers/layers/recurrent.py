"""What recurrent layers have in common."""

from decimal import Decimal

import torch

from instep_core.errors import ConfigError
from instep_kernels.mixer_ops import Convolution, Decay
from instep_workers.layers.weight_loader import WeightLoader, cut_floats
from instep_workers.parallel.share import Cut


def load_convolution(
    parts: WeightLoader, channels: int, own: Cut, taps: int, activation: str | None = None
) -> Convolution:
    if activation not in (None, "silu", "swish"):
        raise ConfigError(
            f"The activation {activation!r} cannot follow a convolution; expected silu."
        )
    return Convolution(
        taps=parts.as_vector(cut_floats(parts.tensor("weight", channels, 1, taps)[:, 0].T, own)),
        bias=parts.vector("bias", channels, own) if "bias" in parts else None,
        silu=activation is not None,
        state=parts.state_layer((taps - 1) * sum(map(len, own))),
    )


def load_decay(parts: WeightLoader, heads: int, own: Cut) -> Decay:
    # Decimals, because a platform's `exp` may differ from another's in the last bit.
    logs = cut_floats(parts.tensor("A_log", heads), own)
    rates = [-float(Decimal(log).exp()) for log in logs.tolist()]
    return Decay(
        rates=parts.as_vector(torch.tensor(rates)), step_bias=parts.vector("dt_bias", heads, own)
    )
