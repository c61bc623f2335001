"""Sampling by sorting, in float64."""

from collections import Counter

import numpy as np
import torch

from instep_kernels.noise import uniform_noise
from instep_kernels.sampling import SampledToken, SampleRequest


def adjusted_logits(logits: torch.Tensor, request: SampleRequest) -> torch.Tensor:
    adjusted = logits.double().clone()
    for token, bias in request.logit_bias:
        adjusted[token] += bias
    for token in {*request.prompt, *request.answer}:
        penalty = request.repetition_penalty
        adjusted[token] *= 1 / penalty if adjusted[token] > 0 else penalty
    for token, count in Counter(request.answer).items():
        adjusted[token] -= count * request.frequency_penalty + request.presence_penalty
    if request.allowed is not None:
        bits = np.unpackbits(request.allowed.view(np.uint8), count=len(logits), bitorder="little")
        adjusted[torch.from_numpy(bits == 0)] = -torch.inf
    return adjusted


def filtered_logits(logits: torch.Tensor, request: SampleRequest) -> torch.Tensor:
    """Over the temperature, with minus infinity for each token that a filter drops."""
    ranked, order = (logits / request.temperature).sort(descending=True, stable=True)
    if request.top_k:
        ranked[request.top_k :] = -torch.inf
    shares = ranked.softmax(0)
    dropped = shares < request.min_p * shares[0]
    if request.top_p < 1:
        dropped[1:] |= shares.cumsum(0)[:-1] >= request.top_p
    return torch.empty_like(ranked).scatter(0, order, ranked.masked_fill(dropped, -torch.inf))


def _choose(logits: torch.Tensor, request: SampleRequest) -> int:
    scores = adjusted_logits(logits, request)
    if scores.max() == -torch.inf:
        return -1
    if request.temperature > 0:
        uniform = torch.from_numpy(uniform_noise(request.noise_key, len(logits)))
        scores = filtered_logits(scores, request) - (-(-uniform).log1p()).log()
    return int(scores.argmax())


def sample_row(logits: torch.Tensor, request: SampleRequest) -> SampledToken:
    if not logits.isfinite().all():
        return SampledToken(-1, 0.0, [])
    token = _choose(logits, request) if request.given is None else request.given
    if request.alternatives is None or token < 0:
        return SampledToken(token, 0.0, [])
    logprobs = logits.double().log_softmax(0).float()
    best = logits.argsort(descending=True, stable=True)[: request.alternatives].tolist()
    return SampledToken(
        token, float(logprobs[token]), [(other, float(logprobs[other])) for other in best]
    )
