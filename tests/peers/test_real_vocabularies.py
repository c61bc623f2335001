"""Published vocabularies, saved as their models' folders declare them, against AutoTokenizer."""

import json

import pytest
from transformers import AutoTokenizer

from instep_core.checkpoint.gguf.header import read_header
from instep_core.checkpoint.gguf.vocabulary import read_pipeline
from instep_core.checkpoint.model_files import resolve_model
from instep_core.tokenization.tokenizer import load_tokenizer
from tests.support import llama_cpp
from tests.support.scripts import TEXTS

pytestmark = pytest.mark.peers


@pytest.mark.parametrize(
    ("vocabulary", "family", "declared"),
    [
        ("llama-spm", "llama", "LlamaTokenizer"),
        ("llama-spm", "mistral", "LlamaTokenizer"),
        ("llama-bpe", "llama", "PreTrainedTokenizerFast"),
        ("qwen2", "qwen2", "Qwen2Tokenizer"),
        ("qwen2", "qwen3_moe", "Qwen2Tokenizer"),
        ("qwen35", "qwen3_5", "Qwen2Tokenizer"),
        ("gemma-4", "gemma4", "GemmaTokenizer"),
    ],
)
def test_ids_equal_those_of_transformers(tmp_path, vocabulary, family, declared):
    path = llama_cpp.folder("LLAMA_CPP_SOURCE") / f"models/ggml-vocab-{vocabulary}.gguf"
    pipeline, named_tokens = read_pipeline(read_header(path))
    pipeline.save(str(tmp_path / "tokenizer.json"))
    settings = named_tokens | {"tokenizer_class": declared}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    ours = load_tokenizer(resolve_model(str(tmp_path), weights=False))
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    for text in (*TEXTS, path.with_suffix(".gguf.inp").read_text(encoding="utf-8")):
        assert ours.encode(text) == theirs.encode(text)
