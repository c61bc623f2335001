import json
import logging
import shutil
import socket
import subprocess
import time

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse, HealthListRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from instep_core.errors import ConfigError
from instep_proto.v1 import inference_pb2 as pb
from tests.support.fake_worker import serve, wait_until

SERVICE = "instep.v1.InferenceService"


def begin(frontend, streamed, timeout=None, **options):
    if streamed:
        request = pb.StreamGenerateRequest(prompt="Hi", options=options)
        return frontend.stub.StreamGenerate(request, timeout=timeout)
    request = pb.GenerateRequest(prompt="Hi", options=options)
    return frontend.stub.Generate.future(request, timeout=timeout)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("tokens_before", [0, 3])
@pytest.mark.parametrize("ending", [StatusCode.CANCELLED, StatusCode.DEADLINE_EXCEEDED])
def test_an_abandoned_call_cancels_its_jobs(frontend, caplog, streamed, tokens_before, ending):
    frontend.worker.hold_after = tokens_before
    grpc.channel_ready_future(frontend.channel).result(10)
    call = begin(frontend, streamed, 1 if ending == StatusCode.DEADLINE_EXCEEDED else None, n=2)
    wait_until(lambda: len(frontend.worker.jobs) == 2)
    if ending == StatusCode.CANCELLED:
        call.cancel()

    wait_until(lambda: len(frontend.worker.cancelled) == 2)
    assert set(frontend.worker.cancelled) == {job.id for job in frontend.worker.jobs}
    assert call.code() == ending
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


def test_cancelling_a_stream_that_is_not_being_read_cancels_its_jobs(make_frontend, caplog):
    # With a small fixed window, the server is blocked in a write when the call ends.
    frontend = make_frontend(("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024))
    frontend.worker.hold_after = 400
    call = begin(frontend, streamed=True, logprobs=20, max_tokens=500)
    wait_until(lambda: any(len(answer) == 400 for _, answer in list(frontend.worker.live.values())))
    call.cancel()

    wait_until(lambda: frontend.worker.cancelled)
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


def test_health_follows_readiness_and_draining(empty_front):
    frontend = empty_front()
    health = HealthStub(frontend.channel)
    watch = health.Watch(HealthCheckRequest(service=SERVICE), timeout=30)

    def statuses():
        watched, checked = next(watch), health.Check(HealthCheckRequest())
        listed = health.List(HealthListRequest()).statuses[SERVICE]
        return {watched.status, checked.status, listed.status}

    assert statuses() == {HealthCheckResponse.NOT_SERVING}
    frontend.served.attach("w0", frontend.worker)
    assert statuses() == {HealthCheckResponse.SERVING}

    frontend.worker.hold_after = 1
    running = begin(frontend, streamed=False, max_tokens=4)
    wait_until(lambda: frontend.worker.jobs)
    drained = frontend.served.submit(frontend.served.server.router.drain(30))
    assert statuses() == {HealthCheckResponse.NOT_SERVING}
    assert begin(frontend, streamed=False).code() == StatusCode.UNAVAILABLE
    frontend.worker.hold_after = None
    assert running.result(10).usage.completion_tokens == 4
    drained.result(10)


def test_health_of_an_unknown_service(frontend):
    health, request = HealthStub(frontend.channel), HealthCheckRequest(service="other")
    assert health.Check.future(request).code() == StatusCode.NOT_FOUND
    assert next(health.Watch(request)).status == HealthCheckResponse.SERVICE_UNKNOWN


def test_reflection_describes_every_listed_service(frontend):
    database = ProtoReflectionDescriptorDatabase(frontend.channel)
    pool = DescriptorPool(database)
    services = {name: pool.FindServiceByName(name) for name in database.get_services()}

    assert {SERVICE, "instep.v1.ClusterService", "grpc.health.v1.Health"} <= set(services)
    assert services[SERVICE].methods_by_name["StreamChat"].server_streaming


def test_the_message_limit_is_the_body_limit(empty_front):
    limit = 6 * 2**20  # Above gRPC's default, so that a misspelt option fails this test.
    frontend = empty_front(max_body_bytes=limit)
    frontend.served.attach("w0", frontend.worker)

    def code_at(size):
        message = {"role": "user", "parts": [{"image": bytes(size - 24)}]}
        request = pb.ChatRequest(model="m", messages=[message])
        assert request.ByteSize() == size
        return frontend.stub.Chat.future(request).code()

    assert code_at(limit) == StatusCode.NOT_FOUND
    assert code_at(limit + 1) == StatusCode.RESOURCE_EXHAUSTED
    assert begin(frontend, streamed=False, max_tokens=1).code() == StatusCode.OK


def test_a_long_call_survives_keepalive_pings(make_frontend):
    """Six pings during a silent call, as in three minutes with one every 30 seconds."""
    frontend = make_frontend(
        ("grpc.keepalive_time_ms", 1000), ("grpc.http2.max_pings_without_data", 0)
    )
    frontend.worker.hold_after = 0
    call = begin(frontend, streamed=False, max_tokens=2)
    time.sleep(6)  # With gRPC's defaults, the fourth ping closes the connection.
    frontend.worker.hold_after = None
    assert call.result(10).usage.completion_tokens == 2


def test_a_busy_port_is_one_clear_line(capfd):
    # This listener would share its port with a server that left SO_REUSEPORT on.
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ConfigError, match=f"{port}.*--grpc-port") as caught:
            serve(grpc_port=port).__enter__()
    assert "\n" not in str(caught.value)
    assert capfd.readouterr().err == ""


def test_the_port_cannot_be_shared(frontend):
    port = int(frontend.served.grpc_target.rpartition(":")[2])
    with pytest.raises(OSError, match="in use"):
        socket.create_server(("127.0.0.1", port), reuse_port=True)


@pytest.mark.grpcurl
def test_grpcurl_streams_a_chat_through_reflection(frontend):
    program = shutil.which("grpcurl")
    assert program, "grpcurl is not on PATH."
    frontend.worker.script = frontend.stub.Tokenize(
        pb.TokenizeRequest(prompt="Hello there!")
    ).tokens
    frontend.worker.step_seconds = 0.05

    def grpcurl(options):
        request = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "options": options})
        target = [frontend.served.grpc_target, f"{SERVICE}/StreamChat"]
        command = [program, "-plaintext", "-d", request, *target]
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)

    answer = grpcurl({"max_tokens": 3})
    assert answer.returncode == 0, answer.stderr
    *pieces, last = json.loads("[" + answer.stdout.replace("}\n{", "},{") + "]")
    assert "".join(piece["choices"][0].get("text", "") for piece in pieces) == "Hello there!"
    assert last["usage"]["completion_tokens"] == 3

    refused = grpcurl({"top_p": 7})
    assert "InvalidArgument" in refused.stderr
    assert '"field": "options.top_p"' in refused.stderr
