"""Why a request or a run failed."""

from typing import Literal

import orjson

from instep_core.errors import InstepError

FailureKind = Literal["unreachable", "tls", "timeout", "cut_off", "stream_error", "bad_reply"]

_QUOTED_CHARACTERS = 300
_ADVICE: dict[FailureKind | int, str] = {
    "unreachable": "Check the URL, and that the server is running.",
    "tls": "Check that the port speaks TLS, and pass a private authority's file as --tls-ca.",
    "timeout": "Lower the load, or raise --timeout.",
    "cut_off": "The server or a proxy dropped the connection. Read its log.",
    "stream_error": "Read the server's log.",
    "bad_reply": "Check that the URL is that of an OpenAI-compatible API.",
    401: "Pass the server's key in INSTEP_API_KEY.",
    403: "Check that the key may use this model.",
    404: "Check --model, and the URL's path: it usually ends in /v1.",
    413: "Send shorter prompts.",
    429: "The server is full, or limits this key. Lower --concurrency or --rate.",
    503: "The server is starting, draining or full.",
}


class BenchmarkError(InstepError):
    """The run cannot give a figure that means what it says."""


class RequestError(BenchmarkError):
    def __init__(self, kind: FailureKind | int, message: str) -> None:
        """`kind` is the HTTP status, if the server refused the request."""
        super().__init__(message)
        self.kind = kind

    @property
    def advice(self) -> str:
        if self.kind in _ADVICE:
            return _ADVICE[self.kind]
        if int(self.kind) < 400:
            return "Pass the URL that it redirects to."
        if int(self.kind) < 500:
            return "Check --model, and that the prompts and answers fit the model's context."
        return "Read the log of the server, or of a proxy before it."


def complaint(body: bytes) -> str:
    """What a server said was wrong, from any of the usual layouts of an error."""
    try:
        said = orjson.loads(body)
    except orjson.JSONDecodeError:
        said = body.decode(errors="replace")
    for field in ("error", "message", "detail"):
        if isinstance(said, dict) and said.get(field):
            said = said[field]
    text = said if isinstance(said, str) else orjson.dumps(said).decode()
    return " ".join(text.split())[:_QUOTED_CHARACTERS] or "(no text)"
