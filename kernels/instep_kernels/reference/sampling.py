"""Sampling by sorting, in float64."""

from collections import Counter

import numpy as np
import torch

from instep_kernels.noise import uniform_noise
from instep_kernels.sampling import SampledToken, SampleRequest


def adjusted_logits(logits: torch.Tensor, draw: SampleRequest) -> torch.Tensor:
    adjusted = logits.double().clone()
    for token, bias in draw.logit_bias:
        adjusted[token] += bias
    for token in {*draw.prompt, *draw.answer}:
        penalty = draw.repetition_penalty
        adjusted[token] *= 1 / penalty if adjusted[token] > 0 else penalty
    for token, count in Counter(draw.answer).items():
        adjusted[token] -= count * draw.frequency_penalty + draw.presence_penalty
    if draw.allowed is not None:
        bits = np.unpackbits(draw.allowed.view(np.uint8), count=len(logits), bitorder="little")
        adjusted[torch.from_numpy(bits == 0)] = -torch.inf
    return adjusted


def filtered_logits(logits: torch.Tensor, draw: SampleRequest) -> torch.Tensor:
    """Over the temperature, with minus infinity for each token that a filter drops."""
    ranked, order = (logits / draw.temperature).sort(descending=True, stable=True)
    if draw.top_k:
        ranked[draw.top_k :] = -torch.inf
    shares = ranked.softmax(0)
    dropped = shares < draw.min_p * shares[0]
    if draw.top_p < 1:
        dropped[1:] |= shares.cumsum(0)[:-1] >= draw.top_p
    return torch.empty_like(ranked).scatter(0, order, ranked.masked_fill(dropped, -torch.inf))


def _choose(logits: torch.Tensor, draw: SampleRequest) -> int:
    scores = adjusted_logits(logits, draw)
    if scores.max() == -torch.inf:
        return -1
    if draw.temperature > 0:
        uniform = torch.from_numpy(uniform_noise(draw.noise_key, len(logits)))
        scores = filtered_logits(scores, draw) - (-(-uniform).log1p()).log()
    return int(scores.argmax())


def pick(logits: torch.Tensor, draw: SampleRequest) -> SampledToken:
    if not logits.isfinite().all():
        return SampledToken(-1, 0.0, [])
    token = _choose(logits, draw) if draw.given is None else draw.given
    if draw.alternatives is None or token < 0:
        return SampledToken(token, 0.0, [])
    logprobs = logits.double().log_softmax(0).float()
    best = logits.argsort(descending=True, stable=True)[: draw.alternatives].tolist()
    return SampledToken(
        token, float(logprobs[token]), [(other, float(logprobs[other])) for other in best]
    )
