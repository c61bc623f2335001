"""Usage: python run_converter.py LLAMA_CPP_SOURCE JSON_LIST_OF_ARGUMENT_LISTS

The converter knows only published tokenizers, and every random model has SmolLM2's or one made
from it. So a tokenizer that it does not know gets SmolLM2's pre-tokenizer, and it is told that
this Gemma and GLM have such a vocabulary.
"""

import json
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    source, conversions = Path(sys.argv[1]), json.loads(sys.argv[2])
    sys.path[:1] = [str(source), str(source / "gguf-py")]
    from conversion.base import TextModel
    from conversion.gemma import Gemma4Model
    from conversion.granite import GraniteHybridModel

    recognize = TextModel.get_vocab_base_pre

    def pre_tokenizer(self, tokenizer):
        try:
            return recognize(self, tokenizer)
        except NotImplementedError:
            return "smollm"

    TextModel.get_vocab_base_pre = pre_tokenizer
    Gemma4Model.set_vocab = TextModel._set_vocab_gpt2
    TextModel._set_vocab_glm = TextModel._set_vocab_gpt2
    # It looks for the published spelling, "attention", which transformers now rewrites.
    GraniteHybridModel.get_attn_layers = lambda self: [
        i for i, kind in enumerate(self.hparams["layer_types"]) if kind == "full_attention"
    ]
    for arguments in conversions:
        sys.argv = ["convert_hf_to_gguf.py", *arguments]
        runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")
