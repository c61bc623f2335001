import logging

from tests.support.fake_worker import wait_until
from tests.support.router_client import COMPLETIONS, RouterClient


def test_a_real_worker_logs_the_request_id_and_no_text(served, caplog):
    for package in ("instep_router", "instep_workers"):
        caplog.set_level(logging.DEBUG, package)
    body = {"prompt": "marzipan", "max_tokens": 4, "grammar": 'start: "marzipan" <|absent|>'}
    with RouterClient(served) as client:
        failed = client.post(COMPLETIONS, json=body, headers={"X-Request-Id": "order-3"})
    assert "cannot be enforced" in failed.text

    def packages():
        named = (r for r in caplog.records if getattr(r, "request_id", None) == "order-3")
        return {record.name.partition(".")[0] for record in named}

    wait_until(lambda: packages() == {"instep_router", "instep_workers"})
    assert "marzipan" not in caplog.text + str([vars(record) for record in caplog.records])
