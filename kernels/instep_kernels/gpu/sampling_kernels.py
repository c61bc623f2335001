"""The kernels that adjust logits and sample from them.

One program serves a row. Its sums are of integers, so no order of adding can change them.
A token's rank is one integer that orders by logit, and then by lowest id.
"""

import triton
import triton.language as tl

from instep_kernels.gpu.kernels.launch import kernel

ID_BITS = 24
_ID_BITS = tl.constexpr(ID_BITS)
_LAST_ID = tl.constexpr(2**ID_BITS - 1)
_BEYOND = tl.constexpr(2**56)
"""Further from zero than any rank."""
_UNIT_MASS = tl.constexpr(2.0**40)
_LARGEST = tl.constexpr(3.4028234663852886e38)


@kernel
def edit_logits(logits, places, amounts, rows, BLOCK: tl.constexpr):
    """Each of `rows` edits has a place, and a bias, a repetition penalty and a deduction."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = at < rows
    place = logits + tl.load(places + at, real, 0)
    logit = tl.load(place, real, 0.0).to(tl.float64) + tl.load(amounts + 3 * at, real, 0.0)
    penalty = tl.load(amounts + 3 * at + 1, real, 1.0)
    logit = tl.where(logit > 0, logit / penalty, logit * penalty)
    logit -= tl.load(amounts + 3 * at + 2, real, 0.0)
    tl.store(place, tl.minimum(tl.maximum(logit.to(tl.float32), -1e30), 1e30), real)


@kernel
def forbid_tokens(logits, masked_rows, masks, vocab, BLOCK: tl.constexpr):
    mask = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(masks + mask * tl.cdiv(vocab, 32) + ids // 32, ids < vocab, -1)
    barred = ((words >> (ids % 32)) & 1) == 0
    row = logits + tl.load(masked_rows + mask) * vocab
    tl.store(row + ids, tl.full([BLOCK], float("-inf"), tl.float32), barred)


@triton.jit
def _ranked(row, start, vocab, BLOCK: tl.constexpr):
    """A block's ids, logits and ranks. Past the vocabulary, those are below all others."""
    ids = start + tl.arange(0, BLOCK)
    logits = tl.load(row + ids, ids < vocab, float("-inf"))
    bits = logits.to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64)
    return ids, logits, (ordered << _ID_BITS) + (ids ^ _LAST_ID)


@triton.jit
def _id_of(rank):
    return ((rank & _LAST_ID) ^ _LAST_ID).to(tl.int32)


@triton.jit
def _mass(logits, peak, scale):
    return (tl.exp((logits - peak) * scale) * _UNIT_MASS).to(tl.int64)


@triton.jit
def _best_below(row, vocab, limit, BLOCK: tl.constexpr):
    best = tl.full([BLOCK], -_BEYOND, tl.int64)
    for start in range(0, vocab, BLOCK):
        _, _, ranks = _ranked(row, start, vocab, BLOCK)
        best = tl.maximum(best, tl.where(ranks < limit, ranks, best))
    return tl.max(best)


@triton.jit
def _mass_from(row, vocab, floor, peak, scale, BLOCK: tl.constexpr):
    total = tl.zeros([BLOCK], tl.int64)
    for start in range(0, vocab, BLOCK):
        _, logits, ranks = _ranked(row, start, vocab, BLOCK)
        total += tl.where(ranks >= floor, _mass(logits, peak, scale), 0)
    return tl.sum(total)


@triton.jit
def _cutoff(row, vocab, low, high, needed, peak, scale, BY_MASS: tl.constexpr, BLOCK: tl.constexpr):
    """The highest rank from which on the tokens number, or weigh, at least `needed`.

    It bisects, and moves each new bound to the nearest rank that a token has.
    """
    while low < high:
        middle = high - ((high - low) >> 1)
        total = tl.zeros([BLOCK], tl.int64)
        above = tl.full([BLOCK], _BEYOND, tl.int64)
        below = tl.full([BLOCK], -_BEYOND, tl.int64)
        for start in range(0, vocab, BLOCK):
            _, logits, ranks = _ranked(row, start, vocab, BLOCK)
            kept = ranks >= middle
            if BY_MASS:
                total += tl.where(kept, _mass(logits, peak, scale), 0)
            else:
                total += kept.to(tl.int64)
            above = tl.minimum(above, tl.where(kept, ranks, above))
            below = tl.maximum(below, tl.where(kept, below, ranks))
        enough = tl.sum(total) >= needed
        low = tl.where(enough, tl.min(above), low)
        high = tl.where(enough, high, tl.max(below))
    return low


@triton.jit
def _mix(key, counters):
    """SplitMix64, as in `instep_kernels.noise`."""
    bits = key + (counters + 1).to(tl.uint64) * tl.full([], 0x9E3779B97F4A7C15, tl.uint64)
    bits = (bits ^ (bits >> 30)) * tl.full([], 0xBF58476D1CE4E5B9, tl.uint64)
    bits = (bits ^ (bits >> 27)) * tl.full([], 0x94D049BB133111EB, tl.uint64)
    return bits ^ (bits >> 31)


@triton.jit
def _exponential_noise(key, ids):
    """`-log(1 - u)` for `instep_kernels.noise.uniform_noise`."""
    whole = (_mix(key, ids) >> 12).to(tl.int64)
    u = (whole.to(tl.float32) + 0.5) * 2.0**-52
    rest = ((2**52 - 1 - whole).to(tl.float32) + 0.5) * 2.0**-52
    # The small numbers decide among rare tokens, and 1 - u would round them away.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))
    return tl.where(u < 1 / 16, series, -tl.log(rest))


@triton.jit
def _race(row, vocab, floor, key, peak, scale, min_p, BLOCK: tl.constexpr):
    """The largest weight over exponential noise is the largest logit plus Gumbel noise."""
    best = tl.full([BLOCK], -_BEYOND, tl.int64)
    for start in range(0, vocab, BLOCK):
        ids, logits, ranks = _ranked(row, start, vocab, BLOCK)
        weights = tl.exp((logits - peak) * scale)
        scores = (weights / _exponential_noise(key, ids)).to(tl.int32, bitcast=True).to(tl.int64)
        entered = (ranks >= floor) & (weights >= min_p)
        best = tl.maximum(best, tl.where(entered, (scores << _ID_BITS) + (ids ^ _LAST_ID), best))
    return _id_of(tl.max(best))


@triton.jit
def _choose(row, vocab, integers, floats, BLOCK: tl.constexpr):
    best = _best_below(row, vocab, _BEYOND, BLOCK)
    token = _id_of(best)
    peak = tl.load(row + token)
    scale = tl.load(floats).to(tl.float32)
    if peak == float("-inf"):
        token = tl.full([], -1, tl.int32)
    elif scale > 0:
        top_k, top_p = tl.load(integers + 1), tl.load(floats + 1)
        floor = tl.full([], -_BEYOND, tl.int64)
        if top_k > 0:
            floor = _cutoff(row, vocab, floor, best, top_k, peak, scale, False, BLOCK)
        if top_p < 1:
            total = _mass_from(row, vocab, floor, peak, scale, BLOCK)
            needed = (top_p * total.to(tl.float64)).to(tl.int64)
            floor = _cutoff(row, vocab, floor, best, needed, peak, scale, True, BLOCK)
        key, min_p = tl.load(integers).to(tl.uint64), tl.load(floats + 2).to(tl.float32)
        token = _race(row, vocab, floor, key, peak, scale, min_p, BLOCK)
    return token


@triton.jit
def _store_score(result, row, token, log_total):
    tl.store(result, token)
    logprob = (tl.load(row + token).to(tl.float64) - log_total).to(tl.float32)
    tl.store(result + 1, logprob.to(tl.int32, bitcast=True))


@kernel
def sample_tokens(logits, adjusted, integers, floats, sampled, vocab, rows, BLOCK: tl.constexpr):
    """A request's `integers` are its noise key, top-k, given token and number of alternatives; its
    `floats` one over the temperature, top-p and min-p. `sampled` is [rank, request, token and
    logprob], with `rows` requests, and starts as zeros."""
    request = tl.program_id(0).to(tl.int64)
    row, result = logits + request * vocab, sampled + 2 * request
    integers += 4 * request
    damaged = tl.zeros([BLOCK], tl.int32)
    for start in range(0, vocab, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        damaged |= tl.where(tl.abs(tl.load(row + ids, ids < vocab, 0.0)) <= _LARGEST, 0, 1)
    token = tl.load(integers + 2).to(tl.int32)
    if tl.max(damaged) > 0:
        token = tl.full([], -1, tl.int32)
    elif token < 0:
        token = _choose(adjusted + request * vocab, vocab, integers, floats + 3 * request, BLOCK)

    alternatives = tl.load(integers + 3).to(tl.int32)
    if (alternatives >= 0) & (token >= 0):
        rank = _best_below(row, vocab, _BEYOND, BLOCK)
        peak = tl.load(row + _id_of(rank))
        total = _mass_from(row, vocab, -_BEYOND, peak, 1.0, BLOCK)
        log_total = peak.to(tl.float64) + tl.log(total.to(tl.float64) / _UNIT_MASS)
        _store_score(result, row, token, log_total)
        for index in range(alternatives):
            if index > 0:
                rank = _best_below(row, vocab, rank, BLOCK)
            _store_score(result + 2 * rows * (index + 1), row, _id_of(rank), log_total)
    else:
        tl.store(result, token)


@kernel
def feed_tokens(tokens, sampled, fed_rows, fed_samples, rows, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = at < rows
    token = tl.load(sampled + 2 * tl.load(fed_samples + at, real, 0), real, 0)
    tl.store(tokens + tl.load(fed_rows + at, real, 0), tl.maximum(token, 0), real)
