"""A folder with a tokenizer in the form that Kimi K2 is published in."""

import base64
import json

from instep_core.checkpoint.model_files import ModelFiles
from instep_core.tokenization.tokenizer import load_tokenizer

ADDED = {"[BOS]": True, "[EOS]": True, "<|im_end|>": True, "<|tool_call_begin|>": False}


def write_kimi_tokenizer(folder, tokens, **settings):
    """`tokens` are bytes, in the order of their ranks. `ADDED` follow them."""
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('This must not run.')")
    published = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "added_tokens_decoder": {
            i: {"content": content, "special": special}
            for i, (content, special) in enumerate(ADDED.items(), len(tokens))
        },
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(published | settings))
    return folder


def kimi_tokenizer(folder):
    return load_tokenizer(ModelFiles("kimi", folder, {"model_type": "kimi_k2"}, {}, ()))
