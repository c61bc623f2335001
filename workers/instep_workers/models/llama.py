"""Llama and Mistral, which need no builder of their own."""

from instep_workers.checkpoint.gguf_names import LAYER_NAMES, OUTER_NAMES, TensorNames
from instep_workers.models.llama_like import LlamaLike, Windowed

build = LlamaLike.build
build_mistral = Windowed.build

GGUF_NAMES = TensorNames(paired_rows=True)
EAGLE3_NAMES = TensorNames(
    root="",
    outer={**OUTER_NAMES, "fc": "fc", "enc.output_norm": "input_norm", "d2t": "token_ids"},
    inner={**LAYER_NAMES, "attn_norm_2": "hidden_norm"},
    paired_rows=True,
)
