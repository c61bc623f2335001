"""`instep plan` answers from a config.json, and says what it does not know."""

import json

import pytest
from typer.testing import CliRunner

from instep._cli import app
from instep_core.errors import ConfigError
from tests.support.plans import LLAMA_8B, config_folder

SHALLOW = LLAMA_8B | {"num_hidden_layers": 2}


def plan(*arguments):
    result = CliRunner().invoke(app, ["plan", *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_json_has_the_fullest_ranks_counts_at_the_top(tmp_path):
    model = config_folder(tmp_path, SHALLOW)
    found = json.loads(plan(model, "--gpu", "A100-80GB", "--tensor-parallel", "2", "--json"))
    assert (found["fits"], found["gpu"], found["tensor_parallel"]) == (True, "a100", 2)
    assert min(found["step_bytes"], found["exchanged_bytes"], found["decode_launches"]) > 0
    parts = ("weight", "step", "graph", "spare", "overhead", "free")
    assert sum(found[f"{part}_bytes"] for part in parts) == found["usable_bytes"]
    assert found["smallest"]["tensor_parallel"] == 1


def test_a_q8_0_cache_holds_nearly_twice_the_tokens(tmp_path):
    model = config_folder(tmp_path, SHALLOW), "--gpu", "l4", "--step-tokens", "64", "--json"
    plain, small = (json.loads(plan(*model, "--kv-dtype", kind)) for kind in ("auto", "q8_0"))
    assert 1.75 < small["cache_tokens"] / plain["cache_tokens"] < 2
    assert small["decode_launches"] == plain["decode_launches"]


def test_a_layout_that_does_not_fit_comes_with_one_that_does(tmp_path):
    config_folder(tmp_path, SHALLOW | {"intermediate_size": 32 * 14336})
    model = str(tmp_path / "config.json"), "--gpu", "rtx-4090", "--step-tokens", "64"
    split = plan(*model)
    assert "fits on 1 x rtx-4090 (--gpu-layers 1)" in split and "In host memory" in split
    text = plan(*model, "--gpu-layers", "2")
    assert "does not fit on 1 x rtx-4090" in text and "Missing" in text
    assert "The smallest layout that fits is --tensor-parallel 2" in text


def test_a_context_longer_than_the_cache_is_explained(tmp_path):
    model = config_folder(tmp_path, SHALLOW | {"model_type": "mistral", "sliding_window": 1024})
    text = plan(model, "--gpu", "rtx-4090", "--step-tokens", "64", "--gpu-memory-fraction", "0.2")
    assert "a context of up to 131,072" in text
    assert "sliding window keep only its last 1,024 tokens" in text


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        ({}, ["--gpu", "h1000"], "'h1000' is not known.*a100.*h100.*b200"),
        ({}, [], "--gpu is missing.*h100"),
        ({"model_type": "gpt2"}, ["--gpu", "h100"], "'gpt2' is not supported.*llama.*qwen3"),
        ({"hidden_size": "wide"}, ["--gpu", "h100"], "configuration of .* is not valid"),
        ({"num_attention_heads": 0}, ["--gpu", "h100"], "num_attention_heads is 0; expected 1"),
        ({"intermediate_size": -1}, ["--gpu", "h100"], "configuration of .* is not valid"),
        ({}, ["--gpu", "l4", "--gpu-layers", "auto", "--tensor-parallel", "2"], "has 2 ranks"),
        ({}, ["--gpu", "h100", "--max-context", "200000"], "200000.*131072"),
    ],
)
def test_bad_input_is_named(tmp_path, config, flags, words):
    with pytest.raises(ConfigError, match=words):
        plan(config_folder(tmp_path, SHALLOW | config), *flags)


@pytest.mark.parametrize("value", ["0", "-1", "half", "1.5", ""])
def test_gpu_layers_is_a_number_or_auto(value):
    result = CliRunner().invoke(app, ["plan", "any", "--gpu", "l4", "--gpu-layers", value])
    assert result.exit_code == 2 and "neither auto nor" in result.output
