"""LoRA adapters as PEFT saves them, and as llama.cpp's converter would."""

import json

import gguf
import torch
from safetensors.numpy import load_file
from transformers import AutoConfig

from instep_core.checkpoint.adapter_files import read_adapter
from instep_core.checkpoint.model_files import resolve_model
from instep_workers.check.models.adapters import write_adapter
from tests.support.gguf_files import Contents
from tests.support.gguf_layouts import layout_of


def snapshot(source, model):
    return read_adapter(str(source), resolve_model(str(model)))


def random_adapter(model, folder, seed=0, **kind):
    return snapshot(write_adapter(model, folder, seed, **kind), model)


@torch.no_grad()
def with_peft(oracle, folder, strength, **settings):
    """Adapts the model in place, with weights as after training. `unload()` undoes that."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    adapted = get_peft_model(oracle, LoraConfig(**settings)).eval()
    for name, tensor in adapted.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            tensor.normal_(0, strength)
        elif "magnitude" in name:
            tensor.mul_(1 + strength * torch.randn_like(tensor))
    adapted.save_pretrained(folder)
    return adapted


def converter_layout(model):
    layout = layout_of(AutoConfig.from_pretrained(model))
    # The converter treats its attention as Llama's, although nothing is rotated.
    layout.paired_rows |= layout.config.model_type == "nemotron_h"
    return layout


def convert_adapter(folder, model):
    """What the converter does to a weight's rows it does to B, and to its columns, to A."""
    layout, tensors = converter_layout(model), {}
    number = next(n for n, name in gguf.MODEL_ARCH_NAMES.items() if name == layout.architecture)
    names = gguf.get_tensor_name_map(number, layout.config.num_hidden_layers)
    for name, tensor in load_file(folder / "adapter_model.safetensors").items():
        module, _, part = name.removeprefix("base_model.model.").partition(".lora_")
        weight, is_a = f"{module}.weight".replace("language_model.", ""), "A" in part
        if is_a == ("out_proj" in module):
            tensor = layout.change(weight, tensor)
        tensor = tensor.T if part == "embedding_A" else tensor
        tensors[f"{layout.rename(weight, names)}.lora_{'a' if is_a else 'b'}"] = tensor
    alpha = json.loads((folder / "adapter_config.json").read_text())["lora_alpha"]
    settings = {
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": float(alpha),
    }
    return Contents(layout.architecture, settings, tensors)
