"""`instep bench`."""

import contextlib
import importlib.util
import math
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from instep._cli.client.connection import ApiKey, TlsCa, tls_verify
from instep._cli.flags import not_blank, words
from instep._cli.terminal import printable
from instep_core.errors import InstepError

if TYPE_CHECKING:
    from instep._bench.client import Messages
    from instep._bench.load import Level, LoadTrial
    from instep._bench.session import Session
    from instep_router.types.messages import Message

INTERRUPTED = 130
MAX_LOAD = 10_000
MAX_REQUESTS = 1_000_000
MAX_TOKENS = 1_000_000
MAX_LINE_BYTES = 8 * 2**20

_DEFAULT_CONCURRENCY = "8"
_DEFAULT_TOKENS = 128
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_STDOUT = Path("-")


def bench(
    url: Annotated[
        str, typer.Argument(metavar="URL", help="The API, such as http://127.0.0.1:8000/v1.")
    ],
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="By default, the only one served.", callback=not_blank),
    ] = None,
    concurrency: Annotated[
        list[str] | None,
        typer.Option(metavar="N,...", help="Requests at a time; each is tried. By default 8."),
    ] = None,
    rate: Annotated[
        list[str] | None,
        typer.Option(metavar="N,...", help="Or requests a second, however many are running."),
    ] = None,
    requests: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=MAX_REQUESTS, help="For each concurrency or rate."),
    ] = None,
    prompt_tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=MAX_TOKENS, help="Of made-up prompts. By default 128."
        ),
    ] = None,
    prompts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help='One a line: text, or JSON with "prompt" or "messages".'),
    ] = None,
    output_tokens: Annotated[
        int, typer.Option(metavar="N", min=1, max=MAX_TOKENS, help="The most in an answer.")
    ] = _DEFAULT_TOKENS,
    timeout: Annotated[
        int, typer.Option(metavar="SECONDS", min=1, max=86_400, help="For one whole request.")
    ] = 600,
    json_file: Annotated[
        Path | None,
        typer.Option("--json", metavar="FILE", help="Write the figures here, or to stdout with -."),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw them in a .png, .svg or .pdf file.")
    ] = None,
    api_key: ApiKey = None,
    tls_ca: TlsCa = None,
) -> None:
    """Load any OpenAI-compatible server, and report its speed, latency and errors."""
    import asyncio

    from instep._bench.endpoint import Endpoint
    from instep._bench.report import report
    from instep._bench.session import Session

    levels = _levels(concurrency, rate)
    if prompts and prompt_tokens:
        raise typer.BadParameter("give --prompts or --prompt-tokens, not both.")
    if plot:
        _check_plot(plot)
    _check_outputs(prompts, {"--json": None if json_file == _STDOUT else json_file, "--plot": plot})
    trusted = tls_verify(tls_ca)
    tls = None if isinstance(trusted, bool) else trusted
    session = Session(
        endpoint=Endpoint(url, key=api_key, tls=tls, timeout=timeout),
        model=model,
        levels=levels,
        requests=requests,
        prompts=_read_prompts(prompts) if prompts else (),
        prompt_tokens=prompt_tokens or _DEFAULT_TOKENS,
        output_tokens=output_tokens,
    )
    text = sys.stderr if json_file == _STDOUT else sys.stdout

    def show(trial: "LoadTrial") -> None:
        if len(session.trials) == 1:
            print(printable("\n".join([_title(session), *session.notes])), file=text)
        print(printable(f"\n{report(trial)}"), file=text, flush=True)

    _allow_many_sockets()
    status = 0
    try:
        asyncio.run(session.run(show))
    except KeyboardInterrupt:
        session.notes.append("The run was interrupted. Requests that had not ended do not count.")
        print(session.notes[-1], file=sys.stderr)
        status = INTERRUPTED
    if session.trials:
        _save(session, json_file, plot)
    raise typer.Exit(status or int(any(trial.failures for trial in session.trials)))


def _levels(concurrency: list[str] | None, rate: list[str] | None) -> list["Level"]:
    from instep._bench.load import Level

    if rate is None:
        counts = _DEFAULT_CONCURRENCY if concurrency is None else ",".join(concurrency)
        return [Level(concurrency=int(n)) for n in _numbers("--concurrency", counts, int)]
    if concurrency is not None:
        raise typer.BadParameter("give --concurrency or --rate, not both.")
    return [Level(rate=number) for number in _numbers("--rate", ",".join(rate), float)]


def _numbers(flag: str, text: str, read: Callable[[str], float]) -> list[float]:
    try:
        numbers = [read(word) for word in words(text)]
    except ValueError:
        numbers = [math.nan]
    if not numbers or not all(0 < number <= MAX_LOAD for number in numbers):
        raise typer.BadParameter(
            f"{text!r} is not a list such as 1,4,16, of numbers above 0 and up to {MAX_LOAD}.",
            param_hint=flag,
        )
    return numbers


def _read_prompts(path: Path) -> list["Messages"]:
    from instep._cli.prompt_file import read_chats

    def plain(messages: Sequence["Message"]) -> "Messages":
        # Encoding raises for a lone surrogate, which JSON can hold but a request cannot.
        return [
            {"role": m.role.encode().decode(), "content": m.text.encode().decode()}
            for m in messages
        ]

    if not (chats := read_chats(path, plain, MAX_LINE_BYTES)):
        raise InstepError(f"--prompts {str(path)!r} is empty; expected one prompt a line.")
    return chats


def _check_plot(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        expected = ", ".join(_PLOT_SUFFIXES)
        raise typer.BadParameter(
            f"{str(path)!r} must end in one of {expected}.", param_hint="--plot"
        )
    if not importlib.util.find_spec("matplotlib"):
        raise InstepError("--plot needs matplotlib. Install it: pip install 'instep[plot]'")


def _check_outputs(prompts: Path | None, outputs: dict[str, Path | None]) -> None:
    """Tries each output before the run, so that a bad path cannot lose its results."""
    taken = {prompts.resolve(): "--prompts"} if prompts else {}
    for flag, path in outputs.items():
        if path is None:
            continue
        if (other := taken.setdefault(path.resolve(), flag)) != flag:
            raise InstepError(f"{flag} and {other} name the same file. Choose another.")
        try:
            is_new = not os.path.lexists(path)
            path.open("ab").close()
            if is_new:
                path.unlink()
        except OSError as error:
            raise InstepError(f"Cannot write {flag} {str(path)!r}: {error.strerror}.") from None


def _allow_many_sockets() -> None:
    import resource

    with contextlib.suppress(ValueError, OSError):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _title(session: "Session") -> str:
    return f"{session.model} at {session.endpoint.url}"


def _save(session: "Session", json_file: Path | None, plot_file: Path | None) -> None:
    import json

    from instep._bench.summary import summarize

    record = {
        "url": session.endpoint.url,
        "model": session.model,
        "notes": session.notes,
        "levels": [asdict(summarize(trial)) for trial in session.trials],
    }
    try:
        if json_file == _STDOUT:
            print(json.dumps(record, indent=2))
        elif json_file:
            json_file.write_text(json.dumps(record, indent=2) + "\n")
        if plot_file:
            from instep._bench.plot import plot

            plot(session.trials, printable(_title(session)), plot_file)
    except OSError as error:
        raise InstepError(f"Cannot write the results: {error}.") from None
