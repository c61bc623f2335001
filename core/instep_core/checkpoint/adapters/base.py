"""Tells from a model's configuration that an adapter is for another one.

A worker checks every module against the model itself, but may not have loaded yet.
"""

import re
from collections.abc import Iterator

from instep_core.checkpoint.adapters.snapshot import Adapter
from instep_core.checkpoint.model_files import ModelFiles
from instep_core.checkpoint.model_folder import text_config

_LAYER = re.compile(r"(?:^blk|\blayers)\.(\d{1,9})\.")
_OTHER_TOWER = re.compile(r"vis(ion|ual)|audio|mtp\.")
_READS_HIDDEN = re.compile(
    r"(.*\.)?(q_proj|qkv_proj|mlp\.(gate|up|gate_up)_proj|lm_head|attn_q|ffn_gate|ffn_up)|output"
)
_WRITES_HIDDEN = re.compile(
    r"(.*\.)?(o_proj|mlp\.down_proj|embed_tokens|attn_output|ffn_down|token_embd)"
)


def differences(adapter: Adapter, model: ModelFiles) -> Iterator[str]:
    """Each way in which the adapter's base differs from the model."""
    architecture = adapter.gguf_architecture
    if architecture and model.gguf and architecture != model.gguf.architecture:
        yield f"its architecture is {architecture!r}, and the model's {model.gguf.architecture!r}"
    config = text_config(model.config)
    layers, width, vocabulary = map(config.get, ("num_hidden_layers", "hidden_size", "vocab_size"))
    for name, module in adapter.modules.items():
        if _OTHER_TOWER.search(name):
            continue
        if (layer := _LAYER.search(name)) and isinstance(layers, int) and int(layer[1]) >= layers:
            yield f"it adapts {name}, and the model has {layers} layers"
        for side, size in ((_READS_HIDDEN, module.a.shape[1]), (_WRITES_HIDDEN, module.b.shape[0])):
            if side.fullmatch(name) and width not in (None, size):
                yield f"{name} is for a hidden size of {size}, and the model's is {width}"
    for name, sample in adapter.base_samples.items():
        if vocabulary not in (None, tokens := sample.shape[0]):
            yield f"its {name} has {tokens} tokens, and the model's has {vocabulary}"
