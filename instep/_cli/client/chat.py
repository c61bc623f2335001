"""`instep chat`."""

import contextlib
import io
import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer

from instep._cli.client.connection import ApiKey, RefusedError, TlsCa, Url, connect, raise_for_error
from instep._cli.terminal import print_error, printable

if TYPE_CHECKING:
    import httpx

_HELP = """\
/reset  Start a new conversation. The system message stays.
/help   Show this.
Ctrl-C stops an answer, and Ctrl-D leaves. Any other line goes to the model."""


def chat(
    url: Url = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default, the server's first.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", min=0, help="0 is greedy.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes a chat repeatable.")] = None,
    max_tokens: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The longest answer.")
    ] = None,
    api_key: ApiKey = None,
    tls_ca: TlsCa = None,
) -> None:
    """Talk to a running server. Each line of input is one turn; /help lists commands."""
    given = {"temperature": temperature, "seed": seed, "max_tokens": max_tokens}
    options = {name: value for name, value in given.items() if value is not None}
    messages = opening = [{"role": "system", "content": system}] if system else []
    interactive = sys.stdin.isatty()
    _tolerate_any_encoding()

    with connect(url, api_key, tls_ca) as client:
        found = raise_for_error(client.get(f"/v1/models/{quote(model or '', safe='')}".rstrip("/")))
        model = model or str(found.json()["data"][0]["id"])
        if interactive:
            print(f"{printable(model)}. /help lists commands; Ctrl-D leaves.", file=sys.stderr)
        for line in _typed_lines() if interactive else sys.stdin:
            if not line.strip():
                continue
            if line.strip() == "/help":
                print(_HELP, file=sys.stderr)
                continue
            if line.strip() == "/reset":
                messages = opening
                if interactive:
                    print("A new conversation.", file=sys.stderr)
                continue
            asked = [*messages, {"role": "user", "content": line.rstrip("\r\n")}]
            try:
                answer = _show_answer(client, {"model": model, "messages": asked, **options})
            except RefusedError as error:
                if not interactive:
                    raise
                print_error(str(error))
                continue
            if answer:
                messages = [*asked, {"role": "assistant", "content": answer}]


def _tolerate_any_encoding() -> None:
    if isinstance(sys.stdin, io.TextIOWrapper):
        encoding = sys.stdin.encoding if sys.stdin.isatty() else "utf-8-sig"
        sys.stdin.reconfigure(encoding=encoding, errors="replace")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` editing and history)

    while True:
        try:
            yield input("> ")
        except KeyboardInterrupt:
            print("\nCtrl-D leaves.", file=sys.stderr)
        except EOFError:
            print()
            return


def _show_answer(client: "httpx.Client", request: dict[str, Any]) -> str:
    """Prints the answer as it comes. After Ctrl-C, returns as much as was shown."""
    pieces: list[str] = []
    try:
        # No time limit: a long prompt, or a queue, may take minutes. Leaving cancels the request.
        body = {**request, "stream": True}
        with client.stream("POST", "/v1/chat/completions", json=body, timeout=None) as response:
            for piece in _pieces(raise_for_error(response)):
                pieces.append(piece)
                print(printable(piece), end="", flush=True)
    except KeyboardInterrupt:
        pass
    finally:
        if pieces:
            print(flush=True)
    return "".join(pieces)


def _pieces(response: "httpx.Response") -> Iterator[str]:
    for line in _lines(response):
        if not line.startswith(b"data:"):
            continue
        data = line.removeprefix(b"data:").strip()
        if data == b"[DONE]":
            return
        event = json.loads(data)
        if "error" in event:
            raise RefusedError(event["error"]["message"])
        for choice in event["choices"]:
            if text := choice["delta"].get("content"):
                yield text
    raise RefusedError("The server closed the stream before the answer ended.")


def _lines(response: "httpx.Response") -> Iterator[bytes]:
    """Splits at line feeds only. httpx also splits at U+2028, which an answer may hold."""
    rest = b""
    for chunk in response.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines
