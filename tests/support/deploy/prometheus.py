"""A real Prometheus on loopback."""

import contextlib
import math
import re
import subprocess

import httpx
import yaml

from tests.support.programs import program
from tests.support.server import eventually


@contextlib.contextmanager
def prometheus(targets, folder, job="instep", namespace="n"):
    """Gives a client of its API. The labels are those that a ServiceMonitor would give."""
    target = {"targets": targets, "labels": {"namespace": namespace}}
    scrape = {"job_name": job, "scrape_interval": "2s", "static_configs": [target]}
    (config := folder / "prometheus.yaml").write_text(yaml.dump({"scrape_configs": [scrape]}))
    flags = (f"--config.file={config}", f"--storage.tsdb.path={folder / 'data'}")
    with (log := folder / "prometheus.log").open("w") as stderr:
        command = [program("prometheus"), *flags, "--web.listen-address=127.0.0.1:0"]
        process = subprocess.Popen(command, stderr=stderr)

    def address():
        said = log.read_text()
        assert process.poll() is None, said
        return "ready to receive" in said and re.search(r'Listening on" .*address=(\S+)', said)

    try:
        with httpx.Client(base_url=f"http://{eventually(address)[1]}", trust_env=False) as api:
            api.timeout = 60
            yield api
    finally:
        process.kill()
        process.wait()


def evaluate(api, query, time=None):
    """Without NaN, which a panel shows as no data."""
    reply = api.get("/api/v1/query", params={"query": query, "time": time}).json()
    assert reply["status"] == "success", (query, reply)
    result = reply["data"]["result"]
    pairs = [result] if reply["data"]["resultType"] == "scalar" else [r["value"] for r in result]
    return [float(value) for _, value in pairs if math.isfinite(float(value))]
