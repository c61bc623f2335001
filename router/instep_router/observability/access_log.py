"""Leaves one log line, one count and perhaps one trace for each finished request."""

import logging
import re
import time
from collections.abc import Sequence
from itertools import product
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter

from instep_router.access.request_context import Frontend, RequestContext
from instep_router.observability.traces import Tracer

logger = logging.getLogger(__name__)

_COUNTED = (
    "ok",
    "cancelled",
    "invalid_request",
    "unauthenticated",
    "permission_denied",
    "overloaded",
    "unavailable",
    "internal_error",
)
# Not logged when they succeed, since dashboards call them every second.
_POLLED = ("GET /v1/cluster", "instep.v1.ClusterService/GetCluster")
# An unknown option is named as the caller spelled it, which could be any text.
_FIELD_NAME = re.compile(r"[a-z_][A-Za-z0-9_.\[\]]{0,79}")


class AccessLog:
    """The record of finished requests.

    It holds nothing that a caller wrote, except a well-formed request id or field name.
    """

    def __init__(
        self, registry: CollectorRegistry, tracer: Tracer | None, models: Sequence[str]
    ) -> None:
        self._tracer = tracer
        # Among several models, a request that is refused before its body is read belongs to none.
        self._unnamed = models[0] if len(models) == 1 else ""
        requests = Counter(
            "instep_front_requests",
            "Finished requests, by front and by how they ended. Probes are left out.",
            ("front", "code", "model"),
            registry=registry,
        )
        series = product(get_args(Frontend), _COUNTED, {*models, self._unnamed})
        self._counts = {labels: requests.labels(*labels) for labels in series}

    def record(
        self, context: RequestContext, frontend: Frontend, route: str, *, answered: bool
    ) -> None:
        """`answered` says that the whole reply went out."""
        code = context.error_code or ("ok" if answered else "cancelled")
        if (code == "ok" and route in _POLLED) or (context.forwarded and not context.error_code):
            return
        model = context.model or self._unnamed
        self._counts[frontend, code if code in _COUNTED else "invalid_request", model].inc()
        now = time.monotonic()
        fields: dict[str, Any] = {
            "request_id": context.request_id,
            "front": frontend,
            "route": route,
            "code": code,
            "key_id": context.caller.owner[:8],
            "seconds": round(now - context.began, 4),
        }
        if name := context.caller.terms.name:
            fields["key"] = name
        if model:
            fields["model"] = model
        if context.error_param and _FIELD_NAME.fullmatch(context.error_param):
            fields["param"] = context.error_param
        if generation := context.generation:
            usage, timeline = generation.usage, generation.timeline
            fields |= {
                "reply_id": generation.id,
                "priority": generation.priority,
                "prompt_tokens": usage.prompt_tokens,
                "cached_tokens": usage.cached_tokens,
                "completion_tokens": usage.completion_tokens,
                "workers": ",".join(sorted(set(timeline.workers.values()))),
                "failovers": len(timeline.moves),
            }
            for name, start, end in timeline.stages(now):
                fields[f"{name}_seconds"] = round(end - start, 4)
        if self._tracer:
            fields["trace_id"] = self._tracer.record(context, fields, now)
        logger.info("Finished a request", extra=fields)
