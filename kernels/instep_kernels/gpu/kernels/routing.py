"""Selects each row's experts."""

import triton
import triton.language as tl
from torch import Tensor

from instep_kernels.gpu.kernels.arithmetic import sigmoid, unordered_sum
from instep_kernels.gpu.kernels.launch import kernel, launch, power_of_two
from instep_kernels.mixer_ops import Routing


@triton.jit
def _best(merits, candidates, ids):
    """Along the last axis, the highest merit of a candidate, and the lowest id that has it."""
    top = tl.max(tl.where(candidates, merits, float("-inf")), -1, keep_dims=True)
    return top, tl.min(tl.where(candidates & (merits == top), ids, 2**30), -1, keep_dims=True)


@triton.jit
def _in_best_groups(merits, ids, SIZE: tl.constexpr, CHOSEN: tl.constexpr, GROUPS: tl.constexpr):
    own = ids // SIZE
    sums = merits
    for group in range(GROUPS):
        top, leader = _best(merits, own == group, ids)
        second, _ = _best(merits, (own == group) & (ids != leader), ids)
        sums = tl.where(own == group, top + second, sums)
    ahead = ids * 0
    for group in range(GROUPS):
        other = tl.max(tl.where(own == group, sums, float("-inf")), -1, keep_dims=True)
        ahead += ((other > sums) | ((other == sums) & (own > group))).to(tl.int32)
    return ahead < CHOSEN


@kernel
def select_experts(
    out, logits, logit_stride, selection_bias, expert_scales, scale,
    EXPERTS: tl.constexpr, CHOSEN: tl.constexpr, SOFTMAX: tl.constexpr, RENORMALIZE: tl.constexpr,
    GROUP_SIZE: tl.constexpr, CHOSEN_GROUPS: tl.constexpr, GROUPS: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """The ids are distinct and valid even for a row of NaN."""
    row, ids = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    real = ids < EXPERTS
    scores = tl.load(logits + row * logit_stride + ids, real, float("-inf"))
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores))
        scores /= unordered_sum(scores)
    else:
        scores = sigmoid(scores)
    merits = scores
    if selection_bias is not None:
        merits += tl.load(selection_bias + ids, real, 0.0)
    merits = tl.where(real, tl.where(merits == merits, merits, float("inf")), float("-inf"))
    if CHOSEN_GROUPS * GROUP_SIZE < EXPERTS:
        allowed = _in_best_groups(merits, ids, GROUP_SIZE, CHOSEN_GROUPS, GROUPS)
        merits = tl.where(allowed, merits, float("-inf"))
    ranks = tl.full([COLUMNS], CHOSEN, tl.int32)
    for rank in range(CHOSEN):
        _, best = _best(merits, real & (ranks == CHOSEN), ids)
        ranks = tl.where(ids == best, rank, ranks)
    selected = ranks < CHOSEN
    if RENORMALIZE:
        scores /= unordered_sum(tl.where(selected, scores, 0.0)) + 1e-20
    if expert_scales is not None:
        scores *= tl.load(expert_scales + ids, real, 0.0)
    place = out + row * (2 * CHOSEN) + ranks
    tl.store(place, ids.to(tl.float32), selected)
    tl.store(place + CHOSEN, scores * scale, selected)


def route(logits: Tensor, routing: Routing) -> Tensor:
    rows, experts = logits.shape
    if routing.groups < 1 or experts % routing.groups:
        raise ValueError(f"{experts} experts do not make {routing.groups} equal groups.")
    size = experts // routing.groups
    open_experts = min(routing.chosen_groups * size, experts)
    if not 0 < routing.chosen <= open_experts:
        raise ValueError(f"Cannot select {routing.chosen} experts; expected 1 to {open_experts}.")
    for values in (routing.selection_bias, routing.expert_scales):
        if values is not None and len(values) != experts:
            raise ValueError(f"A router has {len(values)} values; expected one for each expert.")
    out, columns = logits.new_empty(rows, 2 * routing.chosen), power_of_two(experts)
    launch(
        select_experts,
        (rows,),
        *(out, logits, logits.stride(0), routing.selection_bias, routing.expert_scales),
        float(routing.scale),
        warps=1 if columns <= 512 else 4,
        EXPERTS=experts,
        CHOSEN=routing.chosen,
        SOFTMAX=routing.scoring == "softmax",
        RENORMALIZE=routing.renormalize,
        GROUP_SIZE=size,
        CHOSEN_GROUPS=routing.chosen_groups,
        GROUPS=routing.groups,
        COLUMNS=columns,
    )
    return out
