"""Start-up sends known values over every link between ranks, before it sizes the cache."""

import os
from datetime import timedelta

import pytest

from instep_core.errors import DeviceFaultError
from instep_workers.check.models.text import save_model
from instep_workers.parallel import nccl
from instep_workers.parallel.communicator import Communicator
from instep_workers.startup import build
from tests.support.ranks import LAYOUTS, TENSOR


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.mark.parametrize("large", [False, True], ids=["small", "large"])
def test_a_gather_in_another_order_stops_the_start(groups, model, monkeypatch, large):
    gather = Communicator.all_gather

    def permuted(self, x):
        return gather(self, x).flip(0) if (len(x) > 1) == large else gather(self, x)

    monkeypatch.setattr(Communicator, "all_gather", permuted)
    monkeypatch.setattr("instep_workers.parallel.group._CAUSE_SECONDS", 0)
    with pytest.raises(DeviceFaultError, match="in place of tensor-parallel rank 0's"):
        groups.engine(model, **TENSOR)
    groups.close_engines()


def test_pipeline_links_are_used_before_the_cache_is_sized(groups, model, monkeypatch):
    events, receive, prepare = [], Communicator.receive_from_previous_stage, build.prepare

    def noting(event, call):
        return lambda *arguments: events.append(event) or call(*arguments)

    monkeypatch.setattr(Communicator, "receive_from_previous_stage", noting("received", receive))
    monkeypatch.setattr(build, "prepare", noting("sized", prepare))
    groups.engine(model, **LAYOUTS["both"])
    assert events[:3] == ["received", "received", "sized"]


def test_nvls_is_off_before_nccl_starts_whatever_the_user_set(monkeypatch):
    class Group:
        Options = type("Options", (), {})

        def __init__(self, *_):
            self.environment = dict(os.environ)

    monkeypatch.setattr(os, "environ", {"NCCL_NVLS_ENABLE": "1"})
    monkeypatch.setattr(nccl.dist, "ProcessGroupNCCL", Group, raising=False)
    seen = nccl.nccl_group(None, 0, 2, "127.0.0.1", timedelta(seconds=1)).environment
    assert (seen["NCCL_NVLS_ENABLE"], seen["NCCL_SOCKET_IFNAME"]) == ("0", "=lo")
