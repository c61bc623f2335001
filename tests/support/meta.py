"""Checks a builder against a full-size checkpoint's names and shapes, with no weights in memory."""

import copy
import re
from unittest.mock import Mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from instep_kernels.cache_layers import KvLayer, StateLayer
from instep_workers.models.registry import builder_for


def _read_config(config):
    return AutoConfig.for_model(**copy.deepcopy(config))


def saved_shapes(config, auto_class=AutoModelForCausalLM):
    """The shape of each tensor that transformers would save for this config.json."""
    with torch.device("meta"):
        model = auto_class.from_config(_read_config(config))
    tensors = {k: v for k, v in model.state_dict().items() if k not in model.all_tied_weights_keys}
    return {name: tuple(t.shape) for name, t in revert_weight_conversion(model, tensors).items()}


class ShapeParts:
    """Stands in for `Parts`, and notes what a builder asks for."""

    def __init__(self, saved, preprocessor):
        self.preprocessor = preprocessor
        self.backend = Mock()
        self.asked = {}
        self.cache_layers = []
        self._saved = saved
        self._prefix = ""

    def __getitem__(self, name):
        view = copy.copy(self)
        view._prefix += f"{name}."
        return view

    def __contains__(self, name):
        return self._prefix + name in self._saved

    def ignore(self):
        """What may go unread is for the test to say."""

    def tensor(self, name, *shape):
        self.asked[self._prefix + name] = shape
        return torch.zeros(()).expand(shape)

    def matrix(self, name, outputs, inputs, *, keep_precision=False):
        if f"{name}.bias" in self:
            self.tensor(f"{name}.bias", outputs)
        return self.tensor(f"{name}.weight", outputs, inputs)

    def stacked(self, name, count, outputs, inputs):
        return list(self.tensor(name, count, outputs, inputs))

    def vector(self, name, size):
        return self.tensor(name, size)

    def as_matrix(self, weight, bias=None):
        return weight

    def as_vector(self, values):
        return values

    def kv_layer(self, heads, head_size, window=None):
        self.cache_layers.append(KvLayer(heads, head_size, window))
        return self.cache_layers[-1]

    def state_layer(self, size):
        self.cache_layers.append(StateLayer(size))
        return self.cache_layers[-1]


def assert_reads_whole_checkpoint(
    config, auto_class=AutoModelForCausalLM, unused=None, preprocessor=None
):
    """Every saved tensor is asked for, but those that match `unused`. Returns the `ShapeParts`."""
    saved = saved_shapes(config, auto_class)
    parts = ShapeParts(saved, preprocessor or {})
    builder_for(config)(_read_config(config), parts)
    expected = {k: shape for k, shape in saved.items() if not (unused and re.search(unused, k))}
    wrong = sorted(parts.asked.items() ^ expected.items())
    assert not wrong, f"{len(wrong)} tensors are only asked for or only saved, such as {wrong[:6]}"
    return parts
