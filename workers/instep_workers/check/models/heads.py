"""Random heads, with random norm weights, saved as their makers save them."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, Gemma4AssistantForCausalLM

from instep_workers.check.models.families import FAMILIES, Settings
from instep_workers.check.models.text import randomize

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


def random_tensors(shapes: Mapping[str, Sequence[int]], seed: int = 1) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    noise = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {
        name: x * 1.5 / x.shape[-1] ** 0.5 if x.ndim > 1 else 1 + 0.3 * x
        for name, x in noise.items()
    }


def save_eagle3(
    folder: Path,
    target: Path,
    layout: str = "speculators",
    ids: Sequence[int] | None = (2, 0, 1),
    *,
    table: bool = False,
    layer: Settings | None = None,
    **flags: Any,
) -> Path:
    """`layout` is original, specforge or speculators, and `ids` are saved as they are.

    With `table` the head has its own embedding. `layer` overrides its decoder's settings.
    """
    text = AutoConfig.from_pretrained(target).get_text_config()
    settings: Settings = {
        "model_type": "llama",
        "vocab_size": text.vocab_size,
        "hidden_size": text.hidden_size,
        "intermediate_size": 88,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 20,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500.0,
        **(layer or {}),
    }
    vocab, hidden = settings["vocab_size"], settings["hidden_size"]
    read: int = flags.get("target_hidden_size") or hidden
    members = torch.arange(vocab) % 3 != 1
    members[:10] = True
    size = int(members.sum())
    own = {
        "input_layernorm": (hidden,),
        "hidden_norm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (80, 2 * hidden),
        "self_attn.k_proj": (40, 2 * hidden),
        "self_attn.v_proj": (40, 2 * hidden),
        "self_attn.o_proj": (hidden, 80),
        "mlp.gate_proj": (88, hidden),
        "mlp.up_proj": (88, hidden),
        "mlp.down_proj": (hidden, 88),
    }
    if settings["model_type"] == "qwen3":
        own |= {"self_attn.q_norm": (20,), "self_attn.k_norm": (20,)}
    prefix = "layers.0" if layout == "speculators" else "midlayer"
    shapes: dict[str, Sequence[int]] = {f"{prefix}.{name}": shape for name, shape in own.items()}
    shapes |= {"fc": (hidden, 3 * read), "norm": (hidden,), "lm_head": (size, hidden)}
    if flags.get("norm_before_fc"):
        shapes["input_norm"] = (3 * read,)
    if flags.get("fc_norm"):
        shapes |= {f"fc_norm.{i}": (read,) for i in range(3)}
    if table:
        shapes["embed_tokens"] = (vocab, hidden)
    tensors = random_tensors({f"{name}.weight": shape for name, shape in shapes.items()})
    tensors |= {"t2d": members, "d2t": members.nonzero().flatten() - torch.arange(size)}

    layouts: dict[str, Settings] = {
        "original": {"architectures": ["LlamaForCausalLM"], **settings},
        "specforge": {
            "architectures": ["LlamaForCausalLMEagle3"],
            "eagle_config": {LAYER_IDS: ids},
            **settings,
        },
        "speculators": {
            "architectures": ["Eagle3DraftModel"],
            "speculators_model_type": "eagle3",
            "transformer_layer_config": settings,
            LAYER_IDS: ids,
        },
    }
    config = layouts[layout]
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({**config, "draft_vocab_size": size, **flags}))
    if layout == "original":
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        save_file(tensors, folder / "model.safetensors")
    return folder


def add_mtp(target: Path, layers: int = 1) -> Path:
    """Gives a saved Qwen3.5 or Qwen3-Next the tensors that published checkpoints have."""
    tensors = load_file(target / "model.safetensors")
    root = "model.language_model" if "model.language_model.norm.weight" in tensors else "model"
    hidden, full = len(tensors[f"{root}.norm.weight"]), f"{root}.layers.1."
    shapes: dict[str, Sequence[int]] = {
        f"mtp.layers.{i}.{name.removeprefix(full)}": tensor.shape
        for i in range(layers)
        for name, tensor in tensors.items()
        if name.startswith(full)
    }
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        shapes[f"mtp.{norm}.weight"] = (hidden,)
    shapes["mtp.fc.weight"] = (hidden, 2 * hidden)
    added = {name: x - 1 if x.ndim == 1 else x for name, x in random_tensors(shapes).items()}
    save_file(tensors | added, target / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((target / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": layers}))
    return target


def add_numbered_mtp(target: Path) -> Path:
    """Gives a saved DeepSeek or GLM one more layer, like its last, as the published ones have."""
    tensors = load_file(target / "model.safetensors")
    config = json.loads((target / "config.json").read_text())
    count, hidden = config["num_hidden_layers"], config["hidden_size"]
    last = f"model.layers.{count - 1}."
    shapes: dict[str, Sequence[int]] = {
        name.removeprefix(last): tensor.shape
        for name, tensor in tensors.items()
        if name.startswith(last)
    }
    shapes |= {f"{norm}.weight": (hidden,) for norm in ("enorm", "hnorm", "shared_head.norm")}
    added = random_tensors(shapes | {"eh_proj.weight": (hidden, 2 * hidden)})
    added["embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    added["shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    tensors |= {f"model.layers.{count}.{name}": tensor for name, tensor in added.items()}
    save_file(tensors, target / "model.safetensors", metadata={"format": "pt"})
    (target / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    return target


def save_assistant(
    folder: Path, target: Path, text: Settings | None = None, **settings: Any
) -> Path:
    """For a target of the family gemma4. `text` overrides its decoder's settings."""
    backbone = AutoConfig.from_pretrained(target).get_text_config()
    text_config = {
        **FAMILIES["gemma4"],
        "vocab_size": backbone.vocab_size,
        "hidden_size": 40,
        "vocab_size_per_layer_input": 0,
        "use_bidirectional_attention": None,
        "final_logit_softcapping": None,
        **(text or {}),
    }
    settings = {"backbone_hidden_size": backbone.hidden_size, **settings}
    config: Any = AutoConfig.for_model("gemma4_assistant", text_config=text_config, **settings)
    model = Gemma4AssistantForCausalLM(config)
    randomize(model, seed=1)
    if model.masked_embedding:
        order = torch.randperm(backbone.vocab_size, generator=torch.Generator().manual_seed(0))
        model.masked_embedding.token_ordering.copy_(order)
    model.save_pretrained(folder)
    return folder
