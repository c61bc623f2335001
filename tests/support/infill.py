"""A small model with Qwen's infill tokens, and the requests that editors send."""

import json

from tests.support.models import save_random_model

PREFIX, SUFFIX, MIDDLE, PAD, REPOSITORY, FILE = range(3, 9)
_SPELLINGS = {
    PREFIX: "<|fim_prefix|>",
    SUFFIX: "<|fim_suffix|>",
    MIDDLE: "<|fim_middle|>",
    PAD: "<|fim_pad|>",
    REPOSITORY: "<|repo_name|>",
    FILE: "<|file_sep|>",
}
EDITOR = {
    "id_slot": 0,
    "model": "",
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "stream": False,
    "stop": [],
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
}
WARM_UP = {
    "input_prefix": "",
    "input_suffix": "",
    "prompt": "",
    "n_predict": 0,
    "temperature": 0.0,
    "samplers": [],
    "cache_prompt": True,
    "t_max_prompt_ms": 1,
    "t_max_predict_ms": 1,
    "response_fields": [""],
}


def save_infill_model(folder, family="qwen2", **overrides):
    """Respells six of SmolLM2's tokens. As in Qwen2.5, they are not marked special."""
    folder = save_random_model(folder, family, **overrides)
    saved = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    vocabulary = saved["model"]["vocab"]
    for added in saved["added_tokens"]:
        if spelling := _SPELLINGS.get(added["id"]):
            vocabulary[spelling] = vocabulary.pop(added["content"])
            added.update(content=spelling, special=False)
    (folder / "tokenizer.json").write_text(json.dumps(saved), "utf-8")
    settings = json.loads((folder / "tokenizer_config.json").read_text("utf-8"))
    del settings["added_tokens_decoder"]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), "utf-8")
    return folder


def source_lines(count):
    return [f"    total_{i} = scale(total_{i - 1}, {i * 7 % 13})\n" for i in range(1, count + 1)]


def expected_prompt(tokenizer, prefix, suffix, line="", files=()):
    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False)

    tokens = [REPOSITORY, *encode("myproject\n")]
    for name, text in files:
        tokens += [FILE, *encode(f"{name}\n"), *encode(text)]
    tokens += [FILE, *encode("filename\n"), PREFIX, *encode(prefix), *encode(line)]
    return [*tokens, SUFFIX, *encode(suffix), MIDDLE]


def shared_length(one, other):
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
