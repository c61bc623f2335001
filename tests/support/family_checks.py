"""Checks that every family takes: its special features matter, and its real sizes build."""

import json
import math
import shutil

import numpy as np
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from instep_workers.loading.hf_compat import with_usual_names
from instep_workers.sharding.shard import Shard
from tests.support.engines import fresh_engine, random_prompt
from tests.support.meta import rehearse, saved_shapes
from tests.support.oracle import load_oracle, oracle_logprobs

BOUND = 1e-3
PROMPT = random_prompt(70)


def edited_copy(model, folder, settings=None, tensors=None):
    """With `settings` added to config.json. `tensors` maps a name's ending to what changes it."""
    shutil.copytree(model, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | (settings or {})))
    weights = load_file(model / "model.safetensors")
    for ending, change in (tensors or {}).items():
        changed = {name: change(t) for name, t in weights.items() if name.endswith(ending)}
        assert changed, ending
        weights |= changed
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def distance(served, original, prompt=PROMPT):
    """The largest difference from transformers' log-probabilities for `original`."""
    ours = fresh_engine(served, dtype="float32").prompt_logprobs(prompt)
    return np.abs(ours - oracle_logprobs(load_oracle(original), prompt)).max()


def assert_dropping_fails(model, folder, settings=None, tensors=None):
    """A build that overlooked what this edit takes away would miss the bound by far."""
    assert distance(edited_copy(model, folder / "edited", settings, tensors), model) > 10 * BOUND


def assert_builds_at_full_size(config, billions, auto_class=AutoModelForCausalLM):
    """Every tensor that transformers saves is asked for in its shape, on one rank and on two."""
    saved = with_usual_names(saved_shapes(config, auto_class))
    assert rehearse(config, saved).used == saved
    assert rehearse(config, saved, Shard(tp_size=2, tp_rank=1)).used == saved
    assert math.isclose(sum(map(math.prod, saved.values())) / 1e9, billions, rel_tol=0.02)
