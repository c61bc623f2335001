"""Joins the metrics of several models."""

from collections.abc import Callable, Iterable, Mapping

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.registry import Collector


class ModelLabel(Collector):
    """Shows each registry's samples with its key as their `model` label."""

    def __init__(self, registries: Callable[[], Mapping[str, CollectorRegistry]]) -> None:
        self._registries = registries

    def collect(self) -> Iterable[Metric]:
        # The text format allows a name only one family.
        joined: dict[str, Metric] = {}
        for model, registry in self._registries().items():
            for family in registry.collect():
                if family.name not in joined:
                    joined[family.name] = Metric(family.name, family.documentation, family.type)
                joined[family.name].samples += (
                    sample._replace(labels={"model": model, **sample.labels})
                    for sample in family.samples
                )
        return joined.values()
