"""Golden bits: an engine id survives an upgrade only because these tests say that the bits do."""

import json
from functools import partial
from itertools import cycle
from pathlib import Path

import pytest

from instep_core.config import EngineConfig
from instep_workers import fingerprint
from instep_workers.startup.build import start_engine
from tests.golden.models import CASES, bits, save_named_llama
from tests.support.ranks import Groups

RECORD = Path(__file__).with_name(f"numerics-{fingerprint.NUMERICS_VERSION}.json")
ADVICE = (
    "If the change is meant, raise NUMERICS_VERSION, delete the old record, run "
    "`python -m tests.golden` and tell users in CHANGELOG.md."
)


def named_engine_id(folder, **settings):
    config = EngineConfig(
        model=str(save_named_llama(folder)), device="cpu", **{"cache_tokens": 512} | settings
    )
    return start_engine(config)[1].engine_id


@pytest.fixture(scope="module")
def groups():
    groups = Groups()
    yield groups
    groups.close_engines()
    groups.close()


@pytest.mark.parametrize("case", CASES)
def test_the_bits_are_those_of_this_numerics_version(case, tmp_path):
    assert bits(case, tmp_path) == json.loads(RECORD.read_text())[case], ADVICE


_FORMATS = [case for case in CASES if case.split("/")[0] == "llama" and "rope" not in case]


@pytest.mark.parametrize(("case", "ranks"), list(zip(_FORMATS, cycle((2, 3, 4)))))
def test_ranks_give_the_same_bits_in_every_weight_format(case, ranks, tmp_path, groups):
    found = bits(case, tmp_path, partial(groups.engine, tensor_parallel=ranks))
    assert groups.close_engines() == []
    assert found == json.loads(RECORD.read_text())[case]


def test_the_engine_id_names_the_arithmetic_and_nothing_else(tmp_path, monkeypatch):
    recorded = json.loads(RECORD.read_text())["engine id"]
    assert named_engine_id(tmp_path) == recorded
    others = {"threads": 2, "cache_tokens": 1024, "step_tokens": 17, "draft": "ngram"}
    assert named_engine_id(tmp_path, **others) == recorded
    assert named_engine_id(tmp_path, dtype="float16") != recorded
    assert named_engine_id(tmp_path, kv_dtype="int16") == recorded
    assert named_engine_id(tmp_path, kv_dtype="float16") != recorded
    assert named_engine_id(tmp_path, kv_dtype="q8_0") != recorded
    monkeypatch.setattr(fingerprint, "NUMERICS_VERSION", 0)
    assert named_engine_id(tmp_path) != recorded
