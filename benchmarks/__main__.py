"""The benchmark's command line."""

import asyncio
import os
import platform
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import orjson
import psutil
import typer

from benchmarks.load import BenchmarkError
from benchmarks.report import markdown, summarize
from benchmarks.rounds import Sample, run_rounds
from benchmarks.servers import (
    INSTEP,
    LLAMA_CPP,
    LLAMA_DRAFT_MODEL_SETTINGS,
    LLAMA_NGRAM_SETTINGS,
    Server,
    drafting,
    instep_server,
    llama_server,
)
from benchmarks.workloads import DRAFTING_WORKLOADS, WORKLOADS, Workload

# An answer may grow a little when its text is tokenized again for the next turn.
_SPARE_TOKENS = 128
_WORKLOADS = {workload.name: workload for workload in (*WORKLOADS, *DRAFTING_WORKLOADS)}

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def main(
    model: Annotated[
        str, typer.Argument(help="A hub name or a folder, served as q8_0, or a GGUF file.")
    ] = "HuggingFaceTB/SmolLM2-360M-Instruct",
    llama_program: Annotated[
        Path | None,
        typer.Option(
            "--llama-server",
            envvar="LLAMA_SERVER",
            exists=True,
            dir_okay=False,
            resolve_path=True,
            help="llama.cpp's server, built natively. Without it only instep runs.",
        ),
    ] = None,
    gguf: Annotated[
        Path | None,
        typer.Option(
            envvar="LLAMA_GGUF",
            exists=True,
            dir_okay=False,
            help="The same weights for llama.cpp. By default MODEL, if that is a GGUF file.",
        ),
    ] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(
            help=f"Repeatable: {', '.join(_WORKLOADS)}. By default the first four, "
            "or with --draft the last four."
        ),
    ] = None,
    draft: Annotated[
        str | None, typer.Option(help="Also run instep with this drafter, and llama.cpp likewise.")
    ] = None,
    llama_draft: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            help="llama.cpp's draft model. By default --draft, if that is a GGUF file.",
        ),
    ] = None,
    llama_drafting: Annotated[
        list[str] | None,
        typer.Option(help="Repeatable. llama.cpp's drafting flags. By default several are tried."),
    ] = None,
    server: Annotated[
        list[str] | None, typer.Option(help=f"Repeatable. Run only {INSTEP} or {LLAMA_CPP}.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    llama_slots: Annotated[
        list[int] | None, typer.Option(min=1, help="Repeatable. By default 1 and 16 are tried.")
    ] = None,
    llama_flash_attention: Annotated[
        list[str] | None, typer.Option(help="Repeatable. By default on and off are tried.")
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, help="For both servers. By default one for each core.")
    ] = None,
    json: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write results and every sample here.")
    ] = None,
) -> None:
    """Runs instep and llama.cpp's server in turn, and prints a Markdown table of their speed."""
    if not draft and (llama_draft or llama_drafting):
        raise typer.BadParameter("--llama-draft and --llama-drafting need --draft.")
    usual = [w.name for w in (DRAFTING_WORKLOADS if draft else WORKLOADS)]
    workloads = [
        _WORKLOADS[name] for name in _choose("--workload", workload or usual, [*_WORKLOADS])
    ]
    installed = [INSTEP, LLAMA_CPP] if llama_program else [INSTEP]
    programs = _choose("--server", server or installed, [INSTEP, LLAMA_CPP])
    is_gguf = model.lower().endswith(".gguf")

    servers: list[Server] = []
    if INSTEP in programs:
        servers.append(instep_server(model, None if is_gguf else "q8_0", threads))
    if LLAMA_CPP in programs:
        weights = gguf or (Path(model) if is_gguf else None)
        if llama_program is None or weights is None:
            raise typer.BadParameter(f"{LLAMA_CPP} needs both --llama-server and --gguf.")
        servers += [
            llama_server(
                llama_program,
                weights,
                slots=slots,
                flash_attention=flash,
                slot_tokens=max(w.context_tokens for w in workloads) + _SPARE_TOKENS,
                threads=threads or _usable_cores(),
            )
            for slots in dict.fromkeys(llama_slots or [1, 16])
            for flash in _choose("--llama-flash-attention", llama_flash_attention, ["on", "off"])
        ]
    if draft:
        servers += _drafting_servers(servers, draft, llama_draft, llama_drafting, threads)

    try:
        asyncio.run(_measure(model, servers, workloads, rounds, json))
    except (BenchmarkError, OSError) as error:
        sys.exit(f"Error: {error}")


def _drafting_servers(
    plain: Sequence[Server],
    draft: str,
    llama_draft: Path | None,
    llama_settings: Sequence[str] | None,
    threads: int | None,
) -> list[Server]:
    fixed: list[str] = []
    usual: Sequence[str] = LLAMA_NGRAM_SETTINGS if draft == "ngram" else ()
    if weights := llama_draft or (draft.lower().endswith(".gguf") and draft):
        fixed = ["--model-draft", str(weights), "--threads-draft", str(threads or _usable_cores())]
        usual = LLAMA_DRAFT_MODEL_SETTINGS
    return [
        *(drafting(server, ["--draft", draft]) for server in plain if server.name == INSTEP),
        *(
            drafting(server, shlex.split(settings), fixed)
            for server in plain
            if server.name == LLAMA_CPP
            for settings in llama_settings or usual
        ),
    ]


async def _measure(
    model: str,
    servers: Sequence[Server],
    workloads: Sequence[Workload],
    rounds: int,
    json: Path | None,
) -> None:
    samples: list[Sample] = []
    machine = {"platform": platform.platform(), "cores": _usable_cores()}
    record: dict[str, object] = {"model": model, "machine": machine, "samples": samples}
    # Saved at every step: a bad path fails at once, and a late failure loses nothing.
    _save(record, json)
    async for sample in run_rounds(servers, workloads, rounds):
        samples.append(sample)
        _save(record, json)
    results = [summarize(samples, workload) for workload in workloads]
    _save(record | {"results": results}, json)
    print(markdown(results))


def _save(record: dict[str, object], path: Path | None) -> None:
    if path is not None:
        path.write_bytes(orjson.dumps(record, option=orjson.OPT_INDENT_2))


def _choose(flag: str, given: list[str] | None, known: list[str]) -> list[str]:
    for name in given or ():
        if name not in known:
            raise typer.BadParameter(f"{name!r} is not one of {', '.join(known)}.", param_hint=flag)
    return [name for name in known if not given or name in given]


def _usable_cores() -> int:
    cores = psutil.cpu_count(logical=False) or 1
    if sys.platform == "linux":
        return min(cores, len(os.sched_getaffinity(0)))
    return cores


if __name__ == "__main__":
    app()
