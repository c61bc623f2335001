"""Spans, as a collector receives them over OTLP."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from instep_core.errors import ConfigError
from instep_proto.v1 import inference_pb2 as pb
from instep_proto.v1.inference_pb2_grpc import InferenceServiceStub
from instep_router.observability import traces
from tests.support.fake_worker import FakeWorker, serve, wait_until
from tests.support.router_client import COMPLETIONS, RouterClient

PARENT = "00f067aa0ba902b7"
HTTP_TRACE, GRPC_TRACE, UNSAMPLED = ("a1" * 16, "b2" * 16, "c3" * 16)


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        scopes = (scope for resource in request.resource_spans for scope in resource.scope_spans)
        self.spans += (span for scope in scopes for span in scope.spans)
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture(autouse=True)
def no_outer_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def collector(monkeypatch):
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
    yield collector
    server.stop(None)


def test_spans_join_the_callers_trace(collector):
    with contextlib.ExitStack() as stack:
        served = stack.enter_context(serve(worker := FakeWorker()))
        client = stack.enter_context(RouterClient(served))
        for parent in (f"00-{HTTP_TRACE}-{PARENT}-01", f"00-{UNSAMPLED}-{PARENT}-00", "damaged"):
            body = {"prompt": "marzipan", "max_tokens": 3}
            assert client.post(COMPLETIONS, json=body, headers={"traceparent": parent}).is_success

        worker.hold_after = 1
        channel = stack.enter_context(grpc.insecure_channel(served.grpc_target))
        stream = InferenceServiceStub(channel).StreamGenerate(
            pb.StreamGenerateRequest(prompt="marzipan"),
            metadata=[("traceparent", f"00-{GRPC_TRACE}-{PARENT}-01")],
        )
        next(stream)
        served.attach("w1", spare := FakeWorker())
        worker.lost = True
        wait_until(lambda: spare.jobs)
        list(stream)

    by_trace = {}
    for span in collector.spans:
        by_trace.setdefault(span.trace_id.hex(), {})[span.name] = span
    assert len(by_trace) == 3  # A damaged header begins a trace of its own.
    assert UNSAMPLED not in by_trace
    for trace, name, tokens, events in [
        (HTTP_TRACE, f"POST {COMPLETIONS}", 3, []),
        (GRPC_TRACE, "instep.v1.InferenceService/StreamGenerate", 16, ["failover"]),
    ]:
        root = by_trace[trace].pop(name)
        assert root.parent_span_id.hex() == PARENT
        attributes = {pair.key: pair.value for pair in root.attributes}
        assert attributes["gen_ai.usage.output_tokens"].int_value == tokens
        assert [event.name for event in root.events] == events
        stages = [by_trace[trace][stage] for stage in ("queue", "prompt", "generation")]
        assert {stage.parent_span_id for stage in stages} == {root.span_id}
        inner = [t for s in stages for t in (s.start_time_unix_nano, s.end_time_unix_nano)]
        moments = [root.start_time_unix_nano, *inner, root.end_time_unix_nano]
        assert moments == sorted(moments)
    assert "marzipan" not in str(collector.spans)


def test_tracing_is_off_unless_a_collector_is_named(monkeypatch, caplog):
    assert traces.open_tracer() is None
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "pigeon")
    with pytest.raises(ConfigError, match="'pigeon'; expected grpc"):
        traces.open_tracer()

    monkeypatch.setitem(traces._EXPORTERS, "pigeon", "not_installed")
    assert traces.open_tracer() is None
    assert "instep[otel]" in caplog.text
