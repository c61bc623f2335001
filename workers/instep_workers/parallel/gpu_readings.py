"""Carries the readings of the other ranks' GPUs to rank 0."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial

from instep_core.gpu_messages import GpuLoad
from instep_workers.hardware.gpu_monitor import GpuMonitor, GpuReadings
from instep_workers.parallel.group import Aside, Follower, Leader


@dataclass(frozen=True, slots=True)
class _Reading(Aside):
    reading: GpuLoad | None


def receive_readings(leader: Leader, readings: GpuReadings) -> None:
    def record(rank: int, message: Aside) -> None:
        assert isinstance(message, _Reading)
        readings.record(rank, message.reading)

    for rank in range(1, len(leader.hosts)):
        leader.on_aside[rank, _Reading] = partial(record, rank)


@contextmanager
def sending_readings(follower: Follower, ordinal: int | None) -> Iterator[None]:
    """Only once rank 0 has called `receive_readings`."""
    if ordinal is None:
        yield
        return
    with closing(GpuMonitor(ordinal, follower.rank, lambda new: follower.send(_Reading(new)))):
        yield
