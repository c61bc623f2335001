"""Sends a step's draws to the card, and reads its picks back in one copy."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from instep_kernels.batch import Ints
from instep_kernels.gpu import sampling_kernels
from instep_kernels.gpu.device import Array, Gpu
from instep_kernels.gpu.kernels.launch import launch
from instep_kernels.noise import position_salt
from instep_kernels.sampling import SampledToken, SampleRequest

_BLOCK = 2048
_WARPS = 16
_FLOAT32 = np.finfo(np.float32)
_SCALES = float(_FLOAT32.tiny), float(_FLOAT32.max)


def start_picks(
    card: Gpu, logits: Tensor, draws: Sequence[SampleRequest], last_picks: Tensor
) -> Tensor:
    """The picks, still on the card. `last_picks` are those of the step before."""
    rows, vocab = logits.shape
    if rows != len(draws) or not 0 < vocab < 2**sampling_kernels.ID_BITS - _BLOCK:
        raise ValueError(f"Cannot make {len(draws)} draws from {rows} rows of {vocab} logits.")
    logits = logits.to(card.device).contiguous()
    integers = np.array([_integers(draw, vocab) for draw in draws], np.int64)
    floats = np.array([_floats(draw) for draw in draws], np.float64)
    ranks = 1 + max(int(integers[:, 3].max()), 0)
    picks = torch.zeros(ranks, rows, 2, dtype=torch.int32, device=card.device)
    sent_integers, sent_floats = card.send([integers, floats])
    _extend_noise_keys(card, sent_integers, draws, last_picks)
    arguments = logits, _adjusted(card, logits, draws), sent_integers, sent_floats, picks
    launch(
        sampling_kernels.pick_tokens, (rows,), *arguments, vocab, rows, warps=_WARPS, BLOCK=_BLOCK
    )
    return picks


def fetch_picks(
    card: Gpu, picks: Tensor, draws: Sequence[SampleRequest], vocab: int
) -> Callable[[], list[SampledToken]]:
    fetched = card.fetch(picks)
    counts = [min(draw.alternatives or 0, vocab) for draw in draws]

    def wait() -> list[SampledToken]:
        with card.working():
            pairs = fetched()
        tokens, scores = pairs[..., 0].T.tolist(), pairs.view(np.float32)[..., 1].T.tolist()
        return [_pick(*row) for row in zip(tokens, scores, counts, strict=True)]

    return wait


def feed_picks(card: Gpu, picks: Tensor, tokens: Tensor, rows: Ints, draws: Ints) -> None:
    if draws.max() >= picks.shape[1]:
        raise ValueError(f"A step awaits draw {draws.max()} of {picks.shape[1]}.")
    arguments = tokens, picks, *card.send([rows, draws]), len(rows)
    launch(sampling_kernels.feed_tokens, (-(-len(rows) // 256),), *arguments, BLOCK=256)


def _extend_noise_keys(
    card: Gpu, integers: Tensor, draws: Sequence[SampleRequest], picks: Tensor
) -> None:
    pending = [
        (row, draw.pending[0], _signed(position_salt(draw.pending[1])))
        for row, draw in enumerate(draws)
        if draw.pending
    ]
    if not pending:
        return
    if (last := max(pick for _, pick, _ in pending)) >= picks.shape[1]:
        raise ValueError(f"A draw awaits draw {last} of {picks.shape[1]}.")
    arguments = integers, picks, *card.send([np.array(pending, np.int64)]), len(pending)
    launch(sampling_kernels.extend_noise_keys, (-(-len(pending) // 256),), *arguments, BLOCK=256)


def _signed(bits: int) -> int:
    return bits - (bits >> 63 << 64)


def _pick(tokens: list[int], scores: list[float], alternatives: int) -> SampledToken:
    listed = slice(1, 1 + alternatives if tokens[0] >= 0 else 1)
    return SampledToken(
        tokens[0], scores[0], list(zip(tokens[listed], scores[listed], strict=True))
    )


def _integers(draw: SampleRequest, vocab: int) -> tuple[int, ...]:
    if draw.given is not None:
        _check_tokens(np.array([draw.given]), vocab)
    return (
        _signed(draw.noise_key),
        draw.top_k if draw.top_k < vocab else 0,
        -1 if draw.given is None else draw.given,
        -1 if draw.alternatives is None else min(draw.alternatives, vocab),
    )


def _floats(draw: SampleRequest) -> tuple[float, ...]:
    scale = min(max(1 / draw.temperature, _SCALES[0]), _SCALES[1]) if draw.temperature else 0.0
    return scale, draw.top_p, draw.min_p


def _adjusted(card: Gpu, logits: Tensor, draws: Sequence[SampleRequest]) -> Tensor:
    vocab = logits.shape[1]
    edits = [
        _edits(draw, row, vocab)
        for row, draw in enumerate(draws)
        if len(draw.logit_bias) or len(draw.prompt) or len(draw.answer)
    ]
    masks = {row: draw.allowed for row, draw in enumerate(draws) if draw.allowed is not None}
    if not edits and not masks:
        return logits
    # Scores are of the logits as they came.
    adjusted = logits.clone()
    if edits:
        places, amounts = card.send([np.concatenate(part) for part in zip(*edits, strict=True)])
        grid = (-(-len(places) // 256),)
        launch(
            sampling_kernels.edit_logits, grid, adjusted, places, amounts, len(places), BLOCK=256
        )
    if masks:
        words = np.zeros((len(masks), -(-vocab // 32)), np.int32)
        for whole, given in zip(words, masks.values(), strict=True):
            whole[: len(given)] = given[: len(whole)]
        arguments = adjusted, *card.send([np.array(list(masks), np.int64), words]), vocab
        blocks = -(-vocab // _BLOCK)
        launch(sampling_kernels.forbid_tokens, (len(masks), blocks), *arguments, BLOCK=_BLOCK)
    return adjusted


def _edits(draw: SampleRequest, row: int, vocab: int) -> tuple[Array, Array]:
    """Each place once, with all that happens to it."""
    biased = [token for token, _ in draw.logit_bias]
    listed = np.array([*biased, *draw.prompt, *draw.answer], np.int64)
    _check_tokens(listed, vocab)
    tokens, which = np.unique(listed, return_inverse=True)
    counts = np.bincount(which[len(biased) + len(draw.prompt) :], minlength=len(tokens))
    amounts = np.zeros((len(tokens), 3))
    np.add.at(amounts[:, 0], which[: len(biased)], [bias for _, bias in draw.logit_bias])
    amounts[:, 1] = 1
    amounts[which[len(biased) :], 1] = draw.repetition_penalty
    amounts[:, 2] = counts * draw.frequency_penalty + (counts > 0) * draw.presence_penalty
    return row * vocab + tokens, amounts


def _check_tokens(tokens: Array, vocab: int) -> None:
    """A kernel would reach outside its memory, and that costs the whole worker."""
    if tokens.min() < 0 or tokens.max() >= vocab:
        raise ValueError(f"A draw names a token outside the vocabulary of {vocab}.")
