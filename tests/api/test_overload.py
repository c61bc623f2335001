import pytest

import instep
from tests.support.fake_worker import FakeWorker, serve, wait_until
from tests.support.router_client import RouterClient


def test_priority_decides_who_is_refused_first_on_both_fronts():
    worker = FakeWorker()
    worker.hold_after = 1
    with (
        serve(worker, max_jobs_per_worker=4) as served,
        RouterClient(served) as http,
        instep.Client(served.grpc_target) as client,
    ):
        held = client.stream_generate("Hi", n=4, max_tokens=2)
        next(held)
        wait_until(lambda: len(worker.jobs) == 4)

        refused = http.complete(max_tokens=1)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        with pytest.raises(instep.OverloadedError) as caught:
            client.generate("Hi", max_tokens=1)
        assert caught.value.retry_after == 1

        assert http.complete(max_tokens=1, priority=-1).status_code == 200
        assert client.generate("Hi", max_tokens=1, priority=-1).usage.completion_tokens == 1
        assert [job.priority for job in worker.jobs[4:]] == [-1, -1]

        assert http.complete(priority=-101).json()["error"]["param"] == "priority"
        with pytest.raises(instep.InvalidRequestError, match="-100 to 100"):
            client.generate("Hi", priority=101)
