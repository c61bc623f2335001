"""Every architecture takes LoRA adapters by transformers' module names."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.batch import NO_SLOT
from instep_kernels.cpu.backend import CpuBackend
from instep_kernels.low_rank import MAX_RANK
from instep_kernels.reference.backend import ReferenceBackend
from instep_workers.layers.adaptable import why_fixed
from instep_workers.layers.adapters import LoraWeights
from instep_workers.loading.load import load_split
from tests.support.adapted import (
    PROMPT,
    adapted_logits,
    load,
    logits_on_ranks,
    random_adapter,
    stepper,
)
from tests.support.engines import SMALL_VOCAB
from tests.support.family_checks import BOUND
from tests.support.models import save_random_model
from tests.support.oracle import load_oracle, oracle_table

QUERIES = "model.layers.0.self_attn.q_proj"


def layers_of(oracle):
    kinds = torch.nn.Linear, torch.nn.Embedding
    found = {name: each for name, each in oracle.named_modules() if isinstance(each, kinds)}
    return {name: each for name, each in found.items() if not why_fixed(name)}


def adapter_for(layers, loaded):
    """By transformers' names, which may not be the checkpoint's."""
    return random_adapter({name: loaded.adapters.module(name) for name in layers})


def merge(layer, lora):
    lookup = isinstance(layer, torch.nn.Embedding)
    weight = (layer.weight.T if lookup else layer.weight) + lora.scale * lora.b @ lora.a
    if lora.magnitude is not None:
        weight = weight * (lora.magnitude / weight.norm(dim=1))[:, None]
    layer.weight = torch.nn.Parameter(weight.T if lookup else weight)


def check_against_merged(folder, backend=None):
    oracle, (loaded, backend) = load_oracle(folder), load(folder, backend, dtype="float32")
    layers, step = layers_of(oracle), stepper(loaded, backend)
    weights, bare = adapter_for(layers, loaded), step(None)
    for name, layer in layers.items():
        merge(layer, weights[name])
    # The program was compiled before the adapter came.
    loaded.adapters.install(7, loaded.adapters.prepare(weights))
    found, wanted = step(7).double().log_softmax(-1), oracle_table(oracle, PROMPT)
    assert (found - wanted).abs().max() < BOUND
    assert (bare.log_softmax(-1) - wanted).abs().max() > 100 * BOUND
    assert torch.equal(step(NO_SLOT), bare)


def test_an_adapter_on_every_layer_equals_merged_weights(model):
    check_against_merged(model)


@pytest.mark.parametrize("backend", [CpuBackend, ReferenceBackend])
def test_dora_comes_before_biases_and_tied_modules_are_adapted_apart(tmp_path, backend):
    settings = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    save_random_model(tmp_path, vocab_size=SMALL_VOCAB, **settings)
    check_against_merged(tmp_path, backend())


def test_ranks_give_the_bits_of_one(model):
    loaded, backend = load(model)
    weights = random_adapter(loaded.adapters.modules)
    assert torch.equal(
        logits_on_ranks(model, weights, 2, 2), adapted_logits(loaded, backend, weights)
    )


@pytest.mark.parametrize("tied", [False, True])
def test_a_quantised_base_is_close_and_equal_on_ranks(tmp_path, tied):
    save_random_model(tmp_path, vocab_size=SMALL_VOCAB, tie_word_embeddings=tied)
    exact, rounded = load(tmp_path), load(tmp_path, quantize="q8_0")
    weights = random_adapter(exact[0].adapters.modules)
    found, wanted = (adapted_logits(*each, weights) for each in (rounded, exact))
    assert (found - wanted).norm() < 0.05 * (stepper(*exact)(None) - wanted).norm()
    assert torch.equal(logits_on_ranks(tmp_path, weights, 3, 1, quantize="q8_0"), found)


def test_a_split_model_takes_an_adapter_on_both_sides(llama):
    whole, backend = load(llama)
    weights, cpu, other = random_adapter(whole.adapters.modules), CpuBackend(), CpuBackend()
    split = load_split(EngineConfig(model=str(llama)), cpu, other, 1)
    split.adapters.install(0, split.adapters.prepare(weights))
    found = stepper(split, other)(0, stepper(split.host, cpu)(0))
    assert torch.equal(found, adapted_logits(whole, backend, weights))


@pytest.mark.parametrize(
    ("family", "name", "message"),
    [
        ("llama", "model.layers.9.mlp.up_proj", "no such linear layer"),
        ("llama", "model.norm", "no such linear layer"),
        ("qwen3_moe", "model.layers.1.mlp.experts.0.up_proj", "routed experts"),
        ("deepseek_v3", "model.layers.0.self_attn.kv_b_proj", "latent attention"),
        ("llama", "model.vision_tower.encoder.layers.0.mlp.fc1", "image encoder"),
    ],
)
def test_a_module_that_cannot_be_adapted_is_refused_by_name(small_model, family, name, message):
    lora = LoraWeights(torch.ones(1, 8), torch.ones(8, 1), 1)
    with pytest.raises(ConfigError, match=f"{name}.*{message}"):
        load(small_model(family))[0].adapters.prepare({name: lora})


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "idefics3", "qwen3_vl"])
def test_no_module_of_an_image_encoder_is_listed(vision_model, family):
    """Each one that is listed changes the answer to a text."""
    loaded, backend = load(vision_model(family))
    step = stepper(loaded, backend)
    bare = step(None)
    for name, lora in random_adapter(loaded.adapters.modules).items():
        loaded.adapters.install(0, loaded.adapters.prepare({name: replace(lora, magnitude=None)}))
        assert not torch.equal(step(0), bare), name


def test_bad_weights_are_refused(llama):
    slots = load(llama)[0].adapters
    good, module = random_adapter(slots.modules)[QUERIES], slots.module(QUERIES)
    wide = torch.ones(MAX_RANK + 1, module.inputs), torch.ones(module.outputs, MAX_RANK + 1)
    faults = [
        ("shapes", replace(good, a=good.a[:, 1:])),
        ("shapes", replace(good, b=good.b.flatten())),
        ("rank", LoraWeights(*wide, 1)),
        ("rank", replace(good, a=good.a[:0], b=good.b[:, :0])),
        ("finite", replace(good, b=good.b / 0)),
        ("finite", replace(good, a=(good.a / 0).bfloat16())),
        ("finite", replace(good, scale=float("nan"))),
        ("finite", replace(good, scale=1e39)),
        ("type", replace(good, a=good.a.int())),
        ("magnitudes", replace(good, magnitude=torch.ones(3))),
    ]
    for message, lora in faults:
        with pytest.raises(ConfigError, match=message) as caught:
            slots.check({QUERIES: lora})
        assert QUERIES in str(caught.value)
    with pytest.raises(ConfigError, match="twice"):
        slots.check({QUERIES: good, f"language_model.{QUERIES}": good})


def test_dora_refuses_a_base_whose_file_has_changed(llama, tmp_path):
    path = shutil.copytree(llama, tmp_path / "model") / "model.safetensors"
    slots = load(path.parent)[0].adapters
    lora = random_adapter(slots.modules)[QUERIES]
    dora = {QUERIES: replace(lora, magnitude=torch.ones(len(lora.b)))}
    slots.prepare(dora)
    save_file({name: 2 * tensor for name, tensor in load_file(path).items()}, path)
    with pytest.raises(ConfigError, match="changed or gone"):
        slots.prepare(dora)
    path.unlink()
    with pytest.raises(ConfigError, match="changed or gone"):
        slots.prepare(dora)
