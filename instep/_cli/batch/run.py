"""`instep run`."""

import contextlib
import fcntl
import io
import os
import stat
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import typer

from instep._cli.batch.batch_file import dump, read_lines
from instep._cli.batch.resume import Earlier, skip_answered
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
    resume: Annotated[
        bool, typer.Option("--resume", help="Keep the results in --output, and answer the rest.")
    ] = False,
    **given: Any,
) -> None:
    """Answer a file of requests with MODEL, without a server.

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
        regular = target is not None and _stat_if_regular(target) is not None
        if resume and not regular:
            raise InstepError("--resume needs --output to name a regular file.")
        if target and regular:
            _lock(target)
        total = _count(source, config.max_body_bytes)
        if total == 0:
            raise InstepError(f"--input {str(input_file)!r} is empty; expected one request a line.")
        lines = read_lines(source, config.max_body_bytes)
        earlier = skip_answered(output_file, lines) if resume and output_file else Earlier()
        if resume:
            print(f"Keeping {earlier.answered + earlier.failed} results.", file=sys.stderr)

        from instep._cli.batch.batch_answers import answer_lines
        from instep._local.transport import start_router

        loop = stack.enter_context(contextlib.closing(Loop()))
        router = start_router(loop, engine, config)
        if target and regular:
            target.truncate(earlier.size)
        results = answer_lines(loop, router, lines)
        answered, failed = _write(results, earlier, total, target or sys.stdout.buffer)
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


def _lock(target: BinaryIO) -> None:
    """A run that is thought dead may still be writing, and two would answer requests twice."""
    try:
        fcntl.flock(target, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InstepError("Another run is writing to --output. Wait for it, or end it.") from None
    except OSError:
        pass  # The file system has no locks.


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


def _write(
    results: Iterable[Any], earlier: Earlier, total: int | None, target: BinaryIO
) -> tuple[int, int]:
    """Returns how many were answered and how many failed, the earlier ones included."""
    from tqdm import tqdm

    answered, failed = earlier.answered, earlier.failed
    pause = 0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOGGED_UPDATES
    kept = answered + failed
    for result in tqdm(results, total=total, initial=kept, unit="request", mininterval=pause):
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
