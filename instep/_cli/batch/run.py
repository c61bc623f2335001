"""`instep run`."""

import contextlib
import io
import os
import stat
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import typer

from instep._cli.batch.batch_file import dump, read_lines
from instep._cli.flags import ModelArgument, with_settings
from instep._cli.terminal import printable
from instep_core.errors import InstepError

_SECONDS_BETWEEN_LOGGED_UPDATES = 10


@with_settings
def run(
    model: ModelArgument,
    input_file: Annotated[
        Path,
        typer.Option("--input", metavar="FILE", help="JSON requests, one a line; - for stdin."),
    ],
    output_file: Annotated[
        Path | None,
        typer.Option("--output", metavar="FILE", help="Where results go. By default, stdout."),
    ] = None,
    **given: Any,
) -> None:
    """Answer a file of chat or completion requests with MODEL, without a server.

    Results come in order, one a line. A bad line is reported by number, and the rest go on.
    """
    from instep._api.loop import Loop
    from instep._local.config import read_settings

    engine, config = read_settings(model, given)
    output_file = None if output_file == Path("-") else output_file
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(_open_input(input_file))
        # Opened now to learn that it can be, but emptied only when the model has loaded.
        target = stack.enter_context(_open_output(output_file)) if output_file else None
        _refuse_same_file(source, target or sys.stdout.buffer)
        total = _count(source, config.max_body_bytes)
        if total == 0:
            raise InstepError(f"--input {str(input_file)!r} is empty; expected one request a line.")

        from instep._cli.batch.batch_answers import answer_lines
        from instep._local.transport import start_router

        loop = stack.enter_context(contextlib.closing(Loop()))
        router = start_router(loop, engine, config)
        if target and _stat_if_regular(target):
            target.truncate(0)
        results = answer_lines(loop, router, read_lines(source, config.max_body_bytes))
        answered, failed = _write(results, total, target or sys.stdout.buffer)
    print(f"{answered} answered, {failed} failed.", file=sys.stderr)
    if failed:
        raise typer.Exit(1)


def _open_input(path: Path) -> io.BufferedReader:
    try:
        if path == Path("-"):
            return open(sys.stdin.fileno(), "rb", closefd=False)
        return path.open("rb")
    except OSError as error:
        raise InstepError(f"Cannot read --input {str(path)!r}: {error.strerror}.") from None


def _open_output(path: Path) -> BinaryIO:
    try:
        return path.open("ab")
    except OSError as error:
        raise InstepError(f"Cannot write --output {str(path)!r}: {error.strerror}.") from None


def _stat_if_regular(file: BinaryIO) -> os.stat_result | None:
    with contextlib.suppress(OSError):
        if stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
            return status
    return None


def _refuse_same_file(source: BinaryIO, target: BinaryIO) -> None:
    read, written = _stat_if_regular(source), _stat_if_regular(target)
    if read and written and os.path.samestat(read, written):
        raise InstepError("The output is the input file. Choose another --output.")


def _count(source: io.BufferedReader, limit: int) -> int | None:
    """How many requests there are. None for a pipe, which can be read only once."""
    if not _stat_if_regular(source):
        return None
    start = source.tell()
    total = sum(1 for _ in read_lines(source, limit))
    source.seek(start)
    return total


def _write(results: Iterable[Any], total: int | None, target: BinaryIO) -> tuple[int, int]:
    """Returns how many were answered and how many failed."""
    from tqdm import tqdm

    answered = failed = 0
    pause = 0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOGGED_UPDATES
    for result in tqdm(results, total=total, unit="request", mininterval=pause):
        try:
            with tqdm.external_write_mode() if target.isatty() else contextlib.nullcontext():
                target.write(dump(result) + b"\n")
                target.flush()
        except OSError as error:
            # Or what is still buffered would fail again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), target.fileno())
            problem = f"Cannot write the result of line {result['line']}: {error.strerror}."
            raise InstepError(problem) from None
        if result["error"]:
            failed += 1
            message = " ".join(printable(result["error"]["message"]).split())
            tqdm.write(f"Line {result['line']}: {message}", file=sys.stderr)
        else:
            answered += 1
    return answered, failed
