"""The dashboard of LoRA adapters, embedders and rerankers."""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from deploy.dashboards.queries import in_range, rate, recent, series, total
from deploy.dashboards.widgets import graph, number, page


def adapters() -> Dashboard:
    registered = f"sum(max by (namespace, job, model) ({series('adapters')}))"
    texts, cut = "pooled_texts_total", "truncated_texts_total"
    return page(
        "adapters",
        number("Adapters", "Those that can be asked for.", "short", registered),
        number("In memory", "Once for each worker.", "short", total("adapters_resident")),
        number("Evictions", "In the time shown.", "short", in_range("adapter_evictions_total")),
        number("Texts", "Embedded or reranked each second.", "short", rate(texts)),
        graph(
            "Adapters in workers",
            "If evictions keep pace with loads, raise --lora-memory or add workers.",
            "ops",
            {"loads": rate("adapter_loads_total"), "evictions": rate("adapter_evictions_total")},
        ),
        graph(
            "Choices waiting for an adapter",
            "It is on its way, or has no room yet.",
            "short",
            {"waiting": total("requests_awaiting_adapters")},
        ),
        graph(
            "Adapters' memory",
            "What workers hold, and the routers' temporary files.",
            "bytes",
            {"workers": total("adapter_memory_bytes"), "routers": total("adapter_snapshot_bytes")},
        ),
        graph(
            "Calls that load and unload",
            "A failed load changes nothing.",
            "short",
            {"{{outcome}}": recent("adapter_changes_total", by="outcome")},
        ),
        graph(
            "Texts embedded or reranked",
            "Each second. A text is cut only if its caller asks for that.",
            "short",
            {"{{model}}": rate(texts, by="model"), "cut: {{model}}": rate(cut, by="model")},
        ),
    )
