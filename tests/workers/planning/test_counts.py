"""What a step of a large model holds, receives and launches, and how those are counted."""

import torch

from instep_workers.planning.meter import Meter
from tests.support.plans import assert_llama_counts


def test_the_steps_of_llama_70b_on_eight_h100s_and_of_the_8b_on_one():
    assert_llama_counts()


def test_memory_counts_until_its_last_view_is_gone():
    weight = torch.empty(1024, 1024, device="meta")
    with Meter() as meter:
        view = weight.new_empty(4, 256)[0]
        weight.T[:5].zero_()
        assert meter.live_bytes == 4096
        total = view.new_empty(1, dtype=torch.uint8)
        del view
        assert (meter.live_bytes, meter.peak_bytes) == (512, 4608)
        del total
    assert meter.live_bytes == 0


def test_only_ops_that_compute_are_launches():
    with Meter() as meter:
        x = torch.empty(4, 256, device="meta").copy_(torch.zeros(4, 256))
        x.view(-1)[:5].contiguous().float()
        assert meter.launches == 0
        x.T.contiguous()
        x.bfloat16()
        torch.zeros_like(x)
    assert meter.launches == 3
