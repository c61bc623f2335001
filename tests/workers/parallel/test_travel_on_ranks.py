"""Blocks are the same on every layout of ranks."""

from contextlib import closing
from dataclasses import replace

import pytest

from instep_core.config import EngineConfig
from instep_core.kv_messages import Peer
from instep_workers.check.driver import DriverPeers
from instep_workers.check.models.pairs import PAIRS
from instep_workers.startup.build import start_engine
from tests.support.engines import SAMPLED, Driver, random_prompt
from tests.support.ranks import LAYOUTS, PIPELINE, TENSOR

PROMPT = random_prompt(90)
SAMPLING = replace(SAMPLED, max_tokens=8)


def relay(groups, model, layouts, **settings):
    """Each layout loads the prompt from the one before it, starting and ending with one rank."""
    # The default drafter's depth follows the time that steps take.
    settings = {"draft": "none", "kv_load": "always", "cache_tokens": 512, "threads": 1} | settings
    config = EngineConfig(model=str(model), **settings)

    def fetch(driver):
        answer = driver.generate(PROMPT, SAMPLING, peer=Peer("last"))
        assert driver.loaded_tokens() == {"peer": len(PROMPT) - 1}
        assert (answer.bits, answer.accepted) == (expected.bits, expected.accepted)
        return DriverPeers(last=driver)

    first = Driver(start_engine(config)[0])
    expected, peers = first.generate(PROMPT, SAMPLING), DriverPeers(last=first)
    for layout in layouts:
        peers = fetch(groups.engine(model, peers=peers, **settings, **layout))
    with closing(start_engine(config, peers=peers)[0]) as last:
        fetch(Driver(last))


def test_from_a_peer_with_another_layout(groups, model):
    relay(groups, model, [TENSOR, PIPELINE])


@pytest.mark.parametrize(
    "layout", [{"tensor_parallel": 3}, LAYOUTS["both"]], ids=["repeated key heads", "both"]
)
def test_more_ranks(groups, llama, layout):
    relay(groups, llama, [layout])


def test_an_8_bit_cache(groups, llama):
    relay(groups, llama, [TENSOR], kv_dtype="q8_0")


@pytest.mark.parametrize("pair", ["eagle3-sliding", "mtp-hybrid", "mtp-latent"])
def test_a_draft_heads_layers(groups, tmp_path, pair):
    target, draft = PAIRS[pair](tmp_path)
    relay(groups, target, [TENSOR, PIPELINE], draft=str(draft), draft_tokens=2)
