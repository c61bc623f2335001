"""`instep plan`."""

import json
from typing import Annotated, Any

import typer

from instep._cli.flags import ModelArgument, with_settings
from instep._cli.terminal import printable
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_core.settings import build_config
from instep_workers.planning.gpus import GPUS, gpu_named


@with_settings
def plan(
    model: ModelArgument,
    gpu: Annotated[str | None, typer.Option(metavar="NAME", help=f"{', '.join(GPUS)}.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    **given: Any,
) -> None:
    """Tell whether MODEL fits some GPUs, and how much cache is left. Needs no GPU or weights."""
    if gpu is None:
        raise ConfigError(f"--gpu is missing; expected one of {', '.join(GPUS)}.")
    spec = gpu_named(gpu)
    config = build_config(EngineConfig, given, model=model, device="cuda")

    from instep_core.checkpoint.model_outline import model_outline
    from instep_workers.models.registry import check_supported

    with model_outline(model, config.revision, check_supported, config.mmproj) as files:
        from instep_workers.planning import report
        from instep_workers.planning.planner import Planner

        planner = Planner(files, config, spec)
        asked = planner.as_served()
        smallest = planner.smallest()
    if as_json:
        print(json.dumps(report.as_json(config, spec, asked, smallest), indent=2))
    else:
        print(printable(report.as_text(config, spec, asked, smallest)))
