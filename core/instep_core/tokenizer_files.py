"""Builds from a model's files the `tokenizers` pipeline that transformers would build."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers

from instep_core.errors import ConfigError
from instep_core.model_files import ModelFiles
from instep_core.model_folder import read_optional_json, read_text

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_END_OF_TEXT = dict.fromkeys(("unk_token", "eos_token"), "<|endoftext|>")
_DEFAULT_TOKENS = {
    "LlamaTokenizer": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    "Qwen2Tokenizer": {**_END_OF_TEXT, "pad_token": "<|endoftext|>"},
    "GPT2Tokenizer": {**_END_OF_TEXT, "bos_token": "<|endoftext|>"},
}


def read_pipeline(files: ModelFiles) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The pipeline, and the spellings of its named tokens, such as `bos_token`.

    What tokenizer.json adds around a text holds, whatever `add_bos_token` says elsewhere.
    """
    if not (files.folder / "tokenizer.json").exists():
        return _convert_older_files(files)
    pipeline = tokenizers.Tokenizer.from_str(read_text(files.folder / "tokenizer.json"))
    settings = read_optional_json(files.folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= read_optional_json(files.folder / "special_tokens_map.json")

    kind = _tokenizer_class(files, settings, pipeline)
    if kind == "LlamaTokenizer":
        _use_llama_rules(pipeline, settings)
    elif kind == "Qwen2Tokenizer":
        _use_qwen2_rules(pipeline, settings)
    elif kind == "GPT2Tokenizer":
        _use_gpt2_rules(pipeline, settings)

    settings = _DEFAULT_TOKENS.get(kind, {}) | settings
    named = {
        name: _spelling(value)
        for name, value in settings.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        named |= {name: _spelling(value) for name, value in extra.items()}
    _add_tokens(pipeline, settings, named)
    return pipeline, named


def steps_of(part: Any) -> Iterator[dict[str, Any]]:
    """The settings of each step in a pipeline's decoder, which may be a sequence or absent."""
    pending = [] if part is None else [json.loads(part.__getstate__())]
    while pending:
        step = pending.pop()
        pending += step.get("decoders", [])
        yield step


def _tokenizer_class(
    files: ModelFiles, settings: Mapping[str, Any], pipeline: tokenizers.Tokenizer
) -> str:
    """Some of transformers' classes keep only the vocabulary and bring their own rules."""
    family = files.config.get("model_type")
    declared = settings.get("tokenizer_class") or files.config.get("tokenizer_class") or ""
    kind = str(declared).removesuffix("Fast")
    if family == "qwen2" or (family == "qwen3" and not kind):
        return "Qwen2Tokenizer"
    byte_level = any(step["type"] == "ByteLevel" for step in steps_of(pipeline.decoder))
    if family == "mistral" or (kind == "LlamaTokenizer" and byte_level):
        return "TokenizersBackend"
    return kind


def _use_llama_rules(pipeline: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    scheme = "never"
    if settings.get("add_prefix_space") is not False:
        scheme = "always" if settings.get("legacy") else "first"
        steps.append(decoders.Strip(content=" ", left=1))
    pipeline.normalizer = None
    pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    pipeline.decoder = decoders.Sequence(steps)


def _use_qwen2_rules(pipeline: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    prefix_space = bool(settings.get("add_prefix_space"))
    pipeline.normalizer = normalizers.NFC()
    pipeline.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(_QWEN2_WORDS), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=False),
        ]
    )
    pipeline.decoder = decoders.ByteLevel()


def _use_gpt2_rules(pipeline: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    prefix_space = bool(settings.get("add_prefix_space"))
    pipeline.normalizer = None
    pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    pipeline.decoder = decoders.ByteLevel()


def _add_tokens(
    pipeline: tokenizers.Tokenizer, settings: Mapping[str, Any], named: Mapping[str, str]
) -> None:
    listed = settings.get("added_tokens_decoder") or {}
    added = {token.content: token for token in pipeline.get_added_tokens_decoder().values()}
    # Known tokens are added again so that they are matched under the rules now in force.
    for _, entry in sorted(listed.items(), key=lambda item: int(item[0])):
        flags = {flag: entry[flag] for flag in _FLAGS if flag in entry}
        added[entry["content"]] = AddedToken(entry["content"], **flags)
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    for spelling in [*named.values(), *map(_spelling, extra if isinstance(extra, list) else [])]:
        added.setdefault(spelling, AddedToken(spelling, special=True, normalized=False))
    for spelling in named.values():
        added[spelling].special = True
    pipeline.add_tokens(list(added.values()))


def _spelling(token: str | Mapping[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]


def _convert_older_files(files: ModelFiles) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    if not any((files.folder / name).exists() for name in ("tokenizer.model", "vocab.json")):
        raise ConfigError(
            f"Model {files.name!r} has no tokenizer.json, tokenizer.model or vocab.json. "
            "Copy the tokenizer's files into its folder."
        )
    from transformers import AutoTokenizer  # Takes seconds, so only when there is no other way.

    converted: Any = AutoTokenizer.from_pretrained(
        files.folder, local_files_only=True, trust_remote_code=False
    )
    named = converted.special_tokens_map.items()
    return converted.backend_tokenizer, {k: v for k, v in named if isinstance(v, str)}
