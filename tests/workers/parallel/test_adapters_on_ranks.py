"""Every rank gets its share of an adapter, in pieces, and drops it when rank 0 does."""

import math
from dataclasses import replace

import pytest

from instep_workers.check.adapters import mixed_requests
from instep_workers.check.exactness import one_by_one, together
from instep_workers.check.models.pairs import PAIRS
from tests.support.engines import fresh_engine
from tests.support.lora_files import random_adapter
from tests.support.ranks import LAYOUTS


@pytest.mark.parametrize(
    ("layout", "pair"),
    [("tensor", "mtp-hybrid"), ("both", "ngram-dense")],
)
def test_a_mixed_batch_equals_lone_runs_on_one_rank(layout, pair, groups, tmp_path, monkeypatch):
    monkeypatch.setattr("instep_workers.parallel.adapters._PIECE_BYTES", 5000)
    model, draft = PAIRS[pair](tmp_path)
    requests = mixed_requests(model, tmp_path)
    requests = [x._replace(sampling=replace(x.sampling, max_tokens=8)) for x in requests]
    expected = [answer.bits for answer in one_by_one(fresh_engine(model), requests)]
    driver = groups.engine(model, draft=draft, draft_tokens=2, **LAYOUTS[layout])
    driver.engine.adapters.max_adapters = 2

    broken = random_adapter(model, tmp_path / "broken", strength=math.inf)
    assert "not all finite" in str(driver.generate((3, 4), adapter=broken).error)
    assert [answer.bits for answer in together(driver, requests)] == expected
    load = driver.engine.load()
    assert load.adapter_evictions_total and not load.drafter_failures_total
