"""Full-size checkpoints as sparse files: real headers, and holes for the tensors."""

import json
import math

import gguf
import numpy as np
from transformers import AutoConfig

from tests.support.gguf_files import stub_model, stub_projector
from tests.support.gguf_layouts import layout_of
from tests.support.meta import saved_shapes

GEMMA_31B = {
    "model_type": "gemma4_text",
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 60,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "num_global_key_value_heads": 4,
    "sliding_window": 1024,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
}


def save_gemma_31b(folder):
    """The model in Q8_0, its projector in F16, and an Eagle3 head."""
    layout = layout_of(AutoConfig.for_model(**GEMMA_31B))
    zero = np.zeros((), np.float32)
    saved = {name: np.broadcast_to(zero, shape) for name, shape in saved_shapes(GEMMA_31B).items()}
    tensors = layout.tensors(saved)
    vocabulary = {k: v for k, v in stub_model().settings.items() if k.startswith("tokenizer.")}
    model = _write_gguf(
        folder / "gemma-Q8_0.gguf",
        "gemma4",
        vocabulary | layout.settings(),
        {name: tensor.shape for name, tensor in tensors.items()},
        "Q8_0",
        values={"rope_freqs.weight": tensors["rope_freqs.weight"]},
    )
    return model, _save_projector(folder / "mmproj-F16.gguf"), _save_eagle3(folder / "eagle3")


def _save_projector(path, hidden=1152, inner=4304, layers=27, head=72, patch=16):
    norms = ("ln1", "ln2", "attn_post_norm", "ffn_post_norm")
    block = {
        **{f"attn_{name}": (hidden, hidden) for name in ("q", "k", "v", "out")},
        **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (head,)),
        **dict.fromkeys(norms, (hidden,)),
        **dict.fromkeys(("ffn_gate", "ffn_up"), (inner, hidden)),
        "ffn_down": (hidden, inner),
    }
    shapes = {f"v.blk.{i}.{name}.weight": s for i in range(layers) for name, s in block.items()}
    shapes |= {
        "v.patch_embd.weight": (hidden, 3, patch, patch),
        "v.position_embd.weight": (2, 10240, hidden),
        "mm.input_projection.weight": (GEMMA_31B["hidden_size"], hidden),
    }
    settings = stub_projector().settings | {
        ".projector_type": "gemma4v",
        ".vision.projection_dim": GEMMA_31B["hidden_size"],
        ".vision.embedding_length": hidden,
        ".vision.block_count": layers,
        ".vision.attention.head_count": hidden // head,
        ".vision.patch_size": patch,
        ".vision.projector.scale_factor": 3,
    }
    return _write_gguf(path, "clip", settings, shapes, "F16")


def _save_eagle3(folder, draft_vocab=32000):
    """One layer of the model's own widths."""
    hidden, inner, queries, keys = 5376, 21504, 32 * 256, 16 * 256
    layer = {
        **dict.fromkeys(("input_layernorm", "hidden_norm", "post_attention_layernorm"), (hidden,)),
        "self_attn.q_proj": (queries, 2 * hidden),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (keys, 2 * hidden)),
        "self_attn.o_proj": (hidden, queries),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (inner, hidden)),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = {f"midlayer.{name}": shape for name, shape in layer.items()}
    shapes |= {"fc": (hidden, 3 * hidden), "norm": (hidden,), "lm_head": (draft_vocab, hidden)}
    tensors = [(f"{name}.weight", "BF16", 2, shape) for name, shape in shapes.items()]
    header, end = {}, 0
    for name, kind, size, shape in [("d2t", "I64", 8, (draft_vocab,)), *tensors]:
        start, end = end, end + size * math.prod(shape)
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    shape = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    config = {key: GEMMA_31B[key] for key in shape} | {"head_dim": 256, "vocab_size": 262144}
    (folder / "config.json").write_text(json.dumps(config | {"draft_vocab_size": draft_vocab}))
    return folder


def _write_gguf(path, architecture, settings, shapes, kind, values=None):
    """Matrices get the type `kind`. Only the float32 tensors in `values` are written."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in settings.items():
        if value is not None:
            full = architecture + key if key.startswith(".") else key
            writer.add_key_value(full, value, gguf.GGUFValueType.get_type(value))
    offsets, end = {}, 0
    for name, shape in shapes.items():
        stored = gguf.GGMLQuantizationType[kind if len(shape) == 2 else "F32"]
        block, block_bytes = gguf.GGML_QUANT_SIZES[stored]
        size = math.prod(shape) // block * block_bytes
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=stored)
        offsets[name], end = end, end + writer.ggml_pad(size, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    start = writer.ggml_pad(path.stat().st_size, writer.data_alignment)
    with path.open("r+b") as file:
        file.truncate(start + end)
        for name, tensor in (values or {}).items():
            file.seek(start + offsets[name])
            file.write(tensor.astype("<f4").tobytes())
    return path
