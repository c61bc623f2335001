"""Sampling agrees with the reference, and draws from the right distribution."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from instep_kernels.cpu.backend import CpuBackend, supported_isas
from instep_kernels.noise import item_hash, noise_key
from instep_kernels.reference.backend import ReferenceBackend
from instep_kernels.sampling import SampleRequest

CPU = CpuBackend(threads=2)


def random_logits(rows, vocab, spread=3.0):
    return torch.randn(rows, vocab, generator=torch.Generator().manual_seed(vocab)) * spread


def allowing(tokens, vocab):
    bits = np.zeros(-(-vocab // 32) * 32, np.uint8)
    bits[list(tokens)] = 1
    return np.packbits(bits, bitorder="little").view(np.int32)


SAMPLE_REQUESTS = {
    "greedy": SampleRequest(),
    "plain": SampleRequest(temperature=1.0),
    "top_k": SampleRequest(temperature=1.5, top_k=7),
    "top_p": SampleRequest(temperature=0.8, top_p=0.9),
    "min_p": SampleRequest(temperature=2.0, min_p=0.2),
    "all filters": SampleRequest(temperature=1.3, top_k=50, top_p=0.7, min_p=0.05),
    "penalties": SampleRequest(
        temperature=0.5,
        repetition_penalty=1.7,
        presence_penalty=0.5,
        frequency_penalty=-0.8,
        prompt=list(range(0, 1000, 2)),
        answer=[3, 3, 3, 3, 3, 3, 3, 3, 4, 9, 9],
    ),
    "bias": SampleRequest(temperature=1.0, logit_bias=[(5, 9.0), (6, 8.0), (7, -100.0)]),
    "mask": SampleRequest(
        temperature=1.0, top_k=20, top_p=0.95, allowed=allowing(range(3, 900, 70), 900)
    ),
}


def keyed(request, count, **changes):
    return [
        replace(request, noise_key=noise_key(7, 0, item_hash(at, 0)), **changes)
        for at in range(count)
    ]


@pytest.mark.parametrize("name", SAMPLE_REQUESTS)
def test_tokens_and_logprobs_equal_the_reference(name):
    logits, requests = random_logits(60, 1003), keyed(SAMPLE_REQUESTS[name], 60, alternatives=5)
    for ours, expected in zip(
        CPU.sample(logits, requests), ReferenceBackend().sample(logits, requests), strict=True
    ):
        assert ours.token == expected.token
        assert ours.logprob == pytest.approx(expected.logprob, abs=1e-5)
        assert dict(ours.alternatives) == pytest.approx(dict(expected.alternatives), abs=1e-5)
        assert list(dict(ours.alternatives)) == list(dict(expected.alternatives))


@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize("top_p", [1e-15, 0.3, 0.95, 0.9999])
@pytest.mark.parametrize("spread", [0, 1, 6])
def test_top_p_equals_the_reference_from_flat_to_peaked_logits_with_ties(spread, top_p, isa):
    logits = random_logits(40, 5003, spread).round()
    requests = keyed(SampleRequest(temperature=1.0, top_p=top_p), 40)
    assert CpuBackend(isa=isa).sample(logits, requests) == ReferenceBackend().sample(
        logits, requests
    )


@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize("name", SAMPLE_REQUESTS)
def test_a_row_alone_gives_the_same_bits_on_any_instruction_set(name, isa):
    logits, requests = random_logits(12, 1003), keyed(SAMPLE_REQUESTS[name], 12, alternatives=5)
    alone = CpuBackend(isa=isa)
    assert CPU.sample(logits, requests) == [
        alone.sample(logits[i : i + 1], requests[i : i + 1])[0] for i in range(12)
    ]


@pytest.mark.parametrize("varying", ["seed", "choice", "position", "item"])
@pytest.mark.parametrize(
    ("sample_request", "warpers"),
    [
        (SampleRequest(temperature=1.0), []),
        (
            SampleRequest(temperature=0.7, top_k=9),
            [TemperatureLogitsWarper(0.7), TopKLogitsWarper(9)],
        ),
        (
            SampleRequest(temperature=1.4, top_p=0.8),
            [TemperatureLogitsWarper(1.4), TopPLogitsWarper(0.8)],
        ),
        (SampleRequest(temperature=1.0, min_p=0.1), [MinPLogitsWarper(0.1)]),
        (
            SampleRequest(
                temperature=1.0, repetition_penalty=2.0, prompt=list(range(20)), top_k=30, top_p=0.9
            ),
            [RepetitionPenaltyLogitsProcessor(2.0), TopKLogitsWarper(30), TopPLogitsWarper(0.9)],
        ),
    ],
    ids=["plain", "top_k", "top_p", "min_p", "penalty"],
)
def test_tokens_follow_transformers_distribution(sample_request, warpers, varying):
    count, logits = 20_000, random_logits(1, 40, spread=1.0)
    scores = logits.clone()
    for warper in warpers:
        scores = warper(torch.arange(20)[None], scores)
    shares = scores[0].double().softmax(0).numpy()

    def key(seed=1, choice=0, position=5, item=9):
        return noise_key(seed, choice, item_hash(position, item))

    keys = (key(**{varying: i}) for i in range(count))
    sampled = CPU.sample(
        logits.repeat(count, 1), [replace(sample_request, noise_key=key) for key in keys]
    )
    seen = np.bincount([pick.token for pick in sampled], minlength=40)
    assert not seen[shares == 0].any()
    assert chisquare(seen[shares > 0], shares[shares > 0] * count).pvalue > 1e-3


def test_the_long_tail_of_a_large_vocabulary_gets_its_share():
    logits = torch.zeros(1, 50_000)
    logits[0, 0] = np.log(49_999)
    sampled = [
        CPU.sample(logits, [request])[0] for request in keyed(SampleRequest(temperature=1.0), 1000)
    ]
    assert 450 < sum(pick.token != 0 for pick in sampled) < 550


@pytest.mark.parametrize(
    "sample_request",
    [
        SampleRequest(),
        SampleRequest(temperature=1.0, top_k=1),
        SampleRequest(temperature=1.0, top_p=1e-9),
    ],
    ids=["greedy", "top_k", "top_p"],
)
def test_ties_go_to_the_lowest_id(sample_request):
    logits = torch.tensor([[0.0, 2.0, 1.0, 2.0, 2.0]]).repeat(20, 1)
    assert {pick.token for pick in CPU.sample(logits, keyed(sample_request, 20))} == {1}


@pytest.mark.parametrize("temperature", [5e-324, 1e-30])
def test_a_tiny_temperature_is_greedy(temperature):
    logits = random_logits(8, 100)
    sampled = CPU.sample(logits, keyed(SampleRequest(temperature=temperature), 8))
    assert [pick.token for pick in sampled] == logits.argmax(1).tolist()


def test_scores_are_the_models_own_and_a_given_token_is_scored():
    logits = random_logits(1, 100).repeat(2, 1)
    forced = SampleRequest(temperature=0.3, top_k=2, logit_bias=[(17, 100.0)], alternatives=0)
    picked, given = CPU.sample(logits, [forced, SampleRequest(given=17, alternatives=0)])
    assert picked == given
    assert picked.logprob == pytest.approx(float(logits[0].log_softmax(0)[17]), abs=1e-5)


@pytest.mark.parametrize("backend", [CPU, ReferenceBackend()], ids=lambda backend: backend.kind)
def test_damaged_logits_and_an_empty_mask_pick_nothing(backend):
    logits = random_logits(4, 37)
    logits[0, 36], logits[1, 2] = torch.nan, torch.inf
    requests = [
        SampleRequest(),
        SampleRequest(),
        SampleRequest(allowed=allowing([], 37), alternatives=1),
        SampleRequest(),
    ]
    assert [pick.token < 0 for pick in backend.sample(logits, requests)] == [
        True,
        True,
        True,
        False,
    ]
