"""What the router and the commands show of the workers' GPUs and fingerprints."""

from dataclasses import replace

import httpx
from prometheus_client import CollectorRegistry, Counter
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from instep._cli import app
from instep_core.gpu_messages import GpuLoad
from instep_router.observability import gpu_metrics
from tests.support.fake_worker import FakeWorker, serve
from tests.support.server import eventually

HOT = GpuLoad(
    rank=0,
    host="a",
    uuid="GPU-1",
    memory_used_bytes=3 * 2**30,
    memory_capacity_bytes=80 * 2**30,
    utilization_ratio=0.5,
    temperature_celsius=90,
    power_watts=300.2,
    throttled_by=("thermal",),
)
LOST = GpuLoad(
    rank=1, host="b", uuid="GPU-2", responding=False, last_xid=79, errors_total={"xid": 1}
)


def shown(served, name, *labels):
    families = text_string_to_metric_families(httpx.get(f"{served.url}/metrics").text)
    return {
        " ".join(sample.labels[label] for label in labels): sample.value
        for family in families
        for sample in family.samples
        if sample.name == f"instep_{name}"
    }


def worker_with(*gpus):
    (worker := FakeWorker()).totals = {"gpus": gpus}
    return worker


def test_every_ranks_gpu_is_shown_and_its_errors_outlive_the_worker():
    with serve(worker := worker_with(HOT, LOST)) as served:
        responding = eventually(lambda: shown(served, "gpu_responding", "worker", "rank", "host"))
        assert responding == {"w0 0 a": 1, "w0 1 b": 0}
        assert shown(served, "gpu_temperature_celsius", "gpu") == {"GPU-1": 90}
        throttled = shown(served, "gpu_throttled", "reason")
        assert throttled == {"power_cap": 0, "thermal": 1, "hardware": 0}
        [status] = httpx.get(f"{served.url}/v1/cluster").json()["workers"]
        assert status["gpus"][1]["errors_total"] == {"xid": 1}
        for command in (["status"], ["top", "--once", "--interval", "0.1"]):
            output = CliRunner().invoke(app, [*command, "--url", served.url]).output
            lines = [" ".join(line.split()) for line in output.splitlines()]
            assert "w0 0 a 50% 3.0/80.0 90C 300 slowed: thermal" in lines
            assert "w0 1 b - - - - not responding, Xid 79" in lines

        worker.lost = True
        eventually(lambda: not shown(served, "gpu_responding", "gpu"))
        served.attach("w1", worker_with(replace(LOST, errors_total={"xid": 2})))
        eventually(lambda: shown(served, "gpu_responding", "gpu"))
        errors = shown(served, "gpu_errors_total", "gpu", "kind")
        assert len(errors) == 8
        assert {labels: count for labels, count in errors.items() if count} == {"GPU-2 xid": 3}


def test_the_counters_of_gpus_long_gone_make_room(monkeypatch):
    monkeypatch.setattr(gpu_metrics, "MAX_GPUS", 2)
    counter = Counter("errors", "", ["gpu", "kind"], registry=CollectorRegistry())
    errors = gpu_metrics.GpuErrors(counter)
    for uuid in "abac":
        errors.observe((), [replace(HOT, uuid=uuid)])
    assert {sample.labels["gpu"] for sample in counter.collect()[0].samples} == {"a", "c"}


def test_workers_are_counted_by_fingerprint():
    workers = [FakeWorker(engine_id=name) for name in ("old", "old", "new")]
    with serve(*workers, FakeWorker(engine_id="other", prefill_only=True)) as served:
        expected = {served.fingerprint("w0"): 2, served.fingerprint("w2"): 1}
        eventually(lambda: shown(served, "fingerprint_workers", "fingerprint") == expected)
