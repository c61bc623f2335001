"""Checkpoints that compressed-tensors writes, and what it reads back from them."""

import copy

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam


def group(preset, targets=("Linear",), **weights):
    scheme = preset_name_to_scheme(preset, list(targets))
    scheme.weights = scheme.weights.model_copy(update=weights)
    return scheme


def save_compressed(model, folder, *groups, ignore=("lm_head",)):
    """Rounds to the nearest code. Returns the quantised matrices as the library unpacks them."""
    model = copy.deepcopy(model)
    named = {f"group_{i}": each for i, each in enumerate(groups)}
    apply_quantization_config(model, QuantizationConfig(config_groups=named, ignore=list(ignore)))
    modules = {n: m for n, m in model.named_modules() if hasattr(m, "weight_scale")}
    for module in modules.values():
        _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {f"{name}.weight": module.weight.detach() for name, module in modules.items()}


@torch.no_grad()
def _calibrate(module):
    weight, settings = module.weight, module.quantization_scheme.weights
    overall = None
    if hasattr(module, "weight_global_scale"):
        overall = module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    groups = weight.reshape(*module.weight_scale.shape, -1)
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), settings, overall)
    module.weight_scale.copy_(scales)
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.copy_(zeros)
    if hasattr(module, "input_global_scale"):
        module.input_global_scale.fill_(1)
