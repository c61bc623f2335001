"""Checks a builder against a full-size checkpoint's names and shapes, with no weights in memory."""

import copy
import re

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from instep_core.config import EngineConfig
from instep_workers.layers.weight_loader import LoadState, WeightLoader
from instep_workers.models.registry import builder_for
from instep_workers.sharding.shard import Shard


def _read_config(config):
    return AutoConfig.for_model(**copy.deepcopy(config))


def saved_shapes(config, auto_class=AutoModelForCausalLM):
    """The shape of each tensor that transformers would save for this config.json."""
    with torch.device("meta"):
        model = auto_class.from_config(_read_config(config))
    tensors = {k: v for k, v in model.state_dict().items() if k not in model.all_tied_weights_keys}
    return {name: tuple(t.shape) for name, t in revert_weight_conversion(model, tensors).items()}


class _Shapes:
    """A checkpoint whose tensors take no memory."""

    def __init__(self, saved):
        self.names = saved

    def kind(self, name):
        return "BF16"

    def read(self, name):
        return torch.zeros(()).expand(self.names[name])


def rehearse(config, saved, shard=None, preprocessor=None):
    """What a rank would take from a checkpoint with these shapes."""
    state = LoadState(
        checkpoint=_Shapes(saved),
        backend=None,
        config=EngineConfig(model="any"),
        shard=shard or Shard(),
        preprocessor=preprocessor or {},
    )
    builder_for(config)(_read_config(config), WeightLoader(state))
    return state


def assert_reads_whole_checkpoint(
    config, auto_class=AutoModelForCausalLM, unused=None, preprocessor=None
):
    """Every saved tensor is asked for, but those that match `unused`. Returns the `LoadState`."""
    saved = saved_shapes(config, auto_class)
    state = rehearse(config, saved, preprocessor=preprocessor)
    expected = {k: shape for k, shape in saved.items() if not (unused and re.search(unused, k))}
    wrong = sorted(state.used.items() ^ expected.items())
    assert not wrong, f"{len(wrong)} tensors are only asked for or only saved, such as {wrong[:6]}"
    return state
