"""Each kernel against the reference, and against itself in another batch."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from instep_kernels.comparisons import CASES, LARGE_CASES, Case, compare
from instep_kernels.noise import item_hash, noise_key
from instep_kernels.ops import Backend
from instep_kernels.reference.backend import ReferenceBackend
from instep_kernels.sampling import SampleRequest
from instep_workers.check.report import CheckReport, require
from instep_workers.hardware import devices

SAMPLE_REQUESTS = {
    "greedy": SampleRequest(),
    "with noise": SampleRequest(temperature=1.0),
    "top-k": SampleRequest(temperature=1.5, top_k=7),
    "top-p": SampleRequest(temperature=0.8, top_p=0.9),
    "min-p": SampleRequest(temperature=2.0, min_p=0.2),
    "with penalties and a bias": SampleRequest(
        temperature=0.5,
        repetition_penalty=1.7,
        presence_penalty=0.5,
        frequency_penalty=-0.8,
        logit_bias=[(3, 2.0), (5, 9.0), (7, -100.0)],
        prompt=range(0, 1000, 2),
        answer=[3, 3, 3, 3, 3, 3, 3, 3, 4, 9, 9],
    ),
    "with a mask and all filters": SampleRequest(
        temperature=1.3, top_k=20, top_p=0.8, min_p=0.05, allowed=np.full(30, 0x810001, np.int32)
    ),
    "a given token": SampleRequest(given=17),
}
_SCORE_TOLERANCE = 1e-5


def check_kernels(backend: Backend, report: CheckReport) -> None:
    report.heading("Kernels: against the reference, and in another batch")
    # A GPU's tiles follow a layer's width, and only real widths reach them all.
    for name, case in (CASES | LARGE_CASES if devices.on_gpu(backend) else CASES).items():
        report.check(name, partial(_check_case, backend, case))
    for name, request in SAMPLE_REQUESTS.items():
        report.check(f"sampling {name}", partial(check_sampling, backend, request))


def check_fast_kernels(backend: Backend, report: CheckReport) -> None:
    report.heading("Kernels of --numerics fast: against the reference")
    for name, case in LARGE_CASES.items():
        report.check(f"{name} (fast)", partial(_check_case, backend, case, exact=False))


def _check_case(backend: Backend, case: Case, *, exact: bool = True) -> str:
    comparison = compare(case, backend)
    require(comparison.invariant or not exact, "its bits changed with the batch")
    distance = f"{comparison.error:.1g} from the reference"
    require(comparison.close, f"{distance}; expected at most {comparison.tolerance:g}")
    return distance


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
