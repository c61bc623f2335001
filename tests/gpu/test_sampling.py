"""The sampling kernels pick what the CPU picks."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from instep_kernels.cpu.backend import CpuBackend
from instep_kernels.gpu.backend import GpuBackend
from instep_kernels.gpu.kernels.launch import redirected
from instep_kernels.noise import item_hash, noise_key
from instep_kernels.sampling import SampleRequest
from instep_workers.check.kernels import SAMPLE_REQUESTS, check_sampling


@pytest.fixture
def backend(device):
    return GpuBackend(torch.device(device))


def keyed(request, count):
    return [replace(request, noise_key=noise_key(7, 0, item_hash(at, 0))) for at in range(count)]


def tokens(sampled):
    return [pick.token for pick in sampled]


@pytest.mark.parametrize("name", SAMPLE_REQUESTS)
def test_tokens_and_logprobs_equal_the_reference(backend, name):
    check_sampling(backend, SAMPLE_REQUESTS[name], rows=3, vocab=2500)


def test_the_noise_is_the_cpus(backend):
    """Among equal logits nothing else decides."""
    logits, requests = torch.zeros(12, 2500), keyed(SampleRequest(temperature=1.0), 12)
    picked = tokens(backend.sample(logits, requests))
    assert picked == tokens(CpuBackend().sample(logits, requests)) and len(set(picked)) == 12


@pytest.mark.parametrize(
    "filters",
    [
        {"top_p": 0.6},
        {"top_p": 0.01},
        {"top_k": 30, "top_p": 0.1},
        {"top_k": 2100, "top_p": 0.5},
    ],
    ids=str,
)
def test_filters_cut_a_flat_row_with_ties_where_the_cpu_does(backend, filters):
    """There most winners of a race are refused, and top-k may need more groups than a row has."""
    logits = torch.randint(0, 200, (4, 2200), generator=torch.Generator().manual_seed(0)) / 128
    requests = keyed(SampleRequest(temperature=1.0, **filters), 4)
    assert tokens(backend.sample(logits, requests)) == tokens(CpuBackend().sample(logits, requests))


def test_unlike_requests_in_one_step_get_what_they_get_alone(backend):
    logits = torch.randn(len(SAMPLE_REQUESTS), 1000, generator=torch.Generator().manual_seed(1))
    requests = list(SAMPLE_REQUESTS.values())
    requests[0] = replace(requests[0], alternatives=20)
    together = backend.sample(logits, requests)
    assert together == [
        backend.sample(row[None], [request])[0]
        for row, request in zip(logits, requests, strict=True)
    ]
    assert [token for token, _ in together[0].alternatives] == logits[0].topk(20).indices.tolist()


@pytest.mark.parametrize(("name", "passes"), [("greedy", 1), ("top-k", 1), ("top-p", 4)])
def test_a_pass_over_a_vocabulary_has_many_programs(backend, name, passes):
    launches = []
    with redirected(launches.append):
        backend.sample(torch.zeros(1, 128_256), [SAMPLE_REQUESTS[name]])
    assert [each.grid for each in launches] == [(1, 63)] * passes + [(1,)]


def test_ties_go_to_the_lowest_id_and_a_tiny_temperature_is_greedy(backend):
    requests = [
        SampleRequest(),
        SampleRequest(temperature=1.0, top_k=1),
        SampleRequest(temperature=1.0, top_p=1e-9),
    ]
    tied = torch.tensor([[-1.0, 0.0, -2.0, -0.0, 0.0]]).repeat(3, 1)
    assert tokens(backend.sample(tied, requests)) == [1] * 3
    distinct = torch.tensor([[1.0, 2.0, 2.5, -4.0]])
    assert tokens(backend.sample(distinct, [SampleRequest(temperature=5e-324)])) == [2]


def test_damaged_logits_and_an_empty_mask_pick_nothing(backend):
    logits = torch.zeros(4, 37)
    logits[0, 36], logits[1, 2] = torch.nan, torch.inf
    requests = [
        SampleRequest(),
        SampleRequest(),
        SampleRequest(allowed=np.zeros(2, np.int32), alternatives=1),
        SampleRequest(),
    ]
    assert tokens(backend.sample(logits, requests)) == [-1, -1, -1, 0]


@pytest.mark.parametrize(
    "invalid",
    [SampleRequest(given=37), SampleRequest(logit_bias=[(37, 1.0)]), SampleRequest(prompt=[-1])],
)
def test_a_token_outside_the_vocabulary_never_reaches_a_kernel(backend, invalid):
    with pytest.raises(ValueError, match="outside the vocabulary of 37"):
        backend.sample(torch.zeros(1, 37), [invalid])
