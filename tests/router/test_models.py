"""Several models behind one pair of ports, with a scripted worker for each."""

import asyncio
from dataclasses import replace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import instep
from instep_proto.v1 import cluster_pb2, cluster_pb2_grpc
from instep_router.config import RouterConfig
from instep_router.server import RouterServer
from tests.support.contexts import ContextClient, ok, refusal
from tests.support.fake_worker import MODEL, FakeWorker, serve, wait_until

SCRIPTS = {"a": (100,), "b": (200,)}
HELLO = [{"role": "user", "content": "Hello"}]
ROUTES = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 1},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 1},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 16},
    "/v1/messages": {"messages": HELLO, "max_tokens": 1},
    "/completion": {"prompt": "Hello", "n_predict": 1},
}


@pytest.fixture(scope="module")
def served():
    with serve(served_model_name="a", others=["b"], max_jobs_per_worker=2) as served:
        yield served


@pytest.fixture
def workers(served):
    workers = {name: FakeWorker(script) for name, script in SCRIPTS.items()}
    routers = dict(zip(workers, served.server.catalog.routers, strict=True))
    for name, worker in workers.items():
        served.call(routers[name].pool.attach, f"of-{name}", worker.info, worker)
    yield workers
    for name, router in routers.items():
        served.call(
            lambda name=name, router=router: router.pool.detach(f"of-{name}", crashed=False)
        )


@pytest.fixture
def client(served, workers):
    with ContextClient(served) as client:
        yield client


@pytest.mark.parametrize("route", ROUTES)
def test_a_request_reaches_only_its_models_worker(client, workers, route):
    assert ok(client.post(route, json=ROUTES[route] | {"model": "b"}))["model"] == "b"
    assert [len(worker.jobs) for worker in workers.values()] == [0, 1]
    assert "'a' or 'b'" in refusal(client.post(route, json=ROUTES[route] | {"model": "c"}), 404)


def test_the_python_client_takes_a_model(served, workers):
    with instep.Client(served.grpc_target) as client:
        assert client.generate("x", max_tokens=1).choices[0].token_ids == (100,)
        assert client.generate("x", max_tokens=1, model="b").choices[0].token_ids == (200,)
        assert client.chat_batch([HELLO], max_tokens=1, model="b", progress=False)[0].choices[
            0
        ].token_ids == (200,)
        chunks = client.stream_chat(HELLO, max_tokens=1, model="b")
        assert [each.token_ids for chunk in chunks for each in chunk.choices] == [(200,)]
        with client.create_context(model="b") as context:
            context.append("x")
            assert context.generate(max_tokens=1).choices[0].token_ids == (200,)
            assert context.read().model == client.info(model="b").name == "b"
        for call in (client.info, client.reset, lambda model: client.tokenize("x", model=model)):
            with pytest.raises(instep.InvalidRequestError, match="'a' or 'b'"):
                call(model="c")


def test_a_context_and_its_forks_keep_their_model(client, workers):
    name = client.create(model="b", tokens=[7])
    fork = client.do(name, "fork")["id"]
    client.do(fork, "generate", max_tokens=2)
    assert (client.read(fork)["model"], client.tokens(fork)) == ("b", [7, 200, 200])
    assert "belongs to 'b'" in refusal(client.call(name, "generate", model="a"), 400)
    assert workers["a"].jobs == workers["a"].questions == []


def test_a_stored_response_goes_on_with_another_model(client, workers):
    body = ROUTES["/v1/responses"]
    first = ok(client.post("/v1/responses", json=body | {"model": "b"}))["id"]
    assert ok(client.get(f"/v1/responses/{first}"))["model"] == "b"
    ok(client.post("/v1/responses", json=body | {"model": "a", "previous_response_id": first}))
    assert len(workers["a"].jobs[0].prompt) > len(workers["b"].jobs[0].prompt)


def test_a_reset_is_of_one_model_or_of_all(client, workers):
    assert ok(client.post("/v1/cache/reset", json={"model": "b"})) == {"workers": 1}
    assert [len(worker.questions) for worker in workers.values()] == [0, 1]
    assert ok(client.post("/v1/cache/reset")) == {"workers": 2}


def test_a_full_queue_refuses_only_its_own_model(client, workers):
    workers["a"].hold_after = 0
    with client.open_request(prompt="x"), client.open_request(prompt="y"):
        wait_until(lambda: len(workers["a"].live) == 2)
        refusal(client.post("/v1/completions", json={"prompt": "z"}), 429)
        ok(client.post("/v1/completions", json={"prompt": "z", "model": "b"}))
    for name, labels in (
        ("requests_rejected_total", {"reason": "overloaded"}),
        ("front_requests_total", {"code": "overloaded", "front": "http"}),
    ):
        assert [client.metric(name, model=model, **labels) for model in workers] == [1, 0]


def test_the_server_is_healthy_while_any_model_is(served, client, workers):
    with grpc.insecure_channel(served.grpc_target) as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch(
            health_pb2.HealthCheckRequest(), timeout=60
        )
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        asked = cluster_pb2.GetClusterRequest(model="b")
        [worker] = cluster_pb2_grpc.ClusterServiceStub(channel).GetCluster(asked).workers
        assert (worker.id, worker.model) == ("of-b", "b")

        workers["a"].lost = True
        wait_until(lambda: client.get("/health?model=a").status_code == 503)
        ok(client.get("/health"))
        assert ok(client.get("/v1/cluster"))["models"] == [
            {"id": "a", "serving": False},
            {"id": "b", "serving": True},
        ]
        workers["b"].lost = True
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        refusal(client.get("/health"), 503)


def test_top_shows_each_model_apart(served, client):
    from rich.console import Console

    from instep._cli.client.top_stats import fetch_stats
    from instep._cli.client.top_view import view

    before = fetch_stats(client)
    ok(client.post("/v1/completions", json={"prompt": "z", "model": "b", "max_tokens": 3}))
    now = fetch_stats(client)
    name = "generated_tokens_total"
    gains = [now.by_model[m].metrics[name] - before.by_model[m].metrics[name] for m in "ab"]
    assert gains == [0, 3]
    assert fetch_stats(client, "b").metrics[name] == now.by_model["b"].metrics[name]
    with (console := Console(width=200)).capture() as screen:
        console.print(view(before, now))
    assert screen.get().count("serving  1 of 1 workers ready") == 2


@pytest.mark.parametrize("fault", ["files", "adapter"])
def test_a_model_that_cannot_open_leaves_the_others_served(tmp_path, fault):
    good = RouterConfig(model=MODEL, http_port=0, grpc_port=0)
    changes = {"model": str(tmp_path)} if fault == "files" else {"lora": (f"x={tmp_path}",)}
    server = RouterServer(replace(good, served_model_name="bad", **changes), others=[good])

    async def check():
        await server.start()
        try:
            assert [model.name for model in await server.catalog.models()] == [MODEL]
            # Another model never answers in the place of the first.
            for name in ("bad", ""):
                with pytest.raises(instep.UnavailableError, match="'bad' could not start"):
                    await server.catalog.find(name)
        finally:
            await server.stop()

    asyncio.run(check())
