"""`instep train-drafter`."""

import math
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from instep._cli.flags import not_blank
from instep._cli.terminal import printable
from instep_core.config import MAX_THREADS, EngineConfig, Quantization

INTERRUPTED = 130

# The context must leave room for one token to draft from, and one to draft.
_SHORTEST_ANSWER = 2


def _positive(minutes: float) -> float:
    if not 0 < minutes < math.inf:
        raise typer.BadParameter(f"{minutes:g} is not a number of minutes above 0.")
    return minutes


def train_drafter(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="The model to draft for, as for serve.", callback=not_blank
        ),
    ],
    prompts: Annotated[
        Path,
        typer.Option(
            metavar="FILE",
            exists=True,
            dir_okay=False,
            help='One prompt a line: text, or JSON with "prompt" or "messages".',
        ),
    ],
    output: Annotated[
        Path, typer.Option(metavar="FOLDER", help="A new folder, or that of a run to resume.")
    ],
    minutes: Annotated[
        float,
        typer.Option(metavar="N", help="Processor time for each thread.", callback=_positive),
    ] = 60,
    quantize: Annotated[
        Quantization | None, typer.Option(help="Quantise the model, which then answers sooner.")
    ] = None,
    threads: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=MAX_THREADS, help="By default, one for each core."),
    ] = None,
) -> None:
    """Train an Eagle3 head for --draft on a model's own answers."""
    config = EngineConfig(model=model, quantize=quantize, threads=threads)
    try:
        score = _train(config, prompts, output, minutes)
    except KeyboardInterrupt:
        _report("Stopped. Repeat the command to resume from the last checkpoint.")
        raise typer.Exit(INTERRUPTED) from None
    precision = ["--quantize", quantize] if quantize else []
    # A bare "ngram" or "mtp" would name another drafter than this folder.
    serve = shlex.join(["instep", "serve", model, *precision, "--draft", str(output.absolute())])
    print(printable(f"On held-out prompts: {score}\nServe it with: {serve}"))


def _train(config: EngineConfig, prompt_file: Path, output: Path, minutes: float) -> str:
    from instep._cli.prompt_file import MAX_PROMPT_TOKENS, read_prompts
    from instep_core.checkpoint.model_files import resolve_model
    from instep_core.tokenization.tokenizer import load_tokenizer
    from instep_router.prompts.chat.chat import ChatTemplate
    from instep_workers.models.registry import check_supported

    files = resolve_model(config.model, check=check_supported)
    tokenizer = load_tokenizer(files)
    template = ChatTemplate.load(files, tokenizer)
    context = files.config.get("text_config", files.config).get("max_position_embeddings")
    prompts = read_prompts(
        prompt_file,
        lambda messages: template.render(messages).tokens,
        context - _SHORTEST_ANSWER if isinstance(context, int) else MAX_PROMPT_TOKENS,
    )
    _report(f"Read {len(prompts):,} prompts.")

    from instep_workers.training.run import train_head

    score = train_head(
        config,
        prompts,
        output,
        end_tokens=tokenizer.end_token_ids,
        seconds=minutes * 60,
        report=_report,
    )
    return str(score)


def _report(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
