"""A worker reads a configuration as transformers does, without importing it."""

import json
import subprocess
import sys

import pytest
from huggingface_hub import constants
from transformers import AutoConfig, PreTrainedConfig

from instep_core.errors import ConfigError
from instep_workers.loading import model_config
from instep_workers.loading.source import read_config

GEMMA4 = {"model_type": "gemma4_text", "num_hidden_layers": 12}


@pytest.fixture
def children(tmp_path, monkeypatch):
    """The builds that ran in a child, in a process that acts as if it lacked transformers."""
    calls, run = [], model_config.run_builder
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(model_config, "has_transformers", lambda: False)
    monkeypatch.setattr(model_config, "_built", model_config._built.__wrapped__)
    monkeypatch.setattr(
        model_config, "run_builder", lambda *a, **k: calls.append(a) or run(*a, **k)
    )
    return calls


def assert_same(ours, theirs):
    for name in {*vars(theirs), *theirs.attribute_map} - set(theirs.per_layer_attributes or ()):
        if name.startswith("_") or not hasattr(theirs, name) or name == "id2label":
            continue
        if isinstance(value := getattr(theirs, name), PreTrainedConfig):
            assert_same(getattr(ours, name), value)
        else:
            assert json.dumps(getattr(ours, name)) == json.dumps(value), name


@pytest.mark.parametrize("family", ["llama", "qwen3_vl_moe", "nemotron_h", "gemma4", "bert"])
def test_settings_are_those_of_transformers(family):
    ours, theirs = read_config("m", {"model_type": family}), AutoConfig.for_model(family)
    assert_same(ours, theirs)
    assert ours.get_text_config().num_hidden_layers == theirs.get_text_config().num_hidden_layers


def test_a_setting_that_differs_between_layers_is_read_from_a_layer():
    ours, theirs = read_config("m", GEMMA4), AutoConfig.for_model(**GEMMA4)
    keys = [*range(12), "full_attention", "sliding_attention"]
    sizes = [ours.per_layer_config[key].head_dim for key in keys]
    assert sizes == [theirs.per_layer_config[key].head_dim for key in keys]
    assert len(set(sizes)) == 2
    with pytest.raises(ValueError, match="per-layer"):
        getattr(ours, "head_dim", None)

    odd = read_config("m", GEMMA4 | {"per_layer_config": {"5": {"head_dim": 64}}})
    with pytest.raises(ValueError, match="differs among the layers of type 'full_attention'"):
        odd.per_layer_config["full_attention"]


def test_a_child_builds_once_for_each_configuration_and_version(children, monkeypatch):
    saved = {"model_type": "llama", "dtype": "bfloat16", "rope_theta": 5.0}
    first = read_config("m", saved)
    first.rope_parameters["rope_theta"] = 0.0  # Builders change what they get.
    again = read_config("elsewhere", saved)
    assert len(children) == 1
    assert_same(again, AutoConfig.for_model("llama", rope_theta=5.0))

    with pytest.raises(ConfigError, match=r"of m is not valid: .*vocab_size"):
        read_config("m", saved | {"vocab_size": "many"})
    monkeypatch.setattr(model_config, "version", lambda package: "99")
    read_config("m", saved)
    assert len(children) == 3


def test_an_llm_imports_neither_transformers_nor_redis(text_model):
    program = (
        "import sys, instep\n"
        "with instep.LLM(sys.argv[1], threads=1, cache_tokens=1024) as llm:\n"
        "    llm.generate('Hi', max_tokens=1)\n"
        "print({'torch', 'transformers', 'sympy', 'redis'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, text_model], text=True)
    assert printed == "{'torch'}\n"


def test_a_text_config_in_a_family_that_has_none_is_ignored():
    config = read_config("m", {"model_type": "llama", "text_config": {"foo": 1}})
    assert config.get_text_config() is config
