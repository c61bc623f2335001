"""What each dashboard shows."""

import json

from grafana_foundation_sdk.builders.dashboard import Dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder

from deploy.dashboards.adapters import adapters
from deploy.dashboards.gpus import gpu_panels
from deploy.dashboards.queries import in_range, largest, percentiles, rate, recent, series, total
from deploy.dashboards.widgets import Panel, graph, number, page

_GENERATED = rate("generated_tokens_total")
_HIT_RATE = f"{rate('cached_prompt_tokens_total')} / {rate('prompt_tokens_total')}"
_ROUTERS = f"sum(max without (model) ({series('routers_serving')}))"
_PROPOSED, _ACCEPTED = "draft_tokens_proposed_total", "draft_tokens_accepted_total"


def files() -> dict[str, str]:
    """Each dashboard's JSON, by the name of its file."""
    return {
        f"{make.__name__}.json": json.dumps(make().build(), cls=JSONEncoder, indent=1) + "\n"
        for make in (service, cache, adapters, speculation, workers)
    }


def service() -> Dashboard:
    finished = rate("requests_finished_total")
    failed = rate("requests_finished_total", where='outcome="failed"')
    first_token = percentiles("time_to_first_token_seconds")
    waited, waits = (
        rate(f"key_time_to_first_token_seconds_{part}", by="key") for part in ("sum", "count")
    )
    return page(
        "service",
        number("Requests", "Admitted requests that ended.", "reqps", finished),
        number("Failed", "Of admitted requests.", "percentunit", f"{failed} / {finished}", 0.01),
        number("Output tokens", "Each second.", "short", _GENERATED),
        number("First token, p90", "From a request's arrival.", "s", first_token["p90"]),
        graph(
            "Requests",
            "Admitted ones by how they ended, and those that were turned away.",
            "reqps",
            {
                "{{outcome}}": rate("requests_finished_total", by="outcome"),
                "rejected: {{reason}}": rate("requests_rejected_total", by="reason"),
            },
            stacked=True,
        ),
        graph(
            "Responses",
            "All requests to both fronts, including those refused for a bad field or key.",
            "reqps",
            {"{{front}} {{code}}": rate("front_requests_total", by="front, code")},
            stacked=True,
        ),
        graph("Time to first token", "Includes the wait in a queue.", "s", first_token),
        graph(
            "Time between tokens",
            "It grows with the batch, and while long prompts are computed.",
            "s",
            percentiles("time_between_tokens_seconds"),
        ),
        graph("Whole request", "Completed ones.", "s", percentiles("request_duration_seconds")),
        graph(
            "Tokens a second",
            "Computed tokens leave out cache hits, and include work done again.",
            "short",
            {
                "prompt": rate("prompt_tokens_total"),
                "output": _GENERATED,
                "computed": rate("computed_tokens_total"),
            },
        ),
        graph(
            "Running and waiting",
            "A request counts once for each of its choices.",
            "short",
            {"running": total("requests_running"), "waiting": total("requests_waiting")},
            stacked=True,
        ),
        graph(
            "Time in the queue",
            "Of choices that have started, and of the oldest that has not.",
            "s",
            percentiles("queue_time_seconds") | {"oldest": largest("queue_oldest_wait_seconds")},
        ),
        graph(
            "Admission",
            "How full the fullest router's queue is. At 100% it turns requests away.",
            "percentunit",
            {"used": largest("admission_usage_ratio")},
        ),
        graph(
            "Tokens by key",
            "Of prompts and answers, each second.",
            "short",
            {
                "{{key}}: prompt": rate("key_prompt_tokens_total", by="key"),
                "{{key}}: output": rate("key_generated_tokens_total", by="key"),
            },
            stacked=True,
        ),
        graph(
            "Requests by key",
            "Admitted ones, and those that met a full queue or the key's own limit.",
            "reqps",
            {
                "{{key}}": rate("key_requests_total", by="key"),
                "{{key}}: {{reason}}": rate("key_requests_rejected_total", by="key, reason"),
            },
        ),
        graph(
            "First token by key",
            "The mean. One key's flood should raise only its own.",
            "s",
            {"{{key}}": f"{waited} / {waits}"},
        ),
    )


def cache() -> Dashboard:
    in_use, capacity = total("kv_pages_in_use"), total("kv_pages_capacity")
    cached = total("kv_pages_cached")
    return page(
        "cache",
        number("In use", "Pages of live requests.", "percentunit", f"{in_use} / {capacity}", 0.9),
        number("Hit rate", "Prompt tokens that were cached.", "percentunit", _HIT_RATE),
        number("Preemptions", "In the time shown.", "short", in_range("preemptions_total")),
        number(
            "Position violations",
            "In the time shown. Any is a bug in instep.",
            "short",
            in_range("position_violations_total"),
            1,
        ),
        graph(
            "Pages",
            "Cached pages are given up when needed, so a cache with none free is healthy.",
            "short",
            {"in use": in_use, "cached": cached, "free": f"{capacity} - {in_use} - {cached}"},
            stacked=True,
        ),
        graph("Hit rate", "Prompt tokens that were cached.", "percentunit", {"hits": _HIT_RATE}),
        graph(
            "Why prompt tokens were computed",
            "Tokens a second. no_snapshot asks for more --snapshot-memory.",
            "short",
            {"{{reason}}": rate("missed_prompt_tokens_total", by="reason")},
            stacked=True,
        ),
        graph(
            "Snapshots and images",
            "Saved recurrent state, and embeddings of images seen before.",
            "bytes",
            {"snapshots": total("snapshot_bytes"), "images": total("encoder_cache_bytes")},
        ),
        graph(
            "Preemptions",
            "Running choices that gave up their pages. They lose time, and nothing else.",
            "ops",
            {"preemptions": rate("preemptions_total")},
        ),
        graph(
            "Position violations",
            "Each failed one request.",
            "short",
            {"violations": recent("position_violations_total")},
        ),
        *_tiers(),
    )


def _tiers() -> list[Panel]:
    def each_source(name: str) -> str:
        return rate(f"kv_{name}_total", by="source")

    fullness = f"{series('kv_tier_used_bytes')} / {series('kv_tier_capacity_bytes')}"
    return [
        graph(
            "Tokens loaded",
            "Tokens a second from host memory, disk and peers. Declined ones were quicker to "
            "compute.",
            "short",
            {
                "{{source}}": each_source("loaded_tokens"),
                "declined: {{source}}": each_source("declined_tokens"),
            },
        ),
        graph(
            "Bytes moved",
            "Saved to a peer means sent to it.",
            "Bps",
            {
                "loaded from {{source}}": each_source("loaded_bytes"),
                "saved to {{source}}": each_source("saved_bytes"),
            },
        ),
        graph(
            "Time spent moving blocks",
            "Seconds in each second, summed over workers. Steps go on meanwhile.",
            "short",
            {
                "loading from {{source}}": each_source("load_seconds"),
                "saving to {{source}}": each_source("save_seconds"),
            },
        ),
        graph(
            "Blocks that failed",
            "Each costs a cache hit, and nothing else. unsaved points to a full or slow disk.",
            "ops",
            {"{{source}}: {{reason}}": rate("kv_block_failures_total", by="source, reason")},
        ),
        graph(
            "Tiers in use",
            "On the fullest worker. A tier evicts as it must, so a full one is healthy.",
            "percentunit",
            {"{{tier}}": f"max by (tier) ({fullness})"},
        ),
        graph(
            "Choices waiting for pages",
            "From a tier, a peer or a prefill worker.",
            "short",
            {"waiting": total("requests_loading")},
        ),
    ]


def speculation() -> Dashboard:
    proposed, accepted = rate(_PROPOSED), rate(_ACCEPTED)
    depth = proposed + " / " + rate(_PROPOSED, where='position="1"')
    gain = f"{_GENERATED} / ({_GENERATED} - {accepted})"
    by_position = f"{rate(_ACCEPTED, by='position')} / {rate(_PROPOSED, by='position')}"
    return page(
        "speculation",
        number("Accepted", "Of drafted tokens.", "percentunit", f"{accepted} / {proposed}"),
        number("Depth", "Tokens in a draft.", "short", depth),
        number("Gain", "Tokens for each step of the model.", "short", gain),
        number(
            "Drafter failures", "In the time shown.", "short", in_range("drafter_failures_total"), 1
        ),
        graph(
            "Acceptance by position",
            "A position counts as rejected if one before it was.",
            "percentunit",
            {"{{position}}": by_position},
        ),
        graph("Depth", "Tokens in a draft. It falls under load.", "short", {"depth": depth}),
        graph("Gain", "An answer's tokens for each step; 1 is no gain.", "short", {"gain": gain}),
        graph(
            "Drafted tokens a second",
            "Rejected ones cost time, and never change an answer.",
            "short",
            {"accepted": accepted, "rejected": f"{proposed} - {accepted}"},
            stacked=True,
        ),
    )


def workers() -> Dashboard:
    return page(
        "workers",
        number("Workers ready", "Loaded and connected.", "short", total("workers_ready")),
        number("Routers serving", "Taking requests for any model shown.", "short", _ROUTERS),
        number("Restarts", "In the time shown.", "short", in_range("worker_restarts_total"), 1),
        number("Failovers", "Choices moved in that time.", "short", in_range("failovers_total")),
        graph(
            "Workers",
            "By state.",
            "short",
            {"{{state}}": total("workers", by="state")},
            stacked=True,
        ),
        graph(
            "Requests on each worker",
            "Routing by cache may load workers unevenly.",
            "short",
            {"{{worker}}": total("worker_requests", by="worker")},
        ),
        graph(
            "Restarts",
            "Workers replaced after a crash or a stall.",
            "short",
            {"{{reason}}": recent("worker_restarts_total", by="reason")},
        ),
        graph(
            "Failovers",
            "Choices that moved. An isolated request was on two workers as they crashed.",
            "short",
            {
                "{{reason}}": recent("failovers_total", by="reason"),
                "isolated": recent("isolated_requests_total"),
            },
        ),
        graph(
            "Pause of a moved stream",
            "Empty while none moves.",
            "s",
            percentiles("failover_pause_seconds"),
        ),
        graph(
            "Resident memory",
            "A worker's grows until its cache has been full once.",
            "bytes",
            {
                "{{worker}}": total("worker_memory_bytes", by="worker"),
                "router {{instance}}": f"max by (instance) ({series('router_memory_bytes')})",
            },
        ),
        *gpu_panels(),
    )
