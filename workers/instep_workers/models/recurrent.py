"""What recurrent layers have in common."""

from decimal import Decimal
from itertools import accumulate

import torch

from instep_core.errors import ConfigError
from instep_kernels.handles import Act
from instep_kernels.mixer_ops import Convolution, Decay
from instep_workers.loading.parts import Parts
from instep_workers.models.decoder import Pass


def split(run: Pass, x: Act, *widths: int) -> list[Act]:
    """Views of consecutive columns."""
    ends = zip(accumulate(widths), widths, strict=True)
    return [run.ops.columns(x, end - width, width) for end, width in ends]


def load_convolution(
    parts: Parts, channels: int, taps: int, activation: str | None = None
) -> Convolution:
    if activation not in (None, "silu", "swish"):
        raise ConfigError(
            f"The activation {activation!r} cannot follow a convolution; expected silu."
        )
    return Convolution(
        taps=parts.as_vector(parts.tensor("weight", channels, 1, taps)[:, 0].T),
        bias=parts.vector("bias", channels) if "bias" in parts else None,
        silu=activation is not None,
        state=parts.state_layer((taps - 1) * channels),
    )


def load_decay(parts: Parts, heads: int) -> Decay:
    # Decimals, because a platform's `exp` may differ from another's in the last bit.
    rates = [-float(Decimal(log).exp()) for log in parts.tensor("A_log", heads).tolist()]
    return Decay(
        rates=parts.as_vector(torch.tensor(rates)), step_bias=parts.vector("dt_bias", heads)
    )
