"""A caller who stalls is dropped after `client_timeout`, and holds up nobody meanwhile."""

import socket
import threading

import grpc
import pytest
from grpc import StatusCode

from instep_proto.v1 import inference_pb2 as pb
from instep_proto.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.fake_worker import FakeWorker, serve, wait_until
from tests.support.router_client import COMPLETIONS, RouterClient

PATIENCE = 1.0
HEAD = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\n".encode()
LONG = {"max_tokens": 20_000, "logprobs": 20}


@pytest.fixture(scope="module")
def served():
    with serve(client_timeout=PATIENCE) as served:
        yield served


@pytest.fixture
def worker(served):
    worker = FakeWorker(max_context=32768)
    served.attach("w0", worker)
    return worker


@pytest.fixture
def client(served, worker):
    with RouterClient(served) as client:
        yield client


def connect(client, data):
    connection = socket.create_connection((client.base_url.host, client.base_url.port), timeout=60)
    connection.sendall(data)
    return connection


def test_a_stalled_upload_is_dropped(client):
    silent = [connect(client, data) for data in (b"", b"\r\n")]
    begun = [connect(client, data) for data in (HEAD, HEAD + b"Content-Length: 90\r\n\r\n{")]
    assert client.complete(max_tokens=1).status_code == 200
    for connection in (*silent, *begun):
        with connection, connection.makefile("rb") as answer:
            said = answer.read()
        if connection in silent:
            assert said == b""
        else:
            assert said.startswith(b"HTTP/1.1 408")
            assert b"--client-timeout" in said


def test_a_trickle_does_not_keep_an_upload_alive(client):
    with connect(client, HEAD + b"Content-Length: 900000\r\n\r\n") as connection:

        def refused():
            try:
                connection.send(b" ")
            except OSError:
                return True
            return False

        wait_until(refused, 60)


def test_a_stalled_grpc_upload_is_refused(served, worker):
    done = threading.Event()

    def nothing():
        done.wait()
        yield from ()

    with grpc.insecure_channel(served.grpc_target) as channel:
        call = channel.stream_unary("/instep.v1.InferenceService/Generate").future(nothing())
        try:
            assert call.code() == StatusCode.INVALID_ARGUMENT
            assert "--client-timeout" in call.details()
        finally:
            done.set()


def test_an_unread_answer_is_stopped(served, client, worker):
    worker.tokens_per_report, worker.hold_after = 1000, 16_000
    # A small fixed window, as a client has once its own buffers are full.
    window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with (
        client.open_request(prompt="Hi", stream=True, **LONG),
        grpc.insecure_channel(served.grpc_target, window) as channel,
    ):
        stub = InferenceServiceStub(channel)
        unread = stub.StreamGenerate(pb.StreamGenerateRequest(prompt="Hi", options=LONG))
        wait_until(lambda: len(worker.jobs) == 2, 60)
        stalled = {job.id for job in worker.jobs}
        assert client.complete(max_tokens=3).status_code == 200
        assert stub.Generate(pb.GenerateRequest(prompt="Hi")).usage.completion_tokens == 16

        wait_until(lambda: set(worker.cancelled) == stalled, 60)
        with pytest.raises(grpc.RpcError, match="left unread") as caught:
            list(unread)
        assert caught.value.code() == StatusCode.UNAVAILABLE


def test_waiting_for_a_worker_is_not_the_callers_stall(served, client, worker):
    worker.hold_after = 1
    with (
        client.open_request(prompt="Hi", max_tokens=2) as http,
        grpc.insecure_channel(served.grpc_target) as channel,
    ):
        request = pb.StreamGenerateRequest(prompt="Hi", options={"max_tokens": 2})
        stream = InferenceServiceStub(channel).StreamGenerate(request)
        next(stream)
        wait_until(lambda: len(worker.jobs) == 2)
        with connect(client, b"") as clock:  # It is dropped once the time has passed.
            assert clock.recv(1) == b""
        worker.hold_after = None
        assert http.recv(12) == b"HTTP/1.1 200"
        assert list(stream)[-1].usage.completion_tokens == 2
