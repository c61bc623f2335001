"""What only a GPU has: other packages' attention at real models' shapes, and graphs."""

from functools import partial

from instep_kernels.gpu.attention.library import Library, Site, UnusableError
from instep_kernels.gpu.attention.table import ANY_ENCODER, TABLE, Role
from instep_kernels.gpu.attention.trial import run_trial
from instep_kernels.gpu.device import Gpu
from instep_workers.check.report import Report, require

_LAYERS = (
    Site(query_heads=32, heads=8, head_size=128),
    Site(query_heads=15, heads=5, head_size=64),
    Site(query_heads=8, heads=4, head_size=256, window=512),
)


def check_packages(card: Gpu, report: Report) -> None:
    if card.capability is None:
        return
    report.heading("Attention packages")
    for role, entry in TABLE.items():
        name = f"{entry.package} ({role})"
        try:
            library = entry.open(card.capability)
        except UnusableError as error:
            report.note(f"{name} is not used, since {error}")
            continue
        for site in (ANY_ENCODER,) if role == "encoder" else _LAYERS:
            if not library.objection(site):
                report.check(f"{name} for {site}", partial(_try, card, library, site, role))


def _try(card: Gpu, library: Library, site: Site, role: Role) -> str:
    failure = run_trial(card, library, site, role)
    require(not failure, f"{failure}, so workers will not use it")
    return f"version {library.version}"


def check_graphs(card: Gpu) -> str:
    require(not card.failed_captures, f"{card.failed_captures} captures failed")
    require(card.replays, "no graph was replayed")
    return f"{card.replays} of those steps were replays"
