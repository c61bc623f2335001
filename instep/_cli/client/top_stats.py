"""Polls a server's /v1/cluster and /metrics for `instep top`."""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import httpx
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample
from pydantic import BaseModel

from instep._cli.client.connection import raise_for_error
from instep._cli.client.gpu_table import GpuStats


class WorkerStats(BaseModel):
    id: str
    state: str
    model: str = ""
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
    gpus: list[GpuStats] = []


class ModelStats(BaseModel):
    id: str
    serving: bool


class ClusterStats(BaseModel):
    model: str
    serving: bool
    workers: list[WorkerStats]
    models: list[ModelStats] = []


@dataclass(frozen=True, slots=True)
class ServerStats:
    moment: float
    cluster: ClusterStats
    metrics: dict[str, float]
    """The router's own, summed over labels and also by `name:value`. A proxy may hide them."""
    by_model: dict[str, "ServerStats"] = field(default_factory=dict)
    """Each model's part of all this, if there are several."""


def fetch_stats(client: httpx.Client, model: str | None = None) -> ServerStats:
    reply = raise_for_error(client.get("/v1/cluster", params={"model": model} if model else None))
    cluster = ClusterStats.model_validate(reply.json())
    moment, reply = time.monotonic(), client.get("/metrics")
    samples = _samples(reply.text) if reply.is_success else []

    def part(each: ModelStats) -> ServerStats:
        workers = [worker for worker in cluster.workers if worker.model == each.id]
        own = ClusterStats(model=each.id, serving=each.serving, workers=workers)
        return ServerStats(
            moment, own, _sums(s for s in samples if s.labels.get("model") == each.id)
        )

    parts = {each.id: part(each) for each in cluster.models}
    if model and parts:
        return parts[cluster.model]
    return ServerStats(moment, cluster, _sums(samples), parts if len(parts) > 1 else {})


def sum_metrics(text: str) -> dict[str, float]:
    return _sums(_samples(text))


def _samples(text: str) -> list[Sample]:
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def _sums(samples: Iterable[Sample]) -> dict[str, float]:
    metrics = defaultdict[str, float](float)
    for sample in samples:
        name = sample.name.removeprefix("instep_")
        values = (value for label, value in sample.labels.items() if label != "model")
        for key in (name, *(f"{name}:{value}" for value in values)):
            metrics[key] += sample.value
    return dict(metrics)
