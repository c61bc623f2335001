"""Polls a server's /v1/cluster and /metrics for `instep top`."""

import time
from collections import defaultdict
from dataclasses import dataclass

import httpx
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

from instep._cli.client.connection import raise_for_error


class WorkerStats(BaseModel):
    id: str
    state: str
    pid: int | None = None
    running: int = 0
    waiting: int = 0
    pages_in_use: int = 0
    pages_cached: int = 0
    pages_total: int = 0
    computed_tokens_total: int = 0
    preemptions_total: int = 0
    proposed_drafts_total: list[int] = []
    accepted_drafts_total: list[int] = []


class ClusterStats(BaseModel):
    model: str
    serving: bool
    workers: list[WorkerStats]


@dataclass(frozen=True, slots=True)
class ServerStats:
    moment: float
    cluster: ClusterStats
    metrics: dict[str, float]
    """The router's own, summed over labels and also by `name:value`. A proxy may hide them."""


def fetch_stats(client: httpx.Client) -> ServerStats:
    cluster = ClusterStats.model_validate(raise_for_error(client.get("/v1/cluster")).json())
    moment, reply = time.monotonic(), client.get("/metrics")
    return ServerStats(moment, cluster, sum_metrics(reply.text) if reply.is_success else {})


def sum_metrics(text: str) -> dict[str, float]:
    metrics = defaultdict[str, float](float)
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            name = sample.name.removeprefix("instep_")
            for key in (name, *(f"{name}:{value}" for value in sample.labels.values())):
                metrics[key] += sample.value
    return dict(metrics)
