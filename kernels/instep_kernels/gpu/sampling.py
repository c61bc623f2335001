"""Sends a step's sample requests to the GPU, and reads its sampled tokens back in one copy."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from instep_kernels.batch import Ints
from instep_kernels.gpu import sampling_kernels
from instep_kernels.gpu.device import Array, Gpu
from instep_kernels.gpu.kernels.launch import launch, tiles
from instep_kernels.sampling import SampledToken, SampleRequest

_BLOCK = sampling_kernels.BLOCK_TOKENS
_FLOAT32 = np.finfo(np.float32)
_SCALES = float(_FLOAT32.tiny), float(_FLOAT32.max)


def start_sampling(gpu: Gpu, logits: Tensor, requests: Sequence[SampleRequest]) -> Tensor:
    """The sampled tokens, still on the GPU."""
    rows, vocab = logits.shape
    if rows != len(requests) or not 0 < vocab < 2**sampling_kernels.ID_BITS - _BLOCK:
        raise ValueError(
            f"Cannot sample {len(requests)} tokens from {rows} rows of {vocab} logits."
        )
    logits = logits.to(gpu.device).contiguous()
    integers = np.array([_integers(request, vocab) for request in requests], np.int64)
    floats = np.array([_floats(request) for request in requests], np.float64)
    ranks = 1 + max(int(integers[:, 3].max()), 0)
    sampled = torch.zeros(ranks, rows, 2, dtype=torch.int32, device=gpu.device)
    groups = tiles(vocab, sampling_kernels.GROUP_TOKENS)
    maxima = torch.empty(rows, 2, groups, dtype=torch.int64, device=gpu.device)
    shortlist = torch.empty(rows, groups, dtype=torch.int32, device=gpu.device)
    zeros = np.zeros((rows, sampling_kernels.TALLIES), np.int64)
    sent_integers, sent_floats, tallies = gpu.send([integers, floats, zeros])
    inputs, grid = (logits, _adjusted(gpu, logits, requests)), (rows, tiles(vocab, _BLOCK))
    launch(sampling_kernels.survey_logits, grid, *inputs, sent_integers, tallies, maxima, vocab)
    arguments = *inputs, sent_integers, sent_floats, tallies, maxima
    for turn in range(_turns(integers, floats)):
        launch(sampling_kernels.race_tokens, grid, *arguments, vocab, turn, warps=8)
    launch(
        sampling_kernels.pick_tokens, (rows,), *arguments, shortlist, sampled, vocab, rows, warps=8
    )
    return sampled


def _turns(integers: Array, floats: Array) -> int:
    """How many launches of `race_tokens` the requests need."""
    (_, top_k, given, alternatives), (scale, top_p, _) = integers.T, floats.T
    races = (scale > 0) & (top_k <= 0) & (given < 0)
    if (races & (top_p < 1)).any():
        return sampling_kernels.TURNS
    return int((races | (alternatives >= 0)).any())


def fetch_sampled(
    gpu: Gpu, sampled: Tensor, requests: Sequence[SampleRequest], vocab: int
) -> Callable[[], list[SampledToken]]:
    fetched = gpu.fetch(sampled)
    counts = [min(request.alternatives or 0, vocab) for request in requests]

    def wait() -> list[SampledToken]:
        with gpu.working():
            pairs = fetched()
        tokens, scores = pairs[..., 0].T.tolist(), pairs.view(np.float32)[..., 1].T.tolist()
        return [_sampled_token(*row) for row in zip(tokens, scores, counts, strict=True)]

    return wait


def feed_sampled(gpu: Gpu, sampled: Tensor, tokens: Tensor, rows: Ints, samples: Ints) -> None:
    if samples.max() >= sampled.shape[1]:
        raise ValueError(f"A step awaits sample {samples.max()} of {sampled.shape[1]}.")
    arguments = tokens, sampled, *gpu.send([rows, samples]), len(rows)
    launch(sampling_kernels.feed_tokens, (-(-len(rows) // 256),), *arguments, BLOCK=256)


def _signed(bits: int) -> int:
    return bits - (bits >> 63 << 64)


def _sampled_token(tokens: list[int], scores: list[float], alternatives: int) -> SampledToken:
    listed = slice(1, 1 + alternatives if tokens[0] >= 0 else 1)
    return SampledToken(
        tokens[0], scores[0], list(zip(tokens[listed], scores[listed], strict=True))
    )


def _integers(request: SampleRequest, vocab: int) -> tuple[int, ...]:
    if request.given is not None:
        _check_tokens(np.array([request.given]), vocab)
    return (
        _signed(request.noise_key),
        request.top_k if request.top_k < vocab else 0,
        -1 if request.given is None else request.given,
        -1 if request.alternatives is None else min(request.alternatives, vocab),
    )


def _floats(request: SampleRequest) -> tuple[float, ...]:
    scale = (
        min(max(1 / request.temperature, _SCALES[0]), _SCALES[1]) if request.temperature else 0.0
    )
    return scale, request.top_p, request.min_p


def _adjusted(gpu: Gpu, logits: Tensor, requests: Sequence[SampleRequest]) -> Tensor:
    vocab = logits.shape[1]
    edits = [
        _edits(request, row, vocab)
        for row, request in enumerate(requests)
        if len(request.logit_bias) or len(request.prompt) or len(request.answer)
    ]
    masks = {
        row: request.allowed for row, request in enumerate(requests) if request.allowed is not None
    }
    if not edits and not masks:
        return logits
    # Logprobs are of the unadjusted logits.
    adjusted = logits.clone()
    if edits:
        places, amounts = gpu.send([np.concatenate(part) for part in zip(*edits, strict=True)])
        grid = (-(-len(places) // 256),)
        launch(
            sampling_kernels.edit_logits, grid, adjusted, places, amounts, len(places), BLOCK=256
        )
    if masks:
        words = np.zeros((len(masks), -(-vocab // 32)), np.int32)
        for whole, given in zip(words, masks.values(), strict=True):
            whole[: len(given)] = given[: len(whole)]
        arguments = adjusted, *gpu.send([np.array(list(masks), np.int64), words]), vocab
        blocks = -(-vocab // _BLOCK)
        launch(sampling_kernels.forbid_tokens, (len(masks), blocks), *arguments, BLOCK=_BLOCK)
    return adjusted


def _edits(request: SampleRequest, row: int, vocab: int) -> tuple[Array, Array]:
    """Each place once, with all that happens to it."""
    biased = [token for token, _ in request.logit_bias]
    listed = np.array([*biased, *request.prompt, *request.answer], np.int64)
    _check_tokens(listed, vocab)
    tokens, which = np.unique(listed, return_inverse=True)
    counts = np.bincount(which[len(biased) + len(request.prompt) :], minlength=len(tokens))
    amounts = np.zeros((len(tokens), 3))
    np.add.at(amounts[:, 0], which[: len(biased)], [bias for _, bias in request.logit_bias])
    amounts[:, 1] = 1
    amounts[which[len(biased) :], 1] = request.repetition_penalty
    amounts[:, 2] = counts * request.frequency_penalty + (counts > 0) * request.presence_penalty
    return row * vocab + tokens, amounts


def _check_tokens(tokens: Array, vocab: int) -> None:
    """A kernel would reach outside its memory, and that costs the whole worker."""
    if tokens.min() < 0 or tokens.max() >= vocab:
        raise ValueError(f"A sample request names a token outside the vocabulary of {vocab}.")
