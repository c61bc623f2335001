"""Usage: python -m benchmarks.cluster {pause,affinity,soak,kv} [MODEL]"""

import asyncio
import sys
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.cluster import affinity, kv, pause, soak
from benchmarks.cluster.fleet import Setup
from benchmarks.cluster.kv import figures, rows
from benchmarks.record import save
from instep._bench.errors import BenchmarkError

Model = Annotated[str, typer.Argument(help="A hub name, a folder or a GGUF file.")]
Flags = Annotated[str, typer.Option(help="For instep serve.")]
Count = Annotated[int, typer.Option(min=1)]
Json = Annotated[Path | None, typer.Option(dir_okay=False, help="Write the figures here.")]

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FLAGS = "--quantize q8_0 --threads 1"

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command("pause", help=pause.__doc__)
def run_pause(
    model: Model = _MODEL,
    flags: Flags = _FLAGS,
    rounds: Count = 3,
    prompt_tokens: Count = 512,
    json: Json = None,
) -> None:
    pauses = asyncio.run(pause.measure(Setup(model, flags), rounds, prompt_tokens))
    print(pause.report(pauses))
    save(pauses, json)


@app.command("affinity", help=affinity.__doc__)
def run_affinity(
    model: Model = _MODEL,
    flags: Flags = _FLAGS,
    rounds: Count = 1,
    workers: Annotated[int, typer.Option(min=2)] = 4,
    prefix_tokens: Count = 512,
    json: Json = None,
) -> None:
    results = asyncio.run(affinity.measure(Setup(model, flags), rounds, workers, prefix_tokens))
    print(affinity.report(results))
    save(results, json)


@app.command("soak", help=soak.__doc__)
def run_soak(
    model: Model = _MODEL,
    flags: Flags = _FLAGS,
    minutes: Annotated[float, typer.Option(min=0.1)] = 20,
    kill_seconds: Annotated[float, typer.Option(min=1, help="From a recovery to a kill.")] = 90,
    json: Json = None,
) -> None:
    result = asyncio.run(soak.measure(Setup(model, flags), minutes, kill_seconds))
    print(soak.report(result))
    save(result, json)
    if not result.passed:
        sys.exit("Error: an answer was wrong, or a request failed other than with 429.")


@app.command("kv", help=kv.__doc__)
def run_kv(
    model: Model = "HuggingFaceTB/SmolLM2-360M-Instruct",
    flags: Flags = "--quantize q8_0",
    row: Annotated[list[rows.Row] | None, typer.Option(help="Repeatable. By default, all.")] = None,
    rounds: Count = 1,
    moved_tokens: Annotated[int, typer.Option(min=128, help="For disk, peer and drain.")] = 4000,
    prefix_tokens: Annotated[int, typer.Option(min=128, help="For the other rows.")] = 1024,
    json: Json = None,
) -> None:
    sizes = figures.Sizes(rounds, moved_tokens, prefix_tokens)
    results = asyncio.run(rows.measure(Setup(model, flags), sizes, row or rows.Row))
    print(figures.report(results))
    save(results, json)


if __name__ == "__main__":
    try:
        app()
    except* (BenchmarkError, OSError) as errors:
        print(f"Error: {errors.exceptions[0]}", file=sys.stderr)
        sys.exit(1)
