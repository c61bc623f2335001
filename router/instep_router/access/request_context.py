"""What is known of the request that the current task serves, beyond what its body says."""

import contextlib
import hashlib
import re
import time
import uuid
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, Protocol

from instep_core.runtime.logs import current_request_id
from instep_core.tenants import Tenant
from instep_router.access.keyring import Terms
from instep_router.access.rates import Rates
from instep_router.types.events import Usage
from instep_router.types.timeline import Timeline

Frontend = Literal["http", "grpc"]

REQUEST_ID_HEADER = "x-request-id"
_REQUEST_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:/+=-]{0,127}")


@dataclass(frozen=True, slots=True)
class Caller:
    owner: str = ""
    """A digest of the caller's API key. Empty on a server that asks for none."""
    admin: bool = False
    terms: Terms = field(default_factory=Terms)
    tenant: Tenant = field(default_factory=Tenant)
    rates: Rates = field(default_factory=Rates, compare=False)

    def private_salt(self, cache_salt: str) -> str:
        """Keeps each key's cached prefixes apart, since a hit reveals an earlier prompt."""
        if not self.owner:
            return cache_salt
        return hashlib.sha256(f"{self.owner}:{cache_salt}".encode()).hexdigest()


class GenerationStats(Protocol):
    """What the access log and traces read of a request's `Generation`."""

    id: str
    model: str
    priority: int
    timeline: Timeline

    @property
    def usage(self) -> Usage: ...


@dataclass(slots=True, kw_only=True)
class RequestContext:
    """One HTTP or gRPC call: its id, caller and outcome. The access log reads it at the end."""

    request_id: str
    caller: Caller = Caller()
    began: float = field(default_factory=time.monotonic)
    trace_headers: dict[str, str] = field(default_factory=dict)
    model: str = ""
    """The served model that the request turned out to be for. Never an alias or an adapter."""
    generation: GenerationStats | None = None
    proto_names: bool = False
    """Whether errors name fields as the .proto files do, rather than as HTTP and Python do."""
    forwarded: bool = False
    """Whether another router answered, which then logs and counts the request."""
    wrote: bool = False
    """Whether it may have changed a context, even if it then failed."""
    error_code: str | None = None
    error_param: str | None = None

    @classmethod
    def of(cls, headers: dict[str, str]) -> "RequestContext":
        given = headers.get(REQUEST_ID_HEADER, "")
        return cls(
            request_id=given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex,
            trace_headers={k: headers[k] for k in ("traceparent", "tracestate") if k in headers},
        )


_current: ContextVar[RequestContext | None] = ContextVar("request_context", default=None)


def current_request() -> RequestContext:
    """Outside a frontend's request, the caller has no key and is no administrator."""
    return _current.get() or RequestContext(request_id="")


@contextlib.contextmanager
def serving(context: RequestContext) -> Iterator[RequestContext]:
    """Tasks that start inside the block belong to the same request."""
    current, logged = _current.set(context), current_request_id.set(context.request_id)
    try:
        yield context
    finally:
        # Timers keep the context of the request that set them, and must not keep its images too.
        context.generation = None
        current_request_id.reset(logged)
        _current.reset(current)
