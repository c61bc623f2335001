import contextlib
from types import SimpleNamespace

import grpc
import pytest

from instep_proto.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.fake_worker import FakeWorker, serve
from tests.support.router_client import RouterClient
from tests.support.vision import save_vision_model


@pytest.fixture(scope="package")
def folders(tmp_path_factory):
    return {
        family: save_vision_model(tmp_path_factory.mktemp(family), family, tokenizer=True)
        for family in ("gemma4", "idefics3", "qwen3_vl")
    }


@contextlib.contextmanager
def open_frontend(model, **config):
    worker = FakeWorker(vocab_size=49280, max_context=2048)
    with (
        serve(worker, model=str(model), **config) as served,
        RouterClient(served) as client,
        grpc.insecure_channel(served.grpc_target, [("grpc.enable_http_proxy", 0)]) as channel,
    ):

        def job_for(*messages):
            reply = client.chat(list(messages), max_tokens=1)
            assert reply.status_code == 200, reply.text
            return worker.jobs[-1]

        def refusal(*messages):
            reply = client.chat(list(messages), max_tokens=1)
            assert reply.status_code == 400, reply.text
            return reply.json()["error"]

        stub = InferenceServiceStub(channel)
        yield SimpleNamespace(
            served=served, worker=worker, client=client, stub=stub, job_for=job_for, refusal=refusal
        )


@pytest.fixture(scope="package")
def frontend(folders):
    """A router for the small Gemma, with a scripted worker."""
    with open_frontend(folders["gemma4"]) as frontend:
        yield frontend


@pytest.fixture(scope="package")
def make_frontend():
    return open_frontend
