"""Loads a layer's experts, however the checkpoint stores them."""

from instep_kernels.handles import Activation, Matrix
from instep_kernels.mixer_ops import ExpertWeights
from instep_workers.loading.parts import Parts


def load_experts(
    parts: Parts, count: int, hidden: int, inner: int, activation: Activation, gated: bool = True
) -> ExpertWeights:
    def matrices(name: str, outputs: int, inputs: int) -> list[Matrix]:
        if name in parts:
            return parts.stacked(name, count, outputs, inputs)
        return [parts.matrix(f"{expert}.{name}", outputs, inputs) for expert in range(count)]

    fused = gated and "gate_up_proj" in parts
    return ExpertWeights(
        activation=activation,
        gate=matrices("gate_proj", inner, hidden) if gated and not fused else (),
        up=(
            matrices("gate_up_proj", 2 * inner, hidden)
            if fused
            else matrices("up_proj", inner, hidden)
        ),
        down=matrices("down_proj", hidden, inner),
    )
