"""A server's state at one moment."""

import time
from collections import defaultdict
from dataclasses import dataclass

import httpx
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

from instep._cli.connection import check


class Worker(BaseModel):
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


class Cluster(BaseModel):
    model: str
    serving: bool
    workers: list[Worker]


@dataclass(frozen=True, slots=True)
class Reading:
    moment: float
    cluster: Cluster
    metrics: dict[str, float]
    """The router's own, summed over labels and also by `name:value`. A proxy may hide them."""


def take_reading(client: httpx.Client) -> Reading:
    cluster = Cluster.model_validate(check(client.get("/v1/cluster")).json())
    moment, metrics = time.monotonic(), defaultdict[str, float](float)
    if (reply := client.get("/metrics")).is_success:
        for family in text_string_to_metric_families(reply.text):
            for sample in family.samples:
                name = sample.name.removeprefix("instep_")
                for key in (name, *(f"{name}:{value}" for value in sample.labels.values())):
                    metrics[key] += sample.value
    return Reading(moment, cluster, dict(metrics))
