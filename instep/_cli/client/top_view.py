"""Renders the screen of `instep top` from two successive polls."""

from typing import get_args

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from instep._cli.client.gpu_table import GPU_HEADINGS, gpu_rows
from instep._cli.client.top_stats import ServerStats, WorkerStats
from instep._cli.terminal import printable
from instep_core.kv_messages import BlockSource

_BAR_CELLS = 12
_COLOURS = {"ready": "green", "starting": "yellow", "draining": "yellow"}
_LEGEND = "Cache: # live requests, + cached prefixes. TOK/S: tokens computed a second."


def view(before: ServerStats, now: ServerStats, problem: str = "") -> Group:
    stale = [Text(f"Out of date. {printable(problem)}", "bold red")] if problem else []
    models = [_model(before.by_model.get(name, part), part) for name, part in now.by_model.items()]
    return Group(*stale, *(models or [_model(before, now)]), Text(_LEGEND, "dim"))


def _model(before: ServerStats, now: ServerStats) -> Group:
    cluster, seconds = now.cluster, now.moment - before.moment
    ready = sum(worker.state == "ready" for worker in cluster.workers)
    title = Text.assemble(
        (printable(cluster.model), "bold"),
        "  ",
        ("serving", "green") if cluster.serving else ("not serving", "red"),
        f"  {ready} of {len(cluster.workers)} workers ready",
    )
    figures = ("RUN", "WAIT", "TOK/S", "DRAFTS OK", "PREEMPTED")
    table = Table(
        "WORKER",
        "STATE",
        *(Column(name, justify="right", no_wrap=True) for name in figures),
        Column("CACHE", no_wrap=True),
        box=None,
        pad_edge=False,
        collapse_padding=True,
    )
    # After a restart of the server, a new worker may have an old one's name.
    earlier = {(worker.id, worker.pid): worker for worker in before.cluster.workers}
    for worker in cluster.workers:
        table.add_row(*_row(earlier.get((worker.id, worker.pid)), worker, seconds))
    return Group(title, *_traffic(before, now), "", table, "", *_gpus(cluster.workers))


def _gpus(workers: list[WorkerStats]) -> list[Table | str]:
    table = Table(*GPU_HEADINGS, box=None, pad_edge=False, collapse_padding=True)
    for worker in workers:
        for row in gpu_rows(worker.id, worker.gpus):
            table.add_row(*(Text(cell, overflow="fold") for cell in row))
    return [table, ""] if table.rows else []


def _traffic(before: ServerStats, now: ServerStats) -> list[str]:
    if not (before.metrics and now.metrics):
        return []

    def increase(name: str) -> float:
        return now.metrics.get(name, 0) - before.metrics.get(name, 0)

    def rate(name: str) -> str:
        return _ratio(increase(name), now.moment - before.moment, "{:,.1f}")

    def mean(name: str) -> str:
        return _ratio(1000 * increase(f"{name}_sum"), increase(f"{name}_count"), "{:,.0f} ms")

    hits = _ratio(increase("cached_prompt_tokens_total"), increase("prompt_tokens_total"), "{:.0%}")
    loaded = [
        f"{rate(name)} from {source}"
        for source in get_args(BlockSource)
        if now.metrics.get(name := f"kv_loaded_tokens_total:{source}")
    ]
    return [
        f"A second: {rate('requests_finished_total')} requests, "
        f"{rate('requests_finished_total:failed')} failed, "
        f"{rate('requests_rejected_total')} rejected, {rate('generated_tokens_total')} tokens out",
        f"Means: first token {mean('time_to_first_token_seconds')}, "
        f"later ones {mean('time_between_tokens_seconds')}, cache hits {hits}",
        *([f"Tokens loaded a second: {', '.join(loaded)}"] if loaded else []),
        f"Since the router started: {now.metrics.get('worker_restarts_total', 0):,.0f} restarts, "
        f"{now.metrics.get('failovers_total', 0):,.0f} failovers",
    ]


def _row(before: WorkerStats | None, now: WorkerStats, seconds: float) -> list[str | Text]:
    speed = drafts = "-"
    if before:
        speed = _ratio(now.computed_tokens_total - before.computed_tokens_total, seconds, "{:,.0f}")
        drafts = _ratio(
            sum(now.accepted_drafts_total) - sum(before.accepted_drafts_total),
            sum(now.proposed_drafts_total) - sum(before.proposed_drafts_total),
            "{:.0%}",
        )
    return [
        Text(printable(now.id), overflow="fold"),
        Text(printable(now.state), _COLOURS.get(now.state, "red")),
        f"{now.running:,}",
        f"{now.waiting:,}",
        speed,
        drafts,
        f"{now.preemptions_total:,}",
        _cache(now),
    ]


def _cache(worker: WorkerStats) -> Text:
    if worker.pages_total <= 0:
        return Text("-")
    live, held = (
        round(_BAR_CELLS * min(1, pages / worker.pages_total))
        for pages in (worker.pages_in_use, worker.pages_in_use + worker.pages_cached)
    )
    return Text.assemble(
        ("#" * live, "cyan"),
        ("+" * (held - live), "blue"),
        ("." * (_BAR_CELLS - held), "dim"),
        f" {worker.pages_in_use / worker.pages_total:4.0%}",
    )


def _ratio(part: float, whole: float, layout: str) -> str:
    """Shows "-" if `part` is negative: its counter was reset, so the increase is unknown."""
    return layout.format(part / whole) if whole > 0 and part >= 0 else "-"
