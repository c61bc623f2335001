"""The kernels that adjust logits and sample from them.

`survey_logits` and `race_tokens` have a program for each block of a row, and meet in its tallies.
Sums are of integers, so no order of adding can change them. `pick_tokens` has a program for each
row, and reads only the groups of tokens whose best one is good enough to matter.

A token's rank is one integer that orders by logit, and then by lowest id. Top-p needs no cutoff:
a race's winner stands if the tokens above it weigh too little, and otherwise those race again.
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

GROUP_TOKENS = 64
BLOCK_TOKENS = 2048
TURNS = 3
"""Races over whole rows. At a top-p of 0.9, one row in 200 needs more, which `pick_tokens` runs."""
TALLIES = 4 + 2 * TURNS
"""A row's int64 counters, which start as zeros. So its best ranks are kept plus `_BEYOND`."""
_GROUP, _BLOCK, _TURNS, _TALLIES = map(tl.constexpr, (GROUP_TOKENS, BLOCK_TOKENS, TURNS, TALLIES))
_GROUPS = tl.constexpr(BLOCK_TOKENS // GROUP_TOKENS)
_DAMAGED, _BEST, _RAW_BEST, _RAW_MASS, _MASSES, _WINNERS = map(tl.constexpr, (*range(5), 4 + TURNS))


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
def _rank_of(logits, ids):
    bits = logits.to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64)
    return (ordered << _ID_BITS) + (ids ^ _LAST_ID)


@triton.jit
def _id_of(rank):
    return ((rank & _LAST_ID) ^ _LAST_ID).to(tl.int32)


@triton.jit
def _ranked(row, vocab, groups):
    """[group, token] of ids, logits and ranks. Past the vocabulary, those are below all others."""
    ids = groups[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    logits = tl.load(row + ids, ids < vocab, float("-inf"))
    return ids, logits, _rank_of(logits, ids)


@triton.jit
def _mass(logits, peak, scale):
    return (tl.exp((logits - peak) * scale) * _UNIT_MASS).to(tl.int64)


@triton.jit
def _needed_mass(top_p, total):
    """Top-p keeps a token if the better ones weigh less than this."""
    return tl.maximum((top_p * total.to(tl.float64)).to(tl.int64), 1)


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
def _race(ids, logits, kept, key, peak, scale, min_p):
    """The best score, with its token in the low bits.

    The largest weight over exponential noise is the largest logit plus Gumbel noise.
    """
    weights = tl.exp((logits - peak) * scale)
    scores = (weights / _exponential_noise(key, ids)).to(tl.int32, bitcast=True).to(tl.int64)
    return tl.max(tl.where(kept & (weights >= min_p), (scores << _ID_BITS) + (ids ^ _LAST_ID), 0))


@kernel
def survey_logits(logits, adjusted, integers, tallies, maxima, vocab):
    """Finds damage, and the best rank of each group and row. `maxima` is [request, adjusted or
    not, group]. A request's `integers` are its noise key, top-k, given token and number of
    alternatives; its `floats`, below, one over the temperature, top-p and min-p."""
    request, count = tl.program_id(0).to(tl.int64), tl.cdiv(vocab, _GROUP)
    groups = tl.program_id(1) * _GROUPS + tl.arange(0, _GROUPS)
    tallies += _TALLIES * request
    maxima += 2 * count * request + groups
    _, _, ranks = _ranked(adjusted + request * vocab, vocab, groups)
    best = tl.max(ranks, 1)
    tl.store(maxima, best, groups < count)
    tl.atomic_max(tallies + _BEST, tl.max(best) + _BEYOND, sem="relaxed")
    ids, values, ranks = _ranked(logits + request * vocab, vocab, groups)
    if tl.max(tl.where((tl.abs(values) <= _LARGEST) | (ids >= vocab), 0, 1)) > 0:
        tl.store(tallies + _DAMAGED, 1)
    if tl.load(integers + 4 * request + 3) >= 0:
        best = tl.max(ranks, 1)
        tl.store(maxima + count, best, groups < count)
        tl.atomic_max(tallies + _RAW_BEST, tl.max(best) + _BEYOND, sem="relaxed")


@kernel
def race_tokens(logits, adjusted, integers, floats, tallies, maxima, vocab, turn):
    """Weighs and races the tokens above the last turn's winner, for requests without top-k.

    The first turn takes all tokens, and also weighs the unadjusted ones for logprobs.
    """
    request, count = tl.program_id(0).to(tl.int64), tl.cdiv(vocab, _GROUP)
    groups = tl.program_id(1) * _GROUPS + tl.arange(0, _GROUPS)
    tallies += _TALLIES * request
    integers += 4 * request
    floats += 3 * request
    if tl.load(tallies + _DAMAGED) > 0:
        return
    if (turn == 0) & (tl.load(integers + 3) >= 0):
        raw = logits + request * vocab
        _, values, _ = _ranked(raw, vocab, groups)
        masses = _mass(values, tl.load(raw + _id_of(tl.load(tallies + _RAW_BEST))), 1.0)
        tl.atomic_add(tallies + _RAW_MASS, tl.sum(masses), sem="relaxed")

    row, scale, top_p = (
        adjusted + request * vocab,
        tl.load(floats).to(tl.float32),
        tl.load(floats + 1),
    )
    peak = tl.load(row + _id_of(tl.load(tallies + _BEST)))
    picks = (tl.load(integers + 1) <= 0) & (tl.load(integers + 2) < 0)
    runs = picks & (scale > 0) & (peak > float("-inf")) & ((turn == 0) | (top_p < 1))
    floor = tl.full([], -_BEYOND, tl.int64)
    if runs & (turn > 0):
        # Nothing is left to do once an earlier winner has passed.
        runs = (turn == 1) | (
            tl.load(tallies + _MASSES + turn - 1) >= _needed_mass(top_p, tl.load(tallies + _MASSES))
        )
        if runs:
            winner = _id_of(tl.load(tallies + _WINNERS + turn - 1))
            floor = _rank_of(tl.load(row + winner), winner) + 1
            bests = tl.load(maxima + 2 * count * request + groups, groups < count, -_BEYOND)
            runs = tl.max(bests) >= floor
    if runs:
        ids, own, ranks = _ranked(row, vocab, groups)
        mass = tl.sum(tl.where(ranks >= floor, _mass(own, peak, scale), 0))
        tl.atomic_add(tallies + _MASSES + turn, mass, sem="relaxed")
        key, min_p = tl.load(integers).to(tl.uint64), tl.load(floats + 2).to(tl.float32)
        score = _race(ids, own, ranks >= floor, key, peak, scale, min_p)
        tl.atomic_max(tallies + _WINNERS + turn, score, sem="relaxed")


@triton.jit
def _shortlist(shortlist, maxima, vocab, floor):
    """Lists the groups that have a token from `floor` on, and counts them."""
    tl.debug_barrier()
    count, listed = tl.cdiv(vocab, _GROUP), tl.zeros([], tl.int32)
    for start in range(0, count, _BLOCK):
        groups = start + tl.arange(0, _BLOCK)
        wanted = (tl.load(maxima + groups, groups < count, 0) >= floor) & (groups < count)
        tl.store(shortlist + listed + tl.cumsum(wanted.to(tl.int32), 0) - 1, groups, wanted)
        listed += tl.sum(wanted.to(tl.int32))
    tl.debug_barrier()
    return listed


@triton.jit
def _listed(row, vocab, shortlist, count, start):
    at = start + tl.arange(0, _GROUPS)
    return _ranked(row, vocab, tl.load(shortlist + at, at < count, _LAST_ID // _GROUP))


@triton.jit
def _cutoff(source, vocab, shortlist, count, low, high, needed):
    """The rank in place `needed`, between `low` and `high`, or `low` if there are too few.

    It is among `count` groups: their tokens, or without a shortlist their maxima. It bisects, and
    moves each new bound to the nearest rank that a token has.
    """
    STEP: tl.constexpr = _BLOCK if shortlist is None else _GROUPS
    while low < high:
        middle = high - ((high - low) >> 1)
        total, above, below = tl.zeros([], tl.int32), high, low
        for start in range(0, count, STEP):
            if shortlist is None:
                groups = start + tl.arange(0, _BLOCK)
                ranks = tl.load(source + groups, groups < count, -_BEYOND)
            else:
                _, _, ranks = _listed(source, vocab, shortlist, count, start)
            kept = ranks >= middle
            total += tl.sum(kept.to(tl.int32))
            above = tl.minimum(above, tl.min(tl.where(kept, ranks, _BEYOND)))
            below = tl.maximum(below, tl.max(tl.where(kept, -_BEYOND, ranks)))
        low = tl.where(total >= needed, above, low)
        high = tl.where(total > needed, high, tl.where(total == needed, above, below))
    return low


@triton.jit
def _shortlist_best(shortlist, maxima, vocab, best, needed):
    """The best `needed` tokens lie in as many groups. Gives their count, and a bound on ranks."""
    floor = tl.full([], -_BEYOND, tl.int64)
    if needed < tl.cdiv(vocab, _GROUP):
        floor = _cutoff(maxima, vocab, None, tl.cdiv(vocab, _GROUP), floor, best, needed)
    return _shortlist(shortlist, maxima, vocab, floor), floor


@triton.jit
def _listed_turn(row, vocab, shortlist, count, floor, key, peak, scale, min_p):
    """The mass of the listed tokens from `floor` on, and the winner among them."""
    mass, score = tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    for start in range(0, count, _GROUPS):
        ids, logits, ranks = _listed(row, vocab, shortlist, count, start)
        mass += tl.sum(tl.where(ranks >= floor, _mass(logits, peak, scale), 0))
        score = tl.maximum(score, _race(ids, logits, ranks >= floor, key, peak, scale, min_p))
    return mass, _id_of(score)


@triton.jit
def _choose(row, vocab, integers, floats, tallies, maxima, shortlist):
    best = tl.load(tallies + _BEST) - _BEYOND
    token = _id_of(best)
    peak, scale = tl.load(row + token), tl.load(floats).to(tl.float32)
    if peak == float("-inf"):
        token = tl.full([], -1, tl.int32)
    elif scale > 0:
        top_k, top_p = tl.load(integers + 1), tl.load(floats + 1)
        key, min_p = tl.load(integers).to(tl.uint64), tl.load(floats + 2).to(tl.float32)
        total, token = tl.load(tallies + _MASSES), _id_of(tl.load(tallies + _WINNERS))
        count, doubtful = tl.zeros([], tl.int32), top_p < 1
        if top_k > 0:
            count, bound = _shortlist_best(shortlist, maxima, vocab, best, top_k)
            bound = _cutoff(row, vocab, shortlist, count, bound, best, top_k)
            total, token = _listed_turn(
                row, vocab, shortlist, count, bound, key, peak, scale, min_p
            )
        needed = _needed_mass(top_p, total)
        if top_k <= 0:
            for turn in tl.static_range(1, _TURNS):
                doubtful &= tl.load(tallies + _MASSES + turn) >= needed
                token = tl.where(doubtful, _id_of(tl.load(tallies + _WINNERS + turn)), token)
        while doubtful:
            floor = _rank_of(tl.load(row + token), token) + 1
            count = _shortlist(shortlist, maxima, vocab, floor)
            above, rival = _listed_turn(
                row, vocab, shortlist, count, floor, key, peak, scale, min_p
            )
            doubtful = above >= needed
            token = tl.where(doubtful, rival, token)
    return token


@triton.jit
def _store_score(result, row, token, log_total):
    tl.store(result, token)
    logprob = (tl.load(row + token).to(tl.float64) - log_total).to(tl.float32)
    tl.store(result + 1, logprob.to(tl.int32, bitcast=True))


@kernel
def pick_tokens(
    logits, adjusted, integers, floats, tallies, maxima, shortlist, sampled, vocab, rows
):
    """`sampled` is [rank, request, token and logprob] for `rows` requests, and starts as zeros."""
    request, groups = tl.program_id(0).to(tl.int64), tl.cdiv(vocab, _GROUP)
    row, result = logits + request * vocab, sampled + 2 * request
    integers += 4 * request
    tallies += _TALLIES * request
    maxima += 2 * groups * request
    shortlist += groups * request
    token = tl.load(integers + 2).to(tl.int32)
    if tl.load(tallies + _DAMAGED) > 0:
        token = tl.full([], -1, tl.int32)
    elif token < 0:
        own = adjusted + request * vocab
        token = _choose(own, vocab, integers, floats + 3 * request, tallies, maxima, shortlist)

    alternatives = tl.load(integers + 3).to(tl.int32)
    if (alternatives >= 0) & (token >= 0):
        best = tl.load(tallies + _RAW_BEST) - _BEYOND
        total = tl.load(tallies + _RAW_MASS).to(tl.float64)
        log_total = tl.load(row + _id_of(best)).to(tl.float64) + tl.log(total / _UNIT_MASS)
        _store_score(result, row, token, log_total)
        count = tl.zeros([], tl.int32)
        if alternatives > 1:
            count = _shortlist_best(shortlist, maxima + groups, vocab, best, alternatives)[0]
        for index in range(alternatives):
            _store_score(result + 2 * rows * (index + 1), row, _id_of(best), log_total)
            limit, best = best, tl.full([], -_BEYOND, tl.int64)
            for start in range(0, count, _GROUPS):
                _, _, ranks = _listed(row, vocab, shortlist, count, start)
                best = tl.maximum(best, tl.max(tl.where(ranks < limit, ranks, -_BEYOND)))
    else:
        tl.store(result, token)


@kernel
def feed_tokens(tokens, sampled, fed_rows, fed_samples, rows, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = at < rows
    token = tl.load(sampled + 2 * tl.load(fed_samples + at, real, 0), real, 0)
    tl.store(tokens + tl.load(fed_rows + at, real, 0), tl.maximum(token, 0), real)
