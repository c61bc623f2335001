"""Each kernel against the reference, and against itself in another batch."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from instep_kernels.comparisons import Case, compare, equal_far_away, unequal_step_sizes
from instep_kernels.noise import item_hash, noise_key
from instep_kernels.ops import Backend
from instep_kernels.reference.backend import ReferenceBackend
from instep_kernels.sampling import SampleRequest
from instep_workers.check.case import GIB, require

SAMPLE_REQUESTS = {
    "greedy": SampleRequest(),
    "noise": SampleRequest(temperature=1.0),
    "top-k": SampleRequest(temperature=1.5, top_k=7),
    "top-p": SampleRequest(temperature=0.8, top_p=0.9),
    "min-p": SampleRequest(temperature=2.0, min_p=0.2),
    "penalties-and-bias": SampleRequest(
        temperature=0.5,
        repetition_penalty=1.7,
        presence_penalty=0.5,
        frequency_penalty=-0.8,
        logit_bias=[(3, 2.0), (5, 9.0), (7, -100.0)],
        prompt=range(0, 1000, 2),
        answer=[3, 3, 3, 3, 3, 3, 3, 3, 4, 9, 9],
    ),
    "mask-and-filters": SampleRequest(
        temperature=1.3, top_k=20, top_p=0.8, min_p=0.05, allowed=np.full(30, 0x810001, np.int32)
    ),
    "given-token": SampleRequest(given=17),
}
_SCORE_TOLERANCE = 1e-5
FAR_BYTES = 8 * GIB
"""From here on, not even an index of float32 numbers fits in 31 bits."""


def check_op(backend: Backend, case: Case, *, sizes: Sequence[int] = (), exact: bool = True) -> str:
    """`sizes` are the rows of further steps, all of which must give a row the same bits."""
    comparison = compare(case, backend)
    require(comparison.invariant or not exact, "its bits changed with the batch")
    require(comparison.contained, "it wrote to a page or a slot that was not its own")
    distance = f"{comparison.error:.1g} from the reference"
    require(comparison.close, f"{distance}; expected at most {comparison.tolerance:g}")
    # A step cannot end within an image.
    if not sizes or case.image:
        return distance
    unequal = ", ".join(map(str, unequal_step_sizes(case, backend, sizes)))
    require(not unequal, f"steps of {unequal} rows gave other bits than one of {max(sizes)}")
    return f"{distance}, and equal bits in steps of {min(sizes)} to {max(sizes)} rows"


def check_far_memory(backend: Backend, case: Case) -> str:
    where = f"{FAR_BYTES // GIB} GiB into the cache"
    require(equal_far_away(case, backend, FAR_BYTES), f"its bits changed {where}")
    return f"equal bits {where}, over {case.length} tokens"


def check_sampling(
    backend: Backend, request: SampleRequest, rows: int = 24, vocab: int = 50_021
) -> str:
    logits = 3 * torch.randn(rows, vocab, generator=torch.Generator().manual_seed(0))
    requests = [
        replace(request, noise_key=noise_key(7, 0, item_hash(at, 0)), alternatives=3)
        for at in range(rows)
    ]
    sampled = backend.sample(logits, requests)
    for ours, theirs in zip(sampled, ReferenceBackend().sample(logits, requests), strict=True):
        found, wanted = ([(p.token, p.logprob), *p.alternatives] for p in (ours, theirs))
        require(
            [token for token, _ in found] == [token for token, _ in wanted]
            and np.allclose(found, wanted, rtol=0, atol=_SCORE_TOLERANCE),
            f"it gave {ours}, where the reference gives {theirs}",
        )
    require(
        backend.sample(logits[-1:], requests[-1:]) == sampled[-1:],
        "its bits changed with the batch",
    )
    return f"the reference's {rows} tokens"
