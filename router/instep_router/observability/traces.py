"""OpenTelemetry spans, made once a request has ended, so that tokens cost nothing more."""

import importlib
import logging
import os
import time
from collections.abc import Mapping
from typing import Any

from instep_core.errors import ConfigError
from instep_router.access.request_context import RequestContext

logger = logging.getLogger(__name__)

_EXPORTERS = {"grpc": "grpc", "http/protobuf": "http"}
_SERVER_FAULTS = ("internal_error", "unavailable")
# From the log's fields to the attributes that OpenTelemetry has a name for.
_ATTRIBUTES = {
    "reply_id": "gen_ai.response.id",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
}


def open_tracer() -> "Tracer | None":
    """None unless the standard variables name a collector."""
    off = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    if off or os.environ.get("OTEL_TRACES_EXPORTER") == "none" or not _setting("ENDPOINT"):
        return None
    protocol = _setting("PROTOCOL") or "grpc"
    if protocol not in _EXPORTERS:
        raise ConfigError(
            f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}; expected {' or '.join(_EXPORTERS)}."
        )
    try:
        module = f"opentelemetry.exporter.otlp.proto.{_EXPORTERS[protocol]}.trace_exporter"
        return Tracer(importlib.import_module(module).OTLPSpanExporter())
    except ImportError:
        # Some platforms set these variables for every program, so this must not stop a server.
        logger.warning("No traces go to the OTLP endpoint. For them, `pip install instep[otel]`.")
        return None


def _setting(name: str) -> str | None:
    prefix = "OTEL_EXPORTER_OTLP_"
    return os.environ.get(f"{prefix}TRACES_{name}") or os.environ.get(prefix + name)


class Tracer:
    """Exports a span for each request, with children for its queue, prompt and generation."""

    def __init__(self, exporter: Any) -> None:
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        resource = Resource.create({"service.name": "instep"})
        self._provider = TracerProvider(
            resource=resource.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
        )
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("instep")

    def record(self, context: RequestContext, fields: Mapping[str, Any], now: float) -> str:
        """Returns the trace's id."""
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        epoch = time.time() - time.monotonic()

        def nanoseconds(moment: float) -> int:
            return int((epoch + moment) * 1e9)

        span = self._tracer.start_span(
            fields["route"],
            TraceContextTextMapPropagator().extract(context.trace_headers),
            trace.SpanKind.SERVER,
            {_ATTRIBUTES.get(k, f"instep.{k}"): v for k, v in fields.items() if v != ""},
            start_time=nanoseconds(context.began),
        )
        if fields["code"] in _SERVER_FAULTS:
            span.set_status(trace.StatusCode.ERROR, fields["code"])
        if (generation := context.generation) and span.is_recording():
            span.set_attribute("gen_ai.response.model", generation.model)
            for move in generation.timeline.moves:
                details = {"choice": move.choice, "from": move.source, "to": move.target}
                span.add_event("failover", details, nanoseconds(move.at))  # type: ignore[arg-type]
            within = trace.set_span_in_context(span)
            for name, start, end in generation.timeline.stages(now):
                stage = self._tracer.start_span(name, within, start_time=nanoseconds(start))
                stage.end(nanoseconds(end))
        span.end(nanoseconds(now))
        return trace.format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        """Blocks while the last spans are sent."""
        self._provider.shutdown()
