"""What is known of the request that the current task serves, beyond what its body says."""

import contextlib
import re
import time
import uuid
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from instep_core.runtime.logs import current_request_id

if TYPE_CHECKING:
    from instep_router.requests.generation import Generation

Front = Literal["http", "grpc"]

REQUEST_ID_HEADER = "x-request-id"
_REQUEST_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:/+=-]{0,127}")


@dataclass(frozen=True, slots=True)
class Caller:
    owner: str = ""
    """Stands for the caller's key. Empty on a server that asks for none."""
    admin: bool = False


@dataclass(slots=True, kw_only=True)
class RequestContext:
    """A front fills it in as the request goes, and the journal reads it at the end."""

    request_id: str
    caller: Caller = Caller()
    began: float = field(default_factory=time.monotonic)
    trace_headers: dict[str, str] = field(default_factory=dict)
    generation: "Generation | None" = None
    error_code: str | None = None
    error_param: str | None = None

    @classmethod
    def of(cls, headers: dict[str, str]) -> "RequestContext":
        given = headers.get(REQUEST_ID_HEADER, "")
        return cls(
            request_id=given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex,
            trace_headers={k: headers[k] for k in ("traceparent", "tracestate") if k in headers},
        )


_current: ContextVar[RequestContext | None] = ContextVar("exchange", default=None)


def current_request() -> RequestContext:
    """Outside a front's request, the caller has no key and is no administrator."""
    return _current.get() or RequestContext(request_id="")


@contextlib.contextmanager
def serving(exchange: RequestContext) -> Iterator[RequestContext]:
    """Tasks that start inside the block belong to the exchange too."""
    current, logged = _current.set(exchange), current_request_id.set(exchange.request_id)
    try:
        yield exchange
    finally:
        current_request_id.reset(logged)
        _current.reset(current)
