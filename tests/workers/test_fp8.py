"""FP8 checkpoints load as the weights that they stand for."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from instep_core.errors import ConfigError
from instep_kernels.quantization.blocks import FP8_KIND
from instep_workers.checkpoint.quantized import cut_out
from instep_workers.checkpoint.reader import FileCheckpoint, safetensors_entries
from tests.support.engines import SMALL_VOCAB, fresh_engine, random_prompt
from tests.support.models import save_random_model

LARGEST = 448


def compressed(**weights):
    weights = {"type": "float", "num_bits": 8, "strategy": "channel", **weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}


# The settings, the scales' suffix, and how many rows and columns one scale covers.
SCHEMES = {
    "tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, "_scale", 999, 999),
    "tiles": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "_scale_inv", 128, 128),
    "rows": (compressed(), "_scale", 1, 999),
    "groups": (compressed(strategy="group", group_size=128), "_scale", 1, 128),
}


def quantize(weight, rows, columns):
    """The FP8 tensor, its scales, and what the two stand for."""
    tiles = [band.split(columns, 1) for band in weight.split(rows)]
    scales = torch.tensor([[tile.abs().max() / LARGEST for tile in band] for band in tiles])
    spread = scales.repeat_interleave(rows, 0)[: len(weight)]
    spread = spread.repeat_interleave(columns, 1)[:, : weight.shape[1]]
    stored = (weight / spread).to(torch.float8_e4m3fn)
    return stored, scales.squeeze() if scales.numel() == 1 else scales, stored.float() * spread


def read(folder, tensors, name="w"):
    save_file(tensors, folder / "model.safetensors")
    return FileCheckpoint(safetensors_entries([folder / "model.safetensors"])).read(name)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_checkpoint_equals_the_floats_that_it_stands_for(tmp_path, scheme):
    settings, suffix, *tile = SCHEMES[scheme]
    shape = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64}
    plain, small = (
        save_random_model(tmp_path / name, vocab_size=SMALL_VOCAB, num_attention_heads=4, **shape)
        for name in ("plain", "small")
    )
    floats = load_file(plain / "model.safetensors")
    packed = dict(floats)
    for name in [name for name in floats if name.endswith("proj.weight")]:
        packed[name], packed[name + suffix], floats[name] = quantize(floats[name], *tile)
        packed[name.replace(".weight", ".input_scale")] = torch.tensor(0.5)
    packed["model.layers.0.self_attn.k_scale"] = torch.tensor(0.5)
    save_file(floats, plain / "model.safetensors")
    save_file(packed, small / "model.safetensors")
    config = json.loads((small / "config.json").read_text())
    (small / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))

    prompt = random_prompt(30)
    expected = fresh_engine(plain, dtype="float32")
    assert (
        fresh_engine(small, dtype="float32").generate(prompt).bits == expected.generate(prompt).bits
    )
    # The CPU has no FP8 kernel, and rounds them again to 8-bit integers.
    difference = fresh_engine(small).prompt_logprobs(prompt) - expected.prompt_logprobs(prompt)
    assert 0 < np.abs(difference).mean() < 0.1


def test_blocks_stay_as_they_are_where_there_is_a_kernel(tmp_path):
    stored, scales, meant = quantize(torch.randn(200, 384), 128, 128)
    weight = read(tmp_path, {"w": stored, "w_scale_inv": scales})
    assert weight.blocks([FP8_KIND]).rows.shape == (200, 3 * 132)
    assert weight.blocks().kind == "Q8_0"
    assert torch.equal(cut_out(weight[150:], None, [range(128, 384)]).floats(), meant[150:, 128:])


def test_stacked_experts_and_rows_that_are_no_whole_blocks(tmp_path):
    experts = [quantize(torch.randn(130, 200) * size, 128, 128) for size in (1, 10, 100)]
    stored, scales, meant = (torch.stack(part) for part in zip(*experts, strict=True))
    assert torch.equal(read(tmp_path, {"w": stored, "w_scale_inv": scales}), meant.bfloat16())


@pytest.mark.parametrize(
    ("scales", "complaint"), [({}, "has no scales"), ({"w_scale": torch.ones(5, 3)}, r"\[5, 3\]")]
)
def test_bad_scales_are_refused(tmp_path, scales, complaint):
    with pytest.raises(ConfigError, match=complaint):
        read(tmp_path, {"w": torch.ones(256, 256).to(torch.float8_e4m3fn), **scales})
